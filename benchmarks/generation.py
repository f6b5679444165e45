"""SmolLM2 in int8 beside llama.cpp's server in Q8_0, both streamed through OpenAI's client."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import openai
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opserve
from opserve_engine import Engine
from opserve_engine.generation import Chunk, Decoder

from . import llama_cpp
from .harness import REST_SECONDS, Row
from .report import print_cells, print_header, verdict
from .servers import KEY, opserve_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
STREAMS, SHORT_PROMPT, LONGEST_PROMPT = 12, 20, 4000
GREEDY: dict[str, Any] = {"model": "model", "temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}


def smollm2_folder() -> Path:
    [folder] = {Path(hf_hub_download(MODEL, name)).parent for name in FILES}
    return folder


class Texts:
    """Passages of Python's help. Each starts with a number of its own, so that no prefix cache has it."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.ids = self._tokenizer.encode(" ".join(" ".join(topics.values()).split())[:200_000]).ids
        self._numbers = itertools.count()

    def __call__(self, tokens: int) -> str:
        number = next(self._numbers)
        start, label = number * 997 % (len(self.ids) - tokens), f"{number:04}"[::-1] + "."
        return label + self._tokenizer.decode(self.ids[start : start + tokens - len(label)])


@dataclass
class Caller:
    """Each measure is a figure for one server."""

    client: openai.AsyncOpenAI
    texts: Texts

    async def stream(self, prompt: str, tokens: int, times: list[float] | None = None) -> list[float]:
        """When each piece of text arrived."""
        times = [] if times is None else times
        usage = None
        options: dict[str, Any] = GREEDY | {"max_tokens": tokens, "stream_options": {"include_usage": True}}
        async with await self.client.completions.create(prompt=prompt, **options) as chunks:
            async for chunk in chunks:
                usage = chunk.usage or usage
                if chunk.choices and (chunk.choices[0].text or not times):
                    times.append(time.perf_counter())
        if not usage or usage.completion_tokens != tokens:
            raise SystemExit(f"{self.client.base_url} was asked for {tokens} tokens, and reports {usage}")
        return times

    async def one_stream(self, after: int = SHORT_PROMPT, tokens: int = 128) -> float:
        first, *_ = await self.stream(self.texts(after), tokens)
        return (tokens - 1) / (time.perf_counter() - first)

    async def prompt(self, tokens: int = 600) -> float:
        text, start = self.texts(tokens), time.perf_counter()
        await self.stream(text, 1)
        return tokens / (time.perf_counter() - start)

    async def many_streams(self, tokens: int = 64) -> float:
        prompts, start = [self.texts(SHORT_PROMPT) for _ in range(STREAMS)], time.perf_counter()
        await asyncio.gather(*(self.stream(prompt, tokens) for prompt in prompts))
        return STREAMS * tokens / (time.perf_counter() - start)

    async def next_turn(self) -> float:
        """Milliseconds to the first token of a chat's second answer, after a first turn of 500 tokens."""
        messages: list[Any] = []
        for question in (self.texts(500), self.texts(SHORT_PROMPT)):
            messages.append({"role": "user", "content": question})
            start = time.perf_counter()
            chunks = await self.client.chat.completions.create(messages=messages, max_tokens=16, **GREEDY)
            pieces = [(text, time.perf_counter()) async for x in chunks if (text := x.choices[0].delta.content)]
            messages.append({"role": "assistant", "content": "".join(text for text, _ in pieces)})
        return 1000 * (pieces[0][1] - start)

    async def longest_gap(self) -> float:
        """Milliseconds that one stream waits for a token while the longest prompt is read."""
        times: list[float] = []
        long_prompt = self.texts(LONGEST_PROMPT)
        stream = asyncio.create_task(self.stream(self.texts(SHORT_PROMPT), 2000, times))
        while len(times) < 4 and not stream.done():
            await asyncio.sleep(0.005)
        await self.stream(long_prompt, 1)
        times.append(time.perf_counter())
        if not stream.cancel():
            raise SystemExit(f"a stream ended before the long prompt was read: {stream.exception()}")
        await asyncio.wait([stream])
        return 1000 * float(np.diff(times).max())

    async def check(self) -> None:
        chunks = await self.client.completions.create(prompt="The capital of France is", max_tokens=4, **GREEDY)
        if "Paris" not in (answer := "".join([chunk.choices[0].text async for chunk in chunks])):
            raise SystemExit(f"{self.client.base_url} says that the capital of France is {answer!r}")


