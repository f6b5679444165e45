"""Every route, with its schemas."""

from . import compute, generation, openapi, status, store, text, v2

ROUTES = [route for topic in (compute, text, generation, store, v2, status, openapi) for route in topic.routes]
