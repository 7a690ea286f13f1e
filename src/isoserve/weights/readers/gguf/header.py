"""Parses the metadata and the list of tensors in GGUF files.

The `gguf` package's own reader takes seconds over a vocabulary, and trusts the counts in a file.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from isoserve.errors import SetupError

# These limits on a header's bytes, its tensors or keys, and its arrays' items bound the memory that a damaged
# file can take. They are several times what any published file has.
MAX_HEADER_BYTES = 2**27
MAX_ENTRIES = 2**16
MAX_ITEMS = 2**22

# This maps GGUF's number for each scalar type to its format character in `struct`.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    """Where a tensor is stored. As in numpy, its shape ends with the length of a row."""

    file: Path
    name: str
    type: str
    shape: tuple[int, ...]
    offset: int
    row_bytes: int

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def size(self) -> int:
        return self.num_rows * self.row_bytes

    def map_rows(self, rows: range) -> NDArray[np.uint8]:
        """Return the bytes of some rows. They are unmapped when the array is freed."""
        start = self.offset + rows.start * self.row_bytes
        # A mapping must start at a page boundary, so it includes some bytes before the rows.
        lead = start % mmap.ALLOCATIONGRANULARITY
        with self.file.open("rb") as stream:
            data = mmap.mmap(
                stream.fileno(), lead + len(rows) * self.row_bytes, prot=mmap.PROT_READ, offset=start - lead
            )
        return np.frombuffer(data, np.uint8, offset=lead).reshape(len(rows), -1)


@dataclass(frozen=True)
class Header:
    """The metadata and the tensors of one model, over all the parts of a split file."""

    metadata: dict[str, Any]
    entries: dict[str, Entry]


class _Cursor:
    """Reads values from the start of a file. It raises `ValueError` for a value that can't be there."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._end = data, min(len(data), MAX_HEADER_BYTES)
        self.position, self._items_left = 0, MAX_ITEMS

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > self._end:
            raise ValueError(f"its header is cut short, or is longer than {MAX_HEADER_BYTES >> 20} MiB")
        return self._data[start : self.position]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def string(self) -> str:
        # A few vocabularies have a token that isn't UTF-8.
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors="replace")

    def value(self) -> Any:
        [kind] = self.numbers("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        [kind], [count] = self.numbers("I"), self.numbers("Q")
        self._items_left -= count
        if self._items_left < 0:
            raise ValueError(f"its metadata has more than {MAX_ITEMS} items")
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        return list(self.numbers(_SCALARS[kind], count))


def _read_entry(cursor: _Cursor, file: Path) -> Entry:
    """Read one tensor's description. Its offset still counts from the end of the padded header."""
    name, [rank] = cursor.string(), cursor.numbers("I")
    if not 1 <= rank <= 4:
        raise ValueError(f"{name!r:.100} has {rank} dimensions")
    # GGUF lists the dimensions in the reverse of numpy's order.
    shape = cursor.numbers("Q", rank)[::-1]
    [number], [offset] = cursor.numbers("I"), cursor.numbers("Q")
    if number not in GGML_QUANT_SIZES:
        raise ValueError(
            f"{name!r:.100} has the type {number}, which this release of the gguf package doesn't know"
        )
    kind = GGMLQuantizationType(number)
    block_inputs, block_bytes = GGML_QUANT_SIZES[kind]
    if not all(shape) or shape[-1] % block_inputs:
        raise ValueError(
            f"{name!r:.100} has the shape {list(shape)}, which isn't whole blocks of {kind.name}"
        )
    return Entry(file, name, kind.name, shape, offset, shape[-1] // block_inputs * block_bytes)


def _parse(data: mmap.mmap, file: Path) -> tuple[dict[str, Any], list[Entry]]:
    cursor = _Cursor(data)
    if cursor.take(4) != b"GGUF":
        raise ValueError("it doesn't start with GGUF, and may be another format or a Git LFS pointer")
    [version], (num_tensors, num_keys) = cursor.numbers("I"), cursor.numbers("Q", 2)
    if version not in (2, 3):
        raise ValueError(f"it has version {version}, and only the little-endian versions 2 and 3 are read")
    if max(num_tensors, num_keys) > MAX_ENTRIES:
        raise ValueError(f"it claims more than {MAX_ENTRIES} tensors or keys")
    metadata = {cursor.string(): cursor.value() for _ in range(num_keys)}
    entries = [_read_entry(cursor, file) for _ in range(num_tensors)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 4 or alignment % 4:
        raise ValueError("its alignment is invalid")
    start = -(-cursor.position // alignment) * alignment
    entries = sorted(
        (replace(entry, offset=start + entry.offset) for entry in entries), key=lambda entry: entry.offset
    )
    # Overlaps would let a small file fill the memory.
    if any(first.offset + first.size > second.offset for first, second in pairwise(entries)):
        raise ValueError("its tensors overlap")
    for entry in entries:
        if entry.offset + entry.size > len(data) or entry.offset % 4:
            raise ValueError(f"{entry.name!r:.100} is truncated or misplaced")
    return metadata, entries


def read_header(files: Sequence[Path]) -> Header:
    """Read and check the parts of one model, given in order. The first part has the metadata."""
    header = Header({}, {})
    for index, file in enumerate(files):
        try:
            with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as data:
                metadata, entries = _parse(data, file)
            if (metadata.get("split.no", 0), metadata.get("split.count") or 1) != (index, len(files)):
                raise ValueError("it is one part of a split file, whose parts must keep their names")
            for entry in entries:
                if header.entries.setdefault(entry.name, entry) is not entry:
                    raise ValueError(f"it holds {entry.name!r:.100} twice")
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise SetupError(
                f"Can't read {str(file)!r} as GGUF ({reason}); download the model again."
            ) from error
        if not index:
            header.metadata.update(metadata)
    return header
