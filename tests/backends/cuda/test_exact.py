"""One request, one answer, on the GPU back end against itself."""

import json
import random

import numpy as np
import pytest

from isoserve.backends.devices import interpreted
from isoserve.config import Speculation
from isoserve.request import Stats
from support import mix
from support.driver import cold, request, run
from support.gpus import SETTINGS, SMALL, cases, need_gpus, needs_triton, slow, start
from support.one_gpu import share_one_gpu
from support.toy_families import FAMILIES, family_weights, write_adapter, write_family
from support.toys import tokens, toy_config, toy_weights, write_toy
from support.windows import check_released_pages_are_never_read

pytestmark = needs_triton


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """One layer, but for its last token, whose embedding is NaN."""
    config = toy_config(SMALL)
    weights = toy_weights(config)
    weights["model.embed_tokens.weight"][202] = np.nan
    return write_toy(tmp_path_factory.mktemp("small"), config, weights)


def poisoned(engine):
    for page in range(engine.runner.cache.num_pages + engine.info.states):
        engine.runner.program.poison(page)
    return engine


def test_pages_that_come_back_from_the_disk_give_the_same_bits(small, tmp_path):
    each, first = request(0, tokens(35), 2), start(small, disk_cache_dir=str(tmp_path))
    expected = run(first, [each])
    first.scheduler.disk_cache._writer.shutdown()
    replies = run(poisoned(start(small, disk_cache_dir=str(tmp_path))), [each])
    assert replies == expected and replies[0].cached_tokens == 32


def test_a_batch_in_chunks_and_graphs_equals_cold(small):
    requests = [
        request(0, tokens(40), 2, logprobs=0, prompt_logprobs=0),
        request(1, tokens(3, 1), 3, logprobs=0, temperature=1, seed=5),
        request(2, tokens(19), 2, logprobs=0, repetition_penalty=2),
    ]
    engine = poisoned(start(small, max_num_batched_tokens=23, enable_lora=True))
    stats = []
    assert run(engine, requests, stats) == cold(start(small), requests)
    graphs = engine.runner.program.segments[0].graphs
    # Some step was full. Every graph has been replayed, by a step or at a GPU's start.
    assert 23 in [step.rows for step in stats] and len(graphs) > 0


@pytest.mark.parametrize(
    "family", cases(["qwen3_5", "nemotron_h", "lfm2", "gemma4", "deepseek_v32"], ["lfm2"])
)
def test_chunks_snapshots_and_rejected_drafts_equal_cold(tmp_path, family):
    model, prompt = write_family(tmp_path, family), tokens(7) * 4
    requests = [
        request(i, prompt + tokens(i + 2, i), 4, allowed_token_ids=tuple(prompt[:2])) for i in range(2)
    ]
    engine, stats = poisoned(start(model, max_num_batched_tokens=21, speculation=Speculation("ngram"))), []
    replies = run(engine, requests, stats)
    assert replies == cold(start(model), requests) and replies[1].cached_tokens == 16
    engine = poisoned(start(model, speculation=Speculation("draft_model", model, 2)))
    assert run(engine, requests[:1], stats) == replies[:1] and sum(step.draft_tokens for step in stats)


def test_no_kernel_reads_a_page_that_a_window_gave_back(tmp_path):
    model = write_family(tmp_path, "gemma3", sliding_window=9)
    check_released_pages_are_never_read(model, prompt_lengths=(49,), max_tokens=2, device="cuda")


@slow
def test_no_rank_or_draft_model_reads_a_page_that_a_window_gave_back(tmp_path):
    need_gpus(2)
    model = write_family(tmp_path, "gemma3", sliding_window=9)
    check_released_pages_are_never_read(
        model, prompt_lengths=(49, 20), max_tokens=4, device="cuda", tensor_parallel_size=2,
        decode_context_parallel_size=2, speculation=Speculation("draft_model", model, 2),
    )  # fmt: skip


def test_a_later_nan_leaves_the_rows_before_it_alone(small):
    def scores(prompt):
        runner = poisoned(start(small)).runner
        runner.batch.bind(0, request(0, prompt, prompt_logprobs=0).sampling, 9, "raw_logits")
        runner.batch.tokens[0, :6] = prompt
        return runner.program.run(runner.batch, [(0, 0, 5, 5)])

    (sound_tokens, sound), (broken_tokens, broken) = scores([5, 6, 7, 8, 9, 1]), scores([5, 6, 7, 202, 9, 1])
    assert (sound_tokens, broken_tokens) == ([6, 7, 8, 9, 1], [6, 7, 202, -1, -1])
    assert [broken[0], broken[1]] == [sound[0], sound[1]]


