"""The recurrent ops, token by token. A program takes some columns of one sequence, and holds their state in registers.

`paging` is None for whole sequences of `length` tokens. In a step of generation it is (chunks, states, notes), where
each cache is (pointer, page stride, block tables). A tensor of tokens is (pointer, token stride, head stride).
"""

import triton
import triton.language as tl

from ....compiler.cache_layout import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def _stretch(paging, length):
    """This program's first token, how many it has, their first position, and where their block tables start."""
    index = tl.program_id(0).to(tl.int64)
    if paging is None:
        return index * length, index * 0 + length, index * 0, index * 0
    else:  # noqa: RET505 (Triton compiles whatever follows a return)
        chunk = paging[0] + 4 * index
        return tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2), tl.load(chunk + 3)


@triton.jit
def _page(cache, table, page, is_wanted):
    """Where a page starts, and whether it is wanted and kept."""
    number = tl.load(cache[2] + table + page, is_wanted & (page >= 0), -1)
    return cache[0] + number * cache[1], number >= 0


@triton.jit
def _conv_input(x, paging, stretch, at, tail, channels, columns, inside):
    """The input at a position. A state has the `tail` inputs before its page ends."""
    token, _, position, table = stretch
    numbers = tl.load(x[0] + (token + at - position) * x[1] + columns, inside & (at >= position), 0)
    if paging is not None:
        slot = at - position // PAGE * PAGE
        notes, is_noted = _page(paging[2], table, position // PAGE, (slot >= 0) & (at < position))
        state, is_in_state = _page(paging[1], table, position // PAGE - 1, (slot < 0) & (at >= 0))
        numbers += tl.load(notes + slot * channels + columns, inside & is_noted, 0)
        numbers += tl.load(state + (tail + slot) * channels + columns, inside & is_in_state, 0)
    return numbers


@triton.jit(do_not_specialize=["length"])
def causal_conv(out, x, taps, paging, length, count, channels, SWISH: tl.constexpr, COLUMNS: tl.constexpr):
    """The programs along the grid's last axis take a sequence's tokens in turns."""
    stretch = _stretch(paging, length)
    token, tokens, position, table = stretch
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside, tail = columns < channels, count - 1
    for index in range(tl.program_id(2), tokens, tl.num_programs(2)):
        at = position + index
        sums = tl.load(taps + count * channels + columns, inside, 0)
        for tap in range(tl.maximum(tail - at, 0), count):
            seen = _conv_input(x, paging, stretch, at - tail + tap, tail, channels, columns, inside)
            sums += tl.load(taps + tap * channels + columns, inside, 0) * seen
        if SWISH:
            sums = tl.where(sums < -1000, -1000, sums) / (1 + tl.exp(-sums))
        tl.store(out + (token + index) * channels + columns, sums, inside)
        if paging is not None:
            notes, is_noted = _page(paging[2], table, at // PAGE, at >= 0)
            own = _conv_input(x, paging, stretch, at, tail, channels, columns, inside)
            tl.store(notes + at % PAGE * channels + columns, own, inside & is_noted)
            state, is_kept = _page(paging[1], table, at // PAGE, at % PAGE == PAGE - 1)
            for row in range(tl.where(is_kept, tail, 0)):
                kept = _conv_input(x, paging, stretch, at + 1 - tail + row, tail, channels, columns, inside)
                tl.store(state + row * channels + columns, kept, inside)


@triton.jit
def _of_head(x, token, head):
    return x[0] + token * x[1] + head * x[2]


@triton.jit(do_not_specialize=["length"])
def delta_rule(
    out,
    recalled,
    last_state,
    q,
    k,
    v,
    rates,
    first_state,
    paging,
    length,
    sizes,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`rates` is (decay, write, erase). The notes on a token are each head's change, key and decay."""
    token, count, position, table = _stretch(paging, length)
    heads, sharing, depth, value_depth = sizes
    head = tl.program_id(1).to(tl.int64) % heads
    rows, columns = tl.arange(0, ROWS), tl.program_id(1) // heads * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < depth, columns < value_depth
    cells, is_cell = (
        (head * depth + rows[:, None]) * value_depth + columns[None, :],
        is_row[:, None] & is_column[None, :],
    )
    given = tl.program_id(0).to(tl.int64) * heads * depth * value_depth + cells
    note_size = value_depth + depth + 1

    state = tl.zeros([ROWS, COLUMNS], out.dtype.element_ty)
    if first_state is not None:
        state = tl.load(first_state + given, is_cell, 0)
    if paging is not None:
        before, has_state = _page(paging[1], table, position // PAGE - 1, count > 0)
        state = tl.load(before + cells, is_cell & has_state, 0)
        earlier, _ = _page(paging[2], table, position // PAGE, count > 0)
        for slot in range(position % PAGE):
            noted = earlier + (head * PAGE + slot) * note_size
            written = tl.load(noted + value_depth + rows, is_row, 0)[:, None] * tl.load(noted + columns, is_column, 0)
            state = state * tl.load(noted + value_depth + depth) + written

    for index in range(count):
        own = token + index
        key = tl.load(_of_head(k, own, head // sharing) + rows, is_row, 0)
        query = tl.load(_of_head(q, own, head // sharing) + rows, is_row, 0)
        value = tl.load(_of_head(v, own, head) + columns, is_column, 0)
        left = tl.exp(tl.load(_of_head(rates[0], own, head)))
        state *= left
        known = tl.sum(key[:, None] * state, 0)
        change = tl.load(_of_head(rates[1], own, head)) * value - tl.load(_of_head(rates[2], own, head)) * known
        state = tl.where(is_cell, state + key[:, None] * change[None, :], 0)
        place = (own * heads + head) * value_depth + columns
        tl.store(out + place, tl.sum(query[:, None] * state, 0), is_column)
        if recalled is not None:
            tl.store(recalled + place, known, is_column)
        if paging is not None:
            at = position + index
            notes, is_noted = _page(paging[2], table, at // PAGE, at >= 0)
            note = notes + (head * PAGE + at % PAGE) * note_size
            tl.store(note + columns, change, is_column & is_noted)
            tl.store(note + value_depth + rows, key, is_row & is_noted)
            tl.store(note + value_depth + depth, left, is_noted)
            after, is_kept = _page(paging[1], table, at // PAGE, at % PAGE == PAGE - 1)
            tl.store(after + cells, state, is_cell & is_kept)
    if last_state is not None:
        tl.store(last_state + given, state, is_cell)
