"""A feature at one size, and each way to call it."""

import asyncio
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np
import orjson

import opserve

from .harness import Arrays, Way, cleanup
from .servers import KEY


@dataclass(frozen=True)
class Feature(ABC):
    """Its ways give comparable numbers. One that it cannot be called in is None."""

    title: str
    size: int
    expected: Any = field(default=None, kw_only=True)
    """PyTorch's results."""
    target = None

    @property
    def name(self) -> str:
        return self.title.format(f"{self.size:,}")

    def flops(self) -> None:
        return None

    def error(self, inputs: Arrays, results: Any) -> float:
        pairs = [(np.ravel(found), np.ravel(wanted)) for found, wanted in zip(results, self.expected, strict=True)]
        if any(found.shape != wanted.shape for found, wanted in pairs):
            return np.inf
        errors = (np.abs(found - wanted).max(initial=0) / np.abs(wanted).max(initial=1) for found, wanted in pairs)
        return float(np.max([*errors])) / 1e-3

    @abstractmethod
    def inputs(self) -> Arrays: ...

    @abstractmethod
    def register(self, client: opserve.Client) -> None:
        """As "feature", which the ways that need a server call."""

    @abstractmethod
    def sdk_call(self, client: Any, inputs: Arrays) -> Any:
        """What either kind of client returns."""

    @abstractmethod
    def from_sdk(self, returned: Any) -> list[Any]: ...

    def sdk(self, inputs: Arrays, caller: "Caller") -> Way:
        return lambda: self.from_sdk(self.sdk_call(caller.client, inputs))

    def async_sdk(self, inputs: Arrays, caller: "Caller") -> Way:
        return lambda: self.from_sdk(caller.loop.run_until_complete(self.sdk_call(caller.async_client, inputs)))

    @abstractmethod
    def json(self, inputs: Arrays, caller: "Caller") -> Way: ...

    @abstractmethod
    def pytorch(self, inputs: Arrays, caller: "Caller") -> Way: ...

    def _no_way(self, inputs: Arrays, caller: "Caller") -> Way | None:
        return None

    in_process = v2 = openai = command = onnx_runtime = openvino = _no_way


@dataclass(frozen=True)
class Caller:
    """One process's clients of the server."""

    url: str
    threads: int

    @cached_property
    def client(self) -> opserve.Client:
        return cleanup.enter_context(opserve.Client(self.url, api_key=KEY))

    @cached_property
    def async_client(self) -> opserve.AsyncClient:
        return opserve.AsyncClient(self.url, api_key=KEY)

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        return cleanup.enter_context(asyncio.Runner()).get_loop()

    @cached_property
    def openai(self) -> Any:
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    @cached_property
    def engine(self) -> Any:
        from opserve_engine import Engine

        return Engine(threads=self.threads)

    @cached_property
    def torch(self) -> Any:
        import torch

        torch.set_num_threads(self.threads)
        return torch

    @cached_property
    def folder(self) -> Path:
        return Path(cleanup.enter_context(TemporaryDirectory()))

    @cached_property
    def _http(self) -> httpx.Client:
        return httpx.Client(base_url=self.url, headers={"authorization": f"Bearer {KEY}"}, timeout=600, trust_env=False)

    def post(self, route: str, document: Any) -> Any:
        body = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
        return orjson.loads(self._http.post(route, content=body).raise_for_status().content)

    @cached_property
    def infer(self) -> Callable[[Arrays], dict[str, Any]]:
        """Calls /v2 through Triton's client, with binary tensors."""
        from tritonclient import http, utils

        client = cleanup.enter_context(http.InferenceServerClient(self.url.removeprefix("http://")))

        def infer(inputs: Arrays) -> dict[str, Any]:
            tensors = [
                http.InferInput(name, x.shape, utils.np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
                for name, x in inputs.items()
            ]
            reply = client.infer("feature", tensors, headers={"authorization": f"Bearer {KEY}"})
            return {output["name"]: reply.as_numpy(output["name"]) for output in reply.get_response()["outputs"]}

        return infer

    def command(self, *arguments: object) -> str:
        """Starts `opserve`, whose imports are most of its time."""
        words = [sys.executable, "-m", "opserve.cli", *map(str, arguments), "--url", self.url, "--api-key", KEY]
        return subprocess.check_output(words, text=True, stdin=subprocess.DEVNULL)


caller_of = cache(Caller)
