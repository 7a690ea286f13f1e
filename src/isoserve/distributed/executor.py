"""Runs a model on rank 0 and its workers, behind the interface of a single `Rank`."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import Adapter, Batch, LogprobsReport, Program, StepSpan
from isoserve.backends.cache_layout import CacheLayout
from isoserve.backends.devices import resolved
from isoserve.backends.images import StepImages
from isoserve.backends.links import CpuLink, GpuLink
from isoserve.config import Config, LogprobsMode, ServerConfig, TextConfig
from isoserve.config.layout import uses_gloo
from isoserve.distributed.collectives import TIMEOUT, SharedMemory, join_process_group, open_store
from isoserve.distributed.handshake import local_host
from isoserve.distributed.messages import (
    Attach,
    CaptureGraphs,
    EndUpdate,
    Failed,
    Join,
    LoadToDevice,
    Needs,
    NewTensor,
    Poison,
    ReadPages,
    Release,
    Run,
    Sizes,
    Span,
    WritePages,
    encode,
    pack_images,
)
from isoserve.distributed.rank import Rank
from isoserve.distributed.worker_group import WorkerGroup
from isoserve.errors import SetupError
from isoserve.models.source import ModelSource
from isoserve.request import RankInfo, Sampling
from isoserve.weights.lora import LowRank
from isoserve.weights.updates.inputs import NamedArrays

if TYPE_CHECKING:
    from isoserve.distributed.ray_cluster import Cluster

_MFD_CLOEXEC = 1


def choose_device(config: Config) -> "tuple[Config, Cluster | None]":
    """Resolves `--device`. If Ray has yet to place the workers, also returns the cluster that will."""
    # A server places its replicas itself. Only `LLM` comes here with workers and no peers.
    if config.distributed_executor_backend == "ray" and config.tensor_parallel_size > 1 and not config.peers:
        from isoserve.distributed.ray_cluster import Cluster

        cluster = Cluster(config, first_rank_here=True)
        return msgspec.structs.replace(config, device=cluster.device), cluster
    return resolved(config), None


def _start_workers(
    config: Config, cluster: "Cluster | None", pass_fds: Sequence[int]
) -> tuple[Config, WorkerGroup]:
    """Returns the config that rank 0 has among the workers, and the workers."""
    if actors := cluster.place() if cluster else None:
        config = actors.with_first_rank_here(actors.start_workers(config))
    try:
        workers = WorkerGroup(config, pass_fds)
    except OSError as error:
        if actors:
            actors.kill()
        raise SetupError(f"Can't start or reach the other ranks ({error}).") from error
    if actors:
        workers.lost.add_done_callback(lambda _: actors.kill())
    return config, workers


def _worker_config(config: Config, rank: int) -> Config:
    own = msgspec.structs.replace(config, peers=(), text=TextConfig(), server=ServerConfig())
    if not config.peers:
        return msgspec.structs.replace(own, local_rank=config.local_rank + rank)
    peer = config.peers[rank - 1]
    return msgspec.structs.replace(
        own, local_rank=peer.local_rank, local_world_size=peer.local_world_size, threads=peer.threads
    )


def _checked(answers: list[Any]) -> list[Any]:
    """Returns the workers' answers, or raises the first failure among them."""
    for rank, answer in enumerate(answers, 1):
        if isinstance(answer, Failed):
            raise SetupError(f"On rank {rank}: {answer.message}")
    return answers


@dataclass(frozen=True)
class _Adapter:
    """Rank 0's copy of an adapter, and the number that the workers know it by."""

    own: Adapter
    number: int


class _Batch:
    """Rank 0's batch. It also notes each slot's adapter, which the workers need."""

    def __init__(self, own: Batch) -> None:
        self.own, self.tokens, self.page_tables = own, own.tokens, own.page_tables
        self.adapters: dict[int, int | None] = {}

    def bind(
        self,
        slot: int,
        sampling: Sampling,
        prompt_length: int,
        mode: LogprobsMode,
        adapter: Adapter | None = None,
    ) -> None:
        shared = adapter if isinstance(adapter, _Adapter) else None
        self.own.bind(slot, sampling, prompt_length, mode, shared.own if shared else None)
        self.adapters[slot] = shared.number if shared else None

    def constrain(self, slot: int, position: int, masks: NDArray[np.uint32]) -> None:
        self.own.constrain(slot, position, masks)


@dataclass(frozen=True)
class _Program:
    """Rank 0's program. Each run first sends the workers the tokens and pages of its rows."""

    own: Program
    index: int
    layout: CacheLayout
    workers: WorkerGroup

    def run(
        self, batch: Batch, rows: list[StepSpan], images: StepImages | None = None
    ) -> tuple[list[int], dict[int, LogprobsReport]]:
        assert isinstance(batch, _Batch)
        spans = []
        for slot, start, count, num_logits_rows in rows:
            tokens = batch.tokens[slot, start : start + count].tobytes()
            entries = self.layout.visible_entries(start, start + count)
            page_tables = [batch.page_tables[slot][index].tobytes() for index in entries]
            spans.append(
                Span((slot, start, count, num_logits_rows), tokens, page_tables, batch.adapters[slot])
            )
        with self.workers.in_lockstep():
            self.workers.broadcast(Run(self.index, spans, images and pack_images(images)))
            return self.own.run(batch.own, rows, images)

    def rows(self) -> NDArray[np.float32]:
        return self.own.rows()

    def read_pages(self, pages: list[int]) -> bytes:
        """Returns a MessagePack array of the ranks' parts."""
        with self.workers.in_lockstep():
            self.workers.broadcast(ReadPages(self.index, pages))
            parts = [self.own.read_pages(pages), *(answer.data for answer in self.workers.gather())]
        return msgspec.msgpack.encode(parts)

    def write_pages(self, pages: list[int], data: bytes | memoryview) -> None:
        own, *others = msgspec.msgpack.decode(data, type=list[bytes])
        with self.workers.in_lockstep():
            for channel, part in zip(self.workers.channels, others, strict=True):
                channel.send(encode(WritePages(self.index, pages, part)))
            self.own.write_pages(pages, own)

    def poison(self, page: int) -> None:
        with self.workers.in_lockstep():
            self.workers.broadcast(Poison(self.index, page))
            self.own.poison(page)


