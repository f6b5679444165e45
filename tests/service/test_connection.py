"""Connections whose requests are all ready at once, with no server around them."""

import asyncio
import re
import socket

import pytest
import uvloop

from opserve_service.http.connection import Connection
from opserve_service.http.replies import Reply, send_reply
from opserve_service.settings import Settings

LAST = b"GET /1 HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n"


def kept(size):
    return b"GET /%d HTTP/1.1\r\nhost: a\r\n\r\n" % size


async def answer(exchange):
    await send_reply(Reply([bytes(int(exchange.path[1:]))], "text/plain"), b"", exchange, bool)


async def replies(request, ends_sending):
    """What each of three callers gets, until its connection is closed."""
    loop, settings = asyncio.get_running_loop(), Settings()
    pairs = [socket.socketpair() for _ in range(3)]
    for _, served in pairs:
        await loop.connect_accepted_socket(lambda: Connection(answer, settings), served)
    for caller, _ in pairs:
        caller.sendall(request)
        if ends_sending:
            caller.shutdown(socket.SHUT_WR)
    found = []
    for reader, writer in [await asyncio.open_connection(sock=caller) for caller, _ in pairs]:
        found.append(re.findall(rb"HTTP/1.1 (\d+).*?content-length: (\d+)", await reader.read(), re.DOTALL))
        writer.close()
    return found


@pytest.mark.parametrize(
    ("sent", "ends_sending", "sizes"),
    [
        (LAST, False, [1]),
        (kept(2), True, [2]),
        (kept(2) + kept(100_000) + kept(3) + LAST, False, [2, 100_000, 3, 1]),
    ],
    ids=["the last request", "a caller who stops sending", "pipelined requests"],
)
def test_replies_that_wait_for_other_callers_arrive_in_order(sent, ends_sending, sizes):
    assert uvloop.run(replies(sent, ends_sending)) == 3 * [[(b"200", b"%d" % size) for size in sizes]]


def test_a_reply_that_waits_comes_before_the_refusal_of_what_followed_it():
    for found in uvloop.run(replies(kept(2) + b"\0\r\n\r\n", False)):
        assert [status for status, _ in found] == [b"200", b"400"]
