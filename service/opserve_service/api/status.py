"""The routes that report on the server itself."""

import asyncio

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from opserve import __version__
from opserve.errors import Unavailable

from ..auth import Role
from ..replies import Reply, json_reply
from ..request import Request
from ..routing import Routes
from .schemas import Info, Live, Ready

routes = Routes("Server")

_LIMITS = ("max_", "memory_budget", "flops_budget", "stall_", "store_quota")


@routes.add("GET", "/v1/info", Role.INFER, reply=Info)
async def info(request: Request) -> Reply:
    """The server's version, devices, instruction set, threads and limits."""
    settings = request.service.settings
    engines = [worker.engine for worker in request.service.workers]
    cpu = next((engine for engine in engines if engine.device == "cpu"), engines[0])
    limits = {name: value for name, value in settings.model_dump().items() if name.startswith(_LIMITS)}
    return await request.reply(
        {
            "version": __version__,
            "devices": [engine.device for engine in engines],
            "isa": cpu.isa,
            "threads": cpu.threads,
            "processes": settings.processes,
            "limits": limits | {"max_memory_bytes": cpu.limits.memory_bytes, "max_flops": float(cpu.limits.flops)},
        }
    )


@routes.add("GET", "/health/live", Role.ANYONE, reply=Live)
async def live(request: Request) -> Reply:
    """Succeeds while the process can answer at all."""
    return json_reply({"live": True})


@routes.add("GET", "/health/ready", Role.ANYONE, reply=Ready)
async def ready(request: Request) -> Reply:
    """Succeeds once every worker is up and the current graphs are compiled, until a drain begins."""
    if not request.service.ready:
        state = request.service.state
        raise Unavailable(f"the server is not ready: {'another process is not' if state == 'ready' else state}")
    return json_reply({"ready": True})


@routes.add("GET", "/metrics", Role.METRICS, raw=["text/plain"])
async def metrics(request: Request) -> Reply:
    """Prometheus metrics, added up over all processes."""
    request.service.sample()
    return Reply([await asyncio.to_thread(request.service.metrics.table.exposition)], CONTENT_TYPE_PLAIN_0_0_4)
