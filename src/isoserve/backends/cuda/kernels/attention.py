"""Paged attention, in stripes and segments.

A layer's cache is `[page, head, token, entry]`. An entry is a key and then a value, or a latent and then a
RoPE part. Page `i` of a sequence belongs to stripe `i % STRIPES`, and each run of `SEGMENT` positions is a
segment. An online softmax runs over each stripe of each segment, in blocks at fixed positions. The segments
of a stripe merge in rising order, and then the stripes merge in rising order.

A partial result is the largest score, the sum of the weights and the weighted values. In memory it is called
a piece. Merging with an empty partial result changes no bit, so a row's result is the same in any tile.
"""

import triton
import triton.language as tl

from isoserve.backends.cuda.kernels.maths import block, finite, from_float8, inverse_rms, to_float8
from isoserve.backends.cuda.kernels.rows import IMAGE_ROW
from isoserve.config import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
STRIPES = tl.constexpr(8)
# The last segment has no end.
MAX_SEGMENTS = tl.constexpr(32)
# A tile is six integers: the row of its first query, the row of its first result, its first position, its
# first and last pair of a row and a head (counted from that row), and the offset of its sequence's
# directory in `page_tables`.
TILE = tl.constexpr(6)


@triton.jit
def rope_sources(half, rotated, HALF: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Return where the two halves of a head come from. Each starts with its side of the `rotated` pairs."""
    columns = tl.arange(0, HALF)[None, :]
    first, second = (2 * columns, 2 * columns + 1) if INTERLEAVED else (columns, columns + rotated)
    turns = columns < rotated
    return tl.where(turns, first, columns + rotated), tl.where(turns, second, columns + half)


@triton.jit
def load_with_rope(
    source, live, cos_sin, norm, epsilon, half, rotated, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
):
    columns = tl.arange(0, HALF)[None, :]
    mask, turns = live & (columns < half), live & (columns < rotated)
    first, second = rope_sources(half, rotated, HALF, INTERLEAVED)
    a, b = tl.load(source + first, mask, 0.0), tl.load(source + second, mask, 0.0)
    if norm is not None:
        inverse = inverse_rms(a * a + b * b, 2 * half, epsilon)[:, None]
        a = a * inverse * tl.load(norm + first, columns < half, 0.0)
        b = b * inverse * tl.load(norm + second, columns < half, 0.0)
    cos, sin = tl.load(cos_sin + columns, turns, 1.0), tl.load(cos_sin + rotated + columns, turns, 0.0)
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def _encode(x, scale, cache):
    if cache.dtype.element_ty == tl.uint8:
        stored = to_float8(x / scale)
    else:
        stored = x.to(cache.dtype.element_ty)
    return stored


@triton.jit
def _decode(stored, DTYPE: tl.constexpr):
    if stored.dtype == tl.uint8:
        stored = tl.where((stored & 127) == 127, float("nan"), from_float8(stored)).to(DTYPE)
    return stored


@triton.jit(do_not_specialize=["table_index", "rows", "query_blocks"])
def prepare(
    queries, keys, values, absorbed, cos_sin, query_norm, key_norm,
    positions, page_table_offsets, page_tables, table_index, prepared, cache,
    rows, query_blocks, heads, kv_heads, query_stride, query_size, key_stride, value_stride,
    absorbed_stride, page_stride,
    query_epsilon, key_epsilon, key_scale, value_scale, part,
    PARTS: tl.constexpr, SIZE: tl.constexpr, LATENT: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROTATED: tl.constexpr, PAIRS: tl.constexpr, HALF: tl.constexpr, VALUE: tl.constexpr,
):  # fmt: skip
    """The first programs write queries into `prepared`, and the rest write keys and values into the cache."""
    half: tl.constexpr = (SIZE - LATENT) // 2
    value_size: tl.constexpr = LATENT if LATENT else SIZE
    pairs, columns, wide = block(PAIRS)[:, None], tl.arange(0, HALF)[None, :], tl.arange(0, VALUE)[None, :]
    if tl.program_id(0) < query_blocks:
        row, head = pairs // heads, pairs % heads
        live, query = row < rows, prepared + pairs * SIZE
        source = queries + row * query_stride + (head + 1) * query_size - 2 * half
        a, b = load_with_rope(
            source,
            live,
            cos_sin + row * 2 * ROTATED,
            query_norm,
            query_epsilon,
            half,
            ROTATED,
            HALF,
            INTERLEAVED,
        )
        tl.store(query + LATENT + columns, a.to(prepared.dtype.element_ty), live & (columns < half))
        tl.store(query + LATENT + half + columns, b.to(prepared.dtype.element_ty), live & (columns < half))
        if LATENT:
            plain = tl.load(absorbed + row * absorbed_stride + head * LATENT + wide, live & (wide < LATENT))
            tl.store(query + wide, plain.to(tl.float32).to(prepared.dtype.element_ty), live & (wide < LATENT))
    elif keys is not None:
        pairs -= query_blocks * PAIRS
        row, head = pairs // kv_heads, pairs % kv_heads
        position = tl.load(positions + row, row < rows, 0)
        directory = tl.load(page_table_offsets + row, row < rows, -1)
        # A row that only pads a step has no page tables.
        live = (directory >= 0) & (position // PAGE % PARTS == part)
        table = tl.load(page_tables + directory + table_index, live, 0)
        page = tl.load(page_tables + table + position // PAGE, live, 0).to(tl.int64) // PARTS
        entry = cache + page * page_stride + (head * PAGE + position % PAGE) * (SIZE if LATENT else 2 * SIZE)
        key, rope, mask = (
            row * key_stride + head * SIZE,
            cos_sin + row * 2 * ROTATED,
            live & (wide < value_size),
        )
        if LATENT:
            value = tl.load(keys + key + wide, mask, 0.0)
            value = value * inverse_rms(value * value, LATENT, key_epsilon)[:, None]
            value *= tl.load(key_norm + wide, wide < LATENT, 0.0)
            a, b = load_with_rope(
                keys + key + LATENT, live, rope, None, key_epsilon, half, ROTATED, HALF, INTERLEAVED
            )
        else:
            value = tl.load(values + row * value_stride + head * SIZE + wide, mask, 0.0)
            a, b = load_with_rope(
                keys + key, live, rope, key_norm, key_epsilon, half, ROTATED, HALF, INTERLEAVED
            )
        # Earlier rows of a tile multiply this value by zero, so it must be finite. If it isn't, the key
        # carries the NaN, to just the rows that see it.
        is_finite = finite(value)
        if cache.dtype.element_ty != tl.uint8:
            is_finite = finite(value.to(cache.dtype.element_ty).to(tl.float32))
        a = tl.where(tl.min(is_finite.to(tl.int32), 1)[:, None] > 0, a, float("nan"))
        value = tl.where(is_finite, value, 0.0)
        tl.store(entry + LATENT + columns, _encode(a, key_scale, cache), live & (columns < half))
        tl.store(entry + LATENT + half + columns, _encode(b, key_scale, cache), live & (columns < half))
        tl.store(entry + (0 if LATENT else SIZE) + wide, _encode(value, value_scale, cache), mask)


@triton.jit
def _safe_max(top):
    """Return what to subtract from scores before `exp2`, so that no empty row computes inf - inf."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def _merge(top, weight, sums, other_top, other_weight, other_sums):
    both = tl.maximum(top, other_top)
    left, right = tl.exp2(top - _safe_max(both)), tl.exp2(other_top - _safe_max(both))
    return both, weight * left + other_weight * right, sums * left[:, None] + other_sums * right[:, None]


@triton.jit
def _normalize(top, weight, sums, scale, sinks, head, live, out):
    """A head's sink joins the sum of the weights, as the score of a position whose value is zero."""
    if sinks is not None:
        weight += tl.exp2(tl.load(sinks + head, live, 0.0) * 1.4426950408889634 - top)
    return (sums * (scale / weight)[:, None]).to(out.dtype.element_ty)


@triton.jit
def _empty(PAIRS: tl.constexpr, VALUE: tl.constexpr):
    top = tl.full([PAIRS], float("-inf"), tl.float32)
    return top, tl.zeros([PAIRS], tl.float32), tl.zeros([PAIRS, VALUE], tl.float32)


# A piece starts with the weighted values. It ends with its stripe's number of segments, if those have
# programs of their own, then the largest score and the sum of the weights.
@triton.jit
def _load_piece(piece, live, SIZE: tl.constexpr, PIECE: tl.constexpr, VALUE: tl.constexpr):
    wide = tl.arange(0, VALUE)[None, :]
    top, weight = tl.load(piece + PIECE - 2, live, float("-inf")), tl.load(piece + PIECE - 1, live, 0.0)
    return top, weight, tl.load(piece[:, None] + wide, live[:, None] & (wide < SIZE), 0.0)


@triton.jit
def _store_piece(piece, live, top, weight, sums, SIZE: tl.constexpr, PIECE: tl.constexpr):
    wide = tl.arange(0, sums.shape[1])[None, :]
    tl.store(piece[:, None] + wide, sums, live[:, None] & (wide < SIZE))
    tl.store(piece + PIECE - 2, top, live)
    tl.store(piece + PIECE - 1, weight, live)


@triton.jit
def _merge_after(piece, live, top, weight, sums, SIZE: tl.constexpr, PIECE: tl.constexpr):
    """Merge a piece that this program stored with a later partial result."""
    # One thread may load what another has stored, or will store next.
    tl.debug_barrier()
    old_top, old_weight, old_sums = _load_piece(piece, live, SIZE, PIECE, sums.shape[1])
    tl.debug_barrier()
    return _merge(old_top, old_weight, old_sums, top, weight, sums)


@triton.jit
def _segment_of(position, SEGMENT: tl.constexpr):
    return tl.minimum(position // SEGMENT, MAX_SEGMENTS - 1)


@triton.jit
def _online_softmax(
    query, rope_query, positions, lowest, highest, window, stripe, segment, table, cache, page_stride, scale,
    masks, ahead, PARTS: tl.constexpr, SIZE: tl.constexpr, LATENT: tl.constexpr, KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
):  # fmt: skip
    """Return the partial result of one stripe of one segment.

    No row of the tile sees a position outside `lowest` to `highest`. Neither those positions nor their
    entries in the page table are read, since they may hold anything.
    """
    value_size: tl.constexpr = LATENT if LATENT else SIZE
    entry_size: tl.constexpr = SIZE if LATENT else 2 * SIZE
    reach: tl.constexpr = KEYS * STRIPES
    begin = tl.maximum(lowest // reach * reach, segment * SEGMENT)
    end = tl.where(segment == _segment_of(highest, SEGMENT), highest + 1, (segment + 1) * SEGMENT)
    top, weight, sums = _empty(query.shape[0], query.shape[1])
    each, wide = tl.arange(0, KEYS), tl.arange(0, query.shape[1])[None, :]
    for start in range(begin + stripe * PAGE, end, reach):
        seen = start + each // PAGE * (PAGE * STRIPES) + each % PAGE
        held = (seen >= lowest) & (seen <= highest)
        page = tl.load(table + seen // PAGE, held, 0).to(tl.uint32) // PARTS
        entries = (cache + page.to(tl.int64) * page_stride + each % PAGE * entry_size)[:, None]
        mask = held[:, None] & (wide < value_size)
        keys = _decode(tl.load(entries + wide, mask, 0.0), query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if LATENT:
            narrow = tl.arange(0, rope_query.shape[1])[None, :]
            ends = tl.load(entries + LATENT + narrow, held[:, None] & (narrow < SIZE - LATENT), 0.0)
            scores = tl.dot(rope_query, tl.trans(_decode(ends, query.dtype)), scores, input_precision="ieee")
            values = keys
        else:
            values = _decode(tl.load(entries + SIZE + wide, mask, 0.0), query.dtype)
        behind = positions[:, None] - seen[None, :]
        visible = behind.to(tl.uint32) < window.to(tl.uint32)
        if ahead is not None:
            visible |= (behind < 0) & (behind + ahead[:, None] >= 0)
        scores = tl.where(visible, scores * scale, float("-inf"))
        if masks is not None:
            words = tl.load(masks[:, None] + seen[None, :] // 32, (behind >= 0) & held[None, :], 0)
            scores = tl.where(((words >> (seen[None, :] % 32)) & 1) != 0, scores, float("-inf"))
        both = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - _safe_max(both)[:, None]), tl.exp2(top - _safe_max(both))
        top, weight = both, weight * rescale + tl.sum(weights, 1)
        sums = tl.dot(weights.to(query.dtype), values, sums * rescale[:, None], input_precision="ieee")
    return top, weight, sums


@triton.jit
def _tile_pairs(tile, GROUP: tl.constexpr, TILE_GROUP: tl.constexpr, PAIRS: tl.constexpr):
    """Return for each pair of the tile whether it exists, its row within the tile, and its head.

    All layers share the tiles, which have `TILE_GROUP` pairs for a row. A layer may have fewer heads than
    that.
    """
    pairs = tl.load(tile + 3) + tl.arange(0, PAIRS)
    live = (pairs <= tl.load(tile + 4)) & (pairs % TILE_GROUP < GROUP)
    return live, pairs // TILE_GROUP, tl.program_id(1) * GROUP + pairs % TILE_GROUP


@triton.jit
def _result_addresses(
    tile, array, row_stride, head_stride, GROUP: tl.constexpr, TILE_GROUP: tl.constexpr, PAIRS: tl.constexpr
):
    """Return where each pair's result goes in an array, and whether the pair exists.

    It reads the tile again at each call. Addresses that were kept across the loop over keys would spill.
    """
    live, row, head = _tile_pairs(tile, GROUP, TILE_GROUP, PAIRS)
    return array + (tl.load(tile + 1) + row).to(tl.int64) * row_stride + head * head_stride, live


@triton.jit(do_not_specialize=["window", "table_index", "selected", "part"])
def attend(
    queries, cache, tiles, page_tables, out, out_stride, pieces, pieces_stride, segment_pieces,
    window, scale, value_scale, table_index, sinks, masks, mask_stride, selected, ahead, part,
    PAGE_STRIDE: tl.constexpr, TILE_GROUP: tl.constexpr,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, PARTS: tl.constexpr, SIZE: tl.constexpr,
    LATENT: tl.constexpr, PIECE: tl.constexpr, PAIRS: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr,
    VALUE: tl.constexpr, ROPE: tl.constexpr,
):  # fmt: skip
    """Attend for a tile of rows, each with the `GROUP` heads that share a key. `scale` includes log2(e).

    `selected` is 1 if the queries are only the logits rows', and otherwise 0.

    There are three ways to divide the work, and all give the same bits:
    - With `out`, the program is fused: it takes every stripe and writes the result.
    - With `segment_pieces`, it takes some segments of one stripe and writes a piece for each.
    - Otherwise it takes one whole stripe and writes that stripe's piece.
    """
    value_size: tl.constexpr = LATENT if LATENT else SIZE
    own_stripes: tl.constexpr = STRIPES // PARTS
    tile, kv_head = tiles + tl.program_id(0) * TILE, tl.program_id(1)
    position, first, last = tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
    lowest, highest = (
        tl.maximum(position + first // TILE_GROUP - window + 1, 0),
        position + last // TILE_GROUP,
    )
    if ahead is not None:
        # No row sees further than the tile's last.
        ahead += tl.load(tile) * IMAGE_ROW
        highest += tl.load(ahead + last // TILE_GROUP * IMAGE_ROW, last >= first, 0)
    first_segment = _segment_of(lowest, SEGMENT)
    segments = _segment_of(highest, SEGMENT) - first_segment + 1
    worker, own_stripe = tl.program_id(2) // own_stripes, tl.program_id(2) % own_stripes
    if (last < first) | (worker >= segments):
        return
    live, row, head = _tile_pairs(tile, GROUP, TILE_GROUP, PAIRS)
    source = (queries + ((tl.load(tile + selected) + row).to(tl.int64) * KV_HEADS * GROUP + head) * SIZE)[
        :, None
    ]
    rows_ahead = ahead
    if ahead is not None:
        rows_ahead = tl.load(ahead + tl.minimum(row, last // TILE_GROUP) * IMAGE_ROW)
    if masks is not None:
        masks += (tl.load(tile) + tl.minimum(row, last // TILE_GROUP)).to(tl.int64) * mask_stride
    wide, narrow = tl.arange(0, VALUE)[None, :], tl.arange(0, ROPE)[None, :]
    query = tl.load(source + wide, live[:, None] & (wide < value_size), 0.0)
    rope_query = query
    if LATENT:
        rope_query = tl.load(source + LATENT + narrow, live[:, None] & (narrow < SIZE - LATENT), 0.0)
    head_stride: tl.constexpr = PAGE * (SIZE if LATENT else 2 * SIZE)
    table = page_tables + tl.load(page_tables + tl.load(tile + 5) + table_index)
    own = cache + kv_head * head_stride
    pieces += own_stripe * PIECE
    head_pieces: tl.constexpr = own_stripes * PIECE
    if out is not None:
        top, weight, sums = _empty(PAIRS, VALUE)
        for turn in range(segments * STRIPES):
            stripe, index = turn // segments, turn % segments
            its_top, its_weight, its_sums = _online_softmax(
                query, rope_query, position + row, lowest, highest, window, stripe, first_segment + index,
                table, own, PAGE_STRIDE, scale, masks, rows_ahead, PARTS, SIZE, LATENT, KEYS, SEGMENT,
            )  # fmt: skip
            top, weight, sums = _merge(top, weight, sums, its_top, its_weight, its_sums)
            # With one segment, the registers gather the stripes. With more, they gather one stripe's
            # segments, and the earlier stripes wait in a piece.
            if (segments > 1) & (index == segments - 1):
                piece, exists = _result_addresses(
                    tile, pieces, pieces_stride, head_pieces, GROUP, TILE_GROUP, PAIRS
                )
                top, weight, sums = _merge_after(
                    piece, exists & (stripe > 0), top, weight, sums, value_size, PIECE
                )
                if stripe < STRIPES - 1:
                    _store_piece(piece, exists, top, weight, sums, value_size, PIECE)
                    top, weight, sums = _empty(PAIRS, VALUE)
        target, live = _result_addresses(tile, out, out_stride, value_size, GROUP, TILE_GROUP, PAIRS)
        result = _normalize(top, weight, sums, value_scale, sinks, head, live, out)
        tl.store(target[:, None] + wide, result, live[:, None] & (wide < value_size))
    else:
        # Whatever the compiler hoisted out of this loop would take registers from the loop over keys.
        for index in tl.range(worker, segments, tl.num_programs(2) // own_stripes, disable_licm=True):
            top, weight, sums = _online_softmax(
                query, rope_query, position + row, lowest, highest, window, own_stripe * PARTS + part,
                first_segment + index, table, own, PAGE_STRIDE, scale, masks, rows_ahead, PARTS, SIZE, LATENT,
                KEYS, SEGMENT,
            )  # fmt: skip
            piece, exists = _result_addresses(
                tile, pieces, pieces_stride, head_pieces, GROUP, TILE_GROUP, PAIRS
            )
            if index == 0:
                # The first segment goes straight to the stripe's piece, so a short context needs no merge.
                _store_piece(piece, exists, top, weight, sums, value_size, PIECE)
                if segment_pieces is not None:
                    tl.store(piece + PIECE - 3, segments.to(tl.float32), exists)
            elif segment_pieces is None:
                top, weight, sums = _merge_after(piece, exists, top, weight, sums, value_size, PIECE)
                _store_piece(piece, exists, top, weight, sums, value_size, PIECE)
            else:
                piece, exists = _result_addresses(
                    tile, segment_pieces + (own_stripe * MAX_SEGMENTS + index) * PIECE,
                    KV_HEADS * GROUP * head_pieces * MAX_SEGMENTS, head_pieces * MAX_SEGMENTS, GROUP,
                    TILE_GROUP, PAIRS,
                )  # fmt: skip
                _store_piece(piece, exists, top, weight, sums, value_size, PIECE)


@triton.jit(do_not_specialize=["rows"])
def merge_segments(
    pieces, pieces_stride, segment_pieces, is_split, rows, heads,
    PARTS: tl.constexpr, SIZE: tl.constexpr, PIECE: tl.constexpr, PAIRS: tl.constexpr, VALUE: tl.constexpr,
):  # fmt: skip
    """Merge each stripe's later segments into its piece, for the rows that `is_split` marks."""
    own_stripes: tl.constexpr = STRIPES // PARTS
    each = block(PAIRS * own_stripes)
    row = each // (heads * own_stripes)
    piece = pieces + row * pieces_stride + each % (heads * own_stripes) * PIECE
    segments = tl.load(piece + PIECE - 3, tl.load(is_split + row, row < rows, 0) != 0, 0.0).to(tl.int32)
    most = tl.max(segments, 0)
    if most > 1:
        top, weight, sums = _load_piece(piece, segments > 1, SIZE, PIECE, VALUE)
        for index in tl.range(1, most, num_stages=3):
            later = segment_pieces + (each * MAX_SEGMENTS + index) * PIECE
            its_top, its_weight, its_sums = _load_piece(later, index < segments, SIZE, PIECE, VALUE)
            top, weight, sums = _merge(top, weight, sums, its_top, its_weight, its_sums)
        tl.debug_barrier()
        _store_piece(piece, segments > 1, top, weight, sums, SIZE, PIECE)


@triton.jit(do_not_specialize=["rows"])
def merge_stripes(
    pieces, segment_pieces, is_split, out, out_stride, rows, heads, value_scale, sinks,
    PARTS: tl.constexpr, SIZE: tl.constexpr, PIECE: tl.constexpr, PAIRS: tl.constexpr, VALUE: tl.constexpr,
):  # fmt: skip
    """Give the results of the rows that `is_split` marks. A row's pieces are `[rank, head, stripe]`.

    With `segment_pieces`, on a rank that holds every stripe, it first does the work of `merge_segments`.
    """
    if segment_pieces is not None:
        stride = heads * STRIPES * PIECE
        merge_segments(
            pieces, stride, segment_pieces, is_split, rows, heads, PARTS, SIZE, PIECE, PAIRS, VALUE
        )
        tl.debug_barrier()
    pairs, wide = block(PAIRS), tl.arange(0, VALUE)[None, :]
    row, head = pairs // heads, pairs % heads
    live = tl.load(is_split + row, row < rows, 0) != 0
    top, weight, sums = _empty(PAIRS, VALUE)
    for stripe in tl.static_range(STRIPES):
        index = ((row * PARTS + stripe % PARTS) * heads + head) * (STRIPES // PARTS) + stripe // PARTS
        its_top, its_weight, its_sums = _load_piece(pieces + index * PIECE, live, SIZE, PIECE, VALUE)
        top, weight, sums = _merge(top, weight, sums, its_top, its_weight, its_sums)
    target = (out + row * out_stride + head * SIZE)[:, None] + wide
    tl.store(
        target,
        _normalize(top, weight, sums, value_scale, sinks, head, live, out),
        live[:, None] & (wide < SIZE),
    )
