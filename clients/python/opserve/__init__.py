"""The Python SDK of opserve: call models, graphs and ops on a server, with text or arrays."""

from typing import TYPE_CHECKING, Any

from ._client import AsyncClient, Client
from ._generation import Completion, ToolCall
from ._graph import Graph, Value
from ._remote_graph import RemoteGraph
from ._result import Result
from ._speech import Transcript
from .errors import (
    Busy,
    Deadline,
    Forbidden,
    InUse,
    Invalid,
    NotFound,
    OpserveError,
    StoreFull,
    TooLarge,
    Unauthorized,
    Unavailable,
    Unreachable,
    Unreadable,
)
from .text import TextConfig
from .wire import Ref, Spec

if TYPE_CHECKING:
    from ._onnx import from_onnx as from_onnx
    from .models import from_pretrained as from_pretrained

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "Busy",
    "Client",
    "Completion",
    "Deadline",
    "Forbidden",
    "Graph",
    "InUse",
    "Invalid",
    "NotFound",
    "OpserveError",
    "Ref",
    "RemoteGraph",
    "Result",
    "Spec",
    "StoreFull",
    "TextConfig",
    "TooLarge",
    "ToolCall",
    "Transcript",
    "Unauthorized",
    "Unavailable",
    "Unreachable",
    "Unreadable",
    "Value",
]


def __getattr__(name: str) -> Any:
    if name == "from_pretrained":
        from .models import from_pretrained

        return from_pretrained
    if name != "from_onnx":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from ._onnx import from_onnx
    except ModuleNotFoundError as missing:
        raise ImportError(f'reading ONNX needs the extra "onnx" ({missing}): pip install onnx') from None
    return from_onnx
