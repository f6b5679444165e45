"""A chat model in opserve and in llama.cpp's server, both streamed through OpenAI's client."""

import asyncio
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from . import llama_cpp
from .checkpoints import SMOLLM2_1_7B, SMOLLM2_135M, Checkpoint
from .harness import REST_SECONDS, Row, processor
from .prepared import prepared
from .prompts import COPYING, FRESH, Passages
from .servers import Running, opserve_server
from .streams import STREAMS, Caller, Timing, caller_of

CHAT_TOKENS = 128
# Without speculation, llama.cpp's speed does not depend on the text. So to save time it takes one turn in three, and
# its chats end here.
BRIEF_TOKENS = 64


@dataclass(frozen=True)
class Work:
    """A kind of work, for which llama.cpp is started with contexts and settings of its own."""

    name: str
    slots: int
    context: int
    trial: Callable[[Caller], Awaitable[Timing]]  # what its settings are chosen by


CHATS = Work("chats", 1, 768, lambda caller: caller.chat(COPYING[0], BRIEF_TOKENS))
PROMPT = Work("prompt", 1, 768, Caller.prompt)
MANY = Work("streams", STREAMS, 256, partial(Caller.many_streams, tokens=32))


@dataclass(frozen=True)
class Figure:
    name: str
    work: Work
    target: float | None  # for int4
    gguf_target: float  # for the same file as llama.cpp's
    questions: Sequence[str] = ()
    temperature: float = 0

    async def measure(self, caller: Caller, turn: int, is_brief: bool) -> Timing:
        if self.work is CHATS:
            question = self.questions[turn % len(self.questions)]
            return await caller.chat(question, BRIEF_TOKENS if is_brief else CHAT_TOKENS, self.temperature)
        return await (caller.prompt() if self.work is PROMPT else caller.many_streams())


FIGURES = [
    Figure("Fresh chats, greedy", CHATS, 1.4, 1.2, FRESH),
    Figure("Copying chats, greedy", CHATS, 2.5, 1.2, COPYING),
    # From the other end, so that a short run sees more of them.
    Figure("Fresh chats, at 0.7", CHATS, None, 1.2, FRESH[::-1], 0.7),
    Figure("Copying chats, at 0.7", CHATS, None, 1.2, COPYING[::-1], 0.7),
    Figure("A prompt of 600 tokens", PROMPT, 2.5, 2),
    Figure(f"{STREAMS} streams", MANY, 2.5, 1.2),
]


@dataclass(frozen=True)
class Peer:
    file: Path
    speculates: bool = False


def peers_of(files: Mapping[str, Path]) -> dict[str, Peer]:
    peers = {f"llama.cpp, {format}": Peer(file) for format, file in files.items()}
    return peers | ({"llama.cpp, Q4_0, ngram-simple": Peer(files["Q4_0"], True)} if "Q4_0" in files else {})


