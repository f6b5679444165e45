"""The routes that register, release, list and delete graphs."""

import re
from functools import partial

from opserve import wire
from opserve.errors import Invalid
from opserve_engine import validate

from ...auth import Role
from ...replies import Reply
from ...request import Request
from ...routing import Routes
from .. import listing, schemas
from ..graph_files import Summary

routes = Routes("Store")


@routes.add("PUT", "/v1/graphs/{name}", Role.ADMIN, body=schemas.Registration, reply=schemas.Registered)
async def put_graph(request: Request) -> Reply:
    """Register a graph as a new version. One that equals the newest makes none, so the call can be retried."""
    store, body = request.service.store, await request.decode()

    def put() -> Summary:
        sent = validate(schemas.Registration, body)
        options = validate(schemas.Options, {} if sent.options is None else sent.options, "options")
        return store.put_graph(request.params["name"], sent.graph, options, sent.activate)

    return await _registered(request, await store.off_loop(put))


@routes.add("PUT", "/v1/graphs/{name}/current", Role.ADMIN, body=schemas.Release, reply=schemas.Registered)
async def release(request: Request) -> Reply:
    """Release a version, or roll back to one. Calls in flight finish on the version that they started with."""
    number = validate(schemas.Release, await request.decode()).version
    return await _registered(request, await request.service.store.release(request.params["name"], number))


async def _registered(request: Request, version: Summary) -> Reply:
    request.record.graph, request.record.version = version.name, str(version.version)
    return await request.reply({key: getattr(version, key) for key in schemas.Registered.model_fields})


@routes.add("GET", "/v1/graphs", Role.INFER, reply=schemas.GraphList)
async def list_graphs(request: Request) -> Reply:
    """The registered graphs."""
    store = request.service.store
    return await request.reply({"graphs": await store.off_loop(listing.list_graphs, store.folder)})


@routes.add("GET", "/v1/graphs/{name}/versions", Role.INFER, reply=schemas.VersionList)
async def list_versions(request: Request) -> Reply:
    """A graph's versions."""
    store = request.service.store
    return await request.reply(await store.off_loop(listing.list_versions, store.graph(request.params["name"])))


@routes.add("GET", "/v1/graphs/{name}/versions/{version}", Role.INFER, reply=schemas.GraphVersion)
@routes.add("GET", "/v1/graphs/{name}", Role.INFER, reply=schemas.GraphVersion)
async def get_graph(request: Request) -> Reply:
    """A version of a graph, by default the current one."""
    store = request.service.store
    graph, asked = store.graph(request.params["name"]), version_in_path(request)
    read = partial(listing.read_version, graph, asked, store.tensors, with_graph=request.allows(Role.COMPUTE))
    media = request.reply_media
    return Reply(await store.off_loop(lambda: wire.encode(read(), media)), media)


@routes.add("DELETE", "/v1/graphs/{name}/versions/{version}", Role.ADMIN, reply=schemas.Deleted)
@routes.add("DELETE", "/v1/graphs/{name}", Role.ADMIN, reply=schemas.Deleted)
async def delete_graph(request: Request) -> Reply:
    """Delete a version that is not current, or with no version the whole graph. Numbers are never given again."""
    store, name, number = request.service.store, request.params["name"], version_in_path(request)
    await store.off_loop(store.delete_graph, name, number)
    return await request.reply({"deleted": number or name})


def version_in_path(request: Request) -> int | None:
    text = request.params.get("version")
    if text is not None and not re.fullmatch("[0-9]{1,18}", text):
        raise Invalid(f"a version is a whole number, but this is {text[:40]!r}", "version")
    return None if text is None else int(text)