class Executor:
    """All the ranks of a tensor-parallel engine, which the engine drives as it would one `Rank`.

    Rank 0 runs in this process and does the sampling. The workers run the same steps on their own shards.
    """

    def __init__(self, config: Config, sources: Sequence[ModelSource], cluster: "Cluster | None") -> None:
        memory = None if uses_gloo(config) or config.device == "cuda" else _anonymous_file()
        try:
            config, self.workers = _start_workers(config, cluster, [] if memory is None else [memory])
            self.close = weakref.finalize(self, self.workers.close)
            with self._starting():
                self._first = Rank(config, sources, 0, self._join(config, memory))
        finally:
            if memory is not None:
                os.close(memory)
        self.backend = backend = self._first.backend
        self.workers.lost.add_done_callback(lambda _: backend.abort())
        self._numbers = itertools.count()
        self.programs: list[Program] = []

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError | RuntimeError):
                raise SetupError(
                    f"A rank stopped while starting ({str(error) or 'see the lines above'}); "
                    "if memory ran out, free some."
                ) from error
            raise

    def _join(self, config: Config, memory: int | None) -> CpuLink | GpuLink:
        """Tells each worker its rank and config, and links rank 0 to them."""
        host = local_host(self.workers.channels[0])
        store, address = open_store(host, config.tensor_parallel_size) if memory is None else (None, None)
        for rank, channel in enumerate(self.workers.channels, 1):
            own = msgspec.json.encode(_worker_config(config, rank))
            channel.send(encode(Join(rank=rank, config=own, memory=memory, store=address)))
        return join_process_group(config, store, host, 0) if memory is None else SharedMemory(memory)

    def needs(self) -> list[Needs]:
        with self._starting():
            return self._first.needs() + _checked(self.workers.gather())

    def load(self, sizes: Sizes) -> list[RankInfo]:
        with self._starting(), self._without_time_limit():
            self.workers.broadcast(sizes)
            infos = self._first.load(sizes)
            for rank, loaded in enumerate(_checked(self.workers.gather()), 1):
                if loaded.partial_digest != self._first.partial_digest:
                    gpus = " and the same GPUs" if self.backend.gpu_memory() else ""
                    raise SetupError(
                        f"Rank {rank} found another model than rank 0; "
                        f"put the same files{gpus} on every node."
                    )
                infos.append(loaded.info)
        self.digest = self._first.digest
        self.batch: Batch = _Batch(self._first.batch)
        self.programs = [
            _Program(own, i, self._first.cache_layouts[i], self.workers)
            for i, own in enumerate(self._first.programs)
        ]
        return infos

    @contextmanager
    def _without_time_limit(self) -> Iterator[None]:
        """Loading has no time limit, but every later message has one."""
        for channel in self.workers.channels:
            channel.timeout = None
        yield
        for channel in self.workers.channels:
            channel.timeout = TIMEOUT.seconds

    def load_to_device(self) -> None:
        with self.workers.in_lockstep(), self._without_time_limit():
            self.workers.broadcast(LoadToDevice())
            self._first.load_to_device()
            _checked(self.workers.gather())
        self.digest = self._first.digest

    def update_weights(self, arrays: NamedArrays) -> None:
        """Sends each tensor on once rank 0 has accepted it, so only this machine needs the new weights."""

        def forwarded() -> NamedArrays:
            for name, array in arrays:
                yield name, array
                values = array.values
                data = values.reshape(-1).view(np.uint8).data
                with self.workers.in_lockstep():
                    self.workers.broadcast(NewTensor(name, array.dtype, values.dtype.str, values.shape, data))

        keep = False
        try:
            self._first.update_weights(forwarded())
            keep = True
        finally:
            with self.workers.in_lockstep(), self._without_time_limit():
                self.workers.broadcast(EndUpdate(keep))
                # If a worker couldn't keep what rank 0 has kept, the ranks disagree, and so they end.
                _checked(self.workers.gather())

    def release(self, weights: bool) -> None:
        self.programs = []
        with self.workers.in_lockstep():
            self.workers.broadcast(Release(weights))
            self._first.release(weights)
            _checked(self.workers.gather())

    def capture_graphs(self, max_sequences: int) -> None:
        with self._starting():
            self.workers.broadcast(CaptureGraphs(max_sequences))
            self._first.capture_graphs(max_sequences)

    def attach(self, factors: Mapping[str, LowRank]) -> Adapter:
        """Sends a LoRA adapter's factors to every rank, so only this machine needs its files."""
        adapter = _Adapter(self._first.attach(factors), next(self._numbers))
        weakref.finalize(adapter, self.workers.unused_adapters.append, adapter.number)
        plain = {name: (len(own.a), own.a.tobytes(), own.b.tobytes()) for name, own in factors.items()}
        with self.workers.in_lockstep():
            self.workers.broadcast(Attach(adapter.number, plain))
            answers = self.workers.gather()
        _checked(answers)
        return adapter


def _anonymous_file() -> int:
    """Returns the descriptor of a new file in memory. Some builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"isoserve", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
