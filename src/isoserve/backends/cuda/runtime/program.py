"""The `Program` protocol on a GPU.

A step has three parts, each with its own tables and CUDA graphs: the operations on all rows, the operations
on the logits rows, and the sampler. The host builds the later parts' tables while the GPU runs the first.
"""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from isoserve.backends.base import Batch, LogprobsReport, StepSpan
from isoserve.backends.cache_layout import CacheLayout
from isoserve.backends.cuda.cache import Cache
from isoserve.backends.cuda.device import Work
from isoserve.backends.cuda.graph_builder import TritonGraphBuilder
from isoserve.backends.cuda.runtime import graphs
from isoserve.backends.cuda.runtime.batch import CudaBatch
from isoserve.backends.cuda.runtime.graphs import GraphCache, Traffic
from isoserve.backends.cuda.runtime.sampler_table import SETTINGS_WORDS, SamplerTable
from isoserve.backends.cuda.runtime.staging import StagingBuffer
from isoserve.backends.cuda.runtime.tables import RowTables, Spans, StepShape, max_table_words
from isoserve.backends.cuda.sampler import SamplerStages
from isoserve.backends.cuda.step import SLICE_ROWS
from isoserve.backends.cuda.workspace import CollectiveOperation, Operation, Workspace
from isoserve.backends.images import StepImages

# In words of 32 bits. The part of a step that needs more gets a temporary buffer, and runs without a graph.
PAGE_TABLE_WORDS = 2**22
SAMPLER_LIST_WORDS = 2**22
REPORT_WORDS = 2**20

# A step gets the timeout once more for each such number of rows, and of pairs of a query and a key.
_ROWS_PER_TIMEOUT = 2**10
_PAIRS_PER_TIMEOUT = 2**24
# This shape has every kind of launch in it.
_SMALLEST_FULL_SHAPE = StepShape(rows=1, short_rows=1, has_long_spans=True, adapters=1)
_NO_ROWS = StepShape(0, 0)
# Greedy sampling, then a temperature alone, with top-p, and with top-k as well.
_COMMON_STAGES = (
    SamplerStages(),
    SamplerStages(probabilities=True),
    SamplerStages(probabilities=True, top_p=True),
    SamplerStages(probabilities=True, top_p=True, top_k=True),
)
_ALL_STAGES = SamplerStages._make(True for _ in SamplerStages._fields)

Results = tuple[list[int], dict[int, LogprobsReport]]


@dataclass(frozen=True)
class Segment:
    """Consecutive operations that work on the same rows, and so are captured together."""

    operations: list[Operation]
    logits_rows_only: bool
    graphs: GraphCache


