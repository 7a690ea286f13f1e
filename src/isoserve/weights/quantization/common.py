"""Helpers that the quantized formats share, for their configs, lists of modules, scales and nibbles."""

import functools
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from isoserve.backends.stored import Quantized
from isoserve.errors import SetupError
from isoserve.weights.fields import parse
from isoserve.weights.identity import config_identity
from isoserve.weights.readers.safetensors import Checkpoint

Count = Annotated[int, msgspec.Meta(gt=0, le=2**24)]
# This many rows are rearranged at a time, so that the temporaries stay in cache.
ROWS_AT_ONCE = 32
# This many columns are transposed at a time. With a power of two, their rows would collide in the cache.
COLUMNS_AT_ONCE = 136


class QuantizationConfig(msgspec.Struct, frozen=True):
    """The base of each `Scheme`. Its fields are those of the `quantization_config` that matter here."""

    names: ClassVar[tuple[str, ...]]

    @property
    def identity(self) -> str:
        return config_identity(self, self.names[0])

    @classmethod
    def from_fields(cls, settings: dict[str, Any]) -> Self:
        return parse(settings, cls, "model's quantization config", "repair it or download the model again")


def unsupported(what: str, instead: str) -> SetupError:
    return SetupError(f"{what} isn't supported; use {instead}, or the original model with --quantization.")


def damaged(tensors: Checkpoint, name: str, fault: str) -> SetupError:
    return SetupError(f"{tensors.entry(name).name!r} {fault}; download or quantize the model again.")


def checked_group_size(size: int) -> int | None:
    """Check a `group_size` and return it, or None for -1, which means a whole row."""
    if size != -1 and not 0 < size <= 2**24:
        raise SetupError(f"A group_size of {size} is invalid; repair the model's quantization config.")
    return None if size == -1 else size


def module_aliases(module: str) -> tuple[str, ...]:
    """Return a module's name, and its names inside a multimodal model and in Nemotron."""
    others = (module.replace("model.", prefix, 1) for prefix in ("model.language_model.", "backbone."))
    return module, f"language_model.{module}", *others


@functools.cache
def _matcher(entries: tuple[str, ...]) -> tuple[frozenset[str], frozenset[str], list[str]]:
    """Return the entries without wildcards, the last part of each of those, and patterns for the rest."""
    names = [entry.strip(".") for entry in entries]
    wild = [name for name in names if set(name) & set("*?[")]
    literal = frozenset(names) - set(wild)
    return literal, frozenset(name.rpartition(".")[2] for name in literal), [f"*.{name}.*" for name in wild]


def listed(module: str, entries: Iterable[str]) -> bool:
    """Return whether a list from the config names this module.

    An entry matches whole parts of a dotted name, so `mlp.gate` doesn't match `mlp.gate_proj`. Real lists
    have hundreds of entries, so the runs of the module's parts are looked up in a set.
    """
    literal, last_parts, patterns = _matcher(tuple(entries))
    for name in module_aliases(module):
        parts = name.split(".")
        for end, part in enumerate(parts, 1):
            if part in last_parts and any(".".join(parts[start:end]) in literal for start in range(end)):
                return True
        if patterns and any(fnmatchcase(f".{name}.", pattern) for pattern in patterns):
            return True
    return False


def has_any(tensors: Checkpoint, module: str, *suffixes: str) -> bool:
    """Return whether the checkpoint has any of these tensors for the module."""
    return any(f"{module}.{suffix}" in tensors for suffix in suffixes)


def stored_as(tensors: Checkpoint, name: str, *dtypes: str) -> bool:
    return name in tensors and tensors.entry(name).dtype in dtypes


def skip_activations(tensors: Checkpoint, module: str) -> None:
    """Skip the activation scales, because no kernel rounds activations as the calibration did."""
    for suffix in (
        "input_scale",
        "input_global_scale",
        "input_zero_point",
        "output_scale",
        "output_zero_point",
        "activation_scale",
    ):
        tensors.skip(f"{module}.{suffix}")


def read_floats(tensors: Checkpoint, name: str, *shape: int) -> NDArray[np.float32]:
    values = tensors.read(name, *shape).float32()
    if not np.isfinite(values).all():
        raise damaged(tensors, name, "holds an infinity or a NaN")
    return values


def read_scales(
    tensors: Checkpoint, name: str, outputs: int, rows: int, num_groups: int
) -> NDArray[np.float32]:
    """Return scales as [outputs, num_groups], from a tensor in which each `rows` outputs share theirs."""
    shape: tuple[int, ...] = (-(-outputs // rows), num_groups)
    # Quantization tools differ on whether to keep axes of length 1.
    if (found := tensors.entry(name).shape) + (1,) * (2 - len(found)) == shape:
        shape = found
    scales = read_floats(tensors, name, *shape).reshape(-1, num_groups)
    return scales if rows == 1 else scales[np.arange(outputs) // rows]


def read_float8(
    tensors: Checkpoint, module: str, scale: str, outputs: int, inputs: int, block: tuple[int, int]
) -> Quantized:
    """Read an FP8 matrix. The shapes don't imply the `block` size, as blocks at the edges may be partial."""
    name, group_size = f"{module}.weight", min(block[1], inputs)
    codes = tensors.raw(name, "F8_E4M3", outputs, inputs)
    scales = read_scales(tensors, f"{module}.{scale}", outputs, block[0], -(-inputs // group_size))
    return Quantized(code="float8", codes=codes, inputs=inputs, group_size=group_size, scales=scales)


def read_words(tensors: Checkpoint, name: str, *shape: int) -> NDArray[np.uint32]:
    """Read words of eight nibbles. Viewed as bytes they have the low nibble first, as `Quantized` does."""
    return tensors.raw(name, "I32", *shape).view(np.uint32)


def transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous transpose. Copying in one go, numpy would miss the cache on every element."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(result), COLUMNS_AT_ONCE):
        result[start : start + COLUMNS_AT_ONCE] = matrix[:, start : start + COLUMNS_AT_ONCE].copy().T
    return result


def row_bytes(words: NDArray[np.uint32], inputs: int) -> NDArray[np.uint8]:
    """Return rows of words as rows of bytes, without the last word's padding."""
    return np.ascontiguousarray(words.view(np.uint8)[:, : -(-inputs // 2)])
