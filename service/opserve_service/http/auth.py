"""Who may call: API keys with roles, and the Host and Origin rules that keep out web pages but those allowed."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from opserve.errors import Forbidden, Invalid, Unauthorized

from ..settings import Settings, is_loopback
from .replies import Headers, Reply

log = logging.getLogger("opserve")

PREFLIGHT = b"access-control-request-method"
"""The header of the OPTIONS request by which a browser asks, with no key, whether a page may make a call."""
_SHARED_WITH_ORIGIN = (b"access-control-expose-headers", b"*"), (b"vary", b"origin")


class Role(StrEnum):
    ANYONE = "anyone"
    METRICS = "metrics"
    INFER = "infer"
    COMPUTE = "compute"
    ADMIN = "admin"


_GRANTS = {
    "admin": (Role.COMPUTE, Role.INFER, Role.ADMIN, Role.METRICS),
    "compute": (Role.COMPUTE, Role.INFER),
    "infer": (Role.INFER,),
    "metrics": (Role.METRICS,),
}


@dataclass(frozen=True)
class Caller:
    name: str | None
    role: str
    key_digest: bytes = field(default=b"", repr=False)
    """Tells apart keys that have the same name."""

    @cached_property
    def grants(self) -> tuple[Role, ...]:
        return _GRANTS[self.role]


_KEYLESS = Caller(None, "admin")


def _digest(key: bytes) -> bytes:
    return hashlib.blake2s(key).digest()  # so the time that a look-up takes shows nothing of a key


def _read_key_file(path: Path) -> tuple[dict[bytes, Caller], list[str]]:
    """The file's keys, and what is wrong with its other lines. A fault never quotes its line, which may hold a key."""
    callers: dict[bytes, Caller] = {}
    faults = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        if len(words) < 3 or (len(words) > 3 and not words[3].startswith("#")):
            faults.append(f"{path}, line {number}: expected `name role key`")
        elif words[1].lower() not in _GRANTS:
            faults.append(f"{path}, line {number}: the second word must be a role: {', '.join(_GRANTS)}")
        elif (digest := _digest(words[2].encode())) in callers:
            faults.append(f"{path}, line {number}: an earlier line has the same key")
        else:
            callers[digest] = Caller(words[0], words[1].lower(), digest)
    return callers, faults


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._required = settings.has_keys
        self._file = settings.key_file
        key = settings.api_key
        self._given = {_digest(key.get_secret_value().encode()): Caller("api-key", "admin")} if key else {}
        self._callers = self._given
        self._stamp: tuple[int, ...] = ()
        if self._file and (faults := self._refresh()):
            raise Invalid("; ".join(faults))

    def _refresh(self) -> list[str]:
        """Read the file if it has changed. Its good lines always count, so a typo undoes no revocation."""
        assert self._file
        try:
            status = self._file.stat()
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if stamp == self._stamp:
                return []
            callers, faults = _read_key_file(self._file)
        except OSError as error:
            noted, self._stamp = self._stamp == (0,), (0,)
            return [] if noted else [f"{self._file} cannot be read: {error.strerror}"]
        self._callers, self._stamp = callers | self._given, stamp
        return faults

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        if not self._required:
            return _KEYLESS
        if self._file:
            for fault in self._refresh():
                log.error(fault)
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        # Anthropic's client sends both when its environment also holds a key for another server.
        keys = bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key")
        for key in keys:
            if key and (caller := self._callers.get(_digest(key.strip()))):
                return caller
        if any(keys):
            raise Unauthorized("the API key is not one of this server's")
        raise Unauthorized('this server needs an API key, sent as "Authorization: Bearer <key>" or "X-API-Key"')


@lru_cache(maxsize=64)
def _host_name(authority: bytes) -> str:
    with suppress(ValueError):
        return (urlsplit("//" + authority.decode("latin-1")).hostname or "").removesuffix(".")
    return ""


class Sites:
    """Any page can make a browser post to this server, and by rebinding its own name can read the replies too."""

    def __init__(self, settings: Settings) -> None:
        self._allowed = frozenset(_host_name(host.rpartition("//")[2].encode()) for host in settings.allowed_hosts)
        self._origins = frozenset(origin.encode() for origin in settings.allowed_origins)
        self._any_host = settings.has_keys or (settings.no_auth and not self._allowed)

    def check_host(self, host: bytes) -> None:
        if host and not self._any_host:  # only HTTP/1.0 may leave it out, which no browser speaks
            name = _host_name(host)
            if not (name in self._allowed or is_loopback(name)):
                raise Forbidden(
                    f"a server with no key does not answer for the Host {name[:100]!r}; see --allowed-hosts"
                )

    def check_origin(self, origin: bytes, host: bytes) -> Headers:
        """What the reply must say for a browser to let that page read it. The server's own pages need nothing."""
        if origin in self._origins or b"*" in self._origins:
            allowed = origin if origin in self._origins else b"*"
            return [(b"access-control-allow-origin", allowed), *_SHARED_WITH_ORIGIN]
        authority = origin.partition(b"://")[2].lower()
        if not authority or (authority != host.lower() and _host_name(authority) not in self._allowed):
            raise Forbidden(f"the Origin {origin[:100].decode('latin-1')!r} is foreign; see --allowed-origins")
        return []


def preflight_reply(headers: Mapping[bytes, bytes]) -> Reply:
    """An allowed page may send anything: it is then authorised as any caller is."""
    granted = [
        (b"access-control-allow-methods", headers[PREFLIGHT]),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
        (b"access-control-allow-private-network", b"true"),
        (b"access-control-max-age", b"600"),
    ]
    return Reply([], "text/plain", headers=granted)
