"""Recurrent layers, one token at a time. `backends/recurrent.py` describes the states and the plan.

There is a program for every row, and only the one of a span's first row takes the span through the scan.
A rank's channels are its queries, keys, values, steps and strengths, and `columns` says where each is in `x`.
"""

import triton
import triton.language as tl

from isoserve.backends import recurrent
from isoserve.backends.cuda.kernels.maths import activate, total

SLAB = tl.constexpr(recurrent.SLAB_COLUMNS)
SNAPSHOTS = tl.constexpr(recurrent.MAX_SNAPSHOTS)
# It covers the longest history.
HISTORY_ROWS = tl.constexpr(16)
# Where a plan has its source, its target and its first snapshot. Each is a state and then a position.
SOURCE, TARGET, SNAPSHOT = tl.constexpr(2), tl.constexpr(4), tl.constexpr(6)


@triton.jit
def _inputs(x, x_stride, columns, history, width, channels, live, position, start, first):
    """Load inputs from the span's rows `x`, or from a history that starts at position `first`."""
    live &= position >= 0
    now = tl.load(x + (position - start).to(tl.int64) * x_stride + columns, live & (position >= start), 0.0)
    before = tl.load(history + (position - first) * width + channels, live & (position < start), 0.0)
    return tl.where(position >= start, now, before)


@triton.jit
def _convolve(
    x, x_stride, column_table, history, width, channels, live, position, start, first, taps, bias,
    num_channels,
    KERNEL: tl.constexpr,
):  # fmt: skip
    columns, sums = tl.load(column_table + channels, live, 0), tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(KERNEL):
        values = _inputs(
            x, x_stride, columns, history, width, channels, live, position + tap + 1 - KERNEL, start, first
        )
        sums += tl.load(taps + tap * num_channels + channels, live, 0.0) * values
    if bias is not None:
        sums += tl.load(bias + channels, live, 0.0)
    return sums


@triton.jit
def _softplus(x):
    """The series keeps the precision of small results, which `log(1 + e)` would lose."""
    e = tl.exp(-tl.abs(x))
    t, series = e / (2.0 + e), tl.zeros(x.shape, tl.float32)
    for n in tl.static_range(8):
        series = series * (t * t) + 2.0 / (15 - 2 * n)
    return series * t + tl.where(x < 0, 0.0, x)


