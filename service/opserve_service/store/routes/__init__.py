"""The store's routes. All disk work goes to the store's threads."""

from . import graphs, tensors, whole_store
from .graphs import version_in_path

__all__ = ["routes", "version_in_path"]

routes = [*tensors.routes, *graphs.routes, *whole_store.routes]
