-- Holds every claim of job.lease or none. Answers which, with the levels without this hold.
local stale = outdated()
if stale then return stale end
local lease, levels, granted = job.lease, {}, true
for n, claim in ipairs(lease.claims) do
  release(claim, lease.id)  -- the script may have been sent before
  levels[n] = level(claim)
  if levels[n].spent + levels[n].held + claim.amount > tonumber(claim.most) then granted = false end
end
for n, claim in ipairs(lease.claims) do
  if granted then put(claim, lease.id) else detail(claim, levels[n]) end
  enlist(claim, levels[n].spent)
end
if granted then put_estimate(lease) end
return cjson.encode({granted = granted, levels = levels})
