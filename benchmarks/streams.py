"""Times a server's generation through OpenAI's client."""

import asyncio
import time
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import openai

from .prompts import Passages
from .servers import KEY

STREAMS, SHORT_PROMPT = 8, 20
_STREAMED: dict[str, Any] = {"model": "model", "stream": True, "stream_options": {"include_usage": True}}


class Timing(NamedTuple):
    tokens: int
    seconds: float

    @property
    def ms_a_token(self) -> float:
        return 1000 * self.seconds / self.tokens


@dataclass
class Caller:
    client: openai.AsyncOpenAI
    passages: Passages

    async def chat(self, question: str, tokens: int, temperature: float = 0) -> Timing:
        """From the first token on. It may end early: text forced past the end repeats, which flatters speculation."""
        messages: list[Any] = [{"role": "user", "content": question}]
        seed = zlib.crc32(question.encode()) >> 1  # with one seed, every answer would tend to open with the same word
        chunks = await self.client.chat.completions.create(
            messages=messages, max_tokens=tokens, temperature=temperature, seed=seed, **_STREAMED
        )
        first, usage = None, None
        async for chunk in chunks:
            usage = chunk.usage or usage
            if not first and chunk.choices and chunk.choices[0].delta.content:
                first = time.perf_counter()
        if not (first and usage):
            raise SystemExit(f"{self.client.base_url} gave no answer to {question!r}")
        return Timing(usage.completion_tokens - 1, time.perf_counter() - first)

    async def complete(self, prompt: str, tokens: int) -> list[tuple[str, float]]:
        """Exactly that many tokens: each piece of their text, and when it came."""
        chunks = await self.client.completions.create(
            prompt=prompt, max_tokens=tokens, temperature=0, extra_body={"ignore_eos": True}, **_STREAMED
        )
        pieces, usage = [], None
        async for chunk in chunks:
            usage = chunk.usage or usage
            pieces += [(choice.text, time.perf_counter()) for choice in chunk.choices]
        if not usage or usage.completion_tokens != tokens:
            raise SystemExit(f"{self.client.base_url} was asked for {tokens} tokens, and reports {usage}")
        return pieces

    async def one_stream(self, tokens: int) -> Timing:
        (_, first), *_ = await self.complete(self.passages(SHORT_PROMPT), tokens)
        return Timing(tokens - 1, time.perf_counter() - first)

    async def prompt(self, tokens: int = 600) -> Timing:
        text, start = self.passages(tokens), time.perf_counter()
        await self.complete(text, 1)
        return Timing(tokens, time.perf_counter() - start)

    async def many_streams(self, tokens: int = 64) -> Timing:
        prompts, start = [self.passages(SHORT_PROMPT) for _ in range(STREAMS)], time.perf_counter()
        await asyncio.gather(*(self.complete(prompt, tokens) for prompt in prompts))
        return Timing(STREAMS * tokens, time.perf_counter() - start)

    async def check(self) -> None:
        answer = "".join(text for text, _ in await self.complete("Monday, Tuesday, Wednesday, Thursday,", 4))
        if "Friday" not in answer:
            raise SystemExit(f"{self.client.base_url} says that after Thursday comes {answer!r}")


def caller_of(url: str, passages: Passages) -> Caller:
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    return Caller(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=http), passages)
