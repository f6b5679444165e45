"""Bytes to the heads of requests, and to the pieces of chunked bodies. No other module knows the parser, zttp."""

import re
from typing import Protocol
from urllib.parse import unquote

import zttp

from opserve.errors import Unreadable

from .direct import DirectExchange

_TLS_HANDSHAKE = 0x16
_NO_METHOD = bytes([*b"\r\n", _TLS_HANDSHAKE])
_BLANK_LINE = b"\r\n\r\n"
_ABSOLUTE_URL = re.compile(r"https?://([^/@]+)(/.*)?", re.IGNORECASE).fullmatch


class Receiver(Protocol):
    def begin_request(self) -> DirectExchange:
        """One for the parser to fill in. Unless it is chunked, its body is then the receiver's to read."""

    def add_chunk(self, chunk: bytes) -> None: ...

    def end_request(self) -> None: ...


class Parser:
    """Reads one request, but for a body of known length, which it never sees."""

    def __init__(self) -> None:
        self._zttp = zttp.Connection(zttp.SERVER)
        self._tail = b""  # the last bytes that it got of the current request

    def feed(self, data: bytes, at: int, receiver: Receiver) -> int:
        """Parses up to the next blank line, where a head or a chunked body may end. Returns how far it got."""
        tail = self._tail
        if not tail and data[at] in _NO_METHOD:
            if data[at] == _TLS_HANDSHAKE:  # zttp would wait for the end of its line
                raise Unreadable("this port speaks plain HTTP, but the request is TLS")
            return len(data) - len(data[at:].lstrip(b"\r\n"))  # some clients end a body with an uncounted line break
        if tail and (found := (tail + data[at : at + 3]).find(_BLANK_LINE)) >= 0:
            end = at + found + 4 - len(tail)
        else:
            end = found + 4 if (found := data.find(_BLANK_LINE, at)) >= 0 else len(data)
        try:
            event: zttp.Event = self._zttp.receive_event(data[at:end])
            while type(event) is zttp.Data:
                receiver.add_chunk(event.data)
                event = self._zttp.next_event()
        except zttp.RemoteProtocolError as error:
            raise Unreadable(f"the request is not valid HTTP/1.1: {error}") from None
        if type(event) is zttp.Request:
            self._read_head(event, receiver.begin_request())
            self._tail = _BLANK_LINE[1:]
        elif type(event) is zttp.EndOfMessage:
            receiver.end_request()
        else:
            self._tail = (tail + data[max(at, end - 3) : end])[-3:]
        return end

    def _read_head(self, head: zttp.Request, exchange: DirectExchange) -> None:
        fields: zttp.HeaderBlock = head.headers  # type: ignore[assignment]  # only HTTP/2 gives a list
        exchange.headers = headers = dict(fields.to_list(lowercase_names=True))
        path = head.path.decode("latin-1")
        if path[:1] != "/" and (url := _ABSOLUTE_URL(path)):  # as sent to a proxy, and then the URL's host counts
            path, headers[b"host"] = url[2] or "/", url[1].encode("latin-1")
        exchange.method, exchange.query = head.method.decode(), head.query
        exchange.path = unquote(path) if "%" in path else path
        exchange.is_http11 = is_http11 = head.http_version == b"1.1"
        exchange.keep_alive = is_http11 and not self._zttp.should_close()
        exchange.awaits_continue = is_http11 and head.expect_continue
        digits = headers.get(b"content-length")  # zttp has checked that it fits 64 bits
        exchange.unread = int(digits[-20:]) if digits else 0 if head.end_stream else None
