"""Every route, with its schemas."""

from . import compute, openapi, status, store, v2

ROUTES = [*compute.routes, *store.routes, *v2.routes, *status.routes, *openapi.routes]
