-- For wrk: posts the files named after `--` in turn, and prints the count of good replies and the microseconds taken.
-- wrk shares the cores, so it is spared what it can be: it keeps no reply, and copies a lone body only once.
function init(files)
  local requests, turn = {}, 0
  for _, file in ipairs(files) do
    wrk.method, wrk.body = "POST", io.open(file, "rb"):read("*a")
    table.insert(requests, wrk.format())
  end
  if #requests > 1 then
    request = function()
      turn = turn % #requests + 1
      return requests[turn]
    end
  end
end

function done(summary)
  print(summary.requests - summary.errors.status, summary.duration)
end
