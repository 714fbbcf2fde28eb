-- Makes each of job.leases live, and as it is there. Answers with a level for each claim.
local levels = {}
for _, lease in ipairs(job.leases) do
  for _, claim in ipairs(lease.claims) do
    release(claim, lease.id)
    local found = level(claim)
    put(claim, lease.id)
    found.held = redis.call('HGET', (keys_of(claim)), 'held')
    levels[#levels + 1] = found
    enlist(claim, found.spent)
  end
  put_estimate(lease)
end
return cjson.encode(levels)
