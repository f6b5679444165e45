"""The routes under /v1/tensors."""

from typing import Any

from opserve import wire
from opserve.errors import Invalid, NotFound
from opserve_engine import Untyped, validate

from ...http.auth import Role
from ...http.body import check_size
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...scheduler import NO_DEADLINE
from ...service import Service
from ...store import Store, listing, upkeep
from ..codec import DECODING_FACTOR, decode, encode, formats
from . import schemas
from .body_file import body_file
from .flags import FLAG, query_flag

_EXACT_IN_FLOAT32 = 1 << 24  # Every whole number below this is.
_MOST_IN_MEMORY = 256 << 20  # A larger body, such as a table of embeddings, waits on the disk.

routes = Routes[Service]("Store")


@routes.add(
    "POST",
    "/v1/tensors",
    Role.ADMIN,
    body=schemas.TensorData,
    reply=schemas.NewTensor,
    query={"temporary": FLAG},
    raw=[wire.NPY],
)
async def post_tensor(service: Service, request: Request) -> Reply:
    """Store a tensor, or an .npy file. A temporary one may be collected once no graph uses it and a day has passed."""
    store, temporary = service.store, query_flag(request, "temporary")
    is_npy = formats(request)[0] == wire.NPY
    sent = await _sent_tensor(store, request)

    def put() -> str:
        tensor = wire.read_npy(sent) if is_npy else wire.tensor(sent, "")
        if isinstance(tensor, wire.Ref):
            tensor = store.tensors.load(tensor.ref).array
        elif isinstance(tensor, wire.Bare):
            tensor = _typed(tensor.array)
        assert not isinstance(tensor, wire.Spec)
        return store.put_tensor(tensor, temporary)

    return await encode(request, {"ref": await store.off_loop(put)})


async def _sent_tensor(store: Store, request: Request) -> Any:
    """The bytes of an .npy file, or else plain data."""
    media, settings, context = formats(request)[0], request.settings, request.context
    size = request.stated_size
    is_large = size > min(_MOST_IN_MEMORY, settings.process_memory // 4)
    if not is_large or media == wire.JSON or request.header("content-encoding"):
        return await (request.body() if media == wire.NPY else decode(request))
    check_size(size, settings)
    context.reservation.admit(0)
    body = (await store.off_loop(store.spool, body_file(request))).data
    if media == wire.NPY:
        return body
    if (document := await store.off_loop(wire.decode_light, body, media, settings.max_nesting)) is not None:
        return document
    context.reserve(DECODING_FACTOR * size)
    return await context.offload(wire.decode, body, media, settings.max_nesting)


def _typed(bare: wire.Array) -> wire.Array:
    """With no op to decide, bare numbers are float32, unless that would change a whole one."""
    typed = bare if bare.dtype == bool else Untyped(bare).typed("float32", "the tensor")
    large = abs(typed) >= _EXACT_IN_FLOAT32
    if bare.dtype.kind == "i" and typed[large].tolist() != bare[large].tolist():  # NumPy would compare in float64.
        raise Invalid('bare numbers are stored as float32, which cannot hold these: give a "dtype" and "data"', "dtype")
    return typed


@routes.add(
    "POST", "/v1/tensors/join", Role.ADMIN, body=schemas.Parts, reply=schemas.NewTensor, query={"temporary": FLAG}
)
async def join_tensors(service: Service, request: Request) -> Reply:
    """Store a tensor that is too large for one body, from parts that are stored."""
    store, temporary = service.store, query_flag(request, "temporary")
    parts = validate(schemas.Parts, await decode(request))
    return await encode(request, {"ref": await store.off_loop(store.join_tensors, parts.refs, parts.shape, temporary)})


@routes.add("POST", "/v1/tensors/missing", Role.COMPUTE, body=schemas.Refs, reply=schemas.Missing)
async def missing_tensors(service: Service, request: Request) -> Reply:
    """Which of these tensors must be uploaded. A damaged one must; a temporary one that is there gets a new day."""
    store, body = service.store, await decode(request)

    def missing() -> list[str]:
        refs = dict.fromkeys(validate(schemas.Refs, body).refs)
        for ref in refs:
            store.tensors.renew(ref)
        return [ref for ref in refs if not store.tensors.is_sound(ref)]

    request.context.timeout = NO_DEADLINE  # it may have a large model's files to check
    return await encode(request, {"missing": await request.context.offload(missing, threads=store.threads)})


@routes.add("GET", "/v1/tensors", Role.COMPUTE, reply=schemas.TensorList)
async def list_tensors(service: Service, request: Request) -> Reply:
    """The stored tensors."""
    store = service.store
    return await encode(request, {"tensors": await store.off_loop(listing.list_tensors, store.tensors)})


@routes.add("GET", "/v1/tensors/{ref}", Role.COMPUTE, reply=schemas.TensorData)
async def get_tensor(service: Service, request: Request) -> Reply:
    """A stored tensor."""
    store = service.store
    array, _ = await store.off_loop(store.tensors.load, request.params["ref"])
    request.context.reservation.admit(array.nbytes)
    return await encode(request, await store.off_loop(array.copy))  # Sending a mapping would read the disk on the loop.


@routes.add("HEAD", "/v1/tensors/{ref}", Role.COMPUTE)
async def has_tensor(service: Service, request: Request) -> Reply:
    """200 if the tensor is stored and sound, else 404."""
    store, ref = service.store, request.params["ref"]
    if not await store.off_loop(store.tensors.is_sound, ref):
        raise NotFound(f"there is no tensor {ref}")
    return Reply([], wire.JSON)


@routes.add("DELETE", "/v1/tensors/{ref}", Role.ADMIN, reply=schemas.Deleted)
async def delete_tensor(service: Service, request: Request) -> Reply:
    """Delete a tensor that no version of a graph uses."""
    store, ref = service.store, request.params["ref"]
    await store.off_loop(upkeep.delete_tensor, store.folder, store.tensors, ref)
    return await encode(request, {"deleted": ref})
