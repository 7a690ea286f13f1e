"""Every layout gives one rank's bits. ISOSERVE_ALL_LAYOUTS=1 runs them all, where CI takes a few."""

import gc
import itertools
import os
import random
import signal
import sys

import psutil
import pytest

from isoserve.backends.cpu import machine
from isoserve.backends.shards import ByHeads, Shard
from isoserve.config import Config
from isoserve.config.layout import checked
from isoserve.distributed.worker_group import RankError
from isoserve.errors import SetupError
from isoserve.request import Stats
from support.driver import cold, request, run, start
from support.mix import check_mix, write_adapters
from support.quantized.fixtures import FIXTURES, model_folder
from support.toy_families import FAMILIES, write_family
from support.toys import tokens

EVERYTHING = bool(os.environ.get("ISOSERVE_ALL_LAYOUTS"))
LAYOUTS = [(ranks, parts) for ranks in (2, 3, 4, 8) for parts in (1, 2, 4, 8) if ranks % parts == 0]
SETTINGS = [
    {},
    {"kv_cache_dtype": "fp8"},
    {"quantization": "int4"},
    {"quantization": "fp8", "dtype": "float16"},
]
QUICK = [("llama", 3, 1), ("gemma3", 4, 2), ("qwen3_moe", 2, 1), ("deepseek_v3", 4, 4)]
QUICK += [
    ("qwen3_5_moe", 4, 1),
    ("nemotron_h", 2, 2),
    ("gemma4_moe", 3, 1),
    ("gpt_oss", 2, 2),
    ("deepseek_v32", 2, 2),
]
# Each family meets two layouts, and each layout meets DeepSeek V3.
ROTATION = zip([*FAMILIES, *FAMILIES], itertools.cycle(LAYOUTS))
ALL = sorted({(family, *each) for family, each in ROTATION} | {("deepseek_v3", *each) for each in LAYOUTS})
CASES = ALL if EVERYTHING else QUICK


def layout(ranks, parts=1):
    return {"tensor_parallel_size": ranks, "decode_context_parallel_size": parts}


def workers():
    return [
        child for child in psutil.Process().children() if "isoserve.distributed.worker" in child.cmdline()
    ]


@pytest.fixture(autouse=True)
def no_worker_outlives_its_engine():
    yield
    gc.collect()
    assert not workers()


@pytest.mark.parametrize(("family", "ranks", "parts"), CASES)
def test_any_mix_equals_one_rank(tmp_path, family, ranks, parts):
    model, turn = write_family(tmp_path, family), CASES.index((family, ranks, parts))
    adapters = write_adapters(tmp_path, model)
    check_mix(model, model, SETTINGS[turn % 4], 3001 + turn, Stats(), adapters, 10, ranks, parts)


@pytest.mark.parametrize("name", FIXTURES if EVERYTHING else ["gptq-desc-act"])
def test_stored_formats_equal_one_rank(tmp_path, name):
    model = model_folder(name)
    check_mix(model, model, {}, 4000, Stats(), write_adapters(tmp_path, model), 4, ranks=3)


