"""A step's tables against their definition, row by row. No kernel runs."""

import random

import numpy as np
import pytest

pytest.importorskip("triton")

import torch

from isoserve.backends.cache_layout import AttentionSpec, CacheLayout
from isoserve.backends.cuda.device import Device
from isoserve.backends.cuda.runtime.batch import CudaAdapter, CudaBatch
from isoserve.backends.cuda.runtime.staging import StagingBuffer
from isoserve.backends.cuda.runtime.tables import SHORT_SPAN, RowTables, Spans, max_table_words
from isoserve.backends.cuda.step import AttentionTiling
from isoserve.config import PAGE_SIZE

SLOTS, LENGTH, MAX_ROWS, WINDOW = 40, 900, 700, 50
LAYOUT = CacheLayout([AttentionSpec(1, 16, window) for window in (WINDOW, WINDOW, 0)], "bfloat16")
TILINGS = {
    "Llama 8B on sm_90": AttentionTiling(4, 64, True),
    "a group that doesn't divide a tile": AttentionTiling(7, 64, True),
    "unfused": AttentionTiling(5, 16, False),
    "latent attention": AttentionTiling(40, 16, False),
    "a rank without heads": AttentionTiling(),
}


def random_spans(rng):
    lengths = rng.choice([[1], [1, 1, 1, 3], [1, 32, 33], [33, 34], [1, 1, 1, 1, 200], [MAX_ROWS]])
    spans, room = [], MAX_ROWS
    for slot in rng.sample(range(SLOTS), rng.randint(1, SLOTS)):
        if count := min(room, rng.choice(lengths)):
            spans.append((slot, rng.randint(0, LENGTH - count), count, rng.choice([0, 1, count])))
            room -= count
    return spans


def tiled_pairs(tiles, tiling):
    """Reads tiles as the attention kernel does, and lists each pair of a row and a head that they cover."""
    for source_row, row, position, first, last, offset in tiles.view(-1, 6).tolist():
        assert last - first < tiling.pairs
        for pair in range(first, last + 1):
            down, head = divmod(pair, tiling.group)
            yield row + down, head, source_row + down, position + down, offset


@pytest.fixture
def batch():
    batch, numbers = CudaBatch(SLOTS, LENGTH, LAYOUT.num_tables), np.random.default_rng(0)
    for array in batch.tokens, batch.page_tables:
        array[:] = numbers.integers(10**6, size=array.shape)
    return batch


@pytest.mark.parametrize("name", TILINGS)
def test_tables_describe_each_row_once_and_lie_where_their_shape_says(batch, name):
    rng, tiling, places = random.Random(name), TILINGS[name], {}
    device = Device(torch.device("cpu"), 1, 0, False)
    buffer = StagingBuffer(device, device.zeros(max_table_words(MAX_ROWS, tiling), dtype=torch.int32))
    adapters = [CudaAdapter(torch.zeros(1), []) for _ in range(5)]
    for _ in range(25):
        owners = [rng.choice([None, *adapters[: rng.randrange(6)]]) for _ in range(SLOTS)]
        for slot, adapter in enumerate(owners):
            batch.bind(slot, None, 0, "raw_logits", adapter)
        given, only = random_spans(rng), rng.random() < 0.5
        spans = Spans(batch, given)
        tables = RowTables(buffer, spans, only, shape := spans.shape(only, MAX_ROWS), tiling)
        buffer.send(tables.words)
        step = tables.on_device(None)

        expected, source_row = [], 0
        for index, (slot, start, count, logits_rows) in enumerate(given):
            height, address = logits_rows if only else count, owners[slot].address if owners[slot] else 0
            for down in range(count - height, count):
                is_split = not (tiling.fuses and height > SHORT_SPAN)
                place = source_row + down, start + down, index * LAYOUT.num_tables
                expected.append((*place, batch.tokens[slot, start + down], address, is_split))
            source_row += count
        columns = step.source_rows, step.positions, step.page_table_offsets, step.tokens, step.row_adapters
        rows = list(zip(*(column.tolist() for column in (*columns, step.is_split)), strict=True))
        assert rows == expected + [(0, 0, -1, 0, 0, 0)] * (step.count - len(expected))
        assert step.num_real_rows.item() == len(expected) <= step.count <= MAX_ROWS
        assert sorted(filter(None, step.adapters.tolist())) == sorted({row[4] for row in expected} - {0})
        for tiles, is_split in (step.split_tiles, True), (step.fused_tiles, False):
            own = [(index, row) for index, row in enumerate(expected) if row[5] == is_split]
            pairs = [(index, head, *row[:3]) for index, row in own for head in range(tiling.group)]
            assert sorted(tiled_pairs(tiles, tiling)) == pairs

        views = [(x.storage_offset() * x.itemsize, len(x)) for x in vars(step).values() if torch.is_tensor(x)]
        assert places.setdefault(shape, views) == views and not any(offset % 16 for offset, _ in views)


def test_page_tables_hold_just_the_pages_that_each_layer_sees(batch):
    rng = random.Random(0)
    for _ in range(20):
        given = random_spans(rng)
        words, size = Spans(batch, given).page_tables(LAYOUT), 0
        for index, (slot, start, count, _) in enumerate(given):
            for table, window in enumerate((WINDOW, WINDOW, LENGTH)):
                pages = np.unique(np.arange(max(0, start + 1 - window), start + count) // PAGE_SIZE)
                found = words[words[index * LAYOUT.num_tables + table] + pages]
                assert found.tolist() == batch.page_tables[slot, table, pages].tolist()
                size += 1 + len(pages)
        assert len(words) == size
