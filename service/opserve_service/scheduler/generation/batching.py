"""Continuous batching: which sequences run, and what each step computes.

A sequence takes pages only as it grows, so one that may run to the end of the context keeps no other out. When none is
left, the latest sequence is preempted: it gives up its pages and later computes them again, to the same bits. Every
sequence fits the cache by itself and the earliest never gives way, so all of them finish.
"""

import itertools
from bisect import insort
from operator import attrgetter

from .pages import BlockTable, PageAllocator
from .sequences import Sequence

_BY_ARRIVAL = attrgetter("arrival")


class ContinuousBatcher:
    """Only one thread at a time may use it, but any may read its counts."""

    def __init__(self, cache_bytes: int, max_running: int, prefill_tokens: int) -> None:
        """A step takes `prefill_tokens` of the prompts, or half as many while any stream waits for it."""
        self.allocator = PageAllocator(cache_bytes)
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self._max_running, self._prefill_tokens = max_running, prefill_tokens
        self._arrivals, self._steps = itertools.count(), itertools.count(1)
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
            del sequence.generation  # that cycle would keep a request's memory until a collection
        self.running = [sequence for sequence in self.running if sequence not in ended]
        self.waiting = [sequence for sequence in self.waiting if sequence not in ended]

    def next_step(self) -> list[tuple[Sequence, int]]:
        """Sequences of one model, each with the count of its tokens to compute. Models take turns."""
        self._make_room()
        self._admit()
        if not self.running:
            return []
        model = min((sequence.generation.model for sequence in self.running), key=attrgetter("last_step"))
        model.last_step = next(self._steps)
        members = [sequence for sequence in self.running if sequence.generation.model is model]
        step = [(sequence, 1) for sequence in members if sequence.pending == 1]
        if len(step) < len(members):
            has_streams = any(sequence.pending == 1 for sequence in self.running)
            budget = self._prefill_tokens // 2 if has_streams else self._prefill_tokens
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
        """Gives each running sequence a place for its newest token."""
        for sequence in [sequence for sequence in self.running if sequence.generation.is_behind]:
            self._set_aside(sequence)
        for sequence in self.running:  # it may lose its end meanwhile
            if not (missing := sequence.table.missing_bytes()):
                continue
            while missing > self.allocator.room:
                self.preemptions += 1
                self._set_aside(latest := self.running[-1])
                if latest is sequence:
                    return
            sequence.table.extend()

    def _set_aside(self, sequence: Sequence) -> None:
        sequence.table.clear()
        self.running.remove(sequence)
        insort(self.waiting, sequence, key=_BY_ARRIVAL)

    def _admit(self) -> None:
        """In the order of arrival, and only while each running sequence could still grow by a page."""
        index = 0
        while index < len(self.waiting) and len(self.running) < self._max_running:
            sequence = self.waiting[index]
            if sequence.generation.is_behind:
                index += 1
                continue
            headroom = sum(other.generation.model.page_bytes for other in self.running)
            if sequence.table.bytes_to_start() + headroom > self.allocator.room:
                return
            sequence.table.reuse_prefix()
            sequence.table.extend()
            insort(self.running, self.waiting.pop(index), key=_BY_ARRIVAL)
