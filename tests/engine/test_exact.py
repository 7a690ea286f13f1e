"""One request, one answer: a seeded mix of everything that must not matter, on toy models."""

import functools
import re

import pytest

from isoserve.config import Speculation
from isoserve.engine.kv_cache.page_pool import PagePool
from isoserve.engine.kv_cache.prefix_tree import Block, Root
from isoserve.engine.sequence import Sequence
from isoserve.request import Stats
from support import mix
from support.driver import CPU_FORMATS, Reply, cold, request, run, start
from support.mix import check_mix, write_adapters
from support.newer_families import HYBRIDS, NEWER
from support.quantized.fixtures import FIXTURES, model_folder
from support.toy_families import FAMILIES, family_weights, write_family
from support.toys import ODD, tokens, toy_config, toy_weights, write_toy


@pytest.fixture(scope="module")
def draft_model(tmp_path_factory):
    """The odd model with a changed last layer, so that it is right only some of the time."""
    config = toy_config(ODD)
    name = "model.layers.1.mlp.down_proj.weight"
    weights = toy_weights(config) | {name: toy_weights(config, seed=1)[name] / 4}
    return write_toy(tmp_path_factory.mktemp("draft"), config, weights)


@pytest.mark.parametrize("format", ["bfloat16", "float16", "float32", "int8", "int4", "int8-hadamard"])
def test_any_mix_equals_cold(odd_model, draft_model, format):
    totals, first = Stats(), 100 * list(CPU_FORMATS).index(format)
    for seed in range(first, first + (24 if format == "bfloat16" else 9)):
        check_mix(odd_model, draft_model, CPU_FORMATS[format], seed, totals)
    assert totals.preemptions and 0 < totals.accepted_tokens < totals.draft_tokens


# Windows lie on both sides of a tile, a page and eight pages.
VARIANTS = {
    "llama": [{}, {}],
    "mistral": [{"sliding_window": window} for window in (1, 5, 16, 17, 127, 129, 200)],
    "mixtral": [{}, {"sliding_window": 13}],
    "qwen2": [{}, {"use_sliding_window": True}],
    "qwen3": [{}, {"toy_cache_scales": True}],
    "qwen3_moe": [{}, {"mlp_only_layers": [0]}, {"fp8_block": (32, 32)}],
    "gemma3": [{"sliding_window": window} for window in (3, 45, 150)],
    "deepseek_v2": [{}, {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}, {}],
    "deepseek_v3": [{}, {"toy_cache_scales": True}, {"fp8_block": (32, 32)}, {}],
    **{family: [{}] * (3 if family in HYBRIDS else 2 if "gemma" in family else 1) for family in NEWER},
}
TURNS = [(family, changes) for family, variants in VARIANTS.items() for changes in variants]
CACHES = ["auto", "fp8", "float16", "auto", "float32"]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_mix_equals_cold_in_every_family(tmp_path, family):
    totals = Stats()
    for turn in (turn for turn, each in enumerate(TURNS) if each[0] == family):
        changes = TURNS[turn][1]
        model = write_family(tmp_path / "model", family, **changes)
        # The same but for its last norm, so that it is right only some of the time.
        config = FAMILIES[family] | changes
        [norm] = (
            name
            for name in family_weights(config)
            if re.fullmatch(r"\w+\.\w*norm\w*\.weight", name) and "per_layer" not in name
        )
        weights = family_weights(config) | {norm: family_weights(config, seed=1)[norm]}
        draft = write_toy(tmp_path / "draft", config, weights)
        # Formats, caches, adapters and speculations come round at different rates, so their pairings vary.
        settings = {} if "fp8_block" in changes else list(CPU_FORMATS.values())[turn % len(CPU_FORMATS)]
        cache = "fp8" if "toy_cache_scales" in changes else CACHES[turn % len(CACHES)]
        adapters = write_adapters(tmp_path, model) if turn % 4 != 3 else []
        check_mix(model, draft, settings | {"kv_cache_dtype": cache}, 1000 + turn, totals, adapters, 12)
    assert totals.draft_tokens or len(VARIANTS[family]) == 1


@pytest.mark.parametrize("name", FIXTURES)
def test_any_mix_equals_cold_in_every_stored_format(tmp_path, name):
    model, turn = model_folder(name), list(FIXTURES).index(name)
    settings = {"dtype": "float32" if turn % 4 == 3 else "auto", "kv_cache_dtype": CACHES[turn % len(CACHES)]}
    check_mix(model, model, settings, 2000 + turn, Stats(), write_adapters(tmp_path, model), 6)


def test_the_mix_finds_pages_shared_between_adapters(odd_model, tmp_path, monkeypatch):
    key, shared_root = Sequence.block_key, Root(None)

    def faulty(self, parent, index):
        return key(self, parent if index else shared_root, index)

    monkeypatch.setattr(Sequence, "block_key", faulty)
    with pytest.raises(AssertionError, match="seed"):
        for seed in range(8):
            check_mix(odd_model, odd_model, {}, seed, Stats(), write_adapters(tmp_path, odd_model), 12)


def compare_half_a_block(monkeypatch):
    key = Sequence.block_key
    monkeypatch.setattr(
        Sequence, "block_key", lambda self, parent, index: (parent, key(self, parent, index)[1][:32])
    )


def ignore_the_parent_in_keys(monkeypatch):
    key = Sequence.block_key
    monkeypatch.setattr(Sequence, "block_key", lambda self, parent, index: key(self, self.root, index))


