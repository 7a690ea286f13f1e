"""The tensors of a GGUF file, as a Hugging Face checkpoint would have them."""

import functools
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from decimal import Context, Decimal
from typing import Any, cast

import gguf
import numpy as np
import xxhash
from numpy.typing import NDArray

from isoserve.backends.blocks import BLOCK_SIZES, BlockCode
from isoserve.backends.stored import Array, Dtype, Quantized, Stored
from isoserve.errors import SetupError
from isoserve.weights.progress import progress
from isoserve.weights.quantization.base import Scheme
from isoserve.weights.readers.base import Tensors
from isoserve.weights.readers.gguf.header import Entry, Header
from isoserve.weights.readers.gguf.hyperparameters import Hyperparameters
from isoserve.weights.readers.gguf.names import Place, TensorNames

logger = logging.getLogger("isoserve")

PLAIN_TYPES: dict[str, tuple[Dtype, Any]] = {
    "F32": ("float32", np.float32),
    "F16": ("float16", np.float16),
    "BF16": ("bfloat16", np.uint16),
}
# The converter adds 1 to these architectures' norm weights. Their families add it too, so `read` removes it.
_SHIFTED_NORMS = ("gemma3", "qwen3next", "qwen35", "qwen35moe")
# The norm inside a gated delta net is the only one that isn't shifted.
_SHIFTED_NORM_NAME = re.compile(r"(?<!linear_attn\.)norm\.weight$")
_PARTIAL_DIGEST_BYTES = 1024
_REMEDY = "download the model again."


@functools.cache
def _warn_of_decoding(kind: str) -> None:
    inputs, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    logger.warning(
        "%s has no kernel here, so its tensors are decoded as they load. They then take up to 16 bits a "
        "weight (32 in float32) in place of %.2f, and a stream reads them that much more slowly.",
        kind,
        8 * size / inputs,
    )


def _decoded(entry: Entry, data: NDArray[np.uint8]) -> Stored:
    """Return an entry's rows as they are stored if a kernel takes their type, and otherwise in float32."""
    if entry.type in PLAIN_TYPES:
        dtype, numpy_type = PLAIN_TYPES[entry.type]
        return Array(dtype, data.view(numpy_type))
    if entry.type in BLOCK_SIZES:
        inputs, scales = entry.shape[-1], np.ones((len(data), 1), np.float32)
        return Quantized(
            code=cast(BlockCode, entry.type), codes=data, inputs=inputs, group_size=inputs, scales=scales
        )
    try:
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[entry.type])
    except NotImplementedError:
        raise SetupError(
            f"{entry.name!r} has the type {entry.type}, which can't be decoded; use another file."
        ) from None
    _warn_of_decoding(entry.type)
    return Array("float32", np.asarray(values, np.float32))


def _stacked(first: Stored, second: Stored) -> Stored:
    """Join the rows of two matrices. The result stays quantized only if both have the same type."""
    if isinstance(first, Quantized) and isinstance(second, Quantized) and first.code == second.code:
        return replace(
            first,
            codes=np.vstack([first.codes, second.codes]),
            scales=np.vstack([first.scales, second.scales]),
        )
    return Array("float32", np.vstack([first.float32(), second.float32()]))


