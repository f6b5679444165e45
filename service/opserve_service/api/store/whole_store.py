"""The routes under /v1/store: export, import, verify and collect."""

from collections.abc import AsyncIterator

from opserve_engine import validate

from ...http.auth import Role
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...store import upkeep
from ...store.backup import Snapshot
from ...store.restore import restore
from ..codec import decode, encode
from . import schemas
from .body_file import body_file

TAR = "application/x-tar"

routes = Routes[Service]("Store")


@routes.add("GET", "/v1/store/export", Role.ADMIN, raw=[TAR])
async def export_store(service: Service, request: Request) -> Reply:
    """The whole store at one moment, as a tar file. Its last member, export.json, lists any damaged files."""
    store = service.store
    snapshot = await store.off_loop(Snapshot, store.folder, store.tensors)

    async def pieces() -> AsyncIterator[bytes]:
        rest = snapshot.pieces()
        while piece := await store.off_loop(next, rest, b""):
            yield piece

    return Reply(pieces(), TAR, headers=[(b"content-length", b"%d" % snapshot.size)])


@routes.add("POST", "/v1/store/import", Role.ADMIN, reply=schemas.Report, raw=[TAR])
async def import_store(service: Service, request: Request) -> Reply:
    """Add what an exported archive holds and the store lacks, with its version numbers, and mend damaged files."""
    store = service.store
    return await encode(request, await store.off_loop(restore, store.folder, store.tensors, body_file(request)))


@routes.add("POST", "/v1/store/verify", Role.ADMIN, reply=schemas.Report)
async def verify_store(service: Service, request: Request) -> Reply:
    """Check every file against its checksum, packed weights included, and that each version has its tensors."""
    store = service.store
    return await encode(request, await store.off_loop(store.verify))


@routes.add("POST", "/v1/store/collect", Role.ADMIN, body=schemas.Collection, reply=schemas.Collected)
async def collect_store(service: Service, request: Request) -> Reply:
    """Remove the temporary tensors that no version uses, and list those that are too young for that."""
    store, age = service.store, validate(schemas.Collection, await decode(request)).min_age_seconds
    return await encode(request, await store.off_loop(upkeep.collect, store.folder, store.tensors, age))
