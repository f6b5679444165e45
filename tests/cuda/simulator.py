"""Importing this makes `cuda:0` a simulated GPU, with tensors on the host and kernels in Triton's interpreter."""

import os

os.environ["TRITON_INTERPRET"] = "1"

from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from opserve_engine.backends.cuda import device


class HostDevice(device.Device):
    """torch.cpu has streams and events of the same form as torch.cuda's, which do nothing."""

    def selected(self):
        return nullcontext()

    def usable_bytes(self):
        return 8 << 30

    def record(self, work):
        """Repeats the steps on the recording's own buffers."""
        outputs = work()
        return lambda: [output.copy_(fresh) for output, fresh in zip(outputs, work(), strict=True)]


def _numbers(handle):
    """The interpreter holds bfloat16 as its bits: it multiplies those as integers, and converts by cutting them."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _rounding(convert):
    def rounding(source, to, *mode):
        if to.scalar == tl.bfloat16:
            return interpreter.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return convert(_numbers(source), to, *mode)

    return rounding


def _mend_interpreter():
    """Makes it compute as a GPU does, so that the kernels need no branch for it."""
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


_mend_interpreter()
device._MAX_PINNED_BYTES = -1  # pinning needs a driver
torch.cuda.device_count = lambda: 1
device.open_device = cache(lambda index, settings: HostDevice(torch.device("cpu", index), settings))
