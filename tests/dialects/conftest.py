import os

import pytest

from tests.dialects.helpers import ScriptedServer

# Clients read these as they are imported, and would otherwise report to their makers.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture(scope="session")
def scripted_server(tmp_path_factory):
    with ScriptedServer(tmp_path_factory.mktemp("dialects")) as running:
        yield running


@pytest.fixture
def served(scripted_server, monkeypatch):
    for name in "NO_PROXY", "no_proxy":
        monkeypatch.setenv(name, "127.0.0.1")
    scripted_server.says()
    return scripted_server
