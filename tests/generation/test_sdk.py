"""`complete`, `chat` and `opserve chat`, against the routes' own replies."""

import asyncio
import json

import httpx
import numpy as np
import pytest
from typer.testing import CliRunner

import opserve
from opserve.cli import app
from tests.generation.helpers import CONTEXT, HELLO, complete, wait_until_no_page_is_held
from tests.support import wait_until

OPTIONS = {"temperature": 1, "seed": 2, "max_tokens": 30, "ignore_eos": True}
ENDLESS = {"max_tokens": CONTEXT, "ignore_eos": True, "stream": True}


@pytest.fixture(params=["direct", "httpx"])
def client(served, request):
    transport = httpx.HTTPTransport() if request.param == "httpx" else None
    with opserve.Client(served.url, api_key=served.api_key, transport=transport) as connected:
        yield connected


def check_pieces(pieces, whole):
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [entry for piece in pieces for entry in piece.logprobs] == whole.logprobs
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert pieces[-1].usage.completion_tokens == whole.usage.completion_tokens == 30


def test_complete_whole_and_streamed(served, client):
    [expected] = complete(served, prompt=[5, 6], logprobs=2, logit_bias={"7": 3}, **OPTIONS)["choices"]
    options = OPTIONS | {"logprobs": 2, "logit_bias": {7: 3}}
    whole = client.complete("llama", np.int32([5, 6]), **options)
    assert (str(whole), whole.usage.prompt_tokens) == (expected["text"], 2)
    assert [entry.logprob for entry in whole.logprobs] == expected["logprobs"]["token_logprobs"]
    check_pieces(list(client.complete("llama", [5, 6], stream=True, **options)), whole)


def test_chat_whole_streamed_and_to_a_schema(served, client):
    whole = client.chat("llama", "hello world", logprobs=1, **OPTIONS)
    [expected] = complete(served, "/v1/chat/completions", messages=HELLO, **OPTIONS)["choices"]
    assert (whole.text, len(whole.logprobs)) == (expected["message"]["content"], 30)
    check_pieces(list(client.chat("llama", HELLO, logprobs=1, stream=True, **OPTIONS)), whole)
    assert json.loads(client.chat("llama", HELLO, schema={"enum": ["yes", "no"]}, seed=0).text) in ("yes", "no")


def test_errors_are_raised_before_a_stream_and_in_it(served, client):
    with pytest.raises(opserve.Invalid) as raised:
        client.chat("llama", HELLO, top_p=2, stream=True)
    assert raised.value.where == "top_p"

    def server_ended_it():
        """On a busy machine the SDK may give up first."""
        with pytest.raises(opserve.Deadline) as raised:
            list(client.complete("llama", "a", timeout_ms=150, **ENDLESS))
        return "did not finish" in str(raised.value)

    wait_until(server_ended_it)
    next(stream := client.complete("llama", "a", **ENDLESS))
    with served.fault("failing step"), pytest.raises(opserve.OpserveError) as raised:
        list(stream)
    assert raised.value.code == "internal"


def test_closing_a_stream_stops_the_server_even_before_its_first_piece(served, client):
    with served.fault("slow step"):
        for pieces_read in 0, 1:
            with client.complete("llama", "a", **ENDLESS) as stream:
                assert len([next(stream) for _ in range(pieces_read)]) == pieces_read
            wait_until_no_page_is_held(served)


def test_the_async_client(served):
    async def main():
        async with opserve.AsyncClient(served.url, api_key=served.api_key) as client:
            whole = await client.chat("llama", HELLO, **OPTIONS)
            assert whole.text == served.client.chat("llama", HELLO, **OPTIONS).text
            check_pieces([piece async for piece in await client.chat("llama", HELLO, stream=True, **OPTIONS)], whole)
            with served.fault("slow step"):
                for pieces_read in 0, 1:
                    async with await client.complete("llama", "a", **ENDLESS) as stream:
                        assert len([await anext(stream) for _ in range(pieces_read)]) == pieces_read
                    await asyncio.to_thread(wait_until_no_page_is_held, served)

    asyncio.run(main())


def test_the_command_keeps_a_conversation_and_prints_no_control_character(served):
    def command(*words, lines=None):
        flags = "--temperature", "0", "--max-tokens", "20", "--url", served.url, "--api-key", served.api_key
        return CliRunner().invoke(app, ["chat", *words, *flags], input=lines, catch_exceptions=False)

    def answer(*texts):
        roles = "system", "user", "assistant", "user"
        messages = [{"role": role, "content": text} for role, text in zip(roles, ("be good", *texts), strict=False)]
        return served.client.chat("llama", messages, temperature=0, max_tokens=20).text

    def shown(*texts):
        return "".join(
            letter for letter in "\n".join(texts) + "\n" if letter in "\t\n" or letter.isprintable() or letter > "\x9f"
        )

    first = answer("hello")
    result = command("llama", "--system", "be good", lines="hello\n\nwhy\n/clear\nwhy\n/exit\nnever\n")
    assert result.stdout == shown(first, answer("hello", first, "why"), answer("why"))
    assert command("llama", "hello", "--system", "be good").stdout == shown(first)
    missing = command("gpt", "hello")
    assert (missing.exit_code, "no model 'gpt'" in missing.stderr) == (1, True)