@triton.jit(do_not_specialize=["offset", "table"])
def convolve(
    x, x_stride, column_table, states, state_stride, offset, positions, page_table_offsets, page_tables,
    table,
    width, taps, bias, out, out_stride, KERNEL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Compute a layer that has only the convolution, for one row and some of its channels."""
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    directory = tl.load(page_table_offsets + row)
    if directory < 0:
        return
    plan, position = page_tables + tl.load(page_tables + directory + table), tl.load(positions + row)
    start, first = tl.load(plan), tl.load(plan + SOURCE + 1) + 1 - KERNEL
    history = states + tl.load(plan + SOURCE).to(tl.int64) * state_stride + offset
    sums = _convolve(
        x + (row + start - position) * x_stride, x_stride, column_table, history, width, channels,
        channels < width,
        position, start, first, taps, bias, width, KERNEL,
    )  # fmt: skip
    tl.store(out + row * out_stride + channels, sums, channels < width)


@triton.jit(do_not_specialize=["offset", "table"])
def scan(
    x, x_stride, column_table, states, state_stride, offset, positions, page_table_offsets, page_tables,
    table,
    width, taps, bias, out, out_stride, log_rates, step_biases, skips, min_step, max_step,
    history_floats, heads, key_heads, first_head, heads_per_key,
    KERNEL: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Take one slab of one head through a span.

    With `skips` the rule is Mamba2's, and otherwise the delta rule.
    """
    row, head, slab = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    directory = tl.load(page_table_offsets + row)
    if directory < 0:
        return
    plan = page_tables + tl.load(page_tables + directory + table)
    start, source, begin = tl.load(plan), tl.load(plan + SOURCE), tl.load(plan + SOURCE + 1)
    if tl.load(positions + row) != start:
        return
    x += row * x_stride
    keys, values = tl.arange(0, KEYS)[None, :], slab * SLAB + tl.arange(0, SLAB)[:, None]
    has_key, has_value, one = keys < KEY_SIZE, values < VALUE_SIZE, tl.zeros([1, 1], tl.int32)
    queries_at, num_channels = (
        (head + first_head) // heads_per_key * KEY_SIZE,
        2 * key_heads * KEY_SIZE + heads * VALUE_SIZE,
    )
    history, first = states + source.to(tl.int64) * state_stride + offset, begin + 1 - KERNEL
    place = history_floats + ((head * tl.num_programs(2) + slab) * KEY_SIZE + keys) * SLAB + values % SLAB
    state = tl.load(history + place, has_key & (source >= 0), 0.0)
    rate, step_bias = tl.exp(tl.load(log_rates + head)), tl.load(step_biases + head)
    for position in range(begin, tl.load(plan + 1)):
        query = _convolve(
            x, x_stride, column_table, history, width, queries_at + keys, has_key, position, start, first,
            taps, bias, num_channels, KERNEL,
        )  # fmt: skip
        key = _convolve(
            x, x_stride, column_table, history, width, key_heads * KEY_SIZE + queries_at + keys, has_key,
            position, start, first, taps, bias, num_channels, KERNEL,
        )  # fmt: skip
        value = _convolve(
            x, x_stride, column_table, history, width, 2 * key_heads * KEY_SIZE + head * VALUE_SIZE + values,
            has_value, position, start, first, taps, bias, num_channels, KERNEL,
        )  # fmt: skip
        query, key, value = activate(query, "silu"), activate(key, "silu"), activate(value, "silu")
        channel = num_channels + head + one
        step = _inputs(
            x,
            x_stride,
            tl.load(column_table + channel),
            history,
            width,
            channel,
            one == 0,
            position,
            start,
            first,
        )
        step = _softplus(step + step_bias)
        step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))
        state *= tl.exp(-rate * step)
        if skips is None:
            query /= tl.sqrt_rn((total(query * query)[:, None] + 1e-6) * KEY_SIZE)
            key /= tl.sqrt_rn(total(key * key)[:, None] + 1e-6)
            channel += heads
            strength = _inputs(
                x, x_stride, tl.load(column_table + channel), history, width, channel, one == 0, position,
                start, first
            )  # fmt: skip
            state += key * ((value - total(state * key)[:, None]) * activate(strength, "sigmoid"))
            result = total(state * query)[:, None]
        else:
            state += key * (value * step)
            result = total(state * query)[:, None] + tl.load(skips + head) * value
        target = out + (row + position - start) * out_stride + head * VALUE_SIZE + values
        tl.store(target, result, has_value & (position >= start))
        for write in tl.static_range(TARGET, SNAPSHOT + 2 * SNAPSHOTS, 2):
            written = tl.load(plan + write)
            if (written >= 0) & (tl.load(plan + write + 1) == position + 1):
                tl.store(states + written.to(tl.int64) * state_stride + offset + place, state, has_key)


@triton.jit(do_not_specialize=["offset", "table"])
def save_history(
    x, x_stride, column_table, states, state_stride, offset, positions, page_table_offsets, page_tables,
    table,
    width, KERNEL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Save some channels of a span's latest inputs, in its snapshots and then in its target."""
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    directory = tl.load(page_table_offsets + row)
    if directory < 0:
        return
    plan = page_tables + tl.load(page_tables + directory + table)
    start, first = tl.load(plan), tl.load(plan + SOURCE + 1) + 1 - KERNEL
    if tl.load(positions + row) != start:
        return
    history = states + tl.load(plan + SOURCE).to(tl.int64) * state_stride + offset
    columns, rows = tl.load(column_table + channels, channels < width, 0), tl.arange(0, HISTORY_ROWS)[:, None]
    for index in tl.static_range(SNAPSHOTS + 1):
        write = plan + TARGET + 2 * (SNAPSHOTS - index)
        written, at = tl.load(write), tl.load(write + 1)
        if written >= 0:
            position = at + 1 - KERNEL + rows
            live = (channels < width) & (position < (tl.load(plan + 1) if index == SNAPSHOTS else at))
            values = _inputs(
                x + row * x_stride, x_stride, columns, history, width, channels, live, position, start, first
            )
            # The target may be the source, whose rows other threads are still reading.
            tl.debug_barrier()
            tl.store(
                states + written.to(tl.int64) * state_stride + offset + rows * width + channels, values, live
            )
