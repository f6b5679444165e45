"""Batching by a budget of tokens: within a request, across callers, and in turns."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve_service.tasks.encode.batches import cut
from tests.support import wait_until
from tests.support.models import write_bert
from tests.text.reference import sentences


@pytest.mark.parametrize("seed", range(5))
def test_batches_hold_every_text_once_within_the_budget(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 2, draw.randint(1, 150)]) for _ in range(300)]
    batches = list(cut(lengths, 100, may_pad=True))
    assert sorted(index for batch in batches for index in batch) == list(range(300))
    for sizes in ([lengths[index] for index in batch] for batch in batches):
        assert len(sizes) == 1 or (sum(sizes) <= 100 and len(sizes) * sizes[0] <= 200 and sizes[0] == max(sizes))


def test_a_large_request_runs_in_batches_of_the_budget(client, server):
    before = server.metric("opserve_batch_rows_count", graph="embed")
    client.embed("embed", ["a " * 30] * 40)  # 32 tokens each, and 128 in a batch
    assert server.metric("opserve_batch_rows_count", graph="embed") - before == 10


@pytest.fixture(scope="module")
def slow(client, tmp_path_factory):
    """A classifier that takes some seconds over `BULK`."""
    graph = opserve.from_pretrained(write_bert(tmp_path_factory.mktemp("slow"), "classify", width=384, layers=3))
    yield client.register("slow", graph).name
    client.graph("slow").delete()


BULK = ["a " * 60] * 2400


def start_bulk(server, model):
    body = json.dumps({"model": model, "input": BULK})
    head = f"POST /v1/classify HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {server.api_key}\r\n"
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
    wait_until(lambda: server.metric("opserve_calls_in_flight"))
    return connection


def test_callers_take_turns_share_batches_and_get_the_same_bits(client, server, slow):
    texts = sentences(48, most_words=6)
    alone = [client.classify(slow, text) for text in texts]
    vectors = client.embed("embed", sentences(100))
    with start_bulk(server, slow) as bulk, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda text: client.classify(slow, text), texts)) == alone
        assert client.classify(slow, texts) == alone
        np.testing.assert_array_equal(client.embed("embed", sentences(100)), vectors)
        with pytest.raises(BlockingIOError):  # it has no reply yet
            bulk.recv(1, socket.MSG_DONTWAIT)
    assert server.metric("opserve_batch_requests_sum", graph=slow) > server.metric(
        "opserve_batch_requests_count", graph=slow
    )


def test_a_hang_up_or_a_deadline_stops_the_work_and_frees_its_memory(client, server, slow):
    def runs_until_idle():
        wait_until(
            lambda: server.metric("opserve_memory_reserved_bytes") + server.metric("opserve_calls_in_flight") == 0
        )
        return server.metric("opserve_batch_rows_count", graph=slow)

    before = runs_until_idle()
    start_bulk(server, slow).close()
    with pytest.raises(opserve.Deadline):
        client.classify(slow, BULK, timeout_ms=300)
    assert runs_until_idle() - before < len(BULK) / 2
