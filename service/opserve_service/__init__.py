"""opserve's HTTP service. `opserve serve` runs it; `opserve_service.app.create_app` builds it for another ASGI host."""
