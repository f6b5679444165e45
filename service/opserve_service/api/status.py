"""The routes that report on the server itself."""

import asyncio

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from opserve import __version__
from opserve.errors import Unavailable

from ..http.auth import Role
from ..http.replies import Reply, json_reply
from ..http.request import Request
from ..http.routing import Routes
from ..service import Service
from .codec import encode
from .schemas import Info, Live, Ready

routes = Routes[Service]("Server")

_LIMITS = ("max_", "kv_cache", "memory_budget", "weight_budget", "flops_budget", "stall_", "stuck_", "store_quota")


@routes.add("GET", "/v1/info", Role.INFER, reply=Info)
async def info(service: Service, request: Request) -> Reply:
    """The server's version, devices, instruction set, threads and limits."""
    settings = service.settings
    engines = service.engines
    cpu = next((engine for engine in engines if engine.device == "cpu"), engines[0])
    limits = {name: value for name, value in settings.model_dump().items() if value and name.startswith(_LIMITS)}
    limits |= {
        "max_memory_bytes": cpu.limits.memory_bytes,
        "kv_cache_bytes": settings.process_kv_cache * settings.processes,
        "max_flops": float(cpu.limits.flops),
        "weight_budget_bytes": cpu.limits.weight_bytes,
    }
    return await encode(
        request,
        {
            "version": __version__,
            "devices": [engine.device for engine in engines],
            "isa": cpu.isa,
            "threads": cpu.threads,
            "processes": settings.processes,
            "limits": limits,
        },
    )


@routes.add("GET", "/health/live", Role.ANYONE, reply=Live)
async def live(service: Service, request: Request) -> Reply:
    """Succeeds unless the process has failed for good, and must be replaced."""
    if service.state == "failed":
        raise Unavailable("the process has failed")
    return json_reply({"live": True})


@routes.add("GET", "/health/ready", Role.ANYONE, reply=Ready)
async def ready(service: Service, request: Request) -> Reply:
    """Succeeds once every worker is up and the current graphs are compiled, until a drain begins."""
    if not service.ready:
        state = service.state
        raise Unavailable(f"the server is not ready: {'another process is not' if state == 'ready' else state}")
    return json_reply({"ready": True})


@routes.add("GET", "/metrics", Role.METRICS, raw=["text/plain"])
async def metrics(service: Service, request: Request) -> Reply:
    """Prometheus metrics, added up over all processes."""
    service.sample()
    return Reply(await asyncio.to_thread(service.metrics.table.exposition), CONTENT_TYPE_PLAIN_0_0_4)
