"""Kernels that take each row alone: norms, RoPE cos and sin, routing and copies. `ROWS` is 1 on a GPU."""

import triton
import triton.language as tl

from isoserve.backends.cuda.kernels.maths import activate, apply_gate, block, inverse_rms, total
from isoserve.backends.images import TABLE_WIDTH

IMAGE_ROW = tl.constexpr(TABLE_WIDTH)
_TWO_PI = tl.constexpr(6.283185307179586)


@triton.jit(do_not_specialize=["rows"])
def normalize(
    x, x_stride, weight, bias, residual, out, rows, width, epsilon,
    CENTERED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Norm one group of `width` columns. The grid's second axis has the groups."""
    own, inside = block(ROWS)[:, None], tl.arange(0, WIDTH)[None, :] < width
    columns = tl.program_id(1) * width + tl.arange(0, WIDTH)[None, :]
    offsets, mask = own * tl.num_programs(1) * width + columns, (own < rows) & inside
    values = tl.load(x + own * x_stride + columns, mask, 0.0).to(tl.float32)
    if CENTERED:
        values = tl.where(inside, values - total(values)[:, None] / width, 0.0)
    values = (
        values
        * inverse_rms(values * values, width, epsilon)[:, None]
        * tl.load(weight + columns, inside, 0.0)
    )
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    if residual is not None:
        values += tl.load(residual + offsets, mask, 0.0)
    tl.store(out + offsets, values.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def combine(
    x, x_stride, gate, gate_stride, residual, residual_stride, out, rows, width, scale,
    ACTIVATION: tl.constexpr, ONE_GATE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    own, columns = block(ROWS)[:, None], tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    mask = (own < rows) & (columns < width)
    values = tl.load(x + own * x_stride + columns, mask, 0.0).to(tl.float32)
    if gate is not None:
        gates = tl.load(gate + own * gate_stride + (0 * columns if ONE_GATE else columns), mask, 0.0)
        values = apply_gate(gates.to(tl.float32), values, ACTIVATION)
    values *= scale
    if residual is not None:
        values += tl.load(residual + own * residual_stride + columns, mask, 0.0)
    tl.store(out + own * width + columns, values, mask)


@triton.jit(do_not_specialize=["rows"])
def soft_cap(logits, stride, rows, width, cap, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    own, columns = block(ROWS)[:, None], tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    places, mask = logits + own * stride + columns, (own < rows) & (columns < width)
    tl.store(places, activate(tl.load(places, mask, 0.0) / cap, "tanh") * cap, mask)


@triton.jit(do_not_specialize=["rows"])
def embed_positions(
    positions, table, out, rows, width, period, last, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    own, columns = block(ROWS)[:, None], tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    mask = (own < rows) & (columns < width)
    source = tl.minimum(tl.load(positions + own, own < rows, 0) // period, last).to(tl.int64)
    tl.store(out + own * width + columns, tl.load(table + source * width + columns, mask), mask)


@triton.jit(do_not_specialize=["rows"])
def place_images(
    x,
    stride,
    embeddings,
    image_table,
    rows,
    width,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    own, columns = block(ROWS)[:, None], tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    index = tl.load(image_table + own * IMAGE_ROW, own < rows, 0).to(tl.int64) - 1
    places, mask = x + own * stride + columns, (index >= 0) & (columns < width)
    values = tl.load(embeddings + index * width + columns, mask, 0.0)
    tl.store(places, tl.load(places, mask, 0.0) + values if ADDS else values, mask)


@triton.jit(do_not_specialize=["rows"])
def rope_cos_sin(
    positions, frequencies, axes, image_table, out, rows, half, scale, ROWS: tl.constexpr, HALF: tl.constexpr
):
    own, columns = block(ROWS)[:, None], tl.arange(0, HALF)[None, :]
    mask = (own < rows) & (columns < half)
    # The angle is rounded to float32, as it was when the model was trained.
    position = tl.load(positions + own, own < rows, 0)
    if axes is not None:
        position += tl.load(
            image_table + own * IMAGE_ROW + 1 + tl.load(axes + columns, columns < half, 0), mask, 0
        )
    wide = (position.to(tl.float32) * tl.load(frequencies + columns, columns < half, 0.0)).to(tl.float64)
    two_pi = tl.full([1, 1], _TWO_PI, tl.float64)
    angle = (wide - tl.floor(wide / two_pi + 0.5) * two_pi).to(tl.float32)
    tl.store(out + own * 2 * half + columns, tl.cos(angle) * scale, mask)
    tl.store(out + own * 2 * half + half + columns, tl.sin(angle) * scale, mask)


@triton.jit(do_not_specialize=["rows"])
def gather_rows(x, x_stride, sources, out, rows, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    own, columns = block(ROWS)[:, None], tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    mask = (own < rows) & (columns < width)
    source = tl.load(sources + own, own < rows, 0).to(tl.int64)
    tl.store(out + own * width + columns, tl.load(x + source * x_stride + columns, mask), mask)


@triton.jit(do_not_specialize=["rows"])
def pack_columns(
    x, stride, buffer, routes, rows, PACK: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    """Copy columns into a collective's buffer, or without `PACK` out of it.

    A route is a first column, a width, and the total width of the routes before it.
    """
    own, columns = block(ROWS)[:, None], tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    route = routes + 3 * tl.program_id(2)
    width = tl.load(route + 1)
    mask = (own < rows) & (columns < width)
    spread = x + own * stride + tl.load(route) + columns
    packed = buffer + tl.load(route + 2) * rows + own * width + columns
    if PACK:
        tl.store(packed, tl.load(spread, mask), mask)
    else:
        tl.store(spread, tl.load(packed, mask), mask)


@triton.jit
def _best(values, allowed, each):
    """Return each row's largest allowed value, and a mask of its first occurrence."""
    top = tl.max(tl.where(allowed, values, float("-inf")), 1)
    return top, each == tl.min(tl.where(allowed & (values == top[:, None]), each, each.shape[1]), 1)[:, None]


@triton.jit(do_not_specialize=["rows"])
def route(
    logits, bias, expert_scales, num_real_rows, picks, weights, rows, experts, scale,
    TOP: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_TOP: tl.constexpr,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Pick each row's experts, in rising order, and their weights. A row that only pads a step picks -1."""
    own, each = block(ROWS)[:, None], tl.arange(0, EXPERTS)[None, :]
    allowed = (own < rows) & (each < experts)
    values = tl.load(logits + own * experts + each, allowed, float("-inf"))
    if SIGMOID:
        scores = 1.0 / (1.0 + tl.exp(-values))
    else:
        scores = tl.exp(values - tl.max(values, 1)[:, None])
        scores = scores / total(scores)[:, None]
    biased = scores
    if bias is not None:
        biased += tl.load(bias + each, each < experts, 0.0)
    # A NaN must still pick real experts. It reaches the logits through their weights.
    biased = tl.where(biased == biased, biased, 1e30)
    if TOP_GROUPS < GROUPS:
        group = each // (experts // GROUPS)
        ranks = tl.zeros([ROWS, EXPERTS], tl.float32)
        for index in range(GROUPS):
            left = allowed & (group == index)
            for _ in range(GROUP_TOP):
                top, at = _best(biased, left, each)
                ranks = tl.where(group == index, ranks + top[:, None], ranks)
                left &= ~at
        closed = allowed
        for _ in range(TOP_GROUPS):
            top, at = _best(ranks, closed, each)
            closed &= group != tl.max(tl.where(at, group, -1), 1)[:, None]
        allowed &= ~closed
    left = allowed
    for _ in range(TOP):
        top, at = _best(biased, left, each)
        left &= ~at
    chosen = allowed & ~left
    if NORMALIZE:
        scores = scores / (total(tl.where(chosen, scores, 0.0)) + 1e-20)[:, None]
    offsets = own * TOP + tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(picks + offsets, tl.where(own < tl.load(num_real_rows), each, -1), chosen)
    scores *= scale
    if expert_scales is not None:
        scores *= tl.load(expert_scales + each, each < experts, 0.0)
    tl.store(weights + offsets, scores, chosen)


@triton.jit(do_not_specialize=["count"])
def list_expert_rows(picks, members, counts, count, capacity, WIDTH: tl.constexpr):
    """List the rows that picked this program's expert, in rising order."""
    expert, found = tl.program_id(0), 0
    for start in range(0, count, WIDTH):
        own = start + tl.arange(0, WIDTH)
        mine = (tl.load(picks + own, own < count, -1) == expert).to(tl.int32)
        tl.store(members + expert.to(tl.int64) * capacity + found + tl.cumsum(mine, 0) - 1, own, mine != 0)
        found += tl.sum(mine, 0)
    tl.store(counts + expert, found)


@triton.jit(do_not_specialize=["rows"])
def add_experts(
    results, weights, residual, out, rows, width, stride,
    TOP: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Add each row's weighted expert results, in rising order of expert, and then the residual."""
    own, columns = block(ROWS)[:, None], tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    mask = (own < rows) & (columns < width)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for index in tl.static_range(TOP):
        pick = own * TOP + index
        sums += tl.load(weights + pick, own < rows, 0.0) * tl.load(
            results + pick * width + columns, mask, 0.0
        )
    offsets = own * stride + columns
    if residual is not None:
        sums += tl.load(residual + offsets, mask, 0.0)
    tl.store(out + offsets, sums, mask)
