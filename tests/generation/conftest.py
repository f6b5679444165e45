import warnings

import pytest

from tests.generation.helpers import CRAMPED_PAGES, PAGE_BYTES, ChatServer


@pytest.fixture(autouse=True)
def completions_are_still_tested():
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)  # all that OpenAI's client says of them


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    (folder / "keys").write_text("app infer first-key\napp infer second-key\n")
    with ChatServer(folder, "--api-key", "admin-key", "--key-file", folder / "keys") as server:
        server.push()
        yield server


@pytest.fixture(scope="session")
def cramped(tmp_path_factory):
    """With a cache that is soon full. It drops a stalled reader soon, but outwaits a busy machine's pauses."""
    flags = "--kv-cache-bytes", CRAMPED_PAGES * PAGE_BYTES, "--stall-seconds", 5
    with ChatServer(tmp_path_factory.mktemp("cramped"), *flags) as server:
        server.push()
        server.push("int8", precision="int8", seed=1)
        server.push("int4", precision="int4", seed=2)
        yield server