LAYOUTS = {
    "2 by stripe": ("small", 2, 2),
    "3": ("qwen3_moe", 3, 1),
    "4, 2 by stripe": ("gemma3", 4, 2),
    "4 by stripe, latent": ("deepseek_v3", 4, 4),
    "2, latent": ("deepseek_v2", 2, 1),
}


def compare_ranks_with_one(small, folder, layout):
    family, ranks, parts = LAYOUTS[layout]
    model = small if family == "small" else write_family(folder, family)
    settings = {"enable_lora": family != "small", "quantization": "int8" if ranks == 3 else None}
    # Start-up captures few graphs with these. Their collectives are slow where ranks share a GPU.
    settings |= {"max_num_seqs": 2, "max_num_batched_tokens": 128}

    def replies(**layout):
        engine = poisoned(start(model, **settings, **layout))
        adapter = engine.load_adapter(write_adapter(folder / "lora", model)) if family != "small" else None
        prompt = tokens(35 if family == "small" else 70)
        # On a GPU the later tokens replay a graph.
        length = 2 if interpreted() else 12
        try:
            return run(engine, [request(0, prompt, length, logprobs=0, adapter=adapter), request(1, [3], 1)])
        finally:
            if engine.ranks:
                engine.ranks.close()

    assert replies(tensor_parallel_size=ranks, decode_context_parallel_size=parts) == replies()


@pytest.mark.parametrize("layout", cases(LAYOUTS, ["2 by stripe"]))
def test_ranks_equal_one(small, tmp_path, layout):
    need_gpus(LAYOUTS[layout][1])
    compare_ranks_with_one(small, tmp_path, layout)


@slow
@pytest.mark.parametrize("transport", ["gloo"] if interpreted() else ["gloo", "nccl"])
@pytest.mark.parametrize("layout", ["2 by stripe", "2, latent"])
def test_two_ranks_on_one_gpu_equal_one(small, tmp_path, monkeypatch, layout, transport):
    share_one_gpu(monkeypatch, tmp_path, transport)
    compare_ranks_with_one(small, tmp_path, layout)


@slow
def test_real_shapes_give_the_same_bits_again_and_again(tmp_path):
    """A race needs a full GPU and many tries. Each try orders the batch differently, over poisoned pages."""
    wide = dict(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_attention_heads=32,
        num_key_value_heads=8, head_dim=128, max_position_embeddings=16384,
    )  # fmt: skip
    shape, lengths, tries = wide, [12000, 2500, 700, 300, 130, *range(1, 70)], 20
    if interpreted():
        shape, lengths, tries = SMALL, [35, 2], 2
    (tmp_path / "config.json").write_text(json.dumps(toy_config(shape)))
    requests = [
        request(id, tokens(length, id), 2 + id, temperature=id % 2, top_p=0.9, seed=id)
        for id, length in enumerate(lengths)
    ]
    engine = start(str(tmp_path), load_format="dummy", max_model_len=None, num_gpu_blocks_override=1500)
    expected = cold(engine, requests)
    assert all(reply.finish_reason == "length" for reply in expected)
    for seed in range(tries):
        assert engine.reset_prefix_cache()
        shuffled = random.Random(seed).sample(requests, len(requests))
        for asked, reply in zip(shuffled, run(poisoned(engine), shuffled), strict=True):
            assert reply == expected[asked.id], f"try {seed}, a prompt of {len(asked.prompt)} tokens"


MIXES = {
    "llama": {},
    "mistral": {"quantization": "int4", "kv_cache_dtype": "fp8"},
    "mixtral": {"dtype": "float16"},
    "qwen2": {"quantization": "bitsandbytes"},
    "qwen3": {"dtype": "float32"},
    "qwen3_moe": {"quantization": "int8"},
    "gemma3": {},
    "deepseek_v2": {"kv_cache_dtype": "fp8"},
    "deepseek_v3": {"quantization": "fp8"},
}


@slow
@pytest.mark.parametrize("family", MIXES)
def test_any_mix_equals_cold(tmp_path, family):
    model, turn = write_family(tmp_path / "model", family), list(MIXES).index(family)
    config, norm = FAMILIES[family], "model.norm.weight"
    weights = family_weights(config) | {norm: family_weights(config, seed=1)[norm]}
    draft = write_toy(tmp_path / "draft", config, weights)
    adapters = mix.write_adapters(tmp_path, model) if turn % 2 == 0 else []
    settings = SETTINGS | MIXES[family] | {"max_model_len": mix.LENGTH}
    # The interpreter takes about a second for a step.
    seeds, size = (1, {"count": 3, "longest": 6}) if interpreted() else (3, {})
    for seed in range(seeds):
        mix.check_mix(model, draft, settings, 3001 + 10 * turn + seed, Stats(), adapters, **size)
