"""The prefix cache on disk: which blocks are saved, and when a sequence loads them instead of computing."""

import itertools
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from isoserve.backends.base import Program
from isoserve.config import PAGE_SIZE
from isoserve.engine.kv_cache.disk_store import BlockId, DiskStore
from isoserve.engine.kv_cache.manager import CacheManager
from isoserve.engine.kv_cache.states import Snapshot
from isoserve.engine.sequence import Sequence

# One read takes at most this much, but at least one block. The engine copies it in between two steps.
MAX_READ_BYTES = 64 << 20
# Blocks that wait to be written hold at most this much memory.
MAX_QUEUED_BYTES = 256 << 20
# A sequence that has waited this long for one lookup or read computes the rest of its prompt.
DEADLINE_SECONDS = 2.0
_IDLE_WAIT_SECONDS = 0.01

T = TypeVar("T")


@dataclass(frozen=True)
class _Job(Generic[T]):
    """Work that the reader's thread has been given."""

    future: Future[T]
    deadline: float = field(default_factory=lambda: time.monotonic() + DEADLINE_SECONDS)

    @property
    def overdue(self) -> bool:
        return not self.future.done() and time.monotonic() > self.deadline


@dataclass
class _Progress:
    """What is known of one running sequence's blocks."""

    first_key: bytes
    # The sequence's blocks count as used at this time, in nanoseconds.
    started: int = field(default_factory=time.time_ns)
    block_ids: list[BlockId] = field(default_factory=list)
    # The indices of the blocks that are on disk. It is None until the lookup ends, or if that is given up.
    on_disk: set[int] | None = None
    # With recurrent layers: the last block that has a snapshot on disk and can be a hit, or -1.
    last_snapshot: int = -1
    lookup: _Job[tuple[set[int], int]] | None = None
    # It reads the pages of `blocks_in_read`, and then any snapshot at their end.
    # A damaged or missing entry cuts its list short.
    read: _Job[list[memoryview]] | None = None
    blocks_in_read: range = range(0)
    # The blocks before this one are on disk, are queued to be written, or can no longer be saved.
    num_saved_blocks: int = 0

    def finish_lookup(self) -> None:
        if self.lookup and self.lookup.future.done():
            (self.on_disk, self.last_snapshot), self.lookup = self.lookup.future.result(), None


