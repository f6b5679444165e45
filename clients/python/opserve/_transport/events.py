"""Reads the server-sent events of a streamed reply."""

import json
from collections.abc import Iterator
from typing import Any, Self

import httpx

from ..errors import BY_STATUS, Deadline, OpserveError, Unreachable
from .endpoint import Endpoint
from .exchange import Reply, in_our_form

_BY_CODE = {error.code: error for error in BY_STATUS.values()}


class Events:
    """Read the body inside `with`, which raises unless the stream reaches its end. Nothing is retried by then."""

    def __init__(self, endpoint: Endpoint, reply: Reply) -> None:
        self._endpoint, self._request_id = endpoint, reply.request_id
        self._unfinished_line = b""
        self._is_done = False

    def feed(self, data: bytes) -> Iterator[dict[str, Any]]:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field != b"data":
                continue
            if value.strip() == b"[DONE]":
                self._is_done = True
                continue
            event = in_our_form(json.loads(value))
            if "error" in event:
                kind = _BY_CODE.get(event["code"], OpserveError)
                raise kind(event["error"], event["where"], request_id=self._request_id)
            yield event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, fault: BaseException | None, traceback: object) -> None:
        if isinstance(fault, httpx.TimeoutException):
            raise Deadline(f"the stream from {self._endpoint} has stalled", request_id=self._request_id) from None
        if isinstance(fault, httpx.TransportError) or not (fault or self._is_done):
            raise Unreachable(f"the stream from {self._endpoint} was cut", request_id=self._request_id) from fault
