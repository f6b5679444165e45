"""ONNX Runtime behind mosec or a plain FastAPI route, taking opserve's msgpack bodies.

python -m benchmarks.peer_servers KIND MODEL THREADS --address 127.0.0.1 --port PORT
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import numpy as np
from mosec import Server, Worker
from mosec.mixin import MsgpackMixin

from .libraries import onnx_session


def arrays(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.frombuffer(x["data"], x["dtype"]).reshape(x["shape"]) for name, x in tensors.items()}


def tensors(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {"dtype": x.dtype.name, "shape": x.shape, "data": x.tobytes()} for name, x in named.items()}


class OneByOne(MsgpackMixin, Worker):
    def __init__(self) -> None:
        super().__init__()
        self.session = onnx_session(sys.argv[2], int(sys.argv[3]))

    def forward(self, data: Any) -> Any:
        return {"outputs": tensors({"out": self.session.run(None, arrays(data["inputs"]))[0]})}


class Batching(OneByOne):
    """Pads the sentences that are waiting to the longest, and cuts the results back."""

    def forward(self, data: Sequence[Any]) -> Any:
        rows = [arrays(request["inputs"]) for request in data]
        lengths = [row["input_ids"].shape[1] for row in rows]
        joined = {name: np.zeros((len(rows), max(lengths)), np.int64) for name in rows[0]}
        for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            for name, x in row.items():
                joined[name][index, :length] = x[0]
        hidden = self.session.run(None, joined)[0]
        return [{"outputs": tensors({"out": hidden[i : i + 1, :length]})} for i, length in enumerate(lengths)]


def serve_fastapi() -> None:
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from fastapi.concurrency import run_in_threadpool

    app, worker = FastAPI(), OneByOne()

    @app.post("/inference")
    async def infer(request: Request) -> Response:
        reply = await run_in_threadpool(worker.forward, msgpack.unpackb(await request.body()))
        return Response(msgpack.packb(reply), media_type="application/msgpack")

    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[sys.argv.index("--port") + 1]), access_log=False)


def serve_mosec(batching: bool) -> None:
    server = Server()
    server.append_worker(Batching if batching else OneByOne, max_batch_size=32 if batching else 1, timeout=60)
    server.run()


if __name__ == "__main__":
    serve_fastapi() if sys.argv[1] == "FastAPI" else serve_mosec(batching=sys.argv[1] != "mosec")
