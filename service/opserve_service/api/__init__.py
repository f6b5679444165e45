"""Every route, with its schemas."""

from . import compute, generation, openapi, status, store, v2

ROUTES = [*compute.routes, *generation.routes, *store.routes, *v2.routes, *status.routes, *openapi.routes]
