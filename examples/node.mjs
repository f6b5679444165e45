// Run an op, register a graph and call it, with Node 18's own fetch: node examples/node.mjs
const server = process.env.OPSERVE_URL ?? "http://127.0.0.1:8000";

async function call(method, path, body) {
  const headers = { authorization: `Bearer ${process.env.OPSERVE_API_KEY ?? ""}` };
  const response = await fetch(server + path, { method, headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(`${response.status} ${await response.text()}`);
  console.log(JSON.stringify(await response.json()));
}

await call("POST", "/v1/ops/softmax", { inputs: { x: [1, 2, 3] } });

await call("PUT", "/v1/graphs/project", {
  graph: {
    inputs: { x: { dtype: "float32", shape: ["batch", 3] } },
    constants: { w: [[1, 0], [0, 1], [1, 1]] },
    nodes: [{ op: "matmul", inputs: { a: "x", b: "w" }, outputs: ["y"] }],
    outputs: ["y"],
  },
});

// A large tensor travels faster as its bytes than as written-out numbers.
const base64 = Buffer.from(Float32Array.of(1, 2, 3, 4, 5, 6).buffer).toString("base64");
await call("POST", "/v1/graphs/project/run", { inputs: { x: { dtype: "float32", shape: [2, 3], base64 } } });
