"""Tools for a chat, from Python functions, and the calls that a model makes of them."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin, get_type_hints

from ..errors import Invalid

Tool: TypeAlias = Callable[..., Any] | Mapping[str, Any]

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


@dataclass(frozen=True)
class ToolCall:
    """A whole call, whose arguments fit its tool's schema."""

    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, value: Any) -> dict[str, Any]:
        """The message that answers it. A value that is no text is sent as JSON."""
        content = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return {"role": "tool", "tool_call_id": self.id, "content": content}


def described(tool: Tool) -> Mapping[str, Any]:
    """In OpenAI's form. A function is described by its name, its docstring and its annotations."""
    if isinstance(tool, Mapping):
        is_bare = "function" not in tool and tool.get("type", "function") == "function"
        return {"type": "function", "function": tool} if is_bare else tool
    hints, properties, required = get_type_hints(tool, include_extras=True), {}, []
    for name, parameter in inspect.signature(tool).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            properties[name] = _schema(hints.get(name, Any), f"{name} of {tool.__name__}")
            required += [name] * (parameter.default is parameter.empty)
    parameters = {"type": "object", "properties": properties, "required": required}
    return described({"name": tool.__name__, "description": inspect.getdoc(tool) or "", "parameters": parameters})


def _schema(hint: Any, what: str) -> dict[str, Any]:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        about = " ".join(part for part in parts[1:] if isinstance(part, str))
        return _schema(parts[0], what) | ({"description": about} if about else {})
    if origin is Literal:
        kinds = {_TYPES.get(type(part)) for part in parts}
        return ({"type": kinds.pop()} if len(kinds) == 1 else {}) | {"enum": list(parts)}
    if origin in (Union, UnionType):
        return {"anyOf": [_schema(part, what) for part in parts]}
    if origin in (list, Sequence):
        return {"type": "array"} | ({"items": _schema(parts[0], what)} if parts else {})
    if origin in (dict, Mapping):
        return {"type": "object"} | ({"additionalProperties": _schema(parts[1], what)} if parts else {})
    if hint is not Any and hint not in _TYPES:
        raise Invalid(f"the parameter {what} has the type {hint}, which JSON has not: give the tool's schema", "tools")
    return {} if hint is Any else {"type": _TYPES[hint]}
