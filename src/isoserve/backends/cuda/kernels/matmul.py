"""Matmuls: dense, for each head, for each expert, and with the factors of LoRA adapters.

The weights are the left operand. A tensor core's tile is then long along the outputs and may be short along
the rows, and quantized weights go from registers straight into it.

The sum along the inputs may be cut into splits of `SPLIT_SIZE` inputs. Each split starts from zero, and the
splits are added in rising order. One program can do all of that, or each split can have its own program and
`add_splits` can finish. Both ways give the same bits.
"""

import triton
import triton.language as tl

from isoserve.backends.cuda.kernels.blocks import decode_blocks
from isoserve.backends.cuda.kernels.maths import activate, apply_gate, block, from_float8

# Each matrix of a group has a record: the addresses of its five arrays and its bias, then its number.
RECORD = tl.constexpr(7)
# An adapter has a record for each matrix number: the addresses of A and B, then their rank, or 0.
FACTORS = tl.constexpr(3)
# This many tiles of rows run together, and share the weights through the L2 cache.
_GROUP_M = tl.constexpr(8)


@triton.jit
def _load_pointer(address, like):
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit
def _load_columns(array, offsets, start, end, WIDTH: tl.constexpr, EVEN_K: tl.constexpr):
    columns = start + tl.arange(0, WIDTH)[None, :]
    if EVEN_K:
        values = tl.load(array + offsets[:, None] + columns)
    else:
        values = tl.load(array + offsets[:, None] + columns, columns < end, 0.0)
    return values


