"""A remote graph as a differentiable PyTorch function. Only this module needs PyTorch."""
# mypy: disable-error-code="import-not-found,misc,no-untyped-call"

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from . import wire
from ._client import AnyGraph, Client
from ._graph import Graph
from ._remote_graph import RemoteGraph

__all__ = ["function"]


def _to_torch(array: wire.Array) -> torch.Tensor:
    if array.dtype == wire.DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@dataclass(frozen=True)
class _Call:
    client: Client
    graph: AnyGraph
    inputs: frozenset[str]
    outputs: list[str]
    names: Sequence[str] = ()

    def arguments(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        given = dict(zip(self.names, tensors, strict=True))
        inputs = {name: given.pop(name) for name in self.names if name in self.inputs}
        return {"graph": self.graph, "inputs": inputs, "constants": given or None}


class _Remote(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = call.client.run(**call.arguments(tensors), outputs=call.outputs)
        context.call = call
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        return tuple(_to_torch(result[name]).to(tensors[0].device if tensors else "cpu") for name in call.outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, tensors = context.call, context.saved_tensors
        needed = zip(call.names, tensors, context.needs_input_grad[1:], strict=True)
        devices = {name: tensor.device for name, tensor, needs in needed if needs}
        totals: dict[str, torch.Tensor] = {}
        for output, seed in zip(call.outputs, seeds, strict=True):
            if seed is not None:
                grads = call.client.grad(**call.arguments(tensors), of=output, wrt=list(devices), seed=seed, outputs=[])
                for name, device in devices.items():
                    totals[name] = _to_torch(grads[name]).to(device) + totals.get(name, 0)
        return None, *map(totals.get, call.names)


def function(client: Client, graph: AnyGraph, outputs: Sequence[str] | None = None) -> Callable[..., Any]:
    """A function of the graph's inputs and named constants, by keyword, that gives a tensor for each output.

    Both passes run on the server. A registered graph is pinned to one version, so that the two agree.
    """
    if isinstance(graph, str | RemoteGraph):
        handle = client.graph(graph) if isinstance(graph, str) else client.graph(graph.name, graph.version)
        declared = handle.info()
        graph = client.graph(handle.name, declared["version"])
    else:
        declared = graph.to_dict() if isinstance(graph, Graph) else dict(graph)
    names = [outputs] if isinstance(outputs, str) else list(outputs or declared["outputs"])
    call = _Call(client, graph, frozenset(declared.get("inputs", ())), names)

    def apply(**tensors: torch.Tensor) -> Any:
        results = _Remote.apply(replace(call, names=list(tensors)), *map(torch.as_tensor, tensors.values()))
        return results[0] if len(results) == 1 else results

    return apply
