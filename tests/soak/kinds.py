"""What the kinds of call share. A call is made from a random generator, and says whether its answer was right."""

import time
from collections.abc import Callable
from typing import NamedTuple

import httpx
import numpy as np

import opserve
from tests.support.models import WORDS

ATTEMPTS, PAUSE_SECONDS = 2000, 0.05


class Kind(NamedTuple):
    name: str
    share: float
    """Calls in a thousand, roughly."""
    call: Callable[[np.random.Generator], bool]


def kinds_of(shares):
    """From functions and their shares."""
    return [Kind(call.__name__.replace("_", " "), share, call) for call, share in shares.items()]


def repeating(name, share, ask, variants):
    """Calls that must get what `ask(variant, user)` got from the idle server. Half are of a user who is never seen
    again, so the prefix cache fills and evicts."""
    alone = [ask(variant, "") for variant in range(variants)]

    def call(rng):
        variant = int(rng.integers(variants))
        return ask(variant, str(rng.choice([0, rng.integers(1 << 30)]))) == alone[variant]

    return Kind(name, share, call)


def is_close(result, expected):
    return result.shape == expected.shape and abs(result - expected).max() <= 1e-4 * max(1, abs(expected).max())


def is_refused(error, call):
    try:
        call()
    except error:
        return True
    return False


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def words(rng, count):
    return " ".join(WORDS[index] for index in rng.integers(len(WORDS), size=count))


def request(server, method, route, **options):
    """For the routes that the SDK does not call. It asks again, as stock clients do, if the server is busy or its
    process is killed."""
    for _ in range(ATTEMPTS):
        try:
            reply = server.http.request(method, route, **options)
            if reply.status_code not in (429, 503):
                return reply.raise_for_status()
        except httpx.TransportError:
            pass
        time.sleep(PAUSE_SECONDS)
    raise opserve.Unavailable(f"{route} was never answered")


def whole_again(read):
    """The SDK does not send again a stream that the killed process has cut."""
    try:
        return read()
    except opserve.Unreachable:
        time.sleep(PAUSE_SECONDS)
        return read()
