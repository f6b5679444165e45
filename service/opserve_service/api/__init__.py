"""Every route, with its schemas."""

from . import anthropic, compute, openai, openapi, overview, status, store, text, v2

_TOPICS = compute, text, openai, anthropic, store, v2, status, overview
ROUTES = openapi.with_document([route for topic in _TOPICS for route in topic.routes])