@pytest.mark.parametrize(("ranks", "parts"), [(2, 2), (3, 1), (4, 2)] if EVERYTHING else [(2, 2)])
def test_gloo_gives_the_same_bits_and_listens_only_here(tmp_path, monkeypatch, ranks, parts):
    model = write_family(tmp_path, "deepseek_v2")
    requests = [request(i, tokens(150 + i), prompt_logprobs=1) for i in range(3)]
    monkeypatch.setenv("ISOSERVE_COLLECTIVES", "gloo")
    engine = start(model, max_model_len=256, **layout(ranks, parts))
    assert run(engine, requests) == cold(start(model, max_model_len=256), requests)
    sockets = [each for process in (psutil.Process(), *workers()) for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_context_parallel_ranks_divide_the_cache(odd_model):
    """It holds twice the tokens, and a page still stands for its own 16 and no others."""
    whole = start(odd_model, kv_cache_memory_bytes=200_000, max_model_len=-1)
    engine = start(odd_model, kv_cache_memory_bytes=200_000, max_model_len=-1, **layout(2, 2))
    assert engine.info.max_model_len == 2 * whole.info.max_model_len
    assert [rank.cache_bytes for rank in engine.info.ranks] == [whole.info.cache_bytes] * 2
    assert max(rank.weight_bytes for rank in engine.info.ranks) < 0.7 * whole.info.weight_bytes
    for shared in range(70):
        first, second = (request(i, [100] * shared + [120 + i] * 80, 2) for i in range(2))
        cold(engine, [first])
        [reply] = run(engine, [second])
        assert [reply] == cold(whole, [second])
        assert reply.cached_tokens == shared // 16 * 16
    longest = request(0, tokens(engine.info.max_model_len - 8))
    assert run(engine, [longest]) == cold(start(odd_model), [longest])


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_leaves_the_ranks_in_step_and_a_death_is_an_error(odd_model, monkeypatch, interruptible):
    engine, requests = start(odd_model, **layout(2)), [request(0, tokens(40))]
    broadcast = engine.ranks.workers.broadcast
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            engine.ranks.workers,
            "broadcast",
            lambda step: (broadcast(step), signal.raise_signal(signal.SIGINT)),
        )
        run(engine, requests)
    engine.clear()
    assert run(engine, requests) == cold(start(odd_model), requests)
    # It dies while rank 0 waits for it.
    [worker] = workers()
    worker.suspend()
    monkeypatch.setattr(engine.ranks.workers, "broadcast", lambda step: (broadcast(step), worker.kill()))
    with pytest.raises(RankError, match="Rank 1"):
        run(engine, requests)


def test_every_head_and_row_has_one_owner():
    rng = random.Random(0)
    for _ in range(300):
        parts, kv_heads = rng.choice([1, 2, 4, 8]), rng.randint(1, 9)
        ranks, heads = parts * rng.randint(1, 8), ByHeads(kv_heads * rng.randint(1, 9), kv_heads)
        shards = [Shard(rank, ranks, parts) for rank in range(ranks)]
        assert [head for shard in shards for head in shard.own_heads(heads)] == list(range(heads.heads))
        for shard in shards:
            needed = {head * kv_heads // heads.heads for head in shard.group_heads(heads)}
            assert needed <= set(shard.kv_heads(kv_heads))
        sizes = [rng.randint(1, 200) for _ in range(3)]
        slices = [shard.rows(sizes, "columns").slices for shard in shards]
        for part, size in enumerate(sizes):
            assert [row for own in slices for row in range(size)[own[part]]] == list(range(size))


@pytest.mark.parametrize(
    ("settings", "message"),
    [(layout(0), "1 to 64"), (layout(6, 3), "1, 2, 4 or 8"), (layout(6, 4), "tensor-parallel-size 8")],
)
def test_an_impossible_layout_is_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        checked(Config(model="", **settings))


def test_gloo_without_torch_names_the_extra(monkeypatch):
    monkeypatch.setenv("ISOSERVE_COLLECTIVES", "gloo")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SetupError, match=r"isoserve\[parallel\]"):
        checked(Config(model="", **layout(2)))


def test_a_rank_that_cannot_load_ends_the_others(odd_model):
    with pytest.raises(SetupError, match=r"lacks 'model\.layers\.2"):
        start(odd_model, hf_overrides={"num_hidden_layers": 3}, **layout(2))


@pytest.mark.parametrize(
    ("count", "bindings"),
    [(2, [({0, 1, 2, 3}, 4), ({4, 5, 6, 7}, 4)]), (3, [({0, 1, 2, 3}, 2)] * 2 + [({4, 5, 6, 7}, 2)])],
)
def test_ranks_bind_to_numa_nodes(tmp_path, monkeypatch, count, bindings):
    for node, cores in enumerate(["0-2,3\n", "4-7\n", "\n"]):
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(cores)
    bound = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: bound[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: bound.append(cores))
    for index, (cores, threads) in enumerate(bindings):
        bound.append(set(range(8)))
        assert (machine.bind_local_rank(index, count, tmp_path), bound[-1]) == (threads, cores)
