"""A version of a registered graph, as the scheduler sees it."""

from dataclasses import dataclass

from opserve_engine import CompiledGraph


@dataclass(frozen=True, eq=False)
class Model:
    """Calls are joined only when they hold the same object, so there is one for each version."""

    name: str
    version: int
    compiled: dict[str, CompiledGraph]
    """By device, one for each worker."""
    batch: bool = False
    padding_mask: str | None = None
