"""Has a release write a store, and packs that with a backup of it and with the replies that it gave.

    python -m tests.store.releases.write CHECKOUT     # of the release, with its native module built in place

An archive is written once, when its release is made, and never changed.
"""

import json
import lzma
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.store.helpers import Api, packed, typed
from tests.support import Server
from tests.support.hub import Hub
from tests.support.models import write_bert, write_llama

random = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return typed(random.normal(0, 0.5, shape).astype(dtype))


def node(op, output, attrs=None, **inputs):
    return {"op": op, "inputs": inputs, "attrs": attrs or {}, "outputs": [output]}


def layer(weight):
    """It has a constant of each kind: typed, bare and short, and bare and long."""
    return {
        "inputs": {"x": {"dtype": "float32", "shape": ["batch", 8]}},
        "constants": {"w": weight, "scale": 0.5, "wide": random.normal(0, 0.2, (20, 16)).round(3).tolist()},
        "nodes": [
            node("matmul", "h", a="x", b="w"),
            node("mul", "scaled", a="h", b="scale"),
            node("gelu", "active", x="scaled"),
            node("matmul", "y", a="active", b="wide"),
        ],
        "outputs": ["y"],
    }


def attending(hidden_axes, extra):
    """Attention under a mask that is spread over `hidden_axes`, plus a constant of the shape `extra`, and a pool."""
    return {
        "inputs": {"x": {"dtype": "float32", "shape": ["b", "t", 8]}, "mask": {"dtype": "int64", "shape": ["b", "t"]}},
        "constants": {"w": normal(8, 8), "extra": normal(*extra)},
        "nodes": [
            node("matmul", "h", a="x", b="w"),
            node("unsqueeze", "heads", {"axes": [1]}, x="h"),
            node("unsqueeze", "seen", {"axes": hidden_axes}, x="mask"),
            node("attention", "attended", q="heads", k="heads", v="heads", mask="seen"),
            node("squeeze", "merged", {"axes": [1]}, x="attended"),
            node("add", "y", a="merged", b="extra"),
            node("cast", "real", {"to": "float32"}, x="mask"),
            node("unsqueeze", "weights", {"axes": [2]}, x="real"),
            node("mul", "masked", a="y", b="weights"),
            node("reduce_sum", "pooled", {"axes": [1], "keepdims": False}, x="masked"),
        ],
        "outputs": ["y", "pooled"],
    }


def fill(api):
    """Returns the calls whose replies must not change."""

    def put(name, graph, activate=True, **options):
        api("PUT", f"/v1/graphs/{name}", {"graph": graph, "options": options, "activate": activate})

    refs = [api("POST", "/v1/tensors", normal(8, 20, dtype=dtype))["ref"] for dtype in ("float32", "float16", "int32")]
    api("POST", "/v1/tensors?temporary=true", normal(3))
    for weight in {"ref": refs[0]}, normal(8, 20), normal(8, 20):
        put("Layer", layer(weight), batch=True)
    put("Layer", layer(normal(8, 20)), activate=False)
    api.activate("Layer", 1)
    api("DELETE", "/v1/graphs/Layer/versions/3")
    put("gone", layer({"ref": refs[0]}))
    api("DELETE", "/v1/graphs/gone")
    padded = {"keys": ([1, 2], [8]), "queries": ([1, 3], [8]), "fixed-length": ([1, 2], [4, 8])}
    for name, form in padded.items():
        put(name, attending(*form), padding_mask="mask")
    rows = {"x": random.normal(size=(2, 8)).round(2).tolist()}
    texts = {"x": random.normal(size=(2, 4, 8)).round(2).tolist(), "mask": [[1, 1, 1, 1], [1, 1, 0, 0]]}
    return [
        *(("GET", path, None) for path in ("/v1/graphs", "/v1/graphs/Layer/versions", "/v1/graphs/Layer")),
        *(("GET", f"/v1/tensors/{ref}", None) for ref in refs),
        *(("POST", "/v1/graphs/Layer/run", {"inputs": rows} | more) for more in ({}, {"version": 2}, {"version": 4})),
        ("POST", "/v1/graphs/Layer/run", {"inputs": rows, "grad": {"of": "y", "wrt": ["w"]}}),
        *(("POST", f"/v1/graphs/{name}/run", {"inputs": texts}) for name in padded),
    ]


CHAT = {"model": "chat", "messages": [{"role": "user", "content": "hello world"}]}
TEXT_CALLS = [
    ("POST", "/v1/embeddings", {"model": "embed", "input": ["the cat sat", "Paris is the capital of France"]}),
    ("POST", "/v1/embeddings", {"model": "org/embed", "input": "the cat", "prompt_name": "query"}),
    ("POST", "/v1/tokenize", {"model": "chat", "input": "hello world"}),
    ("POST", "/v1/chat/completions", CHAT | {"temperature": 0, "max_tokens": 8, "logprobs": True}),
    ("POST", "/v1/completions", {"model": "chat", "prompt": "the cat", "temperature": 0, "max_tokens": 8}),
]


def lasting(reply):
    """Without the fields that differ from call to call."""
    is_generated = "choices" in reply
    return {key: x for key, x in reply.items() if not (is_generated and key in ("id", "created", "timings"))}


def write(checkout, root):
    env = {"PYTHONPATH": ":".join(str(checkout / part) for part in ("engine", "service", "clients/python"))}
    has_text = (checkout / "service/opserve_service/api/text").exists()
    with Hub(root / "hub") as hub:
        env |= hub.env
        if has_text:
            write_bert(hub.root / "embed", width=16, layers=1, prompts={"query": "query: "})
            write_llama(hub.root / "chat", width=32, layers=1, dtype="bfloat16")
        with Server(*["--model", "hf://org/embed"] * has_text, data_dir=root / "store", env=env) as server:
            if has_text:
                push = [sys.executable, "-m", "opserve.cli", "push", "chat", "hf://org/chat", "--url", server.url]
                subprocess.run(push, env=env, check=True)
            api = Api(server)
            calls = [
                [method, path, body, lasting(server.http.request(method, path, json=body).raise_for_status().json())]
                for method, path, body in fill(api) + TEXT_CALLS * has_text
            ]
            files = {"backup.tar": api.export(), "calls.json": json.dumps(calls).encode()}
            assert server.stop() == 0
    kept = [*(root / "store").rglob("*"), *(root / "hub/embed").rglob("*")]
    working = root / "store/reserve"  # 256 KiB of noise
    return files | {str(x.relative_to(root)): x.read_bytes() for x in sorted(kept) if x.is_file() and x != working}


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=checkout, text=True).strip()
    with tempfile.TemporaryDirectory() as root:
        archive = packed(write(checkout, Path(root)))
    Path(__file__).with_name(f"{commit}.tar.xz").write_bytes(lzma.compress(archive))
