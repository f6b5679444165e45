"""A registered graph in the protocol's words."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...settings import Settings
from ...store import Model
from .protocol import DATATYPES

PLATFORM = "opserve"


def _signatures(model: Model) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    return model.signature.inputs, model.signature.outputs


def _sizes(shape: Sequence[int | str] | None) -> list[int]:
    return [-1] if shape is None else [size if isinstance(size, int) else -1 for size in shape]


def _tensors(signatures: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A named size is -1. The protocol cannot say that a rank or dtype is unknown before the run, as a few are."""
    return [
        {
            "name": name,
            "datatype": DATATYPES.get(signature["dtype"], "INVALID"),
            "shape": _sizes(signature["shape"]),
        }
        for name, signature in signatures.items()
    ]


def metadata(model: Model, versions: tuple[int, ...]) -> dict[str, Any]:
    inputs, outputs = map(_tensors, _signatures(model))
    names = list(map(str, versions))
    return {"name": model.name, "versions": names, "platform": PLATFORM, "inputs": inputs, "outputs": outputs}


def config(model: Model, settings: Settings) -> dict[str, Any]:
    """Triton's model configuration, in which a model that batches leaves axis 0 out of its `dims`."""

    def entry(tensor: dict[str, Any]) -> dict[str, Any]:
        dims = tensor["shape"][1:] if model.options.batch else tensor["shape"]
        return {"name": tensor["name"], "data_type": f"TYPE_{tensor['datatype']}", "dims": dims}

    inputs, outputs = (list(map(entry, _tensors(signatures))) for signatures in _signatures(model))
    return {
        "name": model.name,
        "platform": PLATFORM,
        "backend": PLATFORM,
        "max_batch_size": settings.max_batch_rows if model.options.batch else 0,
        "input": inputs,
        "output": outputs,
    } | ({"dynamic_batching": {}} if model.options.batch else {})


def index_entries(graphs: list[dict[str, Any]], only_ready: bool) -> list[dict[str, Any]]:
    """The repository index: an entry for each version."""
    entries = [
        {"name": graph["name"]}
        | ({"version": str(version["version"])} if "version" in version else {})
        | ({"state": "UNAVAILABLE", "reason": version["error"]} if "error" in version else {"state": "READY"})
        for graph in graphs
        for version in graph["versions"]
    ]
    return [entry for entry in entries if entry["state"] == "READY" or not only_ready]