class DiskCache:
    """Saves the blocks that the engine computes, and restores them when memory doesn't have them.

    The scheduler calls it for running sequences. Where it would compute a chunk of a prompt, it first asks
    `is_loading`, and a later step's `restore` puts what was loaded into the cache as if it had been computed.
    Only two background threads touch the disk, so a step never waits for it.

    With recurrent layers a sequence loads blocks only up to a snapshot, and is of no use until it has that
    too.
    """

    def __init__(
        self, store: DiskStore, cache: CacheManager, program: Program, block_bytes: int, state_bytes: int = 0
    ) -> None:
        self._store, self._cache, self._program = store, cache, program
        self._blocks_per_read = max(1, MAX_READ_BYTES // block_bytes)
        self._max_queued_blocks = max(1, MAX_QUEUED_BYTES // block_bytes)
        self._max_queued_snapshots = max(2, MAX_QUEUED_BYTES // max(1, state_bytes))
        self._queued_snapshots: set[bytes] = set()
        # The rest of a longer prefix would only be written to be deleted.
        self._max_blocks = store.max_bytes // block_bytes
        self._reader, self._writer = ThreadPoolExecutor(1, "disk-read"), ThreadPoolExecutor(1, "disk-write")
        self._progress: dict[Sequence, _Progress] = {}
        # The keys of the blocks that wait to be written. The writer removes each one.
        self._queued_keys: set[bytes] = set()
        # One of the reader's jobs. While it is overdue, new sequences leave the disk alone.
        self._watched: _Job[Any] | None = None
        self._clearing: Future[None] | None = None

    def is_loading(self, sequence: Sequence) -> bool:
        """Return whether the sequence's next blocks may be on their way from the disk. Start reading any."""
        if self._keep_reading(sequence):
            return True
        states, cache = self._cache.states, self._cache
        if not states or states.position(sequence) == sequence.num_computed_tokens:
            return False
        if not (progress := self._progress.get(sequence)) or not progress.blocks_in_read:
            return False
        # The snapshot never came, so the sequence starts again. Its blocks stay in the prefix cache.
        progress.last_snapshot, progress.blocks_in_read = -1, range(0)
        cache.free(sequence)
        sequence.num_computed_tokens = cache.attach_cached_prefix(sequence, 0)
        if not sequence.was_preempted:
            sequence.num_cached_tokens = 0
        return True

    def _keep_reading(self, sequence: Sequence) -> bool:
        if not sequence.uses_prefix_cache:
            return False
        progress = self._progress_of(sequence)
        if not self._cache.can_attach(sequence, sequence.first_logits_position):
            return False
        if job := progress.lookup or progress.read:
            if not job.overdue:
                return True
            self._watched = job
            progress.on_disk = progress.lookup = progress.read = None
        start = end = sequence.num_computed_tokens // PAGE_SIZE
        limit = min(sequence.first_logits_position // PAGE_SIZE, start + self._blocks_per_read)
        if self._cache.states:
            limit = min(limit, progress.last_snapshot + 1)
        while end < limit and progress.on_disk and end in progress.on_disk:
            end += 1
        if end > start:
            entries = progress.block_ids[start:end]
            if end == progress.last_snapshot + 1:
                entries.append(entries[-1].snapshot)
            progress.read = _Job(self._reader.submit(self._store.read, entries))
            progress.blocks_in_read = range(start, end)
        return end > start

    def restore(self, sequence: Sequence) -> None:
        """Put the blocks that have been read into the cache, and count their tokens as computed."""
        progress, cache = self._progress.get(sequence), self._cache
        if not (progress and progress.read and progress.read.future.done()):
            return
        loaded, progress.read = progress.read.future.result(), None
        # The sequence may have found some of the blocks in memory since the read began.
        for index in range(sequence.num_computed_tokens // PAGE_SIZE, progress.blocks_in_read.stop):
            place, num_tokens = index - progress.blocks_in_read.start, (index + 1) * PAGE_SIZE
            has_snapshot = index == progress.last_snapshot
            if place + has_snapshot >= len(loaded) or not cache.allocate(sequence, num_tokens):
                # The rest is computed, which can preempt other sequences for room, and is then saved anew.
                progress.on_disk = {earlier for earlier in progress.on_disk or () if earlier < index}
                return
            self._program.write_pages(cache.pages_of(sequence, index), loaded[place])
            cache.commit(sequence, num_tokens)
            sequence.num_computed_tokens = num_tokens
            if has_snapshot and cache.states:
                if state := cache.states.restore(
                    sequence, cache.allocations[sequence].nodes[index], num_tokens
                ):
                    self._program.write_pages([cache.page_of_state(state)], loaded[-1])
                progress.blocks_in_read = range(0)

    def save(self, sequence: Sequence) -> None:
        """Queue the sequence's computed blocks that the disk lacks, as far as the queue has room.

        This must come before the cache's `commit`, which may give back a sliding window's pages.
        """
        if not sequence.uses_prefix_cache:
            return
        progress = self._progress_of(sequence)
        end = min(sequence.num_computed_tokens // PAGE_SIZE, self._max_blocks)
        if progress.num_saved_blocks >= end or progress.on_disk is None:
            return
        self._identify_blocks(sequence, progress, end)
        for block in progress.block_ids[progress.num_saved_blocks : end]:
            is_missing = block.index not in progress.on_disk and block.key not in self._queued_keys
            if is_missing and len(self._queued_keys) >= self._max_queued_blocks:
                return
            if is_missing and (pages := self._cache.pages_of(sequence, block.index)):
                data = self._program.read_pages(pages)
                self._queued_keys.add(block.key)
                self._writer.submit(self._write, block, data, progress.started)
            progress.num_saved_blocks += 1

    def save_snapshots(self, sequence: Sequence, snapshots: list[Snapshot]) -> None:
        """Queue snapshots that have just been published, as far as the queue has room."""
        for num_blocks, state in snapshots:
            progress = self._progress_of(sequence)
            if num_blocks > self._max_blocks or len(self._queued_snapshots) >= self._max_queued_snapshots:
                continue
            self._identify_blocks(sequence, progress, num_blocks)
            entry = progress.block_ids[num_blocks - 1].snapshot
            self._queued_snapshots.add(entry.key)
            data = self._program.read_pages([self._cache.page_of_state(state)])
            self._writer.submit(self._write, entry, data, progress.started)

    def forget(self, sequence: Sequence) -> None:
        """Drop what is known of a sequence that has stopped running, and save the end of its reply."""
        if self._cache.states and (snapshot := self._cache.states.reply_snapshot(sequence)):
            self.save_snapshots(sequence, [snapshot])
        if (progress := self._progress.pop(sequence, None)) and progress.read:
            progress.read.future.cancel()

    def forget_all(self) -> None:
        self._progress.clear()

    def reset(self) -> bool:
        """Delete this model's entries. Return False if that misses the deadline.

        It then goes on in the background, and no sequence loads anything until it is done.
        """
        self._clearing = self._writer.submit(self._store.clear)
        return bool(wait([self._clearing], DEADLINE_SECONDS).done)

    def wait(self) -> None:
        """Wait a moment for a lookup or a read to end. The engine calls this when it has nothing to run."""
        futures: list[Future[Any]] = [
            job.future for each in self._progress.values() if (job := each.lookup or each.read)
        ]
        wait([future for future in futures if not future.done()], _IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def _progress_of(self, sequence: Sequence) -> _Progress:
        """Return the sequence's progress. The first call starts to look up the blocks that it has now."""
        if progress := self._progress.get(sequence):
            progress.finish_lookup()
            return progress
        first_key = self._store.first_key(sequence.root.adapter, sequence.root.salt)
        progress = self._progress[sequence] = _Progress(first_key)
        if self._clearing and not self._clearing.done():
            progress.on_disk = set()
        elif not (self._watched and self._watched.overdue):
            self._identify_blocks(sequence, progress, len(sequence.token_ids) // PAGE_SIZE)
            usable = sequence.first_logits_position // PAGE_SIZE
            progress.lookup = _Job(
                self._reader.submit(self._look_up, progress.block_ids[:], usable, progress.started)
            )
            if not self._watched or self._watched.future.done():
                self._watched = progress.lookup
        return progress

    def _identify_blocks(self, sequence: Sequence, progress: _Progress, end: int) -> None:
        ids = progress.block_ids
        for index in range(len(ids), min(end, self._max_blocks)):
            previous_key = ids[-1].key if ids else progress.first_key
            ids.append(BlockId.after(previous_key, sequence.block_token_ids(index), index))

    def _look_up(self, blocks: list[BlockId], num_usable: int, now: int) -> tuple[set[int], int]:
        """Return `on_disk` and `last_snapshot`. It also marks as used the blocks that are served from memory.

        It runs on the reader's thread.
        """
        on_disk = {block.index for block in blocks if self._store.touch(block, now)}
        unbroken = list(itertools.takewhile(lambda block: block.index in on_disk, blocks[:num_usable]))
        candidates = reversed(unbroken if self._cache.states else [])
        return on_disk, next(
            (block.index for block in candidates if self._store.touch(block.snapshot, now)), -1
        )

    def _write(self, block: BlockId, pages: bytes, now: int) -> None:
        """Runs on the writer's thread."""
        try:
            self._store.write(block, pages, now)
        finally:
            self._queued_keys.discard(block.key)
            self._queued_snapshots.discard(block.key)
