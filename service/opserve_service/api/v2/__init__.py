"""The Open Inference Protocol (KServe's V2, as Triton extends it) over the registered graphs."""

from .routes import routes

__all__ = ["routes"]
