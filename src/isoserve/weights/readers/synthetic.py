"""Tensors that come from no file: random weights, and meta tensors for counting memory."""

import functools
import math
from abc import abstractmethod

import numpy as np
import xxhash
from numpy.typing import NDArray

from isoserve.backends.blocks import BLOCK_SIZES, block_row_bytes
from isoserve.backends.stored import NF4, Array, Code, MetaTensor, Quantized, Stored
from isoserve.weights.quantization.base import Scheme
from isoserve.weights.readers.base import Tensors


class _FromConfig(Tensors):
    """Makes each matrix in the format that the quantization config declares for it."""

    def read_matrix(
        self, module: str, outputs: int, inputs: int, scheme: Scheme | None
    ) -> Stored | MetaTensor:
        if scheme and (layout := scheme.layout(module)):
            return self._quantized(module, outputs, inputs, layout.code, layout.group_size or inputs)
        return self.read(f"{module}.weight", outputs, inputs)

    def read_embedding(
        self, module: str, vocabulary: int, width: int, scheme: Scheme | None
    ) -> Stored | MetaTensor:
        # Only GGUF quantizes embeddings.
        return self.read_matrix(
            module, vocabulary, width, scheme if scheme and "gguf" in scheme.names else None
        )

    @abstractmethod
    def _quantized(
        self, name: str, outputs: int, inputs: int, code: Code, group_size: int
    ) -> Quantized | MetaTensor: ...


class RandomTensors(_FromConfig):
    """The weights for `--load-format dummy`. They are roughly normal, and the same on every machine."""

    @functools.cached_property
    def _values(self) -> NDArray[np.uint16]:
        # The count is prime, so that a matrix's rows don't repeat.
        bits = np.random.PCG64(0).random_raw(1_000_003).view(np.int16).reshape(-1, 4)
        values: NDArray[np.float32] = (bits.sum(axis=1) / 2**21).astype(np.float32)
        return (values.view(np.uint32) >> 16).astype(np.uint16)

    def _bits(self, name: str, *shape: int) -> NDArray[np.uint16]:
        return np.resize(np.roll(self._values, xxhash.xxh32_intdigest(name.encode())), shape)

    def read(self, name: str, *shape: int) -> Array:
        if name.endswith("norm.weight"):
            return Array("float32", np.ones(shape, np.float32))
        return Array("bfloat16", self._bits(name, *shape))

    def _quantized(self, name: str, outputs: int, inputs: int, code: Code, group_size: int) -> Quantized:
        if code in BLOCK_SIZES:
            codes = self._bits(name, outputs, block_row_bytes(code, inputs)).astype(np.uint8)
            # Only the two FP4 formats are declared in configs. These bytes give each block a small scale.
            blocks = codes.reshape(-1, BLOCK_SIZES[code].bytes)
            blocks[:, :-16] = 120 if code == "MXFP4_PAIRS" else 4
            scales = np.ones((outputs, 1), np.float32)
            return Quantized(code=code, codes=codes, inputs=inputs, group_size=inputs, scales=scales)
        nibbles = code in ("int4", "table")
        codes = self._bits(name, outputs, -(-inputs // 2) if nibbles else inputs).astype(np.uint8)
        scale = {"float8": 2**-12, "int8": 2**-12, "int4": 2**-8, "table": 2**-5}[code]
        scales = np.full((outputs, -(-inputs // group_size)), scale, np.float32)
        return Quantized(
            code=code,
            # A float8 whose lowest bit is clear is never a NaN.
            codes=codes & np.uint8(0xFE) if code == "float8" else codes,
            inputs=inputs,
            group_size=group_size,
            scales=scales,
            zeros=np.full(scales.shape, 8, np.uint8) if code == "int4" else None,
            table=NF4 if code == "table" else None,
        )

    def finish(self) -> str:
        return "dummy"


class MetaTensors(_FromConfig):
    """Tensors with a shape and no values, for `MemoryEstimator`. It counts the parameters that are read."""

    def __init__(self) -> None:
        self.parameters = 0

    def read(self, name: str, *shape: int) -> MetaTensor:
        self.parameters += math.prod(shape)
        return MetaTensor(shape)

    def read_vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        self.parameters += math.prod(shape)
        return np.broadcast_to(np.float32(0), math.prod(shape))

    def _quantized(self, name: str, outputs: int, inputs: int, code: Code, group_size: int) -> MetaTensor:
        self.parameters += outputs * inputs
        return MetaTensor((outputs, inputs), code, group_size)

    def finish(self) -> str:
        return "meta"
