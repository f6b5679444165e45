"""The settings of `opserve cluster`, which can be listed and checked without Ray."""

from pathlib import Path
from typing import Self

from pydantic import Field, field_validator, model_validator

from ..settings import Amount, Count, Settings


class ClusterSettings(Settings):
    port: int = Field(default=8000, ge=1, le=65535)
    """The port of Ray's proxy, on every node."""
    threads: Count | None = None
    """CPUs that each replica reserves and computes on. By default 4, or this machine's if it has fewer."""
    data_dir: Path
    """The store's folder, which every node must have at this path. Required."""

    min_replicas: Count = 1
    """The fewest replicas."""
    max_replicas: Count | None = None
    """The most replicas. By default, as many as the fewest."""
    target_requests: Amount = 4
    """Requests in flight for each replica, which autoscaling aims at."""

    @field_validator("data_dir", "cache_dir", "key_file", "tls_cert", "tls_key")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.absolute()  # a replica has another working folder

    @model_validator(mode="after")
    def _fits_ray(self) -> Self:
        if self.processes != 1:
            raise ValueError("a replica is one process: use --min-replicas for --processes")
        if self.max_replicas and self.max_replicas < self.min_replicas:
            raise ValueError("--max-replicas is below --min-replicas")
        return self
