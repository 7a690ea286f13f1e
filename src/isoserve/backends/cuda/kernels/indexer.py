"""The indexer of sparse attention. Its cache is `[page, token, key]`, and is whole on every rank."""

import triton
import triton.language as tl

from isoserve.backends.cuda.kernels.attention import PAGE, load_with_rope, rope_sources
from isoserve.backends.cuda.kernels.maths import block, inverse_rms, total


@triton.jit(do_not_specialize=["table_index", "rows"])
def store_keys(
    keys, key_stride, weight, bias, epsilon, cos_sin, rotated, positions, page_table_offsets, page_tables,
    table_index, cache, rows, SIZE: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr,
    HALF: tl.constexpr,
):  # fmt: skip
    """Apply the layer norm and RoPE to each row's key, and cache it."""
    row, columns = block(ROWS)[:, None], tl.arange(0, HALF)[None, :]
    directory, position = (
        tl.load(page_table_offsets + row, row < rows, -1),
        tl.load(positions + row, row < rows, 0),
    )
    live, inside = directory >= 0, columns < SIZE // 2
    first, second = rope_sources(SIZE // 2, rotated, HALF, INTERLEAVED)
    mask = live & inside
    a, b = (
        tl.load(keys + row * key_stride + first, mask, 0.0),
        tl.load(keys + row * key_stride + second, mask, 0.0),
    )
    mean = total(a + b)[:, None] / SIZE
    a, b = tl.where(inside, a - mean, 0.0), tl.where(inside, b - mean, 0.0)
    inverse = inverse_rms(a * a + b * b, SIZE, epsilon)[:, None]
    a = a * inverse * tl.load(weight + first, inside, 0.0) + tl.load(bias + first, inside, 0.0)
    b = b * inverse * tl.load(weight + second, inside, 0.0) + tl.load(bias + second, inside, 0.0)
    angles, turns = cos_sin + row * 2 * rotated + columns, live & (columns < rotated)
    cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + rotated, turns, 0.0)
    table = tl.load(page_tables + directory + table_index, live, 0)
    page = tl.load(page_tables + table + position // PAGE, live, 0).to(tl.int64)
    entry = cache + (page * PAGE + position % PAGE) * SIZE + columns
    tl.store(entry, (a * cos - b * sin).to(cache.dtype.element_ty), mask)
    tl.store(entry + SIZE // 2, (b * cos + a * sin).to(cache.dtype.element_ty), mask)


@triton.jit
def _count_above(ranks, visible, threshold, KEYS: tl.constexpr):
    count = 0
    for start in range(0, visible, KEYS):
        own = start + tl.arange(0, KEYS)
        count += tl.sum(
            ((own < visible) & (tl.load(ranks + own, own < visible, 0) > threshold)).to(tl.int32), 0
        )
    return count


@triton.jit(do_not_specialize=["table_index", "rows"])
def select(
    queries, query_stride, head_weights, weight_stride, cos_sin, rotated, positions, page_table_offsets,
    page_tables, table_index, cache, scratch, scratch_stride, masks, mask_stride, rows, heads, top,
    SIZE: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr,
    KEYS: tl.constexpr,
    SEARCH: tl.constexpr,
):  # fmt: skip
    """Write each row's mask.

    A program takes one row after another, with one row of `scratch` for the scores.
    """
    ranks = scratch + tl.program_id(0).to(tl.int64) * scratch_stride
    head, columns = tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    for number in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.zeros([], tl.int64) + number
        directory = tl.load(page_table_offsets + row)
        visible = tl.where(directory >= 0, tl.load(positions + row) + 1, 0)
        scored = tl.where(visible > top, visible, 0)
        table = page_tables + tl.load(page_tables + directory + table_index, directory >= 0, 0)
        a, b = load_with_rope(
            queries + row * query_stride + head * SIZE, head < heads, cos_sin + row * 2 * rotated + 0 * head,
            None, 0.0, SIZE // 2, rotated, HALF, INTERLEAVED,
        )  # fmt: skip
        a, b = a.to(cache.dtype.element_ty), b.to(cache.dtype.element_ty)
        weights = tl.load(
            head_weights + row * weight_stride + tl.arange(0, HEADS), tl.arange(0, HEADS) < heads, 0.0
        )
        for start in range(0, scored, KEYS):
            own = start + tl.arange(0, KEYS)
            page = tl.load(table + own // PAGE, own < scored, 0).to(tl.int64)
            entries = (cache + (page * PAGE + own % PAGE) * SIZE)[:, None] + columns
            mask = (own < scored)[:, None] & (columns < SIZE // 2)
            scores = tl.dot(tl.load(entries, mask, 0.0), tl.trans(a), input_precision="ieee")
            scores = tl.dot(
                tl.load(entries + SIZE // 2, mask, 0.0), tl.trans(b), scores, input_precision="ieee"
            )
            totals = total(tl.where(scores < 0, 0.0, scores) * weights[None, :])
            # These integers are ordered as the scores are, with both zeros equal and a NaN highest.
            bits = totals.to(tl.int32, bitcast=True)
            ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
            tl.store(ranks + own, tl.where(totals == totals, ordered, 0x7FFFFFFF), own < scored)
        tl.debug_barrier()
        # Find the lowest threshold that fewer than `top` positions exceed, which is the last chosen score.
        low = tl.full([], -(2**31), tl.int64)
        for bit in range(32):
            middle = low + (tl.full([], 2**31, tl.int64) >> bit)
            low = tl.where(_count_above(ranks, scored, middle - 1, SEARCH) >= top, middle, low)
        ties_left = top - _count_above(ranks, scored, low, SEARCH)
        for start in range(0, visible, SEARCH):
            own = start + tl.arange(0, SEARCH)
            rank = tl.load(ranks + own, own < scored, 0)
            ties = ((own < scored) & (rank == low)).to(tl.int32)
            chosen = (scored == 0) | (rank > low) | ((ties > 0) & (tl.cumsum(ties, 0) <= ties_left))
            ties_left -= tl.sum(ties, 0)
            words = tl.sum(tl.reshape(chosen.to(tl.int32) << (own % 32), [SEARCH // 32, 32]), 1)
            places = start // 32 + tl.arange(0, SEARCH // 32)
            tl.store(masks + row * mask_stride + places, words, places * 32 < visible)
        tl.debug_barrier()
