"""A checkpoint's tensors, mapped one at a time from safetensors files."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
import xxhash

from isoserve.backends.base import Array, Dtype
from isoserve.errors import SetupError
from isoserve.weights.locate import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Array: ...

    def dtype(self) -> str | None:
        """The type that most of the weights are stored in."""

    def finish(self) -> str:
        """Checks that every tensor was read, and returns a digest of them."""


class _Header(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class _Stored:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


def _broken(file: Path, reason: object) -> SetupError:
    return SetupError(f"{file} is not a whole safetensors file ({reason}); download the model again.")


def _read_header(file: Path) -> dict[str, _Stored]:
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            room = os.fstat(stream.fileno()).st_size - 8 - length
            if length > _MAX_HEADER_BYTES or room < 0:
                raise _broken(file, "its header is cut short, or it is a Git LFS pointer")
            fields = msgspec.json.decode(stream.read(length), type=dict[str, Any])
        fields.pop("__metadata__", None)
        headers = msgspec.convert(fields, dict[str, _Header])
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise _broken(file, error) from error
    stored = {}
    for name, header in headers.items():
        start, end = header.data_offsets
        if not 0 <= start <= end <= room:
            raise _broken(file, f"{name!r} is truncated")
        stored[name] = _Stored(file, header.dtype, header.shape, 8 + length + start, end - start)
    return stored


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold the weights. As in transformers, one file wins over an index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise SetupError(f"{folder / INDEX} has no valid weight_map; download the model again.")
    return sorted(set(files.values()))


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._stored: dict[str, _Stored] = {}
        for name in weight_files(folder):
            if not (folder / name).exists():
                raise SetupError(
                    f"{folder} has no {name}; download the model again, or convert it to safetensors "
                    "if it has only pickled weights, which are never loaded."
                )
            tensors = _read_header(folder / name)
            if twice := tensors.keys() & self._stored.keys():
                raise SetupError(f"Two files in {folder} hold {min(twice)!r}; download the model again.")
            self._stored |= tensors
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        self._unread = {name for name in self._stored if ".rotary_emb." not in name}
        self._digest = xxhash.xxh3_128()

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def dtype(self) -> str | None:
        largest = max(self._stored.values(), key=lambda stored: stored.size, default=None)
        return _DTYPES.get(largest.dtype) if largest else None

    def read(self, name: str, *shape: int) -> Array:
        """Mapped, so that the file's pages leave this process with the array."""
        stored = self._stored.get(name)
        if stored is None:
            raise SetupError(
                f"The checkpoint lacks {name!r}; check that config.json belongs to these weights."
            )
        if stored.shape != shape:
            raise SetupError(
                f"{name!r} has shape {list(stored.shape)} where the config gives {list(shape)}; "
                "check that config.json belongs to these weights."
            )
        if stored.dtype not in _DTYPES:
            raise SetupError(f"{name!r} is stored as {stored.dtype!r}; use a BF16, F16 or F32 checkpoint.")
        dtype = _DTYPES[stored.dtype]
        held = np.dtype("uint16" if dtype == "bfloat16" else dtype)
        if stored.size != math.prod(shape) * held.itemsize:
            raise _broken(stored.file, f"the size of {name!r} doesn't match its shape")
        data = np.memmap(stored.file, np.uint8, "r", stored.offset, stored.size)
        self._digest.update(f"{name}:{stored.dtype}:".encode())
        self._digest.update(data.data)
        self._unread.discard(name)
        return Array(dtype, np.asarray(data).view(held).reshape(shape))

    def finish(self) -> str:
        if self._unread:
            raise SetupError(
                f"The checkpoint holds {min(self._unread)!r}, which the config has no place for; "
                "check that config.json belongs to these weights."
            )
        return self._digest.hexdigest()


class RandomTensors:
    """For `--load-format dummy`: bell-shaped weights, the same on every machine."""

    def __init__(self) -> None:
        # A prime count, so that rows don't repeat.
        bits = np.random.PCG64(0).random_raw(1_000_003).view(np.int16).reshape(-1, 4)
        self._values = ((bits.sum(axis=1) / 2**21).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)

    def __contains__(self, name: str) -> bool:
        return False

    def dtype(self) -> str | None:
        return None

    def read(self, name: str, *shape: int) -> Array:
        if name.endswith("norm.weight"):
            return Array("float32", np.ones(shape, np.float32))
        return Array(
            "bfloat16", np.resize(np.roll(self._values, xxhash.xxh32_intdigest(name.encode())), shape)
        )

    def finish(self) -> str:
        return "dummy"
