"""The pages for people. Each is one reply with its own style and script, so it needs no other host or open route."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from ...http.replies import Headers, Reply


def page(name: str) -> Reply:
    html, headers = _assemble(name)
    return Reply([html], "text/html; charset=utf-8", headers=list(headers))


@cache
def _assemble(name: str) -> tuple[bytes, Headers]:
    style, script = (_read(f"shared.{kind}") + _read(f"{name}.{kind}") for kind in ("css", "js"))
    policy = (
        "default-src 'none'",
        f"style-src {_source(style)}",
        f"script-src {_source(script)}",
        "connect-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # The browser itself then refuses to read any string as markup.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    )
    headers = [(b"content-security-policy", "; ".join(policy).encode()), (b"x-content-type-options", b"nosniff")]
    return _read(f"{name}.html").format(style=style, script=script).encode(), headers


def _read(file: str) -> str:
    return (files(__name__) / file).read_text("utf-8")


def _source(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