@triton.jit
def _load_per_group(
    array, outputs, start, inputs, group_size, BLOCK_K: tl.constexpr, PER_SCALE: tl.constexpr
):
    """Load a scale or a zero point for each weight. Each run of `PER_SCALE` inputs lies in one group."""
    groups = (inputs + group_size - 1) // group_size
    if PER_SCALE == BLOCK_K:
        values = tl.load(array + outputs * groups + start // group_size)[:, None]
    else:
        own = tl.minimum((start + tl.arange(0, BLOCK_K // PER_SCALE) * PER_SCALE) // group_size, groups - 1)
        values = tl.load(array + outputs[:, None] * groups + own[None, :])
        values = tl.broadcast_to(values[:, :, None], [outputs.shape[0], BLOCK_K // PER_SCALE, PER_SCALE])
        values = tl.reshape(values, [outputs.shape[0], BLOCK_K])
    return values


@triton.jit
def _load_weights(
    codes, scales, zeros, table, outputs, start, inputs, stride, group_size,
    CODE: tl.constexpr, BLOCK_K: tl.constexpr, PER_SCALE: tl.constexpr, EVEN_K: tl.constexpr,
):  # fmt: skip
    """Load `BLOCK_K` weights of each output. Quantized weights are decoded to float32."""
    offsets = outputs * stride
    if CODE == "plain":
        weights = _load_columns(codes, offsets, start, inputs, BLOCK_K, EVEN_K)
    elif CODE != "float8" and CODE != "int8" and CODE != "int4" and CODE != "table":
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        weights = decode_blocks(codes + offsets[:, None], tl.minimum(columns, inputs - 1), CODE)
        weights = tl.where(columns < inputs, weights * tl.load(scales + outputs)[:, None], 0.0)
    else:
        if CODE == "float8":
            levels = from_float8(_load_columns(codes, offsets, start, inputs, BLOCK_K, EVEN_K))
        elif CODE == "int8":
            levels = _load_columns(codes, offsets, start, inputs, BLOCK_K, EVEN_K).to(tl.int8, bitcast=True)
        else:
            first_byte = start // BLOCK_K * (BLOCK_K // 2)
            pairs = _load_columns(codes, offsets, first_byte, stride, BLOCK_K // 2, EVEN_K)
            levels = tl.interleave(pairs & 15, pairs >> 4).to(tl.int32)
            if CODE == "table":
                levels = tl.load(table + levels)
            else:
                levels -= _load_per_group(zeros, outputs, start, inputs, group_size, BLOCK_K, PER_SCALE).to(
                    tl.int32
                )
        weights = levels.to(tl.float32)
        weights *= _load_per_group(scales, outputs, start, inputs, group_size, BLOCK_K, PER_SCALE)
    return weights


@triton.jit
def _dot(weights, values, sums, WAIT_FOR_DOT: tl.constexpr):
    sums = tl.dot(weights, values, sums, input_precision="ieee")
    if WAIT_FOR_DOT:
        # Triton waits for a wgmma whose result is used inside the loop. This use costs no instruction.
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)
    return sums


@triton.jit
def _locate_tile(outputs, BLOCK_N: tl.constexpr):
    """Return the number of this program's tile of rows, and its first output."""
    across = (outputs + BLOCK_N - 1) // BLOCK_N
    group, index = tl.program_id(0) // (_GROUP_M * across), tl.program_id(0) % (_GROUP_M * across)
    height = tl.minimum(tl.num_programs(0) // across - group * _GROUP_M, _GROUP_M)
    return group * _GROUP_M + index % height, index // height * BLOCK_N


@triton.jit
def _expert_rows(members, counts, tile, experts, capacity, BLOCK_M: tl.constexpr, EXPERTS: tl.constexpr):
    """Return this tile's expert, its rows, and which of them exist. Each expert's rows fill whole tiles."""
    each = tl.arange(0, EXPERTS)
    tiles = (tl.load(counts + each, each < experts, 0) + BLOCK_M - 1) // BLOCK_M
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.minimum(tl.sum(passed.to(tl.int32), 0), experts - 1)
    indices = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = (indices < tl.load(counts + expert)) & (tile < tl.sum(tiles, 0))
    return expert, tl.load(members + expert.to(tl.int64) * capacity + indices, live, 0).to(tl.int64), live


@triton.jit
def _add_bias_and_delta(sums, outputs, inside, bias, deltas, adapted):
    if bias is not None:
        sums += tl.load(bias + outputs, inside, 0.0)[:, None]
    if deltas is not None:
        sums += tl.load(deltas[None, :] + outputs[:, None], inside[:, None] & adapted[None, :], 0.0)
    return sums


@triton.jit
def _epilogue(
    sums, ups, own, outputs, targets, live, out, out_stride, residual, residual_stride, bias,
    row_adapters, number, delta, delta_stride, GATE: tl.constexpr, ACTIVATION: tl.constexpr,
    TOP: tl.constexpr,
):  # fmt: skip
    """Add the bias and the adapter's delta, apply any activation, add the residual, and store."""
    inside, adapted = own < outputs, live
    if delta is not None:
        adapter = tl.load(row_adapters + targets // TOP, live, 0)
        adapted = tl.load(adapter.to(row_adapters.dtype) + number * FACTORS + 2, adapter != 0, 0) > 0
        delta += targets * delta_stride
    sums = _add_bias_and_delta(sums, own, inside, bias, delta, adapted)
    if GATE != "":
        ups = _add_bias_and_delta(ups, own + outputs, inside, bias, delta, adapted)
        sums = apply_gate(sums, ups, GATE)
    sums = activate(sums, ACTIVATION)
    stored = inside[:, None] & live[None, :]
    if residual is not None:
        sums += tl.load(residual + targets[None, :] * residual_stride + own[:, None], stored, 0.0)
    tl.store(out + targets[None, :] * out_stride + own[:, None], sums.to(out.dtype.element_ty), stored)


@triton.jit
def _half(x, WHICH: tl.constexpr):
    first, second = tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), [0, 2, 1]))
    return second if WHICH else first


@triton.jit(do_not_specialize=["rows", "number"])
def matmul(
    x, x_stride, x_head_stride, out, out_stride, out_head_stride, residual, residual_stride,
    rows, outputs, inputs, codes, scales, zeros, table, order, number, bias, stride, group_size,
    records, members, counts, experts, capacity,
    row_adapters, adapters, delta, delta_stride, delta_head_stride, partial_sums,
    DTYPE: tl.constexpr, CODE: tl.constexpr, GATE: tl.constexpr, ACTIVATION: tl.constexpr,
    FACTOR: tl.constexpr,
    TOP: tl.constexpr, ROWS_PER_INPUT: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    PER_SCALE: tl.constexpr, EVEN_K: tl.constexpr, SPLIT_SIZE: tl.constexpr, WAIT_FOR_DOT: tl.constexpr,
):  # fmt: skip
    """Compute a tile of `BLOCK_N` outputs and `BLOCK_M` rows.

    With `records`, the matrix is one of a group: a head's, or with `members` an expert's. The experts have
    `TOP` rows for each token, and `ROWS_PER_INPUT` of those read one row of `x`. With `FACTOR`, the matrix is
    an adapter's A or B, and only the rows of that adapter are computed. With `partial_sums`, the program
    takes one split of the sum and leaves the epilogue to `add_splits`.
    """
    tile, first = _locate_tile(outputs, BLOCK_N)
    head = tl.program_id(1).to(tl.int64)
    x += head * x_head_stride
    out += head * out_head_stride
    if members is not None:
        member, targets, live = _expert_rows(members, counts, tile, experts, capacity, BLOCK_M, EXPERTS)
    else:
        member = head
        targets = tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = targets < rows
    if records is not None:
        record = records + member * RECORD
        number = tl.load(record + 6)
        if FACTOR == "":
            codes = _load_pointer(record, codes)
            if scales is not None:
                scales = _load_pointer(record + 1, scales)
            if zeros is not None:
                zeros = _load_pointer(record + 2, zeros)
            if table is not None:
                table = _load_pointer(record + 3, table)
            if order is not None:
                order = _load_pointer(record + 4, order)
            if bias is not None:
                bias = _load_pointer(record + 5, bias)
    if FACTOR != "":
        adapter = tl.load(adapters + tl.program_id(2))
        if adapter == 0:
            return
        factors = adapter.to(adapters.dtype) + number * FACTORS
        rank = tl.load(factors + 2).to(tl.int32) // 16 * 16
        if FACTOR == "a":
            codes, outputs = _load_pointer(factors, codes), rank
        else:
            codes, inputs, stride = _load_pointer(factors + 1, codes), rank, rank
        live &= (tl.load(row_adapters + targets // TOP, live, 0) == adapter) & (rank > 0) & (first < outputs)
    if members is not None or FACTOR != "":
        if tl.max(live.to(tl.int32), 0) == 0:
            return

    own = first + tl.arange(0, BLOCK_N)
    # A tile that overhangs the matrix wraps round, which costs less than a mask in the loop.
    lines = (own % outputs).to(tl.int64)
    sources = x + (targets // ROWS_PER_INPUT * x_stride)[None, :]
    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    ups = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    begin, length = 0, inputs
    if partial_sums is not None:
        begin = tl.program_id(2) * SPLIT_SIZE
        length = tl.minimum(inputs - begin, SPLIT_SIZE)
    # If the loop might not run, ptxas would wait for each wgmma before it starts the next.
    tl.assume(length > 0)
    for done in range(0, length, BLOCK_K):
        start = begin + done
        columns = start + tl.arange(0, BLOCK_K)
        mask = live[None, :] if EVEN_K else live[None, :] & (columns < inputs)[:, None]
        if order is not None:
            columns = tl.load(order + columns, columns < inputs, 0)
        values = tl.load(sources + columns[:, None], mask, 0.0).to(DTYPE)
        weights = _load_weights(
            codes,
            scales,
            zeros,
            table,
            lines,
            start,
            inputs,
            stride,
            group_size,
            CODE,
            BLOCK_K,
            PER_SCALE,
            EVEN_K,
        ).to(DTYPE)
        if GATE != "":
            up_weights = _load_weights(
                codes, scales, zeros, table, lines + outputs, start, inputs, stride, group_size,
                CODE, BLOCK_K, PER_SCALE, EVEN_K,
            ).to(DTYPE)  # fmt: skip
            ups = _dot(up_weights, values, ups, WAIT_FOR_DOT)
        sums = _dot(weights, values, sums, WAIT_FOR_DOT)
        if SPLIT_SIZE > 0 and partial_sums is None:
            # The last split is added after the loop. On sm_100 Triton turns the zeros below into a flag that
            # tells the next dot to ignore `sums`, so code after the loop would still see the old sums.
            if ((done + BLOCK_K) % SPLIT_SIZE == 0) & (done + BLOCK_K < length):
                total += sums
                sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)

    if partial_sums is not None:
        partial_sums += (tl.program_id(2) * rows + targets[None, :]) * outputs + own[:, None]
        tl.store(partial_sums, sums, (own < outputs)[:, None] & live[None, :])
    else:
        if SPLIT_SIZE > 0:
            sums = total + sums
        if delta is not None:
            delta += head * delta_head_stride
        if members is None and FACTOR == "" and BLOCK_M >= 128:
            # Half of the rows at a time, to stay within the registers.
            for half in tl.static_range(2):
                targets = tile.to(tl.int64) * BLOCK_M + half * (BLOCK_M // 2) + tl.arange(0, BLOCK_M // 2)
                _epilogue(
                    _half(sums, half), _half(ups, half), own, outputs, targets, targets < rows, out,
                    out_stride, residual, residual_stride, bias, row_adapters, number, delta, delta_stride,
                    GATE, ACTIVATION, TOP,
                )  # fmt: skip
        else:
            _epilogue(
                sums, ups, own, outputs, targets, live, out, out_stride, residual, residual_stride, bias,
                row_adapters, number, delta, delta_stride, GATE, ACTIVATION, TOP,
            )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "number"])
def add_splits(
    partial_sums, out, out_stride, residual, residual_stride, rows, outputs, number, bias,
    row_adapters, delta, delta_stride,
    ACTIVATION: tl.constexpr, SPLITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Add the partial sums, which are `[split, row, output]`, in rising order, and run the epilogue."""
    targets, own = block(BLOCK_M), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    live = targets < rows
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for split in tl.static_range(SPLITS):
        sums = partial_sums + (split * rows + targets[None, :]) * outputs + own[:, None]
        total += tl.load(sums, (own < outputs)[:, None] & live[None, :], 0.0)
    _epilogue(
        total, total, own, outputs, targets, live, out, out_stride, residual, residual_stride, bias,
        row_adapters, number, delta, delta_stride, "", ACTIVATION, 1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "first", "count"])
def embed(
    tokens, out, rows, first, count, width, scale, codes, scales, stride, group_size, token_types, vocabulary,
    CODE: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PER_SCALE: tl.constexpr,
):  # fmt: skip
    """Look up embeddings. This rank holds `count` tokens from `first` on, and gives zeros for the others."""
    own, start = block(ROWS), tl.program_id(1) * BLOCK_K
    ids = tl.load(tokens + own, own < rows, 0).to(tl.int64)
    lines = ids % vocabulary - first
    held = (lines >= 0) & (lines < count)
    lines = tl.where(held, lines, 0)
    values = _load_weights(
        codes, scales, None, None, lines, start, width, stride, group_size, CODE, BLOCK_K, PER_SCALE, False
    )
    columns = start + tl.arange(0, BLOCK_K)[None, :]
    values = values.to(tl.float32) * scale
    if token_types is not None:
        values += tl.load(token_types + ids[:, None] // vocabulary * width + columns, columns < width, 0.0)
    values = tl.where(held[:, None], values, 0.0)
    tl.store(out + own[:, None] * width + columns, values, (own < rows)[:, None] & (columns < width))
