-- Answers with what job.account has spent, and the firm part of each hold whose ID does not begin with job.own.
local sums, deadlines = keys_of(job.account)
local total = level(job.account).spent
for _, id in ipairs(redis.call('ZRANGE', deadlines, 0, -1)) do
  if id:sub(1, #job.own) ~= job.own then total = total + select(3, parts_of(sums, id)) end
end
return string.format('"%.0f"', total)
