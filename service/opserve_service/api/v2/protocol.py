"""The bodies of an Open Inference Protocol call: JSON, then the raw tensors of the binary extension."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from opserve import wire
from opserve.errors import Invalid, TooLarge, Unreadable
from opserve.wire.forms import MAX_LIST
from opserve.wire.numbers import show
from opserve_engine import nearest

HEADER_LENGTH = "inference-header-content-length"

DTYPES = {
    "FP32": "float32",
    "FP64": "float64",
    "FP16": "float16",
    "BF16": "bfloat16",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "UINT8": "uint8",
    "BOOL": "bool",
}
DATATYPES = {name: datatype for datatype, name in DTYPES.items()}

# Ignoring one of these would give an answer that means something else. Other parameters are the caller's own.
_REFUSED = {
    "classification": "classification; put top_k in the graph",
    "shared_memory_region": "shared memory",
    "shared_memory_byte_size": "shared memory",
    "shared_memory_offset": "shared memory",
    "sequence_id": "sequences, as graphs keep no state",
}
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a whole number from 0 up"}


@dataclass(frozen=True, slots=True)
class Inference:
    id: str | None
    inputs: dict[str, wire.Array]
    outputs: dict[str, bool] | None
    binary: bool
    """Whether outputs go as binary data where none are named."""
    timeout_ms: float | None
    device: str | None

    def forms(self, results: Iterable[str]) -> dict[str, bool]:
        """The outputs to send, each with whether it goes as binary data."""
        return self.outputs or dict.fromkeys(results, self.binary)


def read_request(body: memoryview, split: int, nesting: int) -> Inference:
    """The JSON ends at `split`. Binary tensors are views of `body`."""
    request = wire.decode(body[:split], wire.JSON, nesting)
    _check_fields(request, "", ("id", "parameters", "inputs", "outputs", "model_name", "model_version"))
    parameters = _parameters(request, "")
    binary = bool(_field(parameters, "binary_data_output", bool, "parameters"))
    microseconds = _field(parameters, "timeout", int, "parameters")
    outputs = {}
    for name, where, output in _named(request, "outputs", ("name", "parameters")):
        asked = _field(_parameters(output, where), "binary_data", bool, f"{where}.parameters")
        outputs[name] = binary if asked is None else asked
    return Inference(
        id=_field(request, "id", str, ""),
        inputs=_inputs(request, body[split:]),
        outputs=outputs or None,
        binary=binary,
        timeout_ms=microseconds / 1000 if microseconds else None,
        device=_field(parameters, "device", str, "parameters"),
    )


def json_length(header: str, body_size: int) -> int:
    if not header:
        return body_size
    if not (header.isascii() and header.isdigit() and len(header) < 20 and 0 < int(header) <= body_size):
        raise Unreadable(
            "Inference-Header-Content-Length must be the length of the JSON that starts the body, "
            f"but is {show(header)} for a body of {body_size} bytes"
        )
    return int(header)


def _inputs(request: dict[str, Any], raw: memoryview) -> dict[str, wire.Array]:
    inputs = {}
    for name, _, item in _named(request, "inputs", ("name", "datatype", "shape", "data", "parameters")):
        where = f"inputs.{name}"
        datatype = _field(item, "datatype", str, where)
        if datatype not in DTYPES:
            raise Invalid(f"{where}: the datatype must be one of {', '.join(DTYPES)}, but is {show(datatype)}", where)
        data = item.get("data")
        size = _field(_parameters(item, where), "binary_data_size", int, f"{where}.parameters")
        if (data is None) == (size is None):
            raise Invalid(f'{where} needs either "data" or the parameter "binary_data_size"', where)
        if size is not None:
            if size > len(raw):
                raise Unreadable(f"{where} has a binary_data_size of {size}, but {len(raw)} bytes are left", where)
            data, raw = raw[:size], raw[size:]
        array = wire.tensor({"dtype": DTYPES[datatype], "shape": item.get("shape"), "data": data}, where)
        assert not isinstance(array, wire.Bare | wire.Ref | wire.Spec)
        inputs[name] = array
    if len(raw):
        raise Unreadable(f"the body ends with {len(raw)} bytes that no input's binary_data_size accounts for")
    return inputs


def _path(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


def _field(fields: dict[str, Any], key: str, kind: type, where: str) -> Any:
    """None for a field that is absent or null."""
    value = fields.get(key)
    if value is not None and (type(value) is not kind or (type(value) is int and value < 0)):
        raise Invalid(f"{_path(where, key)} must be {_KINDS[kind]}, but is {show(value)}", _path(where, key))
    return value


def _check_fields(value: Any, where: str, known: tuple[str, ...]) -> None:
    if type(value) is not dict:
        raise Invalid(f"{where or 'the request'} must be an object, but is {show(value)}", where)
    for key in value:
        if key not in known:
            raise Invalid(f"{where or 'the request'} has no field {show(key)}.{nearest(key[:64], known)}", where)


def _parameters(fields: dict[str, Any], where: str) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(fields, "parameters", dict, where) or {}
    for key in _REFUSED.keys() & parameters.keys():
        place = _path(where, f"parameters.{key}")
        raise Invalid(f"{place}: this server does not support {_REFUSED[key]}", place)
    return parameters


def _named(request: dict[str, Any], key: str, known: tuple[str, ...]) -> list[tuple[str, str, dict[str, Any]]]:
    """The name, place and fields of each input or output."""
    items = _field(request, key, list, "") or []
    if len(items) > MAX_LIST:
        raise TooLarge(f"{key} may hold at most {MAX_LIST} tensors", key)
    found = {}
    for at, item in enumerate(items):
        where = f"{key}[{at}]"
        _check_fields(item, where, known)
        name = _field(item, "name", str, where)
        if name is None:
            raise Invalid(f'{where} needs a "name"', where)
        if name in found:
            raise Invalid(f"{key} names {show(name)} twice", where)
        found[name] = name, where, item
    return list(found.values())


def write_reply(
    inference: Inference, model: str, version: int, results: Mapping[str, wire.Array]
) -> tuple[list[bytes | memoryview], list[memoryview]]:
    """The pieces of the JSON, and the binary tensors that follow it, which are the results' own memory."""
    outputs, raw = [], []
    for name, binary in inference.forms(results).items():
        array = results[name]
        data = {"parameters": {"binary_data_size": array.nbytes}} if binary else {"data": wire.Flat(array)}
        outputs.append({"name": name, "datatype": DATATYPES[wire.dtype_name(array.dtype)], "shape": array.shape} | data)
        if binary:
            raw.append(wire.raw_bytes(array))
    head = {"model_name": model, "model_version": str(version)} | ({} if inference.id is None else {"id": inference.id})
    return wire.encode(head | {"outputs": outputs}, wire.JSON), raw
