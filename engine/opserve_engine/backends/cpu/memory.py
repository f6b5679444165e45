"""Shares memory between scratch buffers whose lifetimes do not overlap. It is planned once, on named sizes."""

from collections.abc import Sequence

from ...core.sizes import typical
from .steps import CpuStep
from .views import Buffer

# A buffer that lives for over so many steps takes no slot over so many times its size. Results that are gathered one
# by one, each from a large buffer, would otherwise each keep such a slot.
_SOON, _MOST_SPARE = 4, 16


def plan_memory(steps: Sequence[CpuStep]) -> list[list[Buffer]]:
    """Groups the scratch buffers into slots. A slot is as large as its largest buffer."""
    touched = [
        dict.fromkeys(view.buffer for view in (*step.outputs, *step.inputs) if view and view.buffer.is_scratch)
        for step in steps
    ]
    last_use = {buffer: index for index, buffers in enumerate(touched) for buffer in buffers}
    slots: list[list[Buffer]] = []
    room: list[int] = []
    slot_of: dict[Buffer, int] = {}
    free: dict[int, list[int]] = {}  # by room
    for index, (step, buffers) in enumerate(zip(steps, touched, strict=True)):
        for buffer in buffers:
            if buffer in slot_of:
                continue
            need = typical(buffer.nbytes)
            if (donor := _overwritable(step, buffer)) and last_use[donor] == index:
                slot, last_use[donor] = slot_of[donor], -1
            elif fitting := [size for size in free if size <= _MOST_SPARE * need or last_use[buffer] <= index + _SOON]:
                # The smallest that is large enough, or else the largest.
                best = min(fitting, key=lambda size: (size < need, abs(size - need)))
                slot = free[best].pop()
                if not free[best]:
                    del free[best]
            else:
                slot = len(slots)
                slots.append([])
                room.append(0)
            slots[slot].append(buffer)
            slot_of[buffer], room[slot] = slot, max(room[slot], need)
        for buffer in buffers:
            if last_use[buffer] == index:
                free.setdefault(room[slot_of[buffer]], []).append(slot_of[buffer])
    return slots


def _overwritable(step: CpuStep, buffer: Buffer) -> Buffer | None:
    """A scratch input that an elementwise step reads only at the very places where it writes `buffer`."""
    out = step.outputs[0]
    if step.kernel != "map" or out is None or out.buffer is not buffer:
        return None
    places = (out.dtype, out.strides, out.offset)
    inputs = [view for view in step.inputs if view and view.buffer.is_scratch]
    elsewhere = {view.buffer for view in inputs if (view.dtype, view.strides, view.offset) != places}
    whole = (view.buffer for view in inputs if view.buffer not in elsewhere and view.buffer.nbytes == buffer.nbytes)
    return next(whole, None) if out.nbytes == buffer.nbytes else None