@dataclass(frozen=True)
class Generation:
    model: Checkpoint
    threads: int
    chats: int  # for each row of chats; the other rows take a third as many turns
    llama_server: str

    def our_ways(self, precisions: Sequence[str]) -> dict[str, list[str]]:
        """The flags of each."""
        ours = {f"opserve, {x}": ["--model", f"model={self.model.folder}", "--precision", x] for x in precisions}
        if int4 := ours.get("opserve, int4"):
            ours["opserve, int4, no speculation"] = [*int4, "--max-draft-tokens", "0"]
            if self.model == SMOLLM2_1_7B:
                ours["opserve, int4, 135M draft"] = [*int4, "--draft", str(SMOLLM2_135M.folder)]
        return ours

    def in_each_way(
        self, figures: Sequence[Figure], ours: Mapping[str, list[str]], peers: Mapping[str, Peer]
    ) -> Iterator[Row]:
        return self._rows(
            figures if "opserve, int4" in ours else [replace(x, target=None) for x in figures], ours, peers
        )

    def from_same_file(self, figures: Sequence[Figure], files: Mapping[str, Path]) -> Iterator[Row]:
        for format, file in files.items():
            renamed = [replace(x, name=f"{x.name}, {format}", target=x.gguf_target) for x in figures]
            peers = {"llama.cpp": Peer(file), "llama.cpp, ngram-simple": Peer(file, speculates=True)}
            yield from self._rows(renamed, {"opserve": ["--model", f"model={file}"]}, peers)

    def _rows(
        self, figures: Sequence[Figure], ours: Mapping[str, list[str]], peers: Mapping[str, Peer]
    ) -> Iterator[Row]:
        if not figures:
            return
        with ExitStack() as running:
            urls = {name: running.enter_context(self._opserve(flags)).url for name, flags in ours.items()}
            passages: dict[str, Passages] = defaultdict(lambda: Passages(self.model.tokenizer))  # the same for each
            for work, alike in itertools.groupby(figures, lambda figure: figure.work):
                needed = {name: peer for name, peer in peers.items() if work is CHATS or not peer.speculates}
                brief = {name for name, peer in needed.items() if not peer.speculates}
                with ExitStack() as for_work:
                    theirs = {
                        name: for_work.enter_context(self._llama(peer, work, self._settings(peer, work))).url
                        for name, peer in reversed(needed.items())  # the last format is the quickest to try settings on
                    }
                    for figure in alike:
                        seconds = asyncio.run(self._in_turns(figure, urls | theirs, brief, passages))
                        yield Row(figure.name, figure.target, seconds)

    async def _in_turns(
        self, figure: Figure, urls: Mapping[str, str], brief: set[str], passages: Mapping[str, Passages]
    ) -> dict[str, float]:
        """Each server's seconds for a token, over all of its turns."""
        async with AsyncExitStack() as clients:
            callers = {name: caller_of(url, passages[name]) for name, url in urls.items()}
            for caller in callers.values():
                await clients.enter_async_context(caller.client)
                await caller.check()
            taken: dict[str, list[Timing]] = {name: [] for name in callers}
            for turn, (name, caller) in itertools.product(range(self.chats), callers.items()):
                if turn % 3 == 0 or (figure.work is CHATS and name not in brief):
                    await asyncio.sleep(REST_SECONDS)
                    taken[name].append(await figure.measure(caller, turn, name in brief))
        return {name: sum(x.seconds for x in turns) / sum(x.tokens for x in turns) for name, turns in taken.items()}

    @contextmanager
    def _opserve(self, flags: Sequence[str]) -> Iterator[Running]:
        """llama.cpp touches its whole KV cache as it starts. So does this, with a cache that two prompts fill."""

        async def fill(caller: Caller) -> None:
            async with caller.client:
                for _ in range(2):
                    await caller.complete(f"Warming up. {caller.passages(650)}", 1)

        with opserve_server(self.threads, *flags, "--kv-cache-bytes", "256MiB") as running:
            asyncio.run(fill(caller_of(running.url, Passages(self.model.tokenizer))))
            yield running

    def _settings(self, peer: Peer, work: Work) -> list[str]:
        """They concern only attention, which no format changes. So what is best for one format serves for all."""
        setup = processor(), self.threads, Path(self.llama_server).stat().st_mtime
        name = f"{self.model.key}/settings-{work.name}-{hashlib.sha256(repr(setup).encode()).hexdigest()[:8]}.json"
        best = prepared(name, lambda file: file.write_text(json.dumps(asyncio.run(self._best_settings(peer, work)))))
        return [*json.loads(best.read_text()), *llama_cpp.NGRAM_SIMPLE * peer.speculates]

    async def _best_settings(self, peer: Peer, work: Work) -> list[str]:
        tried = []
        for settings in llama_cpp.settings_to_try(work.slots):
            with self._llama(peer, work, settings) as running:
                caller = caller_of(running.url, Passages(self.model.tokenizer))
                async with caller.client:
                    tried += [((await work.trial(caller)).ms_a_token, settings) for _ in range(2)]
        return min(tried)[1]

    def _llama(self, peer: Peer, work: Work, settings: Sequence[str]) -> AbstractContextManager[Running]:
        return llama_cpp.llama_server(self.llama_server, peer.file, self.threads, work.slots, work.context, settings)
