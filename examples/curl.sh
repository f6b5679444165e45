#!/bin/sh
# Run an op, register a graph and call it, with curl: sh examples/curl.sh
set -eu

call() {
  curl --silent --show-error --fail-with-body --request "$1" "${OPSERVE_URL:-http://127.0.0.1:8000}$2" \
    --header "Authorization: Bearer ${OPSERVE_API_KEY:-}" --data "$3"
  echo
}

call POST /v1/ops/softmax '{"inputs": {"x": [1, 2, 3]}}'

call PUT /v1/graphs/project '{"graph": {
  "inputs": {"x": {"dtype": "float32", "shape": ["batch", 3]}},
  "constants": {"w": [[1, 0], [0, 1], [1, 1]]},
  "nodes": [{"op": "matmul", "inputs": {"a": "x", "b": "w"}, "outputs": ["y"]}],
  "outputs": ["y"]}}'

call POST /v1/graphs/project/run '{"inputs": {"x": [[1, 2, 3], [4, 5, 6]]}}'
