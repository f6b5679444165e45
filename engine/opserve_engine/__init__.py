"""opserve's engine: runs ops and graphs of ops on native kernels, in process."""

from opserve.context import Context
from opserve.errors import Cancelled, Invalid, TooLarge

from ._native import Cancel
from .catalogue import catalogue
from .compiler.graph import GradSpec, GraphSpec
from .compiler.inference import Inference
from .core.cache import Cache
from .core.limits import Limits, usable_cpus, usable_memory
from .core.messages import described, nearest, similar
from .core.tensors import MAX_RANK, Spec, Stored, Untyped
from .core.validation import Schema, validate
from .engine import Engine
from .runtime import batching
from .runtime.call import Call, Result
from .runtime.compiled import CompiledGraph, NotQuick

__all__ = [
    "MAX_RANK",
    "Cache",
    "Call",
    "Cancel",
    "Cancelled",
    "CompiledGraph",
    "Context",
    "Engine",
    "GradSpec",
    "GraphSpec",
    "Inference",
    "Invalid",
    "Limits",
    "NotQuick",
    "Result",
    "Schema",
    "Spec",
    "Stored",
    "TooLarge",
    "Untyped",
    "batching",
    "catalogue",
    "described",
    "nearest",
    "similar",
    "usable_cpus",
    "usable_memory",
    "validate",
]
