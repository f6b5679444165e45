"""How the log's lines reach standard error."""

import json
import logging
import os
import select

import pytest

from opserve_service.telemetry import logs


@pytest.fixture
def written(monkeypatch):
    """A log that holds its lines, and the writes that it makes of them."""
    writes = []
    monkeypatch.setattr(logs.logging, "getLogger", logging.Logger)  # or it would take over this process's loggers
    log = logs.Log("info")
    monkeypatch.undo()
    monkeypatch.setattr(os, "write", lambda _, text: writes.append(bytes(text)) or len(text))
    log._buffered = True
    return log, writes


def test_a_write_holds_whole_lines_that_a_pipe_keeps_together(written):
    (log, writes), messages = written, ["a" * size for size in (10, 3000, 900, 2000, 9000, 5, 5)]
    for message in messages:
        log.write("info", message, {})
    log.unbuffer()
    assert [json.loads(line)["message"] for text in writes for line in text.splitlines()] == messages
    assert all(text.endswith(b"\n") and (len(text) <= select.PIPE_BUF or text.count(b"\n") == 1) for text in writes)
    assert len(writes) < len(messages)


def test_lines_past_the_backlog_are_dropped(written, monkeypatch):
    log, writes = written
    monkeypatch.setattr(logs, "_BACKLOG_BYTES", 2000)
    for number in range(5):
        log.write("info", str(number) * 1000, {})
    log.unbuffer()
    assert [json.loads(line)["message"][0] for line in b"".join(writes).splitlines()] == ["0", "1"]
