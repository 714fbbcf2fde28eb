-- Put before each of the other scripts. Each takes the format and a job in JSON, and answers in JSON.
-- The first five KEYS are named below, and the job refers to the rest by position, as `at`. An account has three:
--   its sums, holds and marks (a hash), its holds' deadlines, and its group's ranking.
-- An account's amounts stay text, since Lua would round large ones when printing them.
local FORMAT, GROUPS, CONTROLS, ESTIMATES, LAPSES = unpack(KEYS, 1, 5)
local format = redis.call('GET', FORMAT)
if not format then
  redis.call('SET', FORMAT, ARGV[1])
elseif format ~= ARGV[1] then
  return redis.error_reply('LEDGERFORMAT ' .. format)
end

local job = cjson.decode(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local function keys_of(account)
  return unpack(KEYS, account.at, account.at + 2)
end

local function minus(amount)
  return amount == '0' and '0' or '-' .. amount
end

-- The answer to give if a control is not what the job assumed.
local function outdated()
  local current, differs = {}, false
  for name, assumed in pairs(job.assumed) do
    current[name] = redis.call('HGET', CONTROLS, name) or ''
    differs = differs or current[name] ~= assumed
  end
  return differs and cjson.encode({outdated = current})
end

-- Keeps count of what batches hold, so that nothing has to look at each.
-- Workers of 0.1 do not, so the count starts afresh whenever the account has no hold.
local function tally(account, id, amount)
  if id:sub(1, 6) ~= 'batch.' then return end
  local sums, deadlines = keys_of(account)
  redis.call('HINCRBY', sums, 'batched', amount)
  if redis.call('EXISTS', deadlines) == 0 then redis.call('HDEL', sums, 'batched') end
end

-- A hold's amount, what it is charged if it lapses, and its firm part. Earlier releases wrote only the first.
local function parts_of(sums, id)
  local amount, use = unpack(redis.call('HMGET', sums, 'hold:' .. id, 'use:' .. id))
  amount = amount or '0'
  if not use then return amount, amount, amount end
  return amount, use:match('(%d+) (%d+)')
end

-- Turns the holds whose lease has run out into estimated spending, and returns the account's sums.
-- Such a hold keeps its field, so that a late settle can correct its charge.
local function level(account)
  local sums, deadlines = keys_of(account)
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', deadlines, '-inf', now)) do
    local amount, used = parts_of(sums, id)
    redis.call('ZREM', deadlines, id)
    redis.call('HSET', sums, 'hold:' .. id, used)
    redis.call('HDEL', sums, 'use:' .. id)
    redis.call('HINCRBY', sums, 'held', minus(amount))
    redis.call('HINCRBY', sums, 'spent', used)
    redis.call('HINCRBY', sums, 'estimated', used)
    tally(account, id, minus(amount))
  end
  local spent, held, estimated, limit = unpack(redis.call('HMGET', sums, 'spent', 'held', 'estimated', 'limit'))
  return {spent = spent or '0', held = held or '0', estimated = estimated or '0', limit = account.limit or limit or '0'}
end

-- Adds to a level what a call needs only near a limit.
local function detail(account, found)
  local batched, refused = unpack(redis.call('HMGET', keys_of(account), 'batched', 'times:refused'))
  found.refused = refused or '0'
  found.batched = string.format('%.0f', math.max(0, math.min(batched or 0, found.held)))
  return found
end

-- A refund may have taken off part of what is now taken back, or be more than was spent.
local function add_to_spent(sums, amount)
  if redis.call('HINCRBY', sums, 'spent', amount) < 0 then redis.call('HSET', sums, 'spent', 0) end
end

-- Takes a hold, live or lapsed, off an account.
local function release(account, id)
  local sums, deadlines = keys_of(account)
  local amount = redis.call('HGET', sums, 'hold:' .. id)
  if not amount then return end
  if redis.call('ZREM', deadlines, id) == 1 then
    redis.call('HINCRBY', sums, 'held', minus(amount))
    tally(account, id, minus(amount))
  else
    add_to_spent(sums, minus(amount))
    redis.call('HINCRBY', sums, 'estimated', minus(amount))
  end
  redis.call('HDEL', sums, 'hold:' .. id, 'use:' .. id)
end

local function put(claim, id)
  local sums, deadlines = keys_of(claim)
  local use = (claim.estimated or claim.amount) .. ' ' .. (claim.firm or claim.amount)
  redis.call('HSET', sums, 'hold:' .. id, claim.amount, 'use:' .. id, use)
  redis.call('ZADD', deadlines, now + job.seconds, id)
  tally(claim, id, claim.amount)
  redis.call('HINCRBY', sums, 'held', claim.amount)
end

local function put_estimate(lease)
  if lease.estimate then
    redis.call('HSET', ESTIMATES, lease.id, lease.estimate)
    redis.call('ZADD', LAPSES, now + job.seconds, lease.id)
  end
end

local function drop_estimate(id)
  if redis.call('ZREM', LAPSES, id) == 1 then redis.call('HDEL', ESTIMATES, id) end
end

-- Records an account's limit, and lists it under its group.
local function enlist(account, spent)
  local sums, deadlines, ranking = keys_of(account)
  local expires, limit = account.expires, tonumber(account.limit)
  redis.call('HSET', sums, 'limit', account.limit)
  redis.call('ZADD', ranking, limit > 0 and spent / limit or 1, account.key)
  redis.call('ZADD', GROUPS, expires == '0' and '+inf' or expires, account.group)
  if expires ~= '0' then
    for _, key in ipairs({sums, deadlines, ranking}) do redis.call('EXPIREAT', key, expires) end
  end
end

