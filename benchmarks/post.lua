-- For wrk: posts the files named after `--` in turn, and prints the count of 200s and the microseconds taken.
local requests, turn, threads = {}, 0, {}
answered = 0

function setup(thread) table.insert(threads, thread) end

function init(files)
  for _, file in ipairs(files) do
    table.insert(requests, wrk.format("POST", nil, nil, io.open(file, "rb"):read("*a")))
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function response(status)
  if status == 200 then answered = answered + 1 end
end

function done(summary)
  print(threads[1]:get("answered"), summary.duration)
end
