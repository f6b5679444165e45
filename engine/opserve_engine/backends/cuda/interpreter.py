"""Makes Triton's interpreter compute as a GPU does, so that the kernels need no branch for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def _numbers(handle: Any) -> Any:
    """The interpreter holds bfloat16 as its bits: it multiplies those as integers, and converts by cutting them."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _rounding(convert: Callable[..., Any]) -> Callable[..., Any]:
    def rounding(source: Any, to: Any, *mode: Any) -> Any:
        if to.scalar == tl.bfloat16:
            return interpreter.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return convert(_numbers(source), to, *mode)

    return rounding


@cache
def mend_interpreter() -> None:
    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    dot = builder.create_dot
    builder.cast_impl = _rounding(builder.cast_impl)
    builder.create_dot = lambda a, b, *rest: dot(_numbers(a), _numbers(b), *rest)
    builder.options = replace(builder.options, sanitize_overflow=False)  # its checks are computed and then dropped
    interpreter.GridExecutor.__call__ = np.errstate(all="ignore")(launch)
    # Tensors are on the host already, and the code that would copy them keeps them alive until the next collection.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *given: None
    # It puts itself in the language's place at every call of a function, which takes most of its time. Once will do.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)
