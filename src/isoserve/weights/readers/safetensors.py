"""Reads safetensors files. Each tensor is memory-mapped by itself, so a load needs little extra memory."""

import copy
import glob
import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from isoserve.backends.stored import Array, Dtype, Stored
from isoserve.errors import SetupError
from isoserve.weights.locate import ModelFiles, read_json
from isoserve.weights.progress import progress
from isoserve.weights.readers.base import Rename, Tensors

if TYPE_CHECKING:
    # The quantization formats import this module.
    from isoserve.weights.quantization.base import Scheme

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# The numpy type for each safetensors type. A type that numpy lacks is held as unsigned integers.
_NUMPY_TYPES = {
    "BF16": "u2",
    "F16": "f2",
    "F32": "f4",
    "F8_E4M3": "u1",
    "F8_E8M0": "u1",
    "U8": "u1",
    "I8": "i1",
    "I32": "i4",
    "I64": "i8",
}
# What may follow the name of a tensor that stacks all the experts, and what a single module calls that.
_STACKED_SUFFIXES = {
    "": "weight",
    **{f"_{own}": own for own in ("bias", "blocks", "scales")},
    **{f"_{own}": f"weight_{own}" for own in ("scale", "scale_inv")},
    **{f".{own}": own for own in ("weight", "weight_scale", "weight_scale_inv")},
}
# The safetensors library has the same limit.
_MAX_HEADER_BYTES = 100_000_000
# A large tensor is hashed in chunks of this size, each of which then leaves memory.
_DIGEST_CHUNK_BYTES = 64 << 20
# The partial digest covers this much of the start of each tensor.
_PARTIAL_DIGEST_BYTES = 1024
_CHECK = "check that the config belongs to these weights."


