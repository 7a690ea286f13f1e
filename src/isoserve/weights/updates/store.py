"""Keeps the tensors that have replaced a checkpoint's own.

The fingerprint hashes every tensor as it was stored, and a fused or quantized matrix can't be taken apart
again. So the new tensors are kept, in a temporary file that has no name and ends with the process. A
`Checkpoint` reads them from there exactly as it would from a checkpoint that had been saved with them.
"""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from isoserve.backends.stored import Array, Dtype
from isoserve.errors import SetupError
from isoserve.weights.readers.safetensors import Checkpoint, Entry
from isoserve.weights.updates.inputs import NamedArrays

_STORED_TYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
# Rounding to each type turns this magnitude, and any larger one, into infinity.
_OVERFLOWS = {"bfloat16": 2.0**128 - 2.0**119, "float16": 65520.0, "float32": float("inf")}
_ALIGNMENT = 4096
# This keeps the vision tower's names for its tensors apart from the text model's.
_TOWER = "tower:"
# A tensor is checked and written in chunks of this size, which stay in the processor's cache in between.
_CHUNK_BYTES = 2**19


def _largest_magnitude(chunk: Array) -> float:
    """The result is NaN if any value is. Without their signs, floats are ordered as their bits are."""
    size = chunk.values.itemsize
    unsigned = chunk.values.view(f"u{size}")
    # Read as signed integers, the maximum is the largest positive float. Read as unsigned, it is the most
    # negative float, if there is one.
    bits = max(int(unsigned.view(f"i{size}").max()), int(unsigned.max()) & (2 ** (8 * size - 1) - 1))
    return float(Array(chunk.dtype, np.array([bits], unsigned.dtype).view(chunk.values.dtype)).float32()[0])


def _file_version(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class WeightStore:
    """Says where each of a model's tensors is now: in its checkpoint, or among the updates.

    `ModelSource` has one. An update is written beside the tensors that it replaces, and takes effect only
    once all of it has been checked. Their space is then reused, so the file doesn't grow with each update.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: Dtype, tower: Checkpoint | None) -> None:
        """Neither the text model's `checkpoint` nor the `tower`'s may have been read yet."""
        self._checkpoint, self._dtype, self._tower = checkpoint, dtype, tower
        # Entries go by the model's names, and the caller uses the checkpoint's.
        self._original = dict(checkpoint.entries)
        if tower:
            self._original |= {_TOWER + name: entry for name, entry in tower.entries.items()}
        # The program may change its directory before the files are read again.
        self._original = {name: replace(e, file=e.file.absolute()) for name, e in self._original.items()}
        self._model_names = {entry.name: name for name, entry in self._original.items()}
        self._versions = {file: _file_version(file) for file in {e.file for e in self._original.values()}}
        self._updated: dict[str, Entry] = {}
        self._free_offsets: defaultdict[int, list[int]] = defaultdict(list)
        self._end = 0

    def check_files(self) -> None:
        """Raise `SetupError` if a file that still holds one of the current tensors has changed."""
        self._check_files(self._updated)

    def tensors(self) -> Checkpoint:
        """Return the text model's current tensors, unread."""
        self.check_files()
        current = (self._original | self._updated).items()
        return self._checkpoint.unread(
            {name: entry for name, entry in current if not name.startswith(_TOWER)}
        )

    def tower_tensors(self) -> Checkpoint:
        assert self._tower
        current = self._original | self._updated
        return self._tower.unread({name: current[_TOWER + name] for name in self._tower.entries})

    def update(self, arrays: NamedArrays, tied: Sequence[str]) -> set[str]:
        """Store all of these tensors or none, and return the stored names of those that were replaced.

        The model's names in `tied` stand for one matrix, so a tensor for either replaces both.
        """
        written: dict[str, Entry] = {}
        try:
            for name, array in arrays:
                for target in self._targets(name, tied):
                    if target in written:
                        self._check_repeated(name, array, target, written[target])
                        continue
                    written[target] = self._allocate(name, array, self._original[target])
                    self._write(name, array, written[target].offset)
            self._check_files(self._updated.keys() | written.keys())
        except BaseException:
            self._free(written.values())
            raise
        replaced = [self._updated[name] for name in written if name in self._updated]
        self._updated |= written
        self._free(replaced)
        return {entry.name for entry in written.values()}

    def _targets(self, name: str, tied: Sequence[str]) -> list[str]:
        """Return the model's names of the entries that the caller's tensor replaces."""
        own = self._model_names.get(name)
        if (own or name) in tied:
            return [each for each in tied if each in self._original]
        # A trainer may send RoPE's frequencies, which follow from the config.
        is_unused = name in self._checkpoint.unused_names or name.endswith(".rotary_emb.inv_freq")
        if own is None and not is_unused:
            raise SetupError(
                f"The checkpoint has no tensor named {name!r:.200}; use its names, "
                f"such as {min(self._model_names)!r}."
            )
        return [own] if own else []

    def _check_repeated(self, name: str, array: Array, target: str, entry: Entry) -> None:
        earlier = self._checkpoint.unread({target: entry}).raw(target, entry.dtype, *entry.shape)
        if entry.dtype != _STORED_TYPES[array.dtype] or not np.array_equal(earlier, array.values):
            raise SetupError(
                f"{name!r} differs from another tensor that was given for the same weight; pass only one."
            )

    def _check_files(self, replaced: Collection[str]) -> None:
        """Refuse to take any tensor from a file that isn't the one that the engine started with."""
        for file, version in self._versions.items():
            if _file_version(file) != version and any(
                entry.file == file and name not in replaced for name, entry in self._original.items()
            ):
                raise SetupError(
                    f"{file} has changed since the engine read it; load all of its tensors in one update."
                )

    @cached_property
    def _descriptor(self) -> int:
        descriptor, path = tempfile.mkstemp(prefix="isoserve-weights-")
        os.unlink(path)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _allocate(self, name: str, array: Array, original: Entry) -> Entry:
        if array.shape != original.shape:
            raise SetupError(
                f"{name!r} has shape {list(array.shape)} where the model's is {list(original.shape)}."
            )
        size, file = array.values.nbytes, Path(f"/proc/self/fd/{self._descriptor}")
        if self._free_offsets[size]:
            offset = self._free_offsets[size].pop()
        else:
            offset, self._end = self._end, self._end + size + -size % _ALIGNMENT
        return replace(original, file=file, dtype=_STORED_TYPES[array.dtype], offset=offset, size=size)

    def _free(self, entries: Collection[Entry]) -> None:
        for entry in entries:
            self._free_offsets[entry.size].append(entry.offset)

    def _write(self, name: str, array: Array, offset: int) -> None:
        values = array.values.reshape(-1)
        step = _CHUNK_BYTES // values.itemsize
        for start in range(0, len(values), step):
            chunk = values[start : start + step]
            if not _largest_magnitude(Array(array.dtype, chunk)) < _OVERFLOWS[self._dtype]:
                raise SetupError(f"{name!r} has a value that isn't finite in {self._dtype}.")
            rest = chunk.view(np.uint8).data
            try:
                while rest:
                    count = os.pwrite(self._descriptor, rest, offset)
                    rest, offset = rest[count:], offset + count
            except OSError as error:
                raise SetupError(
                    f"Can't keep the new weights in {tempfile.gettempdir()} ({error}); "
                    "set TMPDIR to a folder with room for two copies of them."
                ) from error
