"""The app as a Ray Serve deployment. Ray places, routes, scales and replaces replicas, which share only the store."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from typing import Any

import ray
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from pydantic import ByteSize
from ray import serve
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opserve.errors import Forbidden
from opserve_engine import usable_cpus

from .app import App
from .hosting.ray_settings import ClusterSettings
from .http.auth import Keys
from .http.hosted import HostedExchange
from .http.replies import error_reply, send_reply
from .service import Service
from .settings import is_loopback
from .telemetry.metrics import MetricTable, exposition_of

__all__ = ["build"]

_NAME = "opserve"
_DEFAULT_THREADS = 4
_SCRAPE_SECONDS = 3


def _this_replica() -> str:
    return str(serve.get_replica_context().replica_id.unique_id)


class _FleetMetrics(Collector):
    """Every replica's metrics. A scrape reaches any one of them, so its own counters alone would jump about."""

    def __init__(self) -> None:
        context = serve.get_replica_context()
        self._replicas = serve.get_deployment_handle(context.deployment, context.app_name)

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for report in self._replicas.broadcast("metrics").results(timeout_s=_SCRAPE_SECONDS, return_exceptions=True):
            if isinstance(report, BaseException):  # dead, or too slow
                continue
            for metric in report:
                if merged.setdefault(metric.name, metric) is not metric:
                    merged[metric.name].samples += metric.samples
        yield from merged.values()


class _Table(MetricTable):
    def __init__(self) -> None:
        super().__init__(1)
        self._fleet = _FleetMetrics()

    def exposition(self) -> list[bytes]:
        return exposition_of(self._fleet)


class _BehindProxy:
    """Makes up for what Ray's proxy does differently from `opserve serve`."""

    def __init__(self, service: Service) -> None:
        self._app = App(service)
        # A Serve config may bind the proxy to any address without our settings knowing.
        self._local_only = not (service.settings.has_keys or service.settings.no_auth)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_id(message: Message) -> None:  # the proxy adds its own, which is the same
            if message["type"] == "http.response.start":
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        if scope["type"] == "http" and self._local_only and not is_loopback(scope["client"][0]):
            refusal = Forbidden("a server with no key answers only on loopback; set api_key, key_file or no_auth")
            await send_reply(error_reply(refusal), b"", HostedExchange(scope, receive, send), gone=lambda: False)
        else:
            await self._app(scope, receive, send_without_id)


@serve.ingress()
class _Replica:
    def __init__(self, given: dict[str, Any]) -> None:
        settings = ClusterSettings(**given)
        if "memory_budget_bytes" not in settings.model_fields_set:  # the node's, shared out as its CPUs are
            share = min(1, settings.threads_of(0) / usable_cpus())
            settings.memory_budget_bytes = ByteSize(settings.memory_budget_bytes * share)
        self._service = Service(settings, _Table())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _BehindProxy(self._service)

    async def check_health(self) -> None:
        """Ray routes nothing to a replica until this has passed once, and replaces one for which it fails."""
        while self._service.state == "starting":
            await asyncio.sleep(0.05)
        if self._service.state == "failed":
            raise RuntimeError("the replica's device has failed, or its work is stuck")

    async def metrics(self) -> list[Metric]:
        self._service.sample()
        metrics = await asyncio.to_thread(list, self._service.metrics.table.collect())
        replica = {"replica": _this_replica()}
        for metric in metrics:
            metric.samples = [sample._replace(labels=sample.labels | replica) for sample in metric.samples]
        return metrics


def _application(settings: ClusterSettings) -> Any:
    Keys(settings)  # a fault in the key file is reported here, and not by each replica
    threads = settings.threads or min(_DEFAULT_THREADS, usable_cpus())
    deployment = serve.deployment(
        _Replica,
        name=_NAME,
        # Ray shows a replica only the GPUs that it was given, numbered from 0.
        ray_actor_options={"num_cpus": threads, "num_gpus": sum(device != "cpu" for device in settings.devices)},
        autoscaling_config={
            "min_replicas": settings.min_replicas,
            "max_replicas": settings.max_replicas or settings.min_replicas,
            "target_ongoing_requests": settings.target_requests,
        },
        # Past the replica's own limit, so that an overload gets its 429 rather than a wait in the proxy.
        max_ongoing_requests=2 * settings.max_requests,
        max_queued_requests=settings.max_requests,
        health_check_period_s=2,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config={"enable_access_log": False},  # the app has its own
    )
    # Only what was set travels, so the other defaults are those of the replica's own machine.
    return deployment.bind(settings.model_dump(exclude_unset=True) | {"threads": threads})


def build(args: dict[str, Any]) -> Any:
    """The application, for `serve run` or a Serve config. Its arguments are settings, and win over the variables."""
    return _application(ClusterSettings(**args))


def run(settings: ClusterSettings) -> None:
    """Serve on the cluster that Ray finds, or else on a new local one, until a signal comes. Then drain."""
    application = _application(settings)
    ray.init(include_dashboard=False)
    proxy = {"host": settings.host, "port": settings.port, "keep_alive_timeout_s": int(settings.keep_alive_seconds)}
    if settings.tls_cert:
        proxy |= {"ssl_certfile": str(settings.tls_cert), "ssl_keyfile": str(settings.tls_key or settings.tls_cert)}
    serve.start(proxy_location="EveryNode", http_options=proxy)
    stop = threading.Event()
    try:
        serve.run(application, name=_NAME)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        stop.wait()
    finally:
        serve.delete(_NAME)