def keep_evicted_blocks_findable(monkeypatch):
    """A prefix keeps a block's pages after the pool has given them to another block."""
    allocate = PagePool.allocate

    def faulty(self, group, num_pages):
        if self._evictable and not self.empty_pages:
            self.num_free_pages -= num_pages
            return Block(next(iter(self._evictable)).pages, group)
        return allocate(self, group, num_pages)

    monkeypatch.setattr(PagePool, "allocate", faulty)


@pytest.mark.parametrize(
    "plant", [compare_half_a_block, ignore_the_parent_in_keys, keep_evicted_blocks_findable]
)
def test_the_mix_finds_a_planted_fault(odd_model, draft_model, monkeypatch, plant):
    check = functools.partial(check_mix, odd_model, draft_model, {}, totals=Stats())
    sound_cold = cold

    def cold_then_plant(*args):
        replies = sound_cold(*args)
        plant(faults)
        return replies

    monkeypatch.setattr(mix, "cold", cold_then_plant)
    with pytest.raises(AssertionError, match="seed"):
        for seed in range(24):
            with pytest.MonkeyPatch.context() as faults:
                check(seed=seed)


def test_a_shared_prefix_of_any_length_hits_its_full_pages(odd_model):
    engine = start(odd_model)
    for shared in range(70):
        first, second = (request(i, [100] * shared + [120 + i] * 80) for i in range(2))
        [expected] = cold(engine, [second])
        cold(engine, [first])
        [reply] = run(engine, [second])
        assert reply == expected
        assert reply.cached_tokens == shared // 16 * 16


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_rows_that_share_pages_in_a_tree_equal_cold_replies(wide_model, threads):
    stem = tokens(600)
    prompts = [
        stem[:length] + tokens(5 + i, seed=i + 1)
        for i, length in enumerate([600, 150, 600, 431, 16, 431] * 3)
    ]
    requests = [request(i, prompt, 20) for i, prompt in enumerate(prompts)]
    engine, expected = start(wide_model, threads=threads), cold(start(wide_model), requests)
    assert run(engine, requests) == expected
    assert run(engine, requests[:1]) == expected[:1]


def test_a_preempted_request_keeps_its_random_stream(odd_model):
    requests = [request(i, tokens(32, seed=i), 200, temperature=1, seed=7) for i in range(8)]
    stats = []
    replies = run(start(odd_model, num_gpu_blocks_override=32, max_model_len=512), requests, stats)
    assert sum(step.preemptions for step in stats) > 0
    assert replies == cold(start(odd_model), requests)


@pytest.mark.parametrize("length", [1, 32, 33, 100])
def test_prompt_logprobs_survive_the_cache_and_preemption(odd_model, length):
    scored = request(0, tokens(length), prompt_logprobs=2)
    [expected] = cold(start(odd_model), [scored])
    assert [position.token_ids[0] for position in expected.prompt_logprobs] == scored.prompt[1:]
    engine = start(odd_model, max_num_batched_tokens=16)
    for forget in (False, False, True):
        reply = Reply()
        engine.add(scored)
        for output in engine.step().outputs:
            reply.take(output)
        engine.scheduler.preempt()
        if forget:
            assert engine.reset_prefix_cache()
        while engine.busy:
            for output in engine.step().outputs:
                reply.take(output)
        assert reply == expected


@pytest.mark.parametrize("abort_after", [None, 0, 1])
def test_requests_that_arrive_together_compute_their_prefix_once(odd_model, abort_after):
    requests = [request(i, tokens(128) + tokens(3, seed=i + 1), 1) for i in range(8)]
    expected = cold(start(odd_model), requests)
    engine, replies, rows = start(odd_model, max_num_batched_tokens=64), [Reply() for _ in requests], []
    for each in requests:
        engine.add(each)
    while engine.busy:
        if len(rows) == abort_after:
            engine.abort(0)
        step = engine.step()
        rows.append(step.stats.rows)
        for output in step.outputs:
            replies[output.id].take(output)
    first = abort_after is not None
    assert replies[first:] == expected[first:]
    assert sum(rows) == 128 + 3 * (8 - first)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_a_run_of_accepted_draft_tokens_ends_at_a_stop_or_the_length(odd_model, method):
    # These bad words force the cycle 0 1 2 3, so that every draft token is accepted.
    cycle = {"allowed_token_ids": (0, 1, 2, 3), "logit_bias": {0: 50.0}}
    cycle["bad_words"] = tuple((a, b) for a in range(4) for b in range(4) if b != (a + 1) % 4)
    requests = [
        request(0, [0, 1, 2, 3] * 20, length, stop_token_ids=stops, **cycle)
        for length in range(1, 12)
        for stops in [(), (2,), (3,)]
    ]
    engine, stats = start(odd_model, speculation=Speculation(method, odd_model, 5)), []
    assert [run(engine, [each], stats)[0] for each in requests] == cold(start(odd_model), requests)
    assert max(step.accepted_tokens for step in stats) >= 1
    assert max(step.draft_tokens for step in stats) <= 5


def test_nan_in_a_reused_page_is_never_read(odd_model):
    engine, each = start(odd_model, max_model_len=64, num_gpu_blocks_override=4), request(0, tokens(17))
    expected = cold(engine, [each])
    assert engine.reset_prefix_cache() and expected[0].finish_reason == "length"
    for page in range(engine.runner.cache.num_pages):
        engine.runner.program.poison(page)
    assert run(engine, [each]) == expected
