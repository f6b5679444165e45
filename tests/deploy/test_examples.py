import pytest

from tests.deploy.support import EXAMPLES, KEY, check_example


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize("tool", EXAMPLES)
def test_an_example_with_no_sdk(start_server, tool, key):
    server = start_server(*(["--api-key", key] if key else []))
    check_example(tool, server.url, key)
