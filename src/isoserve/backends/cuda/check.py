"""Checks the compiled matmul and attention kernels at start-up, on the GPU that will run them.

Each kernel must pass two tests:
- It must agree with PyTorch. If it doesn't, it was miscompiled, and the engine refuses to start.
- It must give the same bits as a reference way of dividing the work. Nothing documents that tensor cores
  round alike in every shape of instruction. A tile that differs is dropped, and a slower one takes its place.

The reference is the same everywhere, so ranks and replicas need not drop the same tiles. The checks run on
small inputs of their own, through the very kernels that steps will use.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from isoserve.backends.cuda.attention import (
    NO_WINDOW,
    AttentionLauncher,
    AttentionRows,
    LayerArguments,
    merge_stripes,
)
from isoserve.backends.cuda.check_inputs import ACTIVATIONS, Random, integer_matrix
from isoserve.backends.cuda.device import DTYPES, Launch, cdiv
from isoserve.backends.cuda.matmul import ExpertRows, Matmul
from isoserve.backends.cuda.tiles import SPLIT_K_ROWS, Tile, reference_tile
from isoserve.config import PAGE_SIZE, pages_for
from isoserve.errors import SetupError

logger = logging.getLogger("isoserve")
# Nearly the tallest tile, and more than that, so that a tile overhangs.
_MATMUL_ROWS = 251
_ATTENTION_ROWS = 36
# The second window starts inside a page.
_WINDOWS = NO_WINDOW, 1029


def _miscompiled(kernel: str) -> SetupError:
    return SetupError(
        f"The GPU kernel for {kernel} gives wrong results in the start-up check. Try another version of "
        "Triton, or use --device cpu."
    )


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def _run(launches: Iterable[Launch]) -> None:
    for launch in launches:
        launch()


def distinct_matmuls(matmuls: Iterable[Matmul]) -> list[Matmul]:
    """Return the first of each set of matmuls that run the same compiled kernels."""
    first: dict[object, Matmul] = {}
    for matmul in matmuls:
        first.setdefault(matmul.key, matmul)
    return list(first.values())


def tile_launches(matmuls: Iterable[Matmul]) -> Iterator[Launch]:
    """Yield launches with the tiles that the check starts from, so that they can be compiled together."""
    for matmul in distinct_matmuls(matmuls):
        tiles = [matmul.tiles.choose(matmul.shape(bucket)) for bucket in matmul.buckets]
        for tile in dict.fromkeys([*tiles, reference_tile(matmul.shape(1))]):
            yield from matmul.launches(1, tile, matmul.device.zeros(1, dtype=torch.int64))


def route_in_turn(experts: ExpertRows, tokens: int, num_experts: int) -> None:
    """Fill the lists of the experts' rows, so that row `i` goes to expert `i % num_experts`."""
    rows = torch.arange(tokens * experts.top, device=experts.members.device)
    experts.members[rows % num_experts, rows // num_experts] = rows.int()
    experts.counts.zero_().index_add_(0, rows % num_experts, torch.ones_like(rows, dtype=torch.int32))


class MatmulCheck:
    """Runs one matmul's kernels in its own buffers, with small matrices in place of the model's."""

    def __init__(self, matmul: Matmul) -> None:
        random, experts, heads = Random(matmul.device), matmul.experts, matmul.heads
        # The heads or the experts take two matrices in turn.
        self._matrices = [integer_matrix(matmul.matrix, random) for _ in range(min(2, matmul.num_matrices))]
        self._matmul = matmul.with_matrices([self._matrices[i % 2][0] for i in range(matmul.num_matrices)])
        self._tokens, self._top = min(_MATMUL_ROWS, matmul.max_rows), experts.top if experts else 1
        # So few experts get rows that their tiles fill up.
        self._num_experts = min(matmul.num_matrices, self._top + 1)
        self._rows_per_input = experts.rows_per_input if experts else 1
        inputs, outputs = self._matmul.matrix.inputs, self._matmul.matrix.outputs
        shape = self._tokens * self._top // self._rows_per_input, heads, inputs
        self._x = torch.unflatten(matmul.x[: shape[0]], 1, (heads, -1))[..., :inputs]
        self._out = torch.unflatten(matmul.out[: self._tokens * self._top], 1, (heads, -1))[..., :outputs]
        self._residual = random.integers(-2, 2, len(self._out), outputs)
        # Sums of these are exact in any order. The power of two keeps a gated result within float16's range.
        self._exact_inputs = random.integers(-2, 2, *shape) / 2**10
        # Sums of these round at every step. In every other row two large terms cancel, which moves the
        # rounding errors up into the leading bits, where rounding the result to 16 bits can't hide them.
        self._rounding_inputs = random.normal(*shape) * 2 ** random.integers(-14, -8, *shape)
        self._rounding_inputs[::2, :, 0], self._rounding_inputs[::2, :, -1] = 2**8, -(2**8)
        self._expected = self._torch_result()
        self._reference = self._checked_result(reference_tile(matmul.shape(1)))

    def _torch_result(self) -> torch.Tensor:
        matmul, x = self._matmul, self._exact_inputs.repeat_interleave(self._rows_per_input, 0)
        results = [
            torch.matmul(x, weights.T) + (0 if m.bias is None else m.bias) for m, weights in self._matrices
        ]
        if matmul.experts:
            member = torch.arange(len(x), device=x.device)[:, None, None] % self._num_experts
        else:
            member = torch.arange(matmul.heads, device=x.device)[:, None]
        result = torch.where(member % 2 == 0, results[0], results[-1])
        if matmul.matrix.gate:
            gate, up = result.chunk(2, -1)
            up = up.clamp(-7, 7) + 1 if matmul.matrix.gate == "clamped_silu" else up
            result = up * ACTIVATIONS[matmul.matrix.gate](gate)
        result = ACTIVATIONS[matmul.matrix.activation](result)
        return result if matmul.residual is None else result + self._residual[:, None]

    def _result(self, tile: Tile, inputs: torch.Tensor) -> torch.Tensor:
        matmul, order = self._matmul, self._matmul.matrix.order
        tokens = min(self._tokens, SPLIT_K_ROWS - 5) if tile.split_k else self._tokens
        self._out.fill_(math.nan)
        self._x[..., slice(None) if order is None else order.long()] = inputs.to(self._x.dtype)
        if matmul.residual is not None:
            matmul.residual[: len(self._residual), : self._residual.shape[1]] = self._residual
        if matmul.experts:
            route_in_turn(matmul.experts, tokens, self._num_experts)
        _run(matmul.launches(tokens, tile, matmul.device.zeros(tokens, dtype=torch.int64)))
        return self._out[: tokens * self._top].clone()

    def _checked_result(self, tile: Tile) -> torch.Tensor:
        """Raise if the tile disagrees with PyTorch. Return its result for the inputs whose sums round."""
        result = self._result(tile, self._exact_inputs)
        expected = self._expected[: len(result)]
        if self._matmul.matrix.gate or self._matmul.matrix.activation != "none":
            # The activation is not exact, and so may tip the rounding of the result.
            error = torch.finfo(result.dtype).eps + 1e-5
            correct = torch.allclose(result.float(), expected, rtol=error, atol=1e-5)
        else:
            correct = torch.equal(result, expected.to(result.dtype))
        if not correct:
            raise _miscompiled(f"the matmul '{self._matmul.shape(1).name}' with {tile}")
        return self._result(tile, self._rounding_inputs)

    def gives_reference_bits(self, tile: Tile) -> bool:
        """Return whether the tile adds in the reference tile's order. Raise if its results are wrong."""
        result = self._checked_result(tile)
        return _same_bits(result, self._reference[: len(result)])


def _drop_differing_tiles(matmul: Matmul) -> bool:
    """Check the tile of each batch bucket, and replace those that differ. Return whether any did."""
    check, dropped = MatmulCheck(matmul), False
    agrees = {reference_tile(matmul.shape(1)): True}
    for shape in map(matmul.shape, matmul.buckets):
        while True:
            if (tile := matmul.tiles.choose(shape)) not in agrees:
                agrees[tile] = check.gives_reference_bits(tile)
            if agrees[tile]:
                break
            logger.warning("On this GPU, %s gives other bits for '%s', so it is not used.", tile, shape.name)
            matmul.tiles.reject(shape, tile)
            dropped = True
    return dropped


class AttentionCheck:
    """Runs attention for the end of one prompt, in a small cache of its own that spans three segments.

    Where ranks divide the cache, it plays each of them in turn.
    """

    def __init__(self, launcher: AttentionLauncher, window: int) -> None:
        self._launcher, self._device, shape, parts = launcher, launcher.device, launcher.shape, launcher.parts
        random, self._length = Random(launcher.device), 2 * launcher.segment_size + _ATTENTION_ROWS // 2
        pages = cdiv(pages_for(self._length), parts) * parts
        entry_size = shape.head_size * (1 if shape.latent else 2)
        # Every type of cache holds these exactly.
        entries = random.integers(-3, 3, pages, launcher.kv_heads, PAGE_SIZE, entry_size, dtype=torch.float16)
        stored = entries.to(torch.float8_e4m3fn if shape.dtype == "fp8" else DTYPES[shape.dtype])
        self._caches = [stored.view(DTYPES[shape.dtype])[part::parts].contiguous() for part in range(parts)]
        # A directory of one page table, and then that table.
        self._page_tables = self._upload([1, *range(pages)])
        self._queries = random.normal(_ATTENTION_ROWS, launcher.heads, shape.head_size).to(launcher.dtype)
        # These rows weigh all their keys alike, so their sums are exact, and one missing key shows.
        self._queries[::4] = 0
        self._arguments = LayerArguments(window, shape.head_size**-0.5 * math.log2(math.e), 1.0, 0)
        self._expected, self._tolerance = self._torch_result(entries.transpose(0, 1).flatten(1, 2))
        self._device.compile(self._every_launch())
        self._reference = self._checked_result(_ATTENTION_ROWS, fused=False, workers=1)

    def _upload(self, values: Iterable[int]) -> torch.Tensor:
        return self._device.upload(np.array(list(values), np.int32))

    def _torch_result(self, entries: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the result and a bound on its error. `entries` is `[KV head, position, entry]`."""
        launcher, size = self._launcher, self._launcher.shape.head_size
        positions = torch.arange(entries.shape[1], device=entries.device)
        behind = positions[self._length - _ATTENTION_ROWS : self._length, None] - positions
        hidden = (behind < 0) | (behind >= self._arguments.window)
        results, bounds = [], []
        for head, queries in enumerate(self._queries.double().unbind(1)):
            own = entries[head // (launcher.heads // launcher.kv_heads)].double()
            values = own[:, : launcher.value_size] if launcher.shape.latent else own[:, size:]
            weights = (queries @ own[:, :size].T * size**-0.5).masked_fill(hidden, -math.inf).softmax(-1)
            results.append(weights @ values)
            # The kernel rounds each weight to the type of the queries.
            bounds.append(weights @ values.abs() * (torch.finfo(launcher.dtype).eps + 1e-4))
        tolerance = torch.cat(bounds, 1)
        tolerance[::4] = 1e-6
        return torch.cat(results, 1), tolerance

    def _plan(
        self, count: int, fused: bool, workers: int, dtype: torch.dtype
    ) -> tuple[list[Launch], torch.Tensor]:
        """Return the launches that attend for the prompt's last `count` rows, and their output."""
        launcher, parts, (group, pairs, _) = self._launcher, self._launcher.parts, self._launcher.tiling
        origin = _ATTENTION_ROWS - count, 0, self._length - count
        each = ((*origin, i, min(i + pairs, count * group) - 1, 0) for i in range(0, count * group, pairs))
        tiles = self._upload(itertools.chain(*each))
        split = self._upload([not fused] * count)
        rows = AttentionRows(count, split, *((tiles[:0], tiles) if fused else (tiles, tiles[:0])))
        pieces = self._device.zeros(count, parts, launcher.heads * launcher.piece_width, dtype=torch.float32)
        out = self._device.zeros(count, launcher.heads * launcher.value_size, dtype=dtype)
        launches: list[Launch] = []
        for part, cache in enumerate(self._caches):
            arrays = self._queries, cache, self._page_tables, pieces[:, part], out if parts == 1 else None
            launches += launcher.launches(rows, *arrays, self._arguments, part, workers)
        if parts > 1:
            launches.append(merge_stripes(self._device, parts, launcher.value_size, rows, pieces, out, 1.0))
        return launches, out

    def _every_launch(self) -> Iterator[Launch]:
        """Yield launches of all the kernels that `_check_attention` runs."""
        for dtype in torch.float32, self._launcher.dtype:
            yield from self._plan(1, fused=False, workers=1, dtype=dtype)[0]
            if self._launcher.tiling.fuses:
                yield from self._plan(1, fused=True, workers=1, dtype=dtype)[0]
            if self._launcher.max_parallel_rows:
                yield from self._plan(1, fused=False, workers=2, dtype=dtype)[0]

    def _result(self, count: int, fused: bool, workers: int, dtype: torch.dtype) -> torch.Tensor:
        launches, out = self._plan(count, fused, workers, dtype)
        _run(launches)
        return out

    def _checked_result(self, count: int, fused: bool, workers: int) -> torch.Tensor:
        """Raise if attention disagrees with PyTorch. Return its result before the rounding to 16 bits."""
        result, dtype = self._result(count, fused, workers, torch.float32), self._launcher.dtype
        correct = bool(((result - self._expected[-count:]).abs() <= self._tolerance[-count:]).all())
        # Steps run another compiled kernel, which rounds the result.
        if not correct or not _same_bits(self._result(count, fused, workers, dtype), result.to(dtype)):
            raise _miscompiled("fused attention" if fused else "attention")
        return result

    def gives_reference_bits(self, count: int, fused: bool = False, workers: int = 1) -> bool:
        """Return whether this division of the work changes no bit. Raise if its results are wrong."""
        return _same_bits(self._checked_result(count, fused, workers), self._reference[-count:])


def _check_attention(launcher: AttentionLauncher) -> None:
    for window in _WINDOWS:
        check = AttentionCheck(launcher, window)
        if not check.gives_reference_bits(1):
            raise SetupError(
                "On this GPU, attention gives a row other bits alone than in a prompt, so replies would not "
                "be reproducible. Try another version of Triton, or use --device cpu."
            )
        if launcher.tiling.fuses and not check.gives_reference_bits(_ATTENTION_ROWS, fused=True):
            logger.warning("On this GPU, fused attention gives other bits, so prompts use a slower kernel.")
            launcher.tiling = launcher.tiling._replace(fuses=False)
        rows = min(launcher.max_parallel_rows, 4)
        if rows and not check.gives_reference_bits(rows, workers=2):
            logger.warning("On this GPU, parallel segments give other bits, so long contexts are slower.")
            launcher.max_parallel_rows = 0


def check_kernels(matmuls: Iterable[Matmul], *attentions: AttentionLauncher) -> None:
    """Check a program's kernels. Raise `SetupError` if one is wrong. Call it before any step."""
    distinct = distinct_matmuls(matmuls)
    # Matmuls of one shape share their tiles, so a tile that replaces another must be checked for them all.
    while sum(map(_drop_differing_tiles, distinct)):
        pass
    for attention in attentions:
        _check_attention(attention)
    # Graphs and NCCL can't use the memory that PyTorch keeps.
    torch.cuda.empty_cache()
