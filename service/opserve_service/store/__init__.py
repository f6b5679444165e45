"""Tensors and versions of graphs, kept in a folder that any number of processes may share."""

from .drafts import blaming_draft
from .model import Model, Options
from .store import Store
from .weight_cache import WeightCache

__all__ = ["Model", "Options", "Store", "WeightCache", "blaming_draft"]
