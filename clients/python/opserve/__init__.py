"""The Python SDK of opserve."""
