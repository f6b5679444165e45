"""opserve's HTTP service. `opserve serve` runs it; `opserve_service.app.create_app` builds it for another ASGI host.

The modules at the top are public. The folders are internal layers, which docs/architecture.md describes.
"""
