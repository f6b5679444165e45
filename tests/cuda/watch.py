"""Checks, from the PyTorch calls that a run makes, two things that would otherwise show only on a GPU."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opserve_engine.backends.cuda.device import Device
from opserve_engine.backends.cuda.memory import Memory, allocated
from opserve_engine.backends.cuda.plan import CudaPlan

# These wait for the device or send it data from the host, and a CUDA graph can hold neither.
UNRECORDABLE = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "index", "index_put_"}


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.peak, self.calls, self._live = 0, set(), {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.add(function.overloadpacket.__name__)
        result = function(*args, **(kwargs or {}))
        given = {StorageWeakRef(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if (reference := StorageWeakRef(storage)) not in given and function.overloadpacket.__name__ != "set_":
                self._live[reference] = allocated(storage.nbytes())
        self._live = {reference: size for reference, size in self._live.items() if not reference.expired()}
        self.peak = max(self.peak, sum(self._live.values()))
        return result


@contextmanager
def watching(peak_bytes):
    """What runs inside could be recorded, and holds no more device memory than it declares."""
    watcher, weights, keep = Watcher(), [], Memory.keep

    def host_bytes(device, count):
        with torch._C._DisableTorchDispatch():
            return torch.from_numpy(np.empty(count, np.uint8))

    with (
        patch.object(Device, "host_bytes", host_bytes),
        patch.object(Memory, "keep", lambda *given: weights.append(given[2]) or keep(*given)),
        patch.object(CudaPlan, "_recording", lambda *given: None),  # it has a share of its own, like the weights
        watcher,
    ):
        yield
    assert not watcher.calls & (UNRECORDABLE | {"lift_fresh"})
    assert watcher.peak <= peak_bytes + sum(allocated(weight.nbytes) for weight in weights)


def watched(call):
    with watching(call.peak_bytes):
        return call.run().outputs
