-- A wrk script that posts each line of a file as a JSON body, in a cycle.
-- The file is the first argument after `--`. wrk calls `init` and `request` by these names.
local requests = {}
local request_index = 0

function init(args)
  for body in io.lines(args[1]) do
    table.insert(requests, wrk.format("POST", nil, { ["Content-Type"] = "application/json" }, body))
  end
end

function request()
  request_index = request_index % #requests + 1
  return requests[request_index]
end
