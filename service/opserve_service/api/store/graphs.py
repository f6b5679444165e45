"""The routes that register, release, list and delete graphs."""

from functools import partial
from typing import Any

from opserve import wire
from opserve_engine import validate

from ...http.auth import Role
from ...http.events import EventStream
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...scheduler import NO_DEADLINE
from ...service import Service
from ...store import Options, listing
from ...store.drafts import draft_of
from ...store.graph_files import Summary
from ..codec import decode, encode, formats
from ..models import version_in_path
from . import schemas
from .flags import FLAG, query_flag
from .progress import reply_with_progress

routes = Routes[Service]("Store")


@routes.add(
    "PUT",
    "/v1/graphs/{name}",
    Role.ADMIN,
    body=schemas.Registration,
    reply=schemas.Registered,
    query={"progress": FLAG},
    streams=True,
)
async def put_graph(service: Service, request: Request) -> Reply | EventStream:
    """Register a graph as a new version. One that equals the newest makes none, so the call can be retried.

    With `progress`, a reply that takes over a second is server-sent events: `{"progress": {stage, part, parts}}` every
    second, and at last the usual reply or an error.
    """
    store, shows_progress, body = service.store, query_flag(request, "progress"), await decode(request)

    def put() -> dict[str, Any]:
        sent = validate(schemas.Registration, body, fields=schemas.Draft.model_fields)
        options = validate(Options, {} if sent.options is None else sent.options, "options")
        draft = draft_of(sent.draft.graph, sent.draft.name) if sent.draft else None
        return _registered(
            request, store.put_graph(request.params["name"], sent.graph, options, sent.activate, sent.force, draft)
        )

    request.context.timeout = NO_DEADLINE  # --max-seconds is for calls, and a large model may take longer
    if shows_progress:
        return await reply_with_progress(request, put, store.threads)
    return await encode(request, await request.context.offload(put, threads=store.threads))


@routes.add("PUT", "/v1/graphs/{name}/current", Role.ADMIN, body=schemas.Release, reply=schemas.Registered)
async def release(service: Service, request: Request) -> Reply:
    """Release a version, or roll back to one. Calls in flight finish on the version that they started with."""
    sent = validate(schemas.Release, await decode(request))
    version = await service.store.release(request.params["name"], sent.version, sent.force)
    return await encode(request, _registered(request, version))


def _registered(request: Request, version: Summary) -> dict[str, Any]:
    request.record.graph, request.record.version = version.name, str(version.version)
    return {key: getattr(version, key) for key in schemas.Registered.model_fields}


@routes.add("GET", "/v1/graphs", Role.INFER, reply=schemas.GraphList)
async def list_graphs(service: Service, request: Request) -> Reply:
    """The registered graphs, with the precision, disk and memory of each current version."""
    store = service.store
    return await encode(request, {"graphs": await store.off_loop(store.list_graphs)})


@routes.add("GET", "/v1/graphs/{name}/versions", Role.INFER, reply=schemas.VersionList)
async def list_versions(service: Service, request: Request) -> Reply:
    """A graph's versions."""
    store = service.store
    return await encode(request, await store.off_loop(listing.list_versions, store.graph(request.params["name"])))


@routes.add("GET", "/v1/graphs/{name}/versions/{version}", Role.INFER, reply=schemas.GraphVersion)
@routes.add("GET", "/v1/graphs/{name}", Role.INFER, reply=schemas.GraphVersion)
async def get_graph(service: Service, request: Request) -> Reply:
    """A version of a graph, by default the current one."""
    store = service.store
    graph, asked = store.graph(request.params["name"]), version_in_path(request)
    read = partial(listing.read_version, graph, asked, store.tensors, with_graph=request.allows(Role.COMPUTE))
    media = formats(request)[1]
    return Reply(await store.off_loop(lambda: wire.encode(read(), media)), media)


@routes.add("DELETE", "/v1/graphs/{name}/versions/{version}", Role.ADMIN, reply=schemas.Deleted)
@routes.add("DELETE", "/v1/graphs/{name}", Role.ADMIN, reply=schemas.Deleted)
async def delete_graph(service: Service, request: Request) -> Reply:
    """Delete a version that is not current, or with no version the whole graph. Numbers are never given again."""
    store, name, number = service.store, request.params["name"], version_in_path(request)
    await store.off_loop(store.delete_graph, name, number)
    return await encode(request, {"deleted": number or name})
