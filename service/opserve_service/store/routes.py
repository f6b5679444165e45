"""The routes for tensors, graphs and the store as a whole. All disk work goes to the store's threads."""

import asyncio
import io
import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from opserve import wire
from opserve.errors import Invalid, NotFound
from opserve_engine import Untyped, nearest, validate

from ..request import Reply, Request
from ..routing import Role, Routes
from . import listing, schemas, upkeep
from .backup import Snapshot
from .graph_files import Summary
from .restore import restore

TAR = "application/x-tar"

routes = Routes("Store")


@routes.add(
    "POST",
    "/v1/tensors",
    Role.ADMIN,
    body=schemas.StoredTensor,
    reply=schemas.NewTensor,
    query={"temporary": {"type": "boolean", "default": False}},
    raw=[wire.NPY],
)
async def post_tensor(request: Request) -> Reply:
    """Store a tensor, or an .npy file. A temporary one may be collected once no graph uses it and a day has passed."""
    store, temporary = request.service.store, _is_temporary(request.query)
    is_npy = wire.media_type(request.header("content-type")) == wire.NPY
    sent = await (request.body() if is_npy else request.decode())

    def put() -> str:
        tensor = wire.read_npy(sent) if is_npy else wire.tensor(sent, "")
        if isinstance(tensor, wire.Ref):
            tensor = store.tensors.load(tensor.ref).array
        elif isinstance(tensor, wire.Bare):
            tensor = _typed(tensor.array)
        assert not isinstance(tensor, wire.Spec)
        return store.put_tensor(tensor, temporary)

    return await request.reply({"ref": await store.off_loop(put)})


def _typed(bare: wire.Array) -> wire.Array:
    """With no op to decide, bare numbers are float32, unless that would change a whole one."""
    typed = bare if bare.dtype == bool else Untyped(bare).typed("float32", "the tensor")
    if bare.dtype.kind == "i" and (typed != bare).any():
        raise Invalid('bare numbers are stored as float32, which cannot hold these: give a "dtype" and "data"', "dtype")
    return typed


def _is_temporary(query: dict[str, str]) -> bool:
    for key in query.keys() - {"temporary"}:
        raise Invalid(f"there is no query parameter {key[:40]!r}.{nearest(key, ['temporary'])}", key[:40])
    value = query.get("temporary", "false")
    if value.lower() not in ("true", "1", "false", "0"):
        raise Invalid(f"temporary must be true or false, but is {value[:40]!r}", "temporary")
    return value.lower() in ("true", "1")


@routes.add("POST", "/v1/tensors/missing", Role.COMPUTE, body=schemas.Refs, reply=schemas.Missing)
async def missing_tensors(request: Request) -> Reply:
    """Which of these tensors must be uploaded. A damaged one must; a temporary one that is there gets a new day."""
    store, body = request.service.store, await request.decode()

    def missing() -> list[str]:
        refs = dict.fromkeys(validate(schemas.Refs, body).refs)
        for ref in refs:
            store.tensors.renew(ref)
        return [ref for ref in refs if not store.tensors.is_sound(ref)]

    return await request.reply({"missing": await store.off_loop(missing)})


@routes.add("GET", "/v1/tensors", Role.COMPUTE, reply=schemas.TensorList)
async def list_tensors(request: Request) -> Reply:
    """The stored tensors."""
    store = request.service.store
    return await request.reply({"tensors": await store.off_loop(listing.list_tensors, store.tensors)})


@routes.add("GET", "/v1/tensors/{ref}", Role.COMPUTE, reply=schemas.StoredTensor)
async def get_tensor(request: Request) -> Reply:
    """A stored tensor."""
    store = request.service.store
    array, _ = await store.off_loop(store.tensors.load, request.params["ref"])
    request.reservation.add(array.nbytes)
    return await request.reply(await store.off_loop(array.copy))  # Sending a mapping would read the disk on the loop.


@routes.add("HEAD", "/v1/tensors/{ref}", Role.COMPUTE)
async def has_tensor(request: Request) -> Reply:
    """200 if the tensor is stored and sound, else 404."""
    store, ref = request.service.store, request.params["ref"]
    if not await store.off_loop(store.tensors.is_sound, ref):
        raise NotFound(f"there is no tensor {ref}")
    return Reply([], wire.JSON)


@routes.add("DELETE", "/v1/tensors/{ref}", Role.ADMIN, reply=schemas.Deleted)
async def delete_tensor(request: Request) -> Reply:
    """Delete a tensor that no version of a graph uses."""
    store, ref = request.service.store, request.params["ref"]
    await store.off_loop(upkeep.delete_tensor, store.folder, store.tensors, ref)
    return await request.reply({"deleted": ref})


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
    request.graph, request.version = version.name, str(version.version)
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
    media = wire.reply_type(request.header("accept"), wire.media_type(request.header("content-type")))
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


@routes.add("GET", "/v1/store/export", Role.ADMIN, raw=[TAR])
async def export_store(request: Request) -> Reply:
    """The whole store at one moment, as a tar file. Its last member, export.json, lists any damaged files."""
    store = request.service.store
    snapshot = await store.off_loop(Snapshot, store.folder, store.tensors)

    async def pieces() -> AsyncIterator[bytes]:
        rest = snapshot.pieces()
        while piece := await store.off_loop(next, rest, b""):
            yield piece

    return Reply(pieces(), TAR, headers=[(b"content-length", b"%d" % snapshot.size)])


@routes.add("POST", "/v1/store/import", Role.ADMIN, reply=schemas.Report, raw=[TAR])
async def import_store(request: Request) -> Reply:
    """Add what an exported archive holds and the store lacks, with its version numbers, and mend damaged files."""
    store = request.service.store
    body = io.BufferedReader(_Body(request), 1 << 20)
    return await request.reply(await store.off_loop(restore, store.folder, store.tensors, body))


class _Body(io.RawIOBase):
    """A request's body as a file, for a thread to read."""

    def __init__(self, request: Request) -> None:
        self._chunks, self._loop = request.stream(), asyncio.get_running_loop()
        self._patience = 2 * request.service.settings.stall_seconds  # Only a loop that has stopped takes this long.
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    async def _next(self) -> bytes:
        async for chunk in self._chunks:
            if chunk:
                return chunk
        return b""

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(asyncio.run_coroutine_threadsafe(self._next(), self._loop).result(self._patience))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


@routes.add("POST", "/v1/store/verify", Role.ADMIN, reply=schemas.Report)
async def verify_store(request: Request) -> Reply:
    """Check every file against its checksum, and that each version has its tensors."""
    store = request.service.store
    return await request.reply(await store.off_loop(upkeep.verify, store.folder, store.tensors))


@routes.add("POST", "/v1/store/collect", Role.ADMIN, body=schemas.Collection, reply=schemas.Collected)
async def collect_store(request: Request) -> Reply:
    """Remove the temporary tensors that no version uses."""
    store, age = request.service.store, validate(schemas.Collection, await request.decode()).min_age_seconds
    return await request.reply(await store.off_loop(upkeep.collect, store.folder, store.tensors, age))
