"""opserve's HTTP service. `opserve serve` runs it; `opserve_service.app.create_app` builds it for another ASGI host.

Only what the docs show is public. docs/architecture.md describes the folders, which are layers.
"""
