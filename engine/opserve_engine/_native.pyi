"""The native module: see engine/native/module.cpp."""

from typing import Any

from numpy.typing import NDArray

KERNELS: tuple[str, ...]
MAP_FUNCTIONS: tuple[str, ...]
REDUCTIONS: tuple[str, ...]
WEIGHT_FORMATS: dict[str, str]

class BlockFormat:
    values: int
    bytes: int
    zero: int

LEVELS: list[int]
BLOCK_FORMATS: dict[str, BlockFormat]

class Refused(Exception): ...

class Cancel:
    def __init__(self, timeout: float | None = None) -> None: ...
    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...

class Runtime:
    has_vnni: bool
    def __init__(self, isa: str, threads: int) -> None: ...
    @property
    def panel_bytes(self) -> int: ...
    @property
    def has_bfloat16(self) -> bool: ...
    def sizes_of(self, format: int, depth: int) -> tuple[int, int, int]: ...
    def fma_ceiling(self) -> float: ...

class Constants:
    def __init__(self, arrays: list[Any]) -> None: ...

class Plan:
    def __init__(
        self, table: NDArray[Any], slot_bytes: NDArray[Any], states: int, given: int, results: int
    ) -> None: ...
    def run(
        self,
        runtime: Runtime,
        feeds: list[Any],
        constants: Constants,
        cancel: Cancel | None,
        seconds: NDArray[Any] | None,
    ) -> list[Any] | None: ...

def sample(
    logits: NDArray[Any],
    allowed: NDArray[Any] | None,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    seed: int,
    position: int,
) -> int: ...
def log_sum_and_likeliest(logits: NDArray[Any], count: int) -> tuple[float, list[int]]: ...
def instruction_sets() -> list[str]: ...
def pooled_bytes() -> int: ...
def poison_memory(on: bool) -> None: ...
