"""Chooses the native format for stored weights, and packs them."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import Format
from isoserve.backends.stored import NF4, NF4_SPAN, Array, Quantized, Stored

logger = logging.getLogger("isoserve")
# Scales cover whole groups of this many inputs.
_GROUP = 32


@functools.cache
def _warn_of_widening() -> None:
    logger.warning(
        "Some quantized weights are held unquantized: their scales don't cover runs of %d inputs, or "
        "modules that run as one differ in format.",
        _GROUP,
    )


def _span(part: Quantized) -> int:
    """In groups, or 0 if it isn't whole ones."""
    if part.span >= part.inputs:
        return -(-part.inputs // _GROUP)
    return 0 if part.span % _GROUP else part.span // _GROUP


def _kind(part: Stored) -> object:
    if isinstance(part, Array):
        return None
    return part.code, _span(part), *(None if x is None else x.tobytes() for x in (part.table, part.order))


def _source(part: Stored, dtypes: Any) -> tuple[Any, ...]:
    if isinstance(part, Array):
        return np.ascontiguousarray(part.values).view(np.uint8), dtypes[part.dtype], part.mapped, None, None
    return part.codes, dtypes.float32, False, part.scales, part.zeros


@dataclass(frozen=True)
class Packer:
    native: Any
    device: Any
    compresses: bool
    arena: Any

    def pack(
        self,
        parts: Sequence[Stored],
        format: Format,
        bias: NDArray[np.float32] | None = None,
        gate: str = "none",
    ) -> Any:
        first = parts[0]
        if len({_kind(part) for part in parts}) > 1 or (isinstance(first, Quantized) and not _span(first)):
            _warn_of_widening()
            return self.pack([Array("float32", part.float32()) for part in parts], format, bias, gate)
        name: str = format
        span, table, order = 0, None, None
        if isinstance(first, Quantized):
            inputs, name, span, table, order = (
                first.inputs,
                first.code,
                _span(first),
                first.table,
                first.order,
            )
            # The integer kernels would round the inputs.
            if name == "int4" and format == "float32":
                name, table = "table", np.arange(16, dtype=np.float32)
        else:
            inputs = first.values.shape[1]
            if format == "fp8":
                name, span = "float8", -(-inputs // _GROUP)
            elif format == "nf4":
                name, span, table = "table", NF4_SPAN // _GROUP, NF4
            elif format == "bfloat16" and self.compresses:
                name = "compressed"
        native = self.native
        sources = [_source(part, native.Dtype) for part in parts]
        coding = native.Format[name], span, table, order
        return native.Matrix(self.device, self.arena, sources, inputs, *coding, native.Gate[gate], bias)
