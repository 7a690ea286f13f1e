"""An encoder's attention, in which each position sees the whole of its own input, and nothing is cached."""

import triton
import triton.language as tl

from isoserve.backends.cuda.kernels.maths import total


@triton.jit
def _load_head(x, stride, rows, live, cos_sin, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Load one head of these rows, with RoPE if there are angles."""
    columns = tl.arange(0, PADDED)[None, :]
    mask, start = live[:, None] & (columns < SIZE), x + rows[:, None] * stride
    values = tl.load(start + columns, mask, 0.0)
    if cos_sin is not None:
        partners = tl.load(start + (columns + SIZE // 2) % SIZE, mask, 0.0)
        angles = cos_sin + rows[:, None] * SIZE + columns % (SIZE // 2)
        cos, sin = tl.load(angles, mask, 0.0), tl.load(angles + SIZE // 2, mask, 0.0)
        values = values * cos + tl.where(columns < SIZE // 2, -partners, partners) * sin
    return values


@triton.jit
def attend(
    queries, keys, values, stride, cos_sin, positions, num_real_rows, biases, out, out_stride, scale, reach,
    BIASES: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """There is a program for each row and head, but only those at the start of a tile do anything.

    Tiles of queries and of keys are counted from the start of their input, so no other input moves them.
    """
    row, head, real = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.load(num_real_rows)
    start = tl.load(positions + row, row < real, 1)
    if start % TILE != 0:
        return
    first_row, own = row - start, start + tl.arange(0, TILE)
    # The next input's positions start again at 0, so they don't match.
    live = tl.load(positions + first_row + own, first_row + own < real, -1) == own
    query = _load_head(queries + head * SIZE, stride, first_row + own, live, cos_sin, SIZE, PADDED)
    peak, weight_sum = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    result, first = tl.zeros((TILE, PADDED), tl.float32), tl.maximum(start - reach, 0) // TILE * TILE
    while (first < start + TILE + reach) & (
        tl.load(positions + first_row + first, first_row + first < real, -1) == first
    ):
        seen = first + tl.arange(0, TILE)
        exists = tl.load(positions + first_row + seen, first_row + seen < real, -1) == seen
        key = _load_head(keys + head * SIZE, stride, first_row + seen, exists, cos_sin, SIZE, PADDED)
        value = _load_head(values + head * SIZE, stride, first_row + seen, exists, None, SIZE, PADDED)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        distances = seen[None, :] - own[:, None]
        if biases is not None:
            scores += tl.load(
                biases + head * BIASES + tl.minimum(tl.maximum(distances + BIASES // 2, 0), BIASES - 1)
            )
        scores = tl.where(exists[None, :] & (tl.abs(distances) <= reach), scores, -float("inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - top[:, None]), tl.exp(peak - top)
        weight_sum = weight_sum * decay + total(weights)
        result = tl.dot(weights, value, result * decay[:, None], input_precision="ieee")
        peak, first = top, first + TILE
    columns = tl.arange(0, PADDED)[None, :]
    result = (result / tl.where(live, weight_sum, 1.0)[:, None]).to(out.dtype.element_ty)
    places = out + (first_row + own)[:, None] * out_stride + head * SIZE + columns
    tl.store(places, result, live[:, None] & (columns < SIZE))
