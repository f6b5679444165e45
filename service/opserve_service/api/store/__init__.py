"""The store's routes. All disk work goes to the store's threads."""

from . import graphs, tensors, whole_store

routes = [*tensors.routes, *graphs.routes, *whole_store.routes]
