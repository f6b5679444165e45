"""What an operator is told about settings that cannot work."""

import subprocess

import pytest
from pydantic import ValidationError

from opserve_service.settings import Settings
from tests.support.server import SERVE, clean_env


@pytest.mark.parametrize("given", [{"api_key": "s3cret", "no_auth": True}, {"api_key": "s3cret words"}])
def test_a_refusal_does_not_quote_the_key(given):
    with pytest.raises(ValidationError) as refusal:
        Settings(**given)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "variables", "start"),
    [
        ("", {"OPSERVE_PORT": "tcp://127.0.0.1:8000"}, "OPSERVE_PORT: "),
        ("--port eighty", {"OPSERVE_PORT": "0"}, "--port: "),
        ("--host 127.0..1 --no-auth", {}, "cannot listen on 127.0..1: "),
    ],
)
def test_the_command_names_what_is_at_fault(flags, variables, start):
    command = [*SERVE, *flags.split()]
    ended = subprocess.run(command, env=clean_env(variables), capture_output=True, text=True, timeout=60)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 2 and line.startswith(f"opserve: {start}")