def _log_of_negated(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Recover `A_log`, which the converter stores as `-exp(A_log)`.

    `decimal` gives the same bits on every machine, which numpy's `log` doesn't.
    """
    context = Context(prec=20, traps=[])
    return np.array([float(context.ln(Decimal(-value))) for value in values.tolist()], np.float32)


class GgufTensors(Tensors):
    """Checks each tensor's shape, undoes the converter's changes, and hashes what is read."""

    def __init__(self, header: Header, hparams: Hyperparameters) -> None:
        self._header, self._hparams, self._names = header, hparams, TensorNames(header, hparams)
        self._unread = set(header.entries)
        self._digest, self._partial_digest = xxhash.xxh3_128(), xxhash.xxh3_128()
        self._hashes_every_byte = True
        self._report_progress: Callable[[int], None] | None = None

    @contextmanager
    def loading(self, *, first_rank: bool, progress_bar: bool) -> Iterator[None]:
        self._hashes_every_byte = first_rank
        total = sum(entry.size for entry in self._header.entries.values())
        with progress(total, progress_bar) if first_rank else nullcontext() as self._report_progress:
            yield

    def unread(self) -> "GgufTensors":
        return GgufTensors(self._header, self._hparams)

    def __contains__(self, name: str) -> bool:
        # Experts are always read one by one, so a name without a suffix is never a stack of them.
        return name.endswith((".weight", ".bias")) and self._names.find(name) is not None

    def dtype(self) -> Dtype | None:
        largest = max(self._header.entries.values(), key=lambda entry: entry.size)
        return PLAIN_TYPES[largest.type][0] if largest.type in PLAIN_TYPES else None

    def read(self, name: str, *shape: int) -> Array:
        place = self._find(name, shape[0])
        values = self._load(name, place).float32()
        if values.size != math.prod(shape):
            raise _wrong_shape(place.entry, shape)
        values = values.reshape(shape) if place.row_order is None else values.reshape(shape)[place.row_order]
        if name.endswith(".A_log"):
            values = _log_of_negated(values)
        elif self._hparams.architecture in _SHIFTED_NORMS and _SHIFTED_NORM_NAME.search(name):
            values = values - 1
        return Array("float32", values)

    def read_matrix(self, module: str, outputs: int, inputs: int, scheme: Scheme | None) -> Stored:
        if module.endswith("shared_mlp.input_linear"):
            # The converter splits Granite's fused gate and up projection in two.
            halves = (module.replace("input_linear", half) for half in ("gate_proj", "up_proj"))
            return _stacked(*(self.read_matrix(half, outputs // 2, inputs, scheme) for half in halves))
        if module.endswith(".kv_b_proj") and f"{module}.weight" not in self:
            return self._joined_latent_projections(module, outputs, inputs)
        place = self._find(f"{module}.weight", outputs)
        order = place.row_order
        if place.entry.shape[-1] != inputs or (len(place.rows) if order is None else len(order)) != outputs:
            raise _wrong_shape(place.entry, (outputs, inputs))
        if order is not None and order.max() >= len(place.rows):
            raise _wrong_shape(place.entry, (outputs, inputs))
        matrix = self._load(module, place)
        matrix = matrix if order is None else matrix.rows(order)
        if place.column_order is None:
            return matrix
        if isinstance(matrix, Quantized):
            # A block may span two heads, so the columns stay in place and the matmul permutes its inputs.
            return replace(matrix, order=place.column_order.astype(np.int32))
        return Array(matrix.dtype, matrix.values[:, np.argsort(place.column_order)])

    def read_router(self, module: str, experts: int, inputs: int, scheme: Scheme | None) -> Stored:
        return self.read_matrix(module, experts, inputs, scheme)

    def read_embedding(self, module: str, vocabulary: int, width: int, scheme: Scheme | None) -> Stored:
        return self.read_matrix(module, vocabulary, width, scheme)

    def _joined_latent_projections(self, module: str, outputs: int, latent: int) -> Array:
        """The converter splits latent attention's up projection in two, and transposes the keys' part."""
        heads, value_size = self._hparams.attention_head_count, self._hparams.attention_value_length_mla
        keys = self.read(
            f"{module.replace('kv_b', 'k_b')}.weight", heads, latent, outputs // heads - value_size
        )
        values = self.read(f"{module.replace('kv_b', 'v_b')}.weight", heads, value_size, latent)
        return Array(
            "float32", np.hstack([keys.values.swapaxes(1, 2), values.values]).reshape(outputs, latent)
        )

    def _find(self, name: str, count: int) -> Place:
        try:
            place = self._names.find(name, count)
        except ValueError:
            # The heads that the metadata gives don't divide the tensor.
            place = None
        if not (place and place.rows):
            raise SetupError(f"The GGUF file has no tensor for {name!r} that fits its metadata; {_REMEDY}")
        return place

    def _load(self, name: str, place: Place) -> Stored:
        entry, data = place.entry, place.entry.map_rows(place.rows)
        label = f"{name}:{entry.type}:".encode()
        self._partial_digest.update(label + data[0, :_PARTIAL_DIGEST_BYTES].tobytes())
        if self._hashes_every_byte:
            self._digest.update(label)
            self._digest.update(data.data)
        self._unread.discard(entry.name)
        if self._report_progress:
            self._report_progress(data.size)
        return _decoded(entry, data)

    def partial_digest(self) -> str:
        return self._partial_digest.hexdigest()

    def finish(self) -> str:
        if overlooked := sorted(name for name in self._unread if not self._may_be_unused(name)):
            raise SetupError(
                f"The GGUF file holds {overlooked[0]!r:.100}, which its architecture has no place for "
                "here; use another file."
            )
        return self._digest.hexdigest()

    def _may_be_unused(self, name: str) -> bool:
        """Return whether a model may leave this tensor unread without that being an error."""
        if not (match := re.fullmatch(r"blk\.(\d{1,9})\.(.*)", name)):
            # RoPE's tensors went into the config, and a model that pools has no use for the output head.
            return name.startswith("rope_") or name == "output.weight"
        layer, hparams = int(match[1]), self._hparams
        if layer >= hparams.num_layers:
            # Multi-token prediction layers are skipped.
            return layer < hparams.block_count
        # A layer that reuses another's cache or indexer may still have tensors of its own for them.
        shares_cache = layer >= hparams.num_layers - hparams.attention_shared_kv_layers
        return match[2].startswith(("indexer.", "attn_k", "attn_v") if shares_cache else "indexer.")


def _wrong_shape(entry: Entry, shape: tuple[int, ...]) -> SetupError:
    return SetupError(
        f"{entry.name!r} has shape {list(entry.shape)} where the metadata gives {list(shape)}; {_REMEDY}"
    )
