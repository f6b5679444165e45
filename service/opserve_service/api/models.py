"""What the routes that call registered graphs share."""

import re
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from opserve.errors import Invalid
from opserve_engine import Call, Engine

from ..http.auth import Role
from ..http.request import Request
from ..scheduler import Binder
from ..service import Service
from ..store import Model
from ..tasks import TextModel
from .token_ids import refuse_negative_ids


def version_in_path(request: Request) -> int | None:
    text = request.params.get("version")
    if text is not None and not re.fullmatch("[0-9]{1,18}", text):
        raise Invalid(f"a version is a whole number, but this is {text[:40]!r}", "version")
    return None if text is None else int(text)


async def find_model(service: Service, request: Request, name: str, version: int | None) -> Model:
    """The store may have to compile it first, which counts as this call's compile time."""
    start = perf_counter()
    try:
        return await service.store.model(name, version, request.context.wait)
    finally:
        request.context.timings.compile += perf_counter() - start


def use_model(request: Request, model: Model, outputs: list[str] | None) -> None:
    request.record.graph, request.record.version = model.name, str(model.version)
    request.input_names = model.signature.inputs
    if outputs and not request.allows(Role.COMPUTE):
        for index, name in enumerate(outputs):
            if name not in model.signature.outputs:
                what = f"{name[:100]!r} is not a declared output; reading it"
                request.require(Role.COMPUTE, what, f"outputs[{index}]")


def graph_binder(graph: Model | dict[str, Any], inputs: Mapping[str, Any], **options: Any) -> Binder:
    def bind(engine: Engine, quick: bool) -> Call:
        source = graph.compiled[engine.device] if isinstance(graph, Model) else graph
        call = engine.bind(source, inputs, quick=quick, **options)
        if isinstance(graph, TextModel):
            refuse_negative_ids(call.feeds)
        return call

    return bind