class CudaProgram:
    """A recorded forward pass with its KV cache. `CudaBackend.record` makes it, and the runner runs it."""

    def __init__(
        self,
        space: Workspace,
        cache: Cache,
        layout: CacheLayout,
        builder: TritonGraphBuilder,
        weights: object,
        traffic: Traffic,
        timeout: float,
    ) -> None:
        """Keeps `weights` alive. `timeout` is the seconds that the GPU gets for a small step."""
        self.space, self.cache, self.layout, self.builder = space, cache, layout, builder
        self._device, self._weights, self._timeout = space.device, weights, timeout

        def buffer(words: int) -> StagingBuffer:
            return StagingBuffer(space.device, space.allocate(words, dtype=torch.int32))

        # Indexed by whether only the logits rows count.
        self._row_tables = [buffer(max_table_words(space.max_rows, cache.tiling)) for _ in range(2)]
        self._page_tables = buffer(PAGE_TABLE_WORDS)
        self._sampler_inputs = buffer(SETTINGS_WORDS * space.max_rows + SAMPLER_LIST_WORDS)
        self._results = buffer(space.max_rows + REPORT_WORDS)

        runs = itertools.groupby([*builder.operations, *builder.lm_heads[:1]], lambda op: op.logits_rows_only)
        self.segments = [Segment(list(run), only, GraphCache(space.device, traffic)) for only, run in runs]
        # Only the first rank samples, so the sampler's graphs must not displace those that all ranks share.
        self.sampler_graphs = GraphCache(space.device, traffic)
        self._running = threading.Lock()
        self._aborted = self._unfinished = self._has_images = False
        self._num_logits_rows = 0

    def run(self, batch: Batch, rows: list[StepSpan], images: StepImages | None = None) -> Results:
        results: Results = [], {}
        with self._running:
            if rows and not self._aborted:
                self._device.make_current()
                results = self._run(cast(CudaBatch, batch), rows, images)
        if self._aborted:
            self.abort()
            raise RuntimeError("another rank has gone")
        return results

    def _run(self, batch: CudaBatch, rows: list[StepSpan], images: StepImages | None) -> Results:
        spans, self._num_logits_rows = Spans(batch, rows, images), sum(span[3] for span in rows)
        shapes = [spans.shape(only, self.space.max_rows) for only in (False, True)]
        size = shapes[False].rows / _ROWS_PER_TIMEOUT + spans.attention_pairs / _PAIRS_PER_TIMEOUT
        timeout = self._timeout * (1 + size)
        if self._unfinished:
            # The GPU may still be reading the staging buffers for a step that was interrupted.
            self._device.wait(timeout)
        self._unfinished = True
        self._send_images(images)

        entries = spans.page_tables(self.layout)
        page_tables = self._page_tables.with_room_for(len(entries))
        page_tables.host[: len(entries)] = entries
        page_tables.send(len(entries))
        logits_rows = self._forward(spans, shapes, page_tables, timeout)

        table, inputs, results = None, self._sampler_inputs, self._results
        if logits_rows and self.builder.sampler:
            table = SamplerTable(batch, rows, logits_rows.shape.rows, self.builder.sampler.vocab_size)
            inputs, results = self._send_sampler_table(table), results.with_room_for(table.result_words)
        for index, first in enumerate(range(0, shapes[True].rows, SLICE_ROWS)):
            if logits_rows and 0 < index < len(self.builder.lm_heads):
                plan = partial(self._plan, [self.builder.lm_heads[index]], logits_rows, page_tables)
                self.segments[-1].graphs.run(None, plan, timeout)
            if table:
                count = min(SLICE_ROWS, table.rows - first)
                self._sample(table.stages, first, count, inputs, results, timeout)
        if table:
            results.receive(table.result_words)
        self._device.wait(timeout)
        self._unfinished = False
        return table.read(results.host) if table and not self._aborted else ([], {})

    def _send_images(self, images: StepImages | None) -> None:
        if self._has_images:
            self.space.image_table.zero_()
        self._has_images = images is not None
        if images:
            self.space.image_table[: len(images.table)] = self._device.upload(images.table)
        if images and len(images.embeddings):
            embeddings = self._device.upload(images.embeddings)
            for first, level in self.builder.image_embeddings.items():
                level[: len(embeddings)] = embeddings[:, first : first + level.shape[1]]

    def _send_row_tables(self, spans: Spans, logits_rows_only: bool, shape: StepShape) -> RowTables:
        buffer = self._row_tables[logits_rows_only]
        tables = RowTables(buffer, spans, logits_rows_only, shape, self.cache.tiling)
        buffer.send(tables.words)
        return tables

    def _send_sampler_table(self, table: SamplerTable) -> StagingBuffer:
        buffer = self._sampler_inputs.with_room_for(table.input_words)
        table.write(buffer.host)
        buffer.send(table.input_words)
        return buffer

    def _plan(
        self, operations: list[Operation], tables: RowTables, page_tables: StagingBuffer
    ) -> Iterator[Work]:
        step = tables.on_device(page_tables.on_device)
        for operation in operations:
            yield from operation.plan(step)

    def _forward(
        self, spans: Spans, shapes: Sequence[StepShape], page_tables: StagingBuffer, timeout: float
    ) -> RowTables | None:
        """Queues the pass up to its first slice of logits, and returns any logits rows' tables."""
        sent: dict[bool, RowTables] = {}
        for segment in self.segments:
            only = segment.logits_rows_only
            if not (shape := shapes[only]).rows:
                continue
            if only not in sent:
                sent[only] = self._send_row_tables(spans, only, shape)
            replays = shape.rows <= graphs.MAX_GRAPH_ROWS and page_tables is self._page_tables
            plan = partial(self._plan, segment.operations, sent[only], page_tables)
            segment.graphs.run(shape if replays else None, plan, timeout)
        return sent.get(True)

    def _plan_sampler(
        self, stages: SamplerStages, first: int, count: int, inputs: StagingBuffer, results: StagingBuffer
    ) -> Iterator[Work]:
        assert self.builder.sampler
        settings = inputs.on_device[first * SETTINGS_WORDS :][: count * SETTINGS_WORDS].view(torch.float64)
        tokens = results.on_device[first : first + count]
        return self.builder.sampler.plan(stages, settings, inputs.on_device, tokens, results.on_device)

    def _sample(
        self,
        stages: SamplerStages,
        first: int,
        count: int,
        inputs: StagingBuffer,
        results: StagingBuffer,
        timeout: float,
    ) -> None:
        """Queues the sampler for the slice of `count` logits rows that starts at row `first`."""
        replays = inputs is self._sampler_inputs and results is self._results
        plan = partial(self._plan_sampler, stages, first, count, inputs, results)
        self.sampler_graphs.run((stages, first, count) if replays else None, plan, timeout)

    def capture_graphs(self, max_sequences: int) -> None:
        """Captures the common shapes on steps of padding. All ranks must call it at the same time."""
        no_spans = Spans(CudaBatch(1, 1), [])
        with self._running:
            self._device.make_current()
            # A shape runs eagerly the first time, and is captured the second.
            for shape in 2 * graphs.common_shapes(self.space.max_rows, max_sequences):
                self._device.wait()
                # A prompt chunk has one logits row, so only the shapes of streams are common for those.
                logits_shape = _NO_ROWS if shape.has_long_spans else shape
                self._forward(no_spans, (shape, logits_shape), self._page_tables, math.inf)
                if self.builder.sampler and 0 < logits_shape.rows <= SLICE_ROWS:
                    inputs = self._send_sampler_table(SamplerTable(no_spans.batch, [], shape.rows, 0))
                    for stages in _COMMON_STAGES:
                        self._sample(stages, 0, shape.rows, inputs, self._results, math.inf)
            self._device.wait()

    def _padding_step(self) -> Iterator[Work]:
        self._device.wait()
        no_spans = Spans(CudaBatch(1, 1), [])
        tables = [self._send_row_tables(no_spans, only, _SMALLEST_FULL_SHAPE) for only in (False, True)]
        for segment in self.segments:
            yield from self._plan(segment.operations, tables[segment.logits_rows_only], self._page_tables)
        if self.builder.sampler:
            inputs = self._send_sampler_table(SamplerTable(no_spans.batch, [], 1, 0))
            yield from self._plan_sampler(_ALL_STAGES, 0, 1, inputs, self._results)

    def every_launch(self) -> Iterator[Work]:
        """Yields a step of one padding row that has every kernel in it, and none of the collectives."""
        return (work for work in self._padding_step() if not isinstance(work, CollectiveOperation))

    def graph_bytes(self) -> int:
        """Estimates the GPU memory that the graphs take once every cache is full."""
        if self._device.enforce_eager:
            return 0
        return graphs.MAX_GRAPHS * sum(1 for _ in self._padding_step()) * graphs.GRAPH_BYTES_PER_LAUNCH

    def abort(self) -> None:
        """Fails the running step and all later ones. Any thread may call it."""
        self._aborted = True
        # NCCL can't shut down while a graph holds its collectives. A running step drops them when it ends.
        if self._running.acquire(blocking=False):
            for segment in self.segments:
                segment.graphs.clear()
            self._running.release()

    def rows(self) -> NDArray[np.float32]:
        assert self.builder.result is not None
        return self.builder.result[: self._num_logits_rows].cpu().numpy()

    def read_pages(self, pages: list[int]) -> bytes:
        return self.cache.read_pages(pages)

    def write_pages(self, pages: list[int], data: bytes | memoryview) -> None:
        self.cache.write_pages(pages, data)

    def poison(self, page: int) -> None:
        self.cache.poison(page)
