"""The files of the prefix cache on disk. Any number of processes may share one folder.

A file, or entry, holds one block. Its name is its model's tag and its key, in hex. The key is the SHA-256 of
the previous block's key and the block's token ids, so it stands for the whole prefix. In version 1 of the
format, an entry has these parts:

    `isoserve-kv` and the version, as one byte    12 bytes
    the previous block's key                      32 bytes
    the token ids, as int32                       64 bytes
    the XXH3-128 of all the other parts           16 bytes
    the pages, as `Program.read_pages` gives them

The snapshot of a recurrent state is an entry too. It follows the block that it ends with, and its token ids
are all -1.

An entry is renamed into place once it is whole, and is never changed. Its modification time says when it was
last used. Within a prefix the later blocks count as older, so the size limit removes them first.
"""

import hashlib
import logging
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from isoserve.errors import SetupError

logger = logging.getLogger("isoserve")

_MAGIC = b"isoserve-kv\x01"
_CHECKSUM_BYTES = 16
# This also matches what a process left behind if it died as it wrote.
_OWN_FILE = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}(\.\w+)?")
_DISK_BLOCK_BYTES = 4096
# The folder is measured, and room is made, each time that this share of the limit has been written.
_TRIM_SHARE = 1 / 32
# A prefix's blocks are given times that lie this far apart.
_NANOSECONDS_PER_BLOCK = 1000
_WARNING_SECONDS = 600


@dataclass(frozen=True, slots=True)
class BlockId:
    """What identifies one block on disk. `DiskStore.first_key` gives the `previous_key` of block 0."""

    previous_key: bytes
    token_ids: bytes
    key: bytes
    index: int

    @classmethod
    def after(cls, previous_key: bytes, token_ids: bytes, index: int) -> "BlockId":
        return cls(previous_key, token_ids, hashlib.sha256(previous_key + token_ids).digest(), index)

    @property
    def snapshot(self) -> "BlockId":
        """The entry of the recurrent state after this block."""
        return self.after(self.key, b"\xff" * len(self.token_ids), self.index)

    @property
    def header(self) -> bytes:
        return _MAGIC + self.previous_key + self.token_ids


def _checksum(header: bytes, pages: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(header)
    digest.update(pages)
    return digest.digest()


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


def _use_time(block: BlockId, now: int) -> tuple[int, int]:
    return now, now - block.index * _NANOSECONDS_PER_BLOCK


def _make_private_folder(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
        if status.st_mode & 0o077:
            folder.chmod(0o700)
        # Some file systems ignore permissions.
        if not folder.stat().st_mode & 0o077:
            return
    raise PermissionError(f"{folder.name} isn't a folder that only this user can read")


def open_folder(disk_cache_dir: str) -> Path:
    """Return this user's own folder within `--disk-cache-dir`. It is made if it isn't there."""
    folder = Path(os.path.expanduser(disk_cache_dir), f"isoserve-prefixes-{os.geteuid()}").absolute()
    try:
        _make_private_folder(folder)
    except (OSError, ValueError) as error:
        raise SetupError(f"Can't keep a cache in that folder ({error}); change --disk-cache-dir.") from error
    return folder


class DiskStore:
    """Reads and writes one model's entries, and keeps the whole folder within its size limit.

    `DiskCache` calls it from one thread that reads and one that writes. No method raises on a disk's
    error: a block that can't be read is missing, and one that can't be written is dropped.
    """

    def __init__(self, folder: Path, max_bytes: int, model: str) -> None:
        """`model` must differ between any two engines whose pages could differ by a byte."""
        self.folder, self.max_bytes = folder, max_bytes
        self._model_key = hashlib.sha256(_MAGIC + model.encode()).digest()
        self._tag = self._model_key[:8].hex()
        self._bytes_until_trim = 0
        self._next_warning = 0.0

    def first_key(self, adapter: str | None, salt: str | None) -> bytes:
        # Unlike `repr`, `ascii` doesn't depend on Python's version of Unicode.
        return hashlib.sha256(self._model_key + ascii((adapter, salt)).encode()).digest()

    def touch(self, block: BlockId, now: int) -> bool:
        """Mark the block as used at `now`, in nanoseconds. Return whether it has an entry."""
        try:
            os.utime(self._path(block), ns=_use_time(block, now))
        except OSError:
            return False
        return True

    def read(self, blocks: Sequence[BlockId]) -> list[memoryview]:
        """Return the pages of each block, up to the first one that has no sound entry."""
        found = []
        for block in blocks:
            if (pages := self._read_entry(block)) is None:
                break
            found.append(pages)
        return found

    def write(self, block: BlockId, pages: bytes, now: int) -> None:
        head = block.header + _checksum(block.header, pages)
        size = _on_disk(len(head) + len(pages))
        if size > self.max_bytes:
            return
        try:
            if size > self._bytes_until_trim or not self.folder.exists():
                self._trim(max(size, int(self.max_bytes * _TRIM_SHARE)))
            self._bytes_until_trim -= size
            self._write_entry(self._path(block), (head, pages), _use_time(block, now))
        except OSError as error:
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + _WARNING_SECONDS
                logger.warning("Can't write to --disk-cache-dir (%s), so some prefixes aren't kept.", error)

    def clear(self) -> None:
        """Delete this model's entries."""
        with suppress(OSError):
            for file in self._files():
                if file.name.startswith(self._tag):
                    Path(file).unlink(missing_ok=True)

    def _path(self, block: BlockId) -> Path:
        return self.folder / f"{self._tag}-{block.key.hex()}"

    def _read_entry(self, block: BlockId) -> memoryview | None:
        path, header = self._path(block), block.header
        with suppress(OSError):
            with path.open("rb", buffering=0) as file:
                is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
                entry = memoryview(file.readall())
            pages = entry[len(header) + _CHECKSUM_BYTES :]
            if is_own and entry[: len(header) + _CHECKSUM_BYTES] == header + _checksum(header, pages):
                return pages
            logger.warning("The entry %s in --disk-cache-dir is damaged, so it is computed again.", path.name)
            path.unlink()
        return None

    def _write_entry(self, path: Path, parts: Sequence[bytes], times: tuple[int, int]) -> None:
        # Only its owner can read a temporary file. Without an fsync, a power cut may damage an entry, which
        # the checksum then shows.
        descriptor, temporary = tempfile.mkstemp(prefix=f"{path.name}.", dir=self.folder)
        try:
            with open(descriptor, "wb") as file:
                file.writelines(parts)
            os.utime(temporary, ns=times)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)

    def _files(self) -> Iterator[os.DirEntry[str]]:
        with os.scandir(self.folder) as files:
            yield from (file for file in files if _OWN_FILE.fullmatch(file.name))

    def _trim(self, room: int) -> None:
        """Delete the least recently used entries, of any model, until `room` more bytes fit the limit."""
        _make_private_folder(self.folder)
        files = []
        for file in self._files():
            # Another process may be deleting too.
            with suppress(FileNotFoundError):
                files.append((file.stat().st_mtime_ns, _on_disk(file.stat().st_size), file.path))
        excess = sum(size for _, size, _ in files) + room - self.max_bytes
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            Path(path).unlink(missing_ok=True)
            excess -= size
        self._bytes_until_trim = room
