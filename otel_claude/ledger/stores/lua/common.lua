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

-- Keeps count of the live holds that are streams', and of what batches hold, so that nothing has to look at each.
-- Workers of 0.1 do not, so the counts start afresh whenever the account has no hold.
local function tally(account, id, streams, batched)
  local sums, deadlines = keys_of(account)
  if id:sub(1, 1) == '+' then
    redis.call('HINCRBY', sums, 'streams', streams)
  elseif id:sub(1, 6) == 'batch.' then
    redis.call('HINCRBY', sums, 'batched', batched)
  else
    return
  end
  if redis.call('EXISTS', deadlines) == 0 then redis.call('HDEL', sums, 'streams', 'batched') end
end

-- Turns the holds whose lease has run out into estimated spending, and returns the account's sums.
-- Such a hold keeps its field, so that a late settle can correct its charge.
local function level(account)
  local sums, deadlines = keys_of(account)
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', deadlines, '-inf', now)) do
    local amount = redis.call('HGET', sums, 'hold:' .. id) or '0'
    redis.call('ZREM', deadlines, id)
    redis.call('HINCRBY', sums, 'held', minus(amount))
    redis.call('HINCRBY', sums, 'spent', amount)
    redis.call('HINCRBY', sums, 'estimated', amount)
    tally(account, id, -1, minus(amount))
  end
  local spent, held, estimated, limit = unpack(redis.call('HMGET', sums, 'spent', 'held', 'estimated', 'limit'))
  return {spent = spent or '0', held = held or '0', estimated = estimated or '0', limit = account.limit or limit or '0'}
end

-- Adds to a level what a call needs only near a limit.
local function detail(account, found)
  local streams, batched, refused = unpack(redis.call('HMGET', keys_of(account), 'streams', 'batched', 'times:refused'))
  found.streams, found.refused = math.max(0, streams or 0), refused or '0'
  found.batched = string.format('%.0f', math.max(0, math.min(batched or 0, found.held)))
  return found
end

-- A refund may have taken off part of what is now taken back, or be more than was spent.
local function add_to_spent(sums, amount)
  if redis.call('HINCRBY', sums, 'spent', amount) < 0 then redis.call('HSET', sums, 'spent', 0) end
end

-- Takes a hold, live or lapsed, off an account. Returns its amount, or false if it was not there.
local function release(account, id)
  local sums, deadlines = keys_of(account)
  local amount = redis.call('HGET', sums, 'hold:' .. id)
  if not amount then return false end
  if redis.call('ZREM', deadlines, id) == 1 then
    redis.call('HINCRBY', sums, 'held', minus(amount))
    tally(account, id, -1, minus(amount))
  else
    add_to_spent(sums, minus(amount))
    redis.call('HINCRBY', sums, 'estimated', minus(amount))
  end
  redis.call('HDEL', sums, 'hold:' .. id)
  return amount
end

local function put(account, id, amount)
  local sums, deadlines = keys_of(account)
  redis.call('HSET', sums, 'hold:' .. id, amount)
  redis.call('HINCRBY', sums, 'held', amount)
  redis.call('ZADD', deadlines, now + job.seconds, id)
  tally(account, id, 1, amount)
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

