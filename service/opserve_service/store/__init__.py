"""Tensors and versions of graphs, kept in a folder that any number of processes may share."""

from .store import Store

__all__ = ["Store"]
