"""Reading a model again when the store already has it, which is not worth waiting for the Hugging Face Hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import huggingface_hub
from huggingface_hub import constants

from opserve import Graph
from opserve.errors import Unreachable

_PATIENCE_SECONDS = 2

_silent_endpoints: set[str] = set()  # so that a start waits once, however many models it has


def read_without_waiting(source: str, read: Callable[[], Graph]) -> Graph:
    """From the Hub's cache or, if that is not whole, from a Hub that answers at once."""
    with suppress(Unreachable), _refusing_requests():
        return read()
    if not _hub_answers(source):
        raise Unreachable(f"{source} is not whole in the Hub's cache, and the Hub does not give it at once")
    return read()


@contextmanager
def _refusing_requests() -> Iterator[None]:
    """Under HF_HUB_OFFLINE, by contrast, a file that is not in the cache may be taken not to exist."""

    def refuse(_: object) -> None:
        raise ConnectionError("only the cache is being read")

    hooks = huggingface_hub.get_session().event_hooks["request"]  # nothing else in a server uses this client
    hooks.append(refuse)
    try:
        yield
    finally:
        hooks.remove(refuse)


def _hub_answers(source: str) -> bool:
    from huggingface_hub.errors import HfHubHTTPError  # slow to import, as it brings an HTTP client

    if constants.ENDPOINT in _silent_endpoints:
        return False
    hub_id, _, revision = source.removeprefix("hf://").partition("@")
    repository = "/".join(hub_id.rstrip("/").split("/")[:2])  # a GGUF file's name may follow
    try:
        huggingface_hub.model_info(repository, revision=revision or None, timeout=_PATIENCE_SECONDS)
    except HfHubHTTPError:
        return False
    except Exception:  # which HTTP library's errors come through depends on huggingface_hub's version
        _silent_endpoints.add(constants.ENDPOINT)
        return False
    return True
