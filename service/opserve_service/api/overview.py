"""The page at /, and what it shows: the models that the server holds, and how busy they are."""

from collections import Counter, defaultdict
from typing import Any

from pydantic import BaseModel, Field

from opserve import __version__
from opserve.text import Task

from ..http.auth import Role
from ..http.replies import Reply
from ..http.request import Request
from ..http.routing import Routes
from ..service import Service
from ..telemetry.metrics import FAMILIES
from .codec import encode
from .pages import page

routes = Routes[Service]("Server")


class ModelLoad(BaseModel):
    """Counted since the server started, as each request ends."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


class ServerLoad(BaseModel):
    """The gauges of these names in /metrics."""

    requests_in_flight: int
    sequences_running: int
    sequences_waiting: int
    kv_cache_used_bytes: int
    kv_cache_budget_bytes: int
    memory_resident_bytes: int


class HeldModel(BaseModel):
    name: str
    version: int
    task: Task | None = Field(description="Null for a graph of tensors.")
    inputs: dict[str, Any]
    precision: str | None = None
    disk_bytes: int | None = None
    memory_bytes: int | None = Field(None, description="Null until it is loaded.")
    load: ModelLoad | None


class Overview(BaseModel):
    version: str
    devices: list[str]
    models: list[HeldModel]
    load: ServerLoad | None


@routes.add("GET", "/", Role.ANYONE, raw=["text/html"])
async def home_page(service: Service, request: Request) -> Reply:
    """A page to see the models and their load, and to try them. It asks for a key if the server needs one."""
    return page("home")


@routes.add("GET", "/v1/overview", Role.INFER, reply=Overview)
async def overview(service: Service, request: Request) -> Reply:
    """Each model's current version. Graphs of tensors need the role `compute`, and a `load` the role `metrics`."""
    service.sample()
    summary = await request.context.wait(service.store.look_up(_summarise, service, request))
    return await encode(request, summary.model_dump())


def _summarise(service: Service, request: Request) -> Overview:
    totals = service.metrics.table.totals() if request.allows(Role.METRICS) else None
    loads = _by_graph(totals) if totals else None
    models = [
        HeldModel(
            **entry,
            task=entry["text"]["task"] if "text" in entry else None,
            load=None if loads is None else ModelLoad(**loads[entry["name"]]),
        )
        for entry in service.store.list_graphs()
        if "inputs" in entry and ("text" in entry or request.allows(Role.COMPUTE))
    ]
    load = ServerLoad(**{name: int(totals[name][()][0]) for name in ServerLoad.model_fields}) if totals else None
    return Overview(version=__version__, devices=service.settings.devices, models=models, load=load)


def _by_graph(totals: dict[str, dict[tuple[str, ...], Any]]) -> dict[str, Counter[str]]:
    loads = defaultdict[str, Counter[str]](Counter)
    for name in ModelLoad.model_fields:
        graph = FAMILIES[f"{name}_total"].labels.index("graph")
        for labels, cells in totals[f"{name}_total"].items():
            loads[labels[graph]][name] += int(cells[0])
    return loads
