-- Applies those of job.charges that are past the writer's last. Answers with a level for each claim.
local function add_to_history(row)
  local period = KEYS[row.at]
  local sums = cjson.decode(redis.call('HGET', period, row.key) or '[]')
  for n, more in ipairs(row.sums) do sums[n] = string.format('%.0f', (sums[n] or 0) + more) end
  redis.call('HSET', period, row.key, '[' .. table.concat(sums, ',') .. ']')
  redis.call('EXPIREAT', period, row.expires)
end

local writer, levels = KEYS[job.writer], {}
local applied, last = tonumber(redis.call('GET', writer) or 0), job.charges[#job.charges].number
redis.call('SET', writer, string.format('%.0f', math.max(applied, last)), 'EX', job.writer_kept)
for _, charge in ipairs(job.charges) do
  local is_new = charge.number > applied
  for _, claim in ipairs(charge.claims) do
    if is_new then
      release(claim, charge.hold)
      if claim.amount:sub(1, 1) == '-' then level(claim) end  -- a refund comes off lapsed holds too
      add_to_spent((keys_of(claim)), claim.amount)
      if claim.estimated then redis.call('HINCRBY', (keys_of(claim)), 'estimated', claim.estimated) end
    end
    levels[#levels + 1] = level(claim)
    if is_new then enlist(claim, levels[#levels].spent) end
  end
  if is_new then
    drop_estimate(charge.hold)
    for _, row in ipairs(charge.rows) do add_to_history(row) end
  end
end
return cjson.encode(levels)