class _Header(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[int, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class Entry:
    """Where a tensor is stored. Its `name` is the one in the file, and `offset` and `size` are in bytes."""

    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


def _broken(file: Path, reason: object) -> SetupError:
    return SetupError(f"{file} is not a whole safetensors file ({reason}); download the model again.")


def _read_header(file: Path) -> Iterator[Entry]:
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            data_bytes = os.fstat(stream.fileno()).st_size - 8 - length
            if length > _MAX_HEADER_BYTES or data_bytes < 0:
                raise ValueError("its header is cut short, or it is a Git LFS pointer")
            fields = msgspec.json.decode(stream.read(length), type=dict[str, msgspec.Raw])
        fields.pop("__metadata__", None)
        headers = {name: msgspec.json.decode(text, type=_Header) for name, text in fields.items()}
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise _broken(file, error) from error
    # The format forbids overlaps, which would let a small file fill the memory.
    extents = sorted(header.data_offsets for header in headers.values())
    if any(start < end for (_, end), (start, _) in pairwise(extents)):
        raise _broken(file, "its tensors overlap")
    for name, header in headers.items():
        start, end = header.data_offsets
        if not 0 <= start <= end <= data_bytes:
            raise _broken(file, f"{name!r} is truncated")
        yield Entry(file, name, header.dtype, header.shape, 8 + length + start, end - start)


def weight_files(folder: Path, single: str = SINGLE) -> list[str]:
    """Return the names of the weight files. As in transformers, a `single` file wins over an index."""
    index = folder / f"{single}.index.json"
    if (folder / single).exists() or not index.exists():
        return [single]
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise SetupError(f"{index} has no valid weight_map; download the model again.")
    names = sorted(set(files.values()))
    if outside := [name for name in names if name.startswith("/") or ".." in name.split("/")]:
        raise SetupError(f"{index} names {outside[0]!r:.200}, outside its folder; download the model again.")
    return names


def fetch_weights(model: ModelFiles, single: str) -> Path:
    """Download the weight files unless they are all there, and return their folder."""
    files = weight_files(model.folder, single)
    if all(map(model.has, files)):
        return model.folder
    return model.download([single, *map(glob.escape, files)])


class Checkpoint(Tensors):
    """The tensors in a set of safetensors files, for `Loader`, the quantization formats and adapters.

    It checks each tensor's type and shape, hashes what is read, and remembers what has not been read.
    """

    def __init__(self, folder: Path, files: Sequence[str] = (), rename: Rename = str) -> None:
        self.entries: dict[str, Entry] = {}
        # The stored names of the tensors that the model ignores.
        self.unused_names: set[str] = set()
        for file in files or weight_files(folder):
            if not (folder / file).exists():
                raise SetupError(
                    f"{folder} has no {file}; download the model again, or convert it to safetensors "
                    "if it has only pickled weights, which are never loaded."
                )
            for entry in _read_header(folder / file):
                # Old checkpoints store RoPE's frequencies, which follow from the config.
                if ".rotary_emb." in entry.name or (name := rename(entry.name)) is None:
                    self.unused_names.add(entry.name)
                    continue
                if name in self.entries:
                    raise SetupError(f"{folder} holds {entry.name!r} twice; download the model again.")
                self.entries[name] = entry
        self._start_reading()

    def _start_reading(self) -> None:
        self._unread = set(self.entries)
        self._digest, self._partial_digest = xxhash.xxh3_128(), xxhash.xxh3_128()
        self._hashes_every_byte = True
        self._report_progress: Callable[[int], None] | None = None

    def unread(self, entries: dict[str, Entry] | None = None) -> "Checkpoint":
        """`entries` take the place of this checkpoint's, if they are given."""
        other = copy.copy(self)
        other.entries = dict(self.entries if entries is None else entries)
        other._start_reading()
        return other

    @contextmanager
    def loading(self, *, first_rank: bool, progress_bar: bool) -> Iterator[None]:
        # The first rank's digest serves for all, so the others needn't read beyond their shards.
        self._hashes_every_byte = first_rank
        total = sum(entry.size for entry in self.entries.values())
        with progress(total, progress_bar) if first_rank else nullcontext() as self._report_progress:
            yield

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self.entries[name].shape if name in self.entries else None

    def dtype(self) -> Dtype | None:
        """Return the type of the largest tensor that isn't quantized."""
        plain = (entry for entry in self.entries.values() if entry.dtype in _DTYPES)
        largest = max(plain, key=lambda entry: entry.size, default=None)
        return _DTYPES[largest.dtype] if largest else None

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise SetupError(f"The checkpoint lacks {name!r}; {_CHECK}")
        return self.entries[name]

    def read(self, name: str, *shape: int) -> Array:
        values, entry = self.raw(name, tuple(_DTYPES), *shape), self.entries[name]
        return Array(_DTYPES[entry.dtype], values, mapped=True, name=entry.name)

    def read_matrix(self, module: str, outputs: int, inputs: int, scheme: "Scheme | None") -> Stored:
        if scheme and (quantized := scheme.read(self, module, outputs, inputs)):
            return quantized
        return self.read(f"{module}.weight", outputs, inputs)

    def read_router(self, module: str, experts: int, inputs: int, scheme: "Scheme | None") -> Stored:
        return self.read_matrix(module, experts, inputs, scheme)

    def read_optional(self, name: str) -> list[float]:
        if name not in self.entries:
            return []
        values: list[float] = self.read(name, *self.entries[name].shape).float32().ravel().tolist()
        return values

    def unstack(self, name: str, module: str, count: int) -> bool:
        found = {
            own: name + suffix for suffix, own in _STACKED_SUFFIXES.items() if name + suffix in self.entries
        }
        for own, stacked in found.items():
            entry = self.entries.pop(stacked)
            self._unread.remove(stacked)
            if entry.shape[:1] != (count,) or entry.size % count:
                raise SetupError(
                    f"{entry.name!r} has shape {list(entry.shape)} for {count} experts; {_CHECK}"
                )
            size = entry.size // count
            for expert in range(count):
                part = f"{module.format(expert)}.{own}"
                self.entries[part] = replace(
                    entry, shape=entry.shape[1:], offset=entry.offset + expert * size, size=size
                )
                self._unread.add(part)
        return bool(found)

    def raw(self, name: str, dtypes: str | tuple[str, ...], *shape: int) -> NDArray[Any]:
        """Return a tensor in one of these safetensors types. It is unmapped when the array is freed."""
        entry, dtypes = self.entry(name), (dtypes,) if isinstance(dtypes, str) else dtypes
        if entry.dtype not in dtypes:
            raise SetupError(
                f"{entry.name!r} is stored as {entry.dtype!r} where the config gives "
                f"{' or '.join(dtypes)}; {_CHECK}"
            )
        if entry.shape != shape:
            raise SetupError(
                f"{entry.name!r} has shape {list(entry.shape)} where the config gives {list(shape)}; {_CHECK}"
            )
        numpy_type = np.dtype(_NUMPY_TYPES[entry.dtype])
        if (
            not entry.size
            or entry.size != math.prod(shape) * numpy_type.itemsize
            or min(shape, default=1) < 0
        ):
            raise _broken(entry.file, f"the size of {entry.name!r} doesn't match its shape")
        lead = entry.offset % mmap.ALLOCATIONGRANULARITY
        with entry.file.open("rb") as stream:
            data = mmap.mmap(
                stream.fileno(), lead + entry.size, prot=mmap.PROT_READ, offset=entry.offset - lead
            )
        self._digest.update(f"{name}:{entry.dtype}:".encode())
        self._partial_digest.update(
            f"{name}:{entry.dtype}:".encode() + data[lead : lead + _PARTIAL_DIGEST_BYTES]
        )
        for start in range(lead, len(data) if self._hashes_every_byte else 0, _DIGEST_CHUNK_BYTES):
            self._digest.update(memoryview(data)[start : start + _DIGEST_CHUNK_BYTES])
            if entry.size > _DIGEST_CHUNK_BYTES:
                data.madvise(mmap.MADV_DONTNEED)
        self.skip(name)
        return np.frombuffer(data, numpy_type, offset=lead).reshape(shape)

    def skip(self, name: str) -> None:
        if name in self._unread:
            self._unread.remove(name)
            if self._report_progress:
                self._report_progress(self.entries[name].size)

    def finish(self) -> str:
        if self._unread:
            name = self.entries[min(self._unread)].name
            raise SetupError(f"The checkpoint holds {name!r}, which the config has no place for; {_CHECK}")
        return self._digest.hexdigest()

    def partial_digest(self) -> str:
        return self._partial_digest.hexdigest()
