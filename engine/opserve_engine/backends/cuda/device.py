"""One GPU: its streams, and the copies to and from it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import ModuleType
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from opserve.context import checkpoint
from opserve.errors import TooLarge

from ...core.tensors import DTYPE_NAMES, DTYPES, Array
from .memory import Memory, is_out_of_memory
from .settings import Settings

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
_NUMPY_DTYPES = {TORCH_DTYPES[name]: dtype for name, dtype in DTYPES.items()}

# An upload is staged in pieces, so that one crosses the bus while the next is copied.
PIECE_BYTES = 16 << 20
# PyTorch keeps pinned memory once it has some, so a result larger than this lands in ordinary memory.
_MAX_PINNED_BYTES = 256 << 20

# Held while work is queued, and never while it is waited for. A process can capture only one CUDA graph at a time,
# and nothing else may reach that stream meanwhile.
_queueing = threading.Lock()

# Gives the same tensors each time, filled anew.
Replay = Callable[[], list[Tensor]]
Made = TypeVar("Made")


class Device:
    def __init__(self, place: torch.device, settings: Settings) -> None:
        self.name, self.place, self.settings = f"cuda:{place.index}", place, settings
        self.runtime: ModuleType = torch.get_device_module(place)
        # By default cuBLAS may add the parts of a long sum in half precision.
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        with self.selected():
            usable = self.usable_bytes()
            self.memory = Memory(settings.memory_bytes or usable)
            self.upload_stream, self.compute_stream, self.download_stream = (self.runtime.Stream() for _ in range(3))

    def selected(self) -> AbstractContextManager[object]:
        """Every use of the device goes inside this. A thread starts on GPU 0, and would make a context there too."""
        return torch.cuda.device(self.place)

    def usable_bytes(self) -> int:
        """Most of what is free, unless the kernels cannot run here at all. Call it `selected`."""
        if torch.cuda.get_device_capability() < (8, 0):
            raise RuntimeError(f"{torch.cuda.get_device_name()} is older than compute capability 8.0")
        return torch.cuda.mem_get_info()[0] * 9 // 10

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Inside, what PyTorch and Triton are asked for is queued on the compute stream."""
        with _queueing, self.runtime.stream(self.compute_stream):
            yield

    def pause(self) -> None:
        """Waits for what is queued, lets other calls queue theirs, and stops if this one is cancelled. Call it
        `computing`."""
        computed = self.runtime.Event()
        computed.record(self.compute_stream)
        _queueing.release()
        try:
            computed.synchronize()
        finally:
            _queueing.acquire()
        checkpoint()

    def with_room(self, attempt: Callable[[bool], Made], what: str) -> Made:
        """`attempt` is told whether it is the first. If something else is using the GPU, or its memory is in pieces,
        there is a second, with all that the caches held."""
        with self.selected():
            for is_first in (True, False):
                try:
                    return attempt(is_first)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                with self.computing():
                    self.memory.release()
        raise TooLarge(f"{self.name} has not enough free memory for {what}")

    def record(self, work: Replay) -> Replay:
        """`work` as a CUDA graph. It must only queue work, and read the same tensors each time. Call it `computing`."""
        # A capture can neither load a kernel nor create this thread's cuBLAS handle, so a plain run comes first.
        outputs = work()
        del outputs[:]
        graph = torch.cuda.CUDAGraph()
        with capturing(graph):
            outputs += work()

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay

    def host_bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, pin_memory=count <= _MAX_PINNED_BYTES)


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Captures the current stream into `graph`, with a cuBLAS workspace in the graph's own pool.

    Dropping any graph frees the workspace that PyTorch keeps for its stream, so no graph may use that one. PyTorch
    has no public way to clear it, and its own compiler makes this same call.
    """
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()  # the pools of dropped graphs would otherwise stay until the whole GPU is full
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        graph.capture_end()


@cache
def open_device(index: int, settings: Settings) -> Device:
    """Engines on one GPU share its memory and its streams."""
    return Device(torch.device("cuda", index), settings)


class Transfers:
    """The copies of one call, each on a stream that runs beside the computing.

    PyTorch hands freed memory straight back to the stream that allocated it. So whatever another stream touches is
    held here, until `wait` has seen all of the call's work end.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._held: list[object] = []
        self._downloaded = device.runtime.Event()

    def hold(self, item: object) -> None:
        self._held.append(item)

    def upload(self, array: Array) -> Tensor:
        """A copy on the device, which is there for any computing that is queued from now on."""
        device, source = self._device, array.reshape(-1).view(np.uint8)
        if array.dtype == bool:
            source = np.minimum(source, 1)  # a caller's byte may be anything
        with device.runtime.stream(device.upload_stream):
            target = torch.empty(array.shape, dtype=TORCH_DTYPES[DTYPE_NAMES[array.dtype]], device=device.place)
            self.hold(target)
            for start in range(0, source.size, PIECE_BYTES):
                checkpoint()
                piece = source[start : start + PIECE_BYTES]
                staged = device.host_bytes(piece.size)
                staged.numpy()[:] = piece
                _bytes_of(target)[start : start + piece.size].copy_(staged, non_blocking=True)
        with _queueing:
            device.compute_stream.wait_stream(device.upload_stream)
        return target

    def download(self, tensor: Tensor) -> Array:
        """An array that holds the tensor after `wait`. Computing that is queued from now on does not delay it."""
        device, shape, dtype = self._device, tuple(tensor.shape), _NUMPY_DTYPES[tensor.dtype]
        if not tensor.numel():
            return np.empty(shape, dtype)
        with device.computing():
            dense = tensor.contiguous()
            device.download_stream.wait_stream(device.compute_stream)
        self.hold(dense)
        landed = device.host_bytes(dense.nbytes)
        with device.runtime.stream(device.download_stream):
            landed.copy_(_bytes_of(dense), non_blocking=True)
            self._downloaded.record(device.download_stream)
        return landed.numpy().view(dtype).reshape(shape)

    def wait(self) -> None:
        """Until all that the call has queued is done. A fault of the device is raised here at the latest."""
        computed = self._device.runtime.Event()
        with _queueing:
            computed.record(self._device.compute_stream)
        computed.synchronize()
        self._downloaded.synchronize()

    def finish(self) -> None:
        self.wait()
        self._held.clear()


def _bytes_of(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
