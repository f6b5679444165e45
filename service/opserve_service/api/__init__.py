"""Every route, with its schemas."""

from . import compute, openai, openapi, overview, status, store, text, v2

ROUTES = [route for topic in (compute, text, openai, store, v2, status, overview, openapi) for route in topic.routes]
