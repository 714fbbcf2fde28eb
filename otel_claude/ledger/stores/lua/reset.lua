-- Forgets all of job.account but its limit and its live holds.
local sums, deadlines, ranking = keys_of(job.account)
local kept = {held = true, limit = true, batched = true}
level(job.account)
for _, name in ipairs(redis.call('HKEYS', sums)) do
  local id = name:match('^hold:(.*)') or name:match('^use:(.*)')
  local is_live = id and redis.call('ZSCORE', deadlines, id)
  if not (is_live or kept[name]) then redis.call('HDEL', sums, name) end
end
redis.call('ZADD', ranking, 'XX', 0, job.account.key)
return 'true'
