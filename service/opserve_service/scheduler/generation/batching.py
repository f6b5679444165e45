"""Continuous batching: which sequences run, and what each step computes.

A sequence takes pages only as it grows, so one that may run to the end of the context keeps no other out. When none is
left, the latest sequence of the largest party is preempted: it gives up its pages and later computes them again, to the
same bits. Every sequence fits the cache by itself and the earliest that runs never gives way, so all of them finish.
"""

import itertools
from bisect import insort
from collections import deque
from operator import attrgetter

from .block_table import BlockTable
from .pages import PageAllocator
from .sequences import Generation, Sequence
from .shares import Shares

_BY_ARRIVAL = attrgetter("arrival")
_MOST_PASSERS = 16  # looked at in one step, as each takes a walk through the prefix cache


class ContinuousBatcher:
    """Only one thread at a time may use it, but any may read its counts."""

    def __init__(self, cache_bytes: int, max_running: int, prefill_tokens: int, max_sources: int) -> None:
        """A step takes `prefill_tokens` of the prompts, or half as many while any stream waits for it. Of each
        encoder-decoder, `max_sources` sequences may run."""
        self.allocator = PageAllocator(cache_bytes)
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self._max_running, self.prefill_tokens = max_running, prefill_tokens
        self._max_sources = max_sources
        self._arrivals, self._clock = itertools.count(), 0.0
        self._is_shortest_first = False

    def add(self, sequence: Sequence) -> None:
        generation = sequence.generation
        sequence.arrival = next(self._arrivals)
        sequence.table = BlockTable(self.allocator, generation.model, generation.owner, sequence.tokens)
        self.waiting.append(sequence)

    def drop_ended(self) -> None:
        ended = {sequence for sequence in self.running + self.waiting if sequence.is_over}
        if not ended:
            return
        for sequence in sorted(ended, key=_BY_ARRIVAL):
            sequence.table.clear()
            sequence.drop_draft()
            del sequence.generation  # that cycle would keep a request's memory until a collection
        self.running = [sequence for sequence in self.running if sequence not in ended]
        self.waiting = [sequence for sequence in self.waiting if sequence not in ended]

    def next_step(self) -> list[tuple[Sequence, int]]:
        """Sequences of one model, each with the count of its tokens to compute. Models get equal time.

        A count of 0 stands for encoding the sequence's source. That comes first, so that more share the later steps.
        """
        self._make_room()
        self._admit()
        if not self.running:
            return []
        model = min((sequence.generation.model for sequence in self.running), key=attrgetter("clock"))
        self._clock = model.clock = max(self._clock, model.clock)  # a model saves up no time while it is idle
        members = [sequence for sequence in self.running if sequence.generation.model is model]
        if unencoded := next((sequence for sequence in members if sequence.table.lacks_source), None):
            return [(unencoded, 0)]
        step = [(sequence, 1) for sequence in members if sequence.pending == 1]
        if len(step) < len(members):
            has_streams = any(sequence.pending == 1 for sequence in self.running)
            budget = self.prefill_tokens // 2 if has_streams else self.prefill_tokens
            step += self._prefill([sequence for sequence in members if sequence.pending > 1], budget)
        return step

    def _prefill(self, prompts: list[Sequence], budget: int) -> list[tuple[Sequence, int]]:
        """Steps favour the earliest and the shortest in turn, so that no prompt is held up by another."""
        self._is_shortest_first = not self._is_shortest_first
        chunks = []
        for sequence in sorted(prompts, key=attrgetter("pending")) if self._is_shortest_first else prompts:
            sequence.table.reuse_prefix()  # another may have computed more of it by now
            chunks.append((sequence, count := min(sequence.pending, budget)))
            if not (budget := budget - count):
                break
        return chunks

    def _make_room(self) -> None:
        """Gives each running sequence a place for its newest token, or in a window for its next chunk."""
        for sequence in [each for each in self.running if each.generation.is_behind or each.table.is_outgrown]:
            self._set_aside(sequence)
        for sequence in [sequence for sequence in self.running if sequence.table.missing_bytes()]:
            if sequence.table.missing_bytes() > self.allocator.room:
                self._drop_drafts()
            while sequence.table.numbers and sequence.table.missing_bytes() > self.allocator.room:
                self._preempt(max(self.running, key=Shares(self.running).rank))
            if sequence.table.numbers:  # unless it has given way itself
                sequence.table.extend()

    def _drop_drafts(self) -> None:
        """A draft model's pages give way before any sequence does."""
        for sequence in self.running:
            sequence.drop_draft()

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._set_aside(sequence)

    def _set_aside(self, sequence: Sequence) -> None:
        sequence.table.clear()
        sequence.drop_draft()
        self.running.remove(sequence)
        insort(self.waiting, sequence, key=_BY_ARRIVAL)

    def _admit(self) -> None:
        """The smallest party goes first, and takes places from any that has more than its share."""
        queues: dict[Generation, deque[Sequence]] = {}
        for sequence in self.waiting:
            if not sequence.generation.is_behind and self._has_place(sequence):
                queues.setdefault(sequence.generation, deque()).append(sequence)
        if not queues:
            return
        shares = Shares(self.running)
        while queues:
            sequence = min((queue[0] for queue in queues.values()), key=shares.rank)
            if not self._has_place(sequence):
                del queues[sequence.generation]
                continue
            if not self._make_way(sequence, shares):
                self._admit_past(sequence, [queue[0] for queue in queues.values()], shares)
                return
            self._start(sequence, shares)
            queues[sequence.generation].popleft()
            if not queues[sequence.generation]:
                del queues[sequence.generation]

    def _has_place(self, sequence: Sequence) -> bool:
        """A source takes much memory, and each that is encoded holds up the sequences that run."""
        if sequence.source is None:
            return True
        model = sequence.generation.model
        return sum(other.generation.model is model for other in self.running) < self._max_sources

    def _make_way(self, sequence: Sequence, shares: Shares) -> bool:
        """Whether it now fits."""
        if self._lacking_bytes(sequence) > 0:
            self._drop_drafts()
        while len(self.running) >= self._max_running or self._lacking_bytes(sequence) > 0:
            ahead = {other.generation for other in self.running}
            ahead = {generation for generation in ahead if shares.lead(generation, sequence.generation) > 1}
            if not ahead:
                return False
            self._preempt(last := max((other for other in self.running if other.generation in ahead), key=shares.rank))
            shares.change(last.generation, -1)
        return True

    def _admit_past(self, blocked: Sequence, firsts: list[Sequence], shares: Shares) -> None:
        """Later requests that fit pass a prompt that waits for pages, while earlier ones keep it out anyway."""
        later = [sequence for sequence in firsts if sequence.arrival > blocked.arrival]
        if not later or len(self.running) >= self._max_running:
            return
        passers = (sequence for sequence in self.running if sequence.arrival > blocked.arrival)
        held = sum(passer.table.held_bytes + passer.generation.model.page_bytes for passer in passers)
        if self._lacking_bytes(blocked) <= held:
            return
        for sequence in sorted(later, key=shares.rank)[:_MOST_PASSERS]:
            is_fair = shares.lead(sequence.generation, blocked.generation) < 1
            has_place = len(self.running) < self._max_running and self._has_place(sequence)
            if is_fair and has_place and self._lacking_bytes(sequence) <= 0:
                self._start(sequence, shares)

    def _lacking_bytes(self, sequence: Sequence) -> int:
        """For it to start, with room left for each running sequence to grow by a page."""
        headroom = sum(other.generation.model.page_bytes for other in self.running)
        return sequence.table.bytes_to_start() + headroom - self.allocator.room

    def _start(self, sequence: Sequence, shares: Shares) -> None:
        sequence.table.reuse_prefix()
        sequence.table.extend()
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_BY_ARRIVAL)
        shares.change(sequence.generation, 1)
