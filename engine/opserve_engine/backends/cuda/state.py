"""Device memory that plans write and that outlives them."""

from typing import Self

import torch

from .device import Device


class CudaState:
    """All of it is allocated at once, since a recorded graph holds its address."""

    def __init__(self, device: Device, rows: int, row_bytes: int) -> None:
        self._device = device

        def allocate(is_first: bool) -> torch.Tensor:
            with device.computing():
                return torch.empty(rows, row_bytes, dtype=torch.uint8, device=device.place)

        device.memory.lend(self, rows * row_bytes)
        self.tensor = device.with_room(allocate, f"a KV cache of {rows * row_bytes:,} bytes")

    def __len__(self) -> int:
        return len(self.tensor)

    @property
    def array(self) -> Self:
        return self

    def copy(self, source: int, target: int) -> None:
        with self._device.selected(), self._device.computing():
            self.tensor[target].copy_(self.tensor[source])

    def discard(self, row: int) -> None:
        pass
