"""The CUDA backend: PyTorch for memory, streams and cuBLAS, and Triton kernels where fusion wins.

Only `open_gpu` imports either, since both belong to an optional extra.
"""

import re

from opserve.errors import Invalid

from ...compiler.backend import Backend
from ...compiler.fold import ConstantFolder
from ...core.limits import Limits
from ...core.messages import quoted


def open_gpu(device: str, folder: ConstantFolder, limits: Limits) -> Backend:
    """Raises `Invalid`, with the reason, if there is no such device."""
    from .settings import read_settings

    absent = f"there is no device {quoted(device)}"
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)):
        raise Invalid(f'{absent}: a device is "cpu", "cuda" or "cuda:<number>"', "device")
    index, settings = int(match[1] or 0), read_settings()
    try:
        import torch

        count = torch.cuda.device_count()
        if index >= count:
            found = f"finds {count} NVIDIA GPUs" if torch.version.cuda or count else "was built without CUDA"
            raise Invalid(f"{absent}: PyTorch {torch.__version__} {found}", "device")
        from .backend import CudaBackend
        from .device import open_device
        from .self_check import check

        check(gpu := open_device(index, settings))
        return CudaBackend(gpu, folder, limits)
    except Invalid:
        raise
    except ModuleNotFoundError as error:
        raise Invalid(f"{absent}: {error.name} is not installed. Install opserve[cuda]", "device") from None
    # Triton fails an assertion if it finds no driver, and an import if its cache's mount lets nothing run.
    except Exception as error:
        raise Invalid(f"the device {quoted(device)} cannot be used: {error}", "device") from error
