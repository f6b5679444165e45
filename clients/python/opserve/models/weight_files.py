"""The tensors in one file of weights: safetensors, or one of PyTorch's pickles."""

import json
import zipfile
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import safetensors

from .. import wire
from ..errors import Invalid

_CUT_SHORT = "Its download may have been cut short, or it may be a Git LFS pointer."
_DTYPES = {"F32": "float32", "F64": "float64", "F16": "float16", "BF16": "bfloat16"}
_SAFE_TORCH = "2.6"  # compared as a version. Before it, a pickle could run code even with `weights_only`


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: wire.Array  # its bytes


def read_safetensors(path: Path, name: str) -> dict[str, Stored]:
    """The library checks the file, but would copy each tensor."""
    try:
        safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise Invalid(f"{name} is not a whole safetensors file ({error}). {_CUT_SHORT}") from None
    file = np.asarray(np.memmap(path, np.uint8, "c"))  # copy on write, so that a weight can be changed in place
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    return {
        key: Stored(_DTYPES.get(x["dtype"], x["dtype"]), tuple(x["shape"]), file[start:][slice(*x["data_offsets"])])
        for key, x in json.loads(file[8:start].tobytes()).items()
        if key != "__metadata__"
    }


def torch_for(name: str) -> ModuleType:
    """PyTorch, to read the pickle of that name."""
    try:
        import torch
    except ImportError:
        found = "is not installed"
    else:
        if torch.__version__ >= _SAFE_TORCH:
            return torch
        found = f"is at {torch.__version__}"
    raise Invalid(
        f"the weights are only in {name}, a pickle. Reading it safely takes PyTorch {_SAFE_TORCH} or later, "
        f"which {found} here. Run `pip install -U torch`, or push the model from a machine that has it."
    )


def read_pickle(path: Path, name: str) -> dict[str, Stored]:
    torch = torch_for(name)
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {
            str(key): Stored(
                str(x.dtype).removeprefix("torch."),
                tuple(x.shape),
                x.detach().contiguous().view(-1).view(torch.uint8).numpy(),
            )
            for key, x in loaded.items()
            if isinstance(x, torch.Tensor)
        }
    except Exception as error:  # the library raises nothing narrower, and its message advises an unsafe way
        cause = f"It may hold objects that would run code, which opserve never loads. {_CUT_SHORT}"
        raise Invalid(f"{name} is not a whole file of plain tensors ({type(error).__name__}). {cause}") from None
