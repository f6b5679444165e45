"""Query parameters that are true or false."""

from opserve.errors import Invalid
from opserve_engine import nearest

from ...http.request import Request

FLAG = {"type": "boolean", "default": False}


def query_flag(request: Request, name: str) -> bool:
    """For a route that has no other parameter."""
    query = request.query
    for key in query.keys() - {name}:
        raise Invalid(f"there is no query parameter {key[:40]!r}.{nearest(key, [name])}", key[:40])
    value = query.get(name, "false")
    if value.lower() not in ("true", "1", "false", "0"):
        raise Invalid(f"{name} must be true or false, but is {value[:40]!r}", name)
    return value.lower() in ("true", "1")
