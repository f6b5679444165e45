"""Every feature through every interface, beside the engine in process and the fastest peer in process."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

import opserve

from . import tensor_features, text_features
from .feature import Feature, caller_of
from .harness import Arrays, Way, compare
from .report import figure
from .servers import KEY, opserve_server

FEATURES = [*tensor_features.FEATURES, *text_features.FEATURES]
# Each is a method of a feature.
OURS = {
    "In process": "in_process",
    "SDK": "sdk",
    "Async SDK": "async_sdk",
    "JSON": "json",
    "/v2": "v2",
    "OpenAI's client": "openai",
    "Command line": "command",
}
PEERS = {"PyTorch": "pytorch", "ONNX Runtime": "onnx_runtime", "OpenVINO": "openvino"}
COLUMNS = ["Feature", *OURS, "Fastest peer", "Ratio in process", "Ratio of the SDK"]


def _ways(method: str, url: str, feature: Feature, inputs: Arrays, threads: int) -> Sequence[Way]:
    way = getattr(feature, method)(inputs, caller_of(url, threads))
    return [way] if way else []


def through_each(features: Sequence[Feature], threads: int, rounds: int) -> Iterator[list[str]]:
    # Random weights repeat themselves, so speculation would guess nearly every token.
    running = opserve_server(threads, "--max-draft-tokens", "0")
    with running as server, opserve.Client(server.url, api_key=KEY) as client:

        def registered() -> Iterator[Feature]:
            for feature in features:
                feature.register(client)
                expected = feature.pytorch(feature.inputs(), caller_of(server.url, threads))()
                yield replace(feature, expected=list(map(np.asarray, expected)))
                client.graph("feature").delete()
                for tensor in client.tensors():
                    client.delete_tensor(tensor["ref"])

        libraries = {name: partial(_ways, method, server.url) for name, method in (OURS | PEERS).items()}
        for row in compare(registered(), libraries, threads, rounds, ceiling=float):
            times = {name: figure(1000 * seconds) for name, seconds in row.seconds.items()}
            peer = min(PEERS.keys() & times, key=row.seconds.__getitem__)
            ratios = (f"{row.seconds[peer] / row.seconds[x]:.2f}×" if x in times else "" for x in ("In process", "SDK"))
            yield [row.name, *(times.get(name, "") for name in OURS), f"{times[peer]}, {peer}", *ratios]
