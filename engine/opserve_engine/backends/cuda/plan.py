"""Runs a program with real sizes: step by step at first, and as a CUDA graph once it is seen to repeat."""

import itertools
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opserve.context import Context, checkpoint
from opserve.errors import Invalid

from ..._native import Cancel
from ...compiler.paging import WRITE_SOURCE
from ...core.ir import Value
from ...core.sizes import Sizes
from ...core.tensors import DTYPES, Array
from .device import Device, Transfers
from .memory import Recording
from .pacing import pausing_with
from .state import CudaState
from .steps import LOWERINGS, Checked, CudaStep

# Queued work cannot be cancelled, so a call waits for the device after about this much, and a longer one is no graph.
QUEUED_FLOPS = 10**11
# Fewer launches than this cost less than the copies into and out of a graph.
_MIN_RECORDED_STEPS = 4
# A graph has a pool of its own, which grows in segments of up to 20 MiB and holds up to 32 MiB for cuBLAS.
_RECORDING_BYTES = 64 << 20

Feeds = Mapping[str, Array | CudaState]


class Move(NamedTuple):
    step: CudaStep
    last_read: list[Value]


class CudaPlan:
    def __init__(
        self,
        device: Device,
        moves: Sequence[Move],
        sources: Sequence[Value],
        results: Sequence[Value],
        sizes: Sizes,
        peak_bytes: int,
        flops: int,
    ) -> None:
        self._device, self._moves, self._sources, self._results = device, moves, sources, results
        self.peak_bytes, self.flops, self._sizes = peak_bytes, flops, sizes
        self._feeds = [value for value in sources if value.known is None]
        self.feed_shapes = {value.name or "": tuple(map(sizes.evaluate, value.shape)) for value in self._feeds}
        self._recording_bytes = 2 * peak_bytes + _RECORDING_BYTES
        self._worth_recording = (
            sum(not move.step.node.primitive.view for move in moves) >= _MIN_RECORDED_STEPS
            and flops <= QUEUED_FLOPS
            and self._recording_bytes <= device.memory.for_recordings // 4
        )
        self._unrecorded_runs = itertools.count(1)
        self._rules: dict[int, tuple[CudaStep, str]] = {}  # in the order of their verdicts

    def run(self, feeds: Feeds, cancel: Cancel | None, seconds: list[float] | None) -> list[Array]:
        with Context(cancel), self._device.memory.reserved(self.peak_bytes):
            return self._device.with_room(
                lambda is_first: self._attempt(feeds, seconds, may_record=is_first and seconds is None),
                f"the call's {self.peak_bytes:,} bytes",
            )

    def _attempt(self, feeds: Feeds, seconds: list[float] | None, may_record: bool) -> list[Array]:
        checkpoint()
        transfers = Transfers(self._device)
        times: list[float] | None = None if seconds is None else []
        try:
            if may_record and self._worth_recording and (recording := self._recording(feeds, transfers)):
                transfers.hold(recording)
                inputs = [self._fetch(value, feeds, transfers) for value in self._sent(feeds)]
                with self._device.computing():
                    outputs = recording(inputs)
                arrays = [transfers.download(output) for output in outputs]
            else:
                arrays = self._run_steps(feeds, transfers, times)
        finally:
            transfers.finish()
        count = len(self._results)
        for verdicts in arrays[count:]:
            for (broken, number), (step, reason) in zip(verdicts.tolist(), self._rules.values(), strict=True):
                if broken:
                    raise Invalid(f"{step.node.origin}: {reason.format(number)}", step.node.origin.where or "inputs")
        if seconds is not None:
            seconds += times or []
        return arrays[:count]

    def _sent(self, feeds: Feeds) -> list[Value]:
        return [value for value in self._feeds if not isinstance(feeds[value.name or ""], CudaState)]

    def _fetch(self, value: Value, feeds: Feeds, transfers: Transfers) -> Tensor:
        """A feed or a constant, on the device."""
        if value.known is None:
            fed = feeds[value.name or ""]
            return fed.tensor if isinstance(fed, CudaState) else transfers.upload(fed)
        # A constant whose gradient is asked for has no key, and stands for itself.
        known, key, memory = value.known, value.key or value, self._device.memory
        if known.dtype == object:
            numbers = tuple(map(self._sizes.evaluate, known.flat))
            known, key = np.array(numbers, np.int64).astype(DTYPES[value.dtype]).reshape(known.shape), str(numbers)
        weight = memory.weights.get((key, value.dtype, known.shape))
        if weight is None:
            weight = memory.keep((key, value.dtype, known.shape), transfers.upload(known))
        transfers.hold(weight)
        return weight

    def _advance(self, move: Move, tensors: dict[Value, Tensor], verdicts: list[Tensor]) -> None:
        """Queues one step, and lets go of what nothing will read again."""
        step, node = move.step, move.step.node
        inputs = (value and tensors[value] for value in node.inputs)
        is_empty = all(0 in shape for shape in step.shapes) and node.primitive is not WRITE_SOURCE
        made = step.all_zeros() if is_empty else LOWERINGS[node.primitive].function(step, *inputs)
        if isinstance(made, Checked):
            self._rules.setdefault(id(step), (step, made.reason))
            verdicts.append(made.verdict)
            made = made.result
        for value, tensor, wanted in zip(
            node.outputs, [made] if isinstance(made, Tensor) else made, step.wanted, strict=True
        ):
            if wanted and tensor is not None:
                tensors[value] = tensor
        for value in move.last_read:
            del tensors[value]

    def _run_steps(self, feeds: Feeds, transfers: Transfers, times: list[float] | None) -> list[Array]:
        """A feed is sent just before its first reader, and a result fetched just after it is made, so that the copies
        run beside the other steps."""
        tensors: dict[Value, Tensor] = {}
        verdicts: list[Tensor] = []
        arrays: dict[Value, list[Array]] = {value: [] for value in self._results}
        for value in self._results:
            if not value.node:
                tensors[value] = self._fetch(value, feeds, transfers)
        queued_flops = 0
        for move in self._moves:
            node = move.step.node
            for value in node.inputs:
                if value and value not in tensors:
                    tensors[value] = self._fetch(value, feeds, transfers)
            if times is not None or queued_flops > QUEUED_FLOPS:
                transfers.wait()
                queued_flops = 0
            checkpoint()
            start, queued_flops = time.perf_counter(), queued_flops + move.step.flops
            with self._device.computing(), pausing_with(self._device.pause):
                self._advance(move, tensors, verdicts)
            if times is not None and not node.primitive.view:
                transfers.wait()
                times.append(time.perf_counter() - start)
            for value in arrays.keys() & node.outputs:
                arrays[value].append(transfers.download(tensors[value]))
        # A value that is asked for twice gets two arrays, since the caller may write to one.
        results = [arrays[x].pop() if arrays[x] else transfers.download(tensors[x]) for x in self._results]
        if verdicts:
            with self._device.computing():
                together = torch.stack(verdicts)
            results.append(transfers.download(together))
        return results

    def _recording(self, feeds: Feeds, transfers: Transfers) -> Recording | None:
        device = self._device
        # A recording writes to the very states that it was made with, and must not keep them alive.
        states = {x: weakref.ref(fed) for x in self._feeds if isinstance(fed := feeds[x.name or ""], CudaState)}
        key = (self, *states.values())
        if recording := device.memory.recordings.get(key):
            return recording
        # At the 2nd, 4th, 8th... run without one, so that plans that evict each other do not spend their time on this.
        if (runs := next(self._unrecorded_runs)) == 1 or runs.bit_count() > 1:
            return None
        fixed = {value: self._fetch(value, feeds, transfers) for value in self._sources if value not in states}
        sent = self._sent(feeds)

        def work() -> list[Tensor]:
            tensors = fixed | {value: state.tensor for value, held in states.items() if (state := held()) is not None}
            verdicts: list[Tensor] = []
            for move in self._moves:
                self._advance(move, tensors, verdicts)
            outputs = [tensors[value] for value in self._results] + ([torch.stack(verdicts)] if verdicts else [])
            return [output.contiguous() for output in outputs]

        with device.computing():
            replay = device.record(work)

        def replayed(inputs: list[Tensor]) -> list[Tensor]:
            """On copies, so that the next call can start before this one's results have left."""
            for value, tensor in zip(sent, inputs, strict=True):
                fixed[value].copy_(tensor)
            return [output.clone() for output in replay()]

        return device.memory.recordings.put(key, replayed, self._recording_bytes)