@dataclass(frozen=True)
class Figure:
    name: str
    measure: Callable[[Caller], Awaitable[float]]
    target: float | None = None  # only speeds have one, and the other figures are times
    is_slow: bool = False  # so it is measured a third as often


FIGURES = [
    Figure("One stream, tokens a second", Caller.one_stream, 1.25),
    Figure("Reading a prompt of 600 tokens, tokens a second", Caller.prompt, 2),
    Figure("One stream after 2,000 tokens, tokens a second", lambda caller: caller.one_stream(2000), 1.5, True),
    Figure(f"{STREAMS} streams together, tokens a second", Caller.many_streams, 2),
    Figure("First token when the earlier turns are cached, ms", Caller.next_turn, is_slow=True),
    Figure("Longest gap in a stream while 4,000 tokens are read, ms", Caller.longest_gap, is_slow=True),
]


def caller_of(url: str, texts: Texts) -> Caller:
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    return Caller(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=http), texts)


async def medians(figure: Figure, callers: list[Caller], rounds: int) -> list[float]:
    """The servers take turns."""
    taken: list[list[float]] = [[] for _ in callers]
    for _ in range(-(-rounds // 3) if figure.is_slow else rounds):
        for caller, figures in zip(callers, taken, strict=True):
            await asyncio.sleep(REST_SECONDS)
            figures.append(await figure.measure(caller))
    return [statistics.median(figures) for figures in taken]


def mean_divergence(folder: Path, ids: list[int], threads: int) -> float:
    """The Kullback-Leibler divergence of int8's next token from float32's, over every position of a text."""

    def log_probabilities(precision: str) -> Iterator[Any]:
        decoder = Decoder(Engine(threads=threads).compile(graph, precision=precision))
        pages = range(-(-len(ids) // decoder.page_tokens))
        for row in decoder.step(decoder.cache(len(pages)), [Chunk([x], at, pages) for at, x in enumerate(ids)]):
            shifted = row - row.max()
            yield shifted - np.log(np.exp(shifted).sum())

    graph: Mapping[str, Any] = {k: v for k, v in opserve.from_pretrained(folder).to_dict().items() if k != "text"}
    pairs = zip(log_probabilities("float32"), log_probabilities("int8"), strict=True)
    return statistics.fmean(np.exp(exact) @ (exact - rounded) for exact, rounded in pairs)


def print_generation(figures: list[Figure], threads: int, rounds: int, llama_server: str | None) -> list[Row]:
    """Without `llama_server`, the table has opserve's figures alone."""
    folder = smollm2_folder()
    with ExitStack() as running:
        # llama.cpp touches its whole cache as it starts. This one is small enough to be all in use by the first figure.
        flags = ["--model", f"model={folder}", "--precision", "int8", "--kv-cache-bytes", "128MiB"]
        urls = [running.enter_context(opserve_server(threads, *flags)).url]
        if llama_server:
            gguf = llama_cpp.write_gguf(folder, Path(running.enter_context(TemporaryDirectory()), "model.gguf"))
            for settings in llama_cpp.SETTINGS:
                peer = llama_cpp.llama_server(llama_server, gguf, threads, STREAMS, LONGEST_PROMPT + 96, settings)
                urls.append(running.enter_context(peer).url)
        rows = asyncio.run(_print_figures(figures, urls, folder, rounds))
    divergence = mean_divergence(folder, Texts(folder).ids[:1024], threads)
    print(f"\nIn int8, SmolLM2's next token has a mean KL divergence of {divergence:.4f} from float32's.")
    return rows


async def _print_figures(figures: list[Figure], urls: list[str], folder: Path, rounds: int) -> list[Row]:
    callers, rows = [caller_of(url, Texts(folder)) for url in urls], []
    for caller in callers:
        await caller.check()
    for _ in range(10):
        await callers[0].prompt()
    print_header("Generation", ["Workload", "opserve", "llama.cpp", "Ratio", "Target"])
    for figure in figures:
        ours, *peers = await medians(figure, callers, rounds)
        compared = ["", "", ""]
        if peers and figure.target:
            rows.append(Row(figure.name, figure.target, {"opserve": 1 / ours, "llama.cpp": 1 / max(peers)}))
            compared = [f"{max(peers):,.0f}", *verdict(rows[-1])]
        elif peers:
            compared = [f"{min(peers):,.0f}", f"{min(peers) / ours:.2f}×", ""]
        print_cells([figure.name, f"{ours:,.0f}", *compared])
    for caller in callers:
        await caller.client.close()
    return rows
