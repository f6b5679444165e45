"""The routes that compute and that report on the server, and the OpenAPI document of all routes."""
