"""opserve's engine: runs ops and graphs of ops on native kernels, in process."""

from ._native import Cancel
from .call import Call, Result
from .catalogue import catalogue
from .compiled import CompiledGraph
from .compiler.graph import GradSpec, GraphSpec
from .context import Context
from .engine import Engine
from .errors import Cancelled, EngineError, Invalid, TooLarge, UnknownOp, nearest, validate
from .limits import Limits, usable_cpus, usable_memory
from .tensors import MAX_RANK, Spec, Stored, Untyped

__all__ = [
    "MAX_RANK",
    "Call",
    "Cancel",
    "Cancelled",
    "CompiledGraph",
    "Context",
    "Engine",
    "EngineError",
    "GradSpec",
    "GraphSpec",
    "Invalid",
    "Limits",
    "Result",
    "Spec",
    "Stored",
    "TooLarge",
    "UnknownOp",
    "Untyped",
    "catalogue",
    "nearest",
    "usable_cpus",
    "usable_memory",
    "validate",
]
