"""Puts a checkpoint's tensors on a device, so that a model needn't know formats, files or ranks."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import Format, MatrixBackend
from isoserve.backends.operations import Activation, Concatenated, Linear, Norm
from isoserve.backends.shards import ByHeads, Split
from isoserve.backends.stored import Array, Dtype, MetaTensor, Stored, coding, in_blocks
from isoserve.errors import SetupError
from isoserve.weights.lora_targets import LoraTargets
from isoserve.weights.projection import Projection
from isoserve.weights.quantization.base import Scheme
from isoserve.weights.readers.base import Tensors

logger = logging.getLogger("isoserve")
T = TypeVar("T")

# The names that quantization tools give to an attention module's key scale, and to its value scale.
_CACHE_SCALES = [
    ("k_scale", "k_proj.k_scale", "attn.k_scale", "k_proj.output_scale", "kv_scale"),
    ("v_scale", "v_proj.v_scale", "attn.v_scale", "v_proj.output_scale", "kv_scale"),
]
# These scales are for engines that round queries and attention probabilities to FP8. An FP8 cache is
# symmetric, so its zero points are all zeros.
_UNUSED_SCALES = (
    "q_scale",
    "q_proj.q_scale",
    "attn.q_scale",
    "q_proj.output_scale",
    "prob_scale",
    "prob_output_scale",
    "q_zero_point",
    "k_zero_point",
    "v_zero_point",
)


def _embedding_format(format: Format, dtype: Dtype) -> Format:
    """Return the format of the embedding and the output head, where rounding costs the most accuracy."""
    return dtype if format in ("fp8", "nf4") else "int8" if format in ("int4", "int8-hadamard") else format


@dataclass
class Loader:
    """Reads the weights that a model asks for by name, and has a back end pack this rank's part of them.

    `ModelSource` makes one and passes it to `Model.load`. There is a method for each kind of weight.
    The same methods run on meta tensors in `MemoryEstimator`, so they may touch a matrix only through
    the methods that `MetaTensor` also has.
    """

    tensors: Tensors
    backend: MatrixBackend[Any]
    # The format that unquantized matrices take on the device.
    format: Format
    dtype: Dtype = "bfloat16"
    # The checkpoint's own quantization, if it has one.
    scheme: Scheme | None = None
    # Whether the KV cache is in FP8, and so uses the checkpoint's cache scales.
    fp8_cache: bool = False
    # The size on the device of what has been loaded so far.
    bytes: int = 0
    lora_targets: LoraTargets = field(default_factory=LoraTargets)

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        """Load a small tensor that is no matrix, flattened and in float32."""
        return self.tensors.read_vector(name, *shape)

    def matrix_rows(self, module: str, outputs: int, inputs: int, rows: Sequence[int]) -> NDArray[np.float32]:
        """Load a few rows of an unquantized matrix, in float32."""
        stored = self.tensors.read(f"{module}.weight", outputs, inputs)
        if isinstance(stored, MetaTensor):
            return np.zeros((len(rows), inputs), np.float32)
        return Array(stored.dtype, stored.values[list(rows)]).float32()

    def norm(self, name: str, width: int, epsilon: float, offset: float = 0) -> Norm:
        """Load an RMS norm. `offset` is added to each of its weights."""
        weight = self.vector(f"{name}.weight", width)
        return Norm(weight + offset if offset else weight, epsilon)

    def layer_norm(self, name: str, width: int, epsilon: float, bias: bool = True) -> Norm:
        weight = self.vector(f"{name}.weight", width)
        return Norm(weight, epsilon, True, self.vector(f"{name}.bias", width) if bias else None)

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool,
        gated: bool = False,
        activation: Activation = "none",
        split: Split = "columns",
    ) -> Linear:
        """Load the named modules, which have these numbers of outputs, fused into one matrix.

        A `gated` matrix is a gate projection and then an up projection. `split` says how the outputs are
        divided among ranks.
        """
        parts = self.projections(outputs, inputs, bias=bias)
        # Other mixes of formats are dequantized, as the first release fixed their bits that way.
        stack = not any(in_blocks(part.weights) for part in parts)
        return self.fuse(parts, gated=gated, activation=activation, split=split, stack=stack)

    def projections(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> list[Projection]:
        """Read the named modules, for a model that cuts or reorders them before it calls `fuse`."""
        # The fingerprint hashes tensors in the order in which they are read.
        matrices = {name: self._read(name, rows, inputs) for name, rows in outputs.items()}
        return [
            Projection.whole(name, matrices[name], self._bias(name, rows, bias))
            for name, rows in outputs.items()
        ]

    def projection(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Projection:
        return self.projections({name: outputs}, inputs, bias=bias)[0]

    def transposed_projection(self, name: str, outputs: int, inputs: int, *, bias: bool) -> Projection:
        """Read an unquantized module that is stored as `[inputs, outputs]`."""
        weights = self.tensors.read(f"{name}.weight", inputs, outputs).transposed()
        return Projection.whole(name, weights, self._bias(name, outputs, bias))

    def convolution(self, name: str, outputs: int, *kernel: int, bias: bool) -> Linear:
        """Load a convolution whose stride is its kernel, as a matrix that takes one flattened patch."""
        stored, inputs = self.tensors.read(f"{name}.weight", outputs, *kernel), math.prod(kernel)
        flat = (
            MetaTensor((outputs, inputs))
            if isinstance(stored, MetaTensor)
            else Array(stored.dtype, stored.values.reshape(outputs, inputs))
        )
        return self.fuse([Projection.whole(name, flat, self._bias(name, outputs, bias))])

    def fuse(
        self,
        parts: Sequence[Projection],
        *,
        gated: bool = False,
        activation: Activation = "none",
        split: Split = "columns",
        stack: bool = False,
    ) -> Linear:
        """Pack projections of one input as a matrix, or as one matrix for each run of parts in one format.

        With `stack` there is always one matrix, and parts that differ in format are dequantized for that.
        """
        runs = [list(run) for _, run in itertools.groupby(parts, lambda part: coding(part.weights))]
        if len(runs) > 1 and not stack:
            own: Activation = "none" if gated else activation
            split = "whole" if split == "whole" else "columns"
            matrices = [self.fuse(run, activation=own, split=split) for run in runs]
            return Concatenated(matrices, activation if gated else None)
        biases = [part.bias for part in parts if part.bias is not None]
        bias, weights = np.concatenate(biases) if biases else None, [part.weights for part in parts]
        packed = self._pack(parts[0].module, weights, self.format, bias, gated, activation, split)
        return self.lora_targets.add(packed, parts)

    def repeated(self, count: int, load: Callable[[int], T]) -> list[T]:
        """Call `load` with each index. The parts that it loads, such as experts, must all have one shape."""
        return [load(index) for index in range(count)]

    def router(self, name: str, experts: int, inputs: int, bias: bool = False) -> Linear:
        """Load a router. It is in float32 in every format, since rounding can change which experts run."""
        weights = self.tensors.read_router(name, experts, inputs, self.scheme).to_float32()
        part = Projection.whole(name, weights, self._bias(name, experts, bias))
        return self.lora_targets.add(self._pack(name, [weights], "float32", part.bias, split="whole"), [part])

    def absorbed_projections(
        self, name: str, heads: int, key_size: int, value_size: int, latent: int
    ) -> tuple[list[Linear | None], list[Linear | None]]:
        """Load latent attention's up projection, as two matrices for each head.

        The first maps a head's query into the latent space, and the second maps its result out again.
        Another rank's heads have None. The first is transposed, which stored scales can't follow, so both
        are held in the model's dtype.
        """
        size = key_size + value_size
        stored = self._read(name, heads * size, latent)
        own = self.backend.shard.own_heads(ByHeads(heads, 1))

        def load_head(index: int) -> list[Linear]:
            head = stored.rows(slice(own[index] * size, (own[index] + 1) * size)).to_float32()
            key, value = head.rows(slice(key_size)), head.rows(slice(key_size, None))
            return [self._pack(name, [part], self.dtype, split="whole") for part in (key.transposed(), value)]

        into_latent: list[Linear | None] = [None] * heads
        from_latent = into_latent.copy()
        for head, matrices in zip(own, self.repeated(len(own), load_head), strict=True):
            into_latent[head], from_latent[head] = matrices
        self.lora_targets.add_absorbed(name, into_latent, from_latent, key_size, stored.shape)
        return into_latent, from_latent

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """Return the numbers by which an FP8 cache divides this attention module's keys and values.

        Where each head has a scale, the largest serves for all. FP8 is a floating-point type, so that costs
        precision only in values that are 20,000 times smaller than the largest.
        """
        scales = [1.0, 1.0]
        for index, names in enumerate(_CACHE_SCALES):
            for name in (f"{attention}.{name}" for name in names):
                for scale in (stored := self.tensors.read_optional(name) if self.fp8_cache else []):
                    if not 0 < scale < math.inf:
                        raise SetupError(f"{name!r} is {scale}; use a checkpoint with positive scales.")
                scales[index] = max(stored, default=scales[index])
                self.tensors.skip(name)
        for name in _UNUSED_SCALES:
            self.tensors.skip(f"{attention}.{name}")
        return scales[0], scales[1]

    def embedding(self, name: str, vocabulary: int, width: int) -> Linear:
        table = self.tensors.read_embedding(name, vocabulary, width, self.scheme)
        return self._pack(name, [table], _embedding_format(self.format, self.dtype))

    def embedding_and_head(
        self, embedding: str, head: str, vocabulary: int, width: int, *, tied: bool
    ) -> tuple[Linear, Linear]:
        """Load the embedding and the output head. Tied ones share a matrix, unless stored ones differ."""
        format = _embedding_format(self.format, self.dtype)
        if tied and f"{embedding}.weight" not in self.tensors and f"{head}.weight" in self.tensors:
            embedding, head = head, embedding
        table = self.tensors.read_embedding(embedding, vocabulary, width, self.scheme)
        packed = output = self._pack(embedding, [table], format)
        if not tied or f"{head}.weight" in self.tensors:
            stored = self._read(head, vocabulary, width)
            if not (tied and _same(stored, table)):
                if tied:
                    logger.warning(
                        "The config ties %s to the embedding, but they differ; using the stored one.", head
                    )
                output = self._pack(head, [stored], format, self._bias(head, vocabulary, False))
        return packed, self.lora_targets.add(output, [Projection.whole(head, table, None)])

    def _read(self, module: str, outputs: int, inputs: int) -> Stored | MetaTensor:
        return self.tensors.read_matrix(module, outputs, inputs, self.scheme)

    def _bias(self, name: str, outputs: int, expected: bool) -> NDArray[np.float32] | None:
        if expected:
            return self.tensors.read_vector(f"{name}.bias", outputs)
        # GPTQ's tools store a bias for every module, which is all zeros where the model has none.
        if self.scheme and f"{name}.bias" in self.tensors and self.vector(f"{name}.bias", outputs).any():
            raise SetupError(
                f"The checkpoint holds '{name}.bias', which the config has no place for; "
                "check that the config belongs to these weights."
            )
        return None

    def _pack(
        self,
        name: str,
        parts: Sequence[Stored | MetaTensor],
        format: Format,
        bias: NDArray[np.float32] | None = None,
        gated: bool = False,
        activation: Activation = "none",
        split: Split = "columns",
    ) -> Linear:
        try:
            linear = self.backend.linear(
                parts,
                format,
                bias=bias,
                gated=gated,
                activation=activation,
                split=split,
                exact=self.dtype == "float32",
                dtype=self.dtype,
            )
        except ValueError as error:
            raise SetupError(f"Can't load {name!r}, as {error}; download the model again.") from error
        self.bytes += linear.bytes
        return linear


def _same(a: Stored | MetaTensor, b: Stored | MetaTensor) -> bool:
    if not (isinstance(a, Array) and isinstance(b, Array)):
        return False
    return a.dtype == b.dtype and all(map(np.array_equal, a.values, b.values))
