"""A seeded mix of everything that must not matter, checked against cold replies on one rank."""

import random

import msgspec

from isoserve.config import Speculation
from support.driver import INSTRUCTION_SETS, Reply, cold, request, start
from support.toy_families import write_adapter
from support.toys import tokens

LENGTH = 320


def random_requests(rng, count, longest=40):
    # Prompts branch off a few stems at any length, and some stems differ in one token, late in a page.
    stems = [tokens(280, rng.getrandbits(30), vocab=rng.choice([3, 200])) for _ in range(2)]
    stems += [[token + (i == 29) for i, token in enumerate(stem)] for stem in stems]
    requests = []
    for id in range(count):
        prompt = rng.choice(stems)[: rng.choice([rng.randrange(260), 16 * rng.randrange(17)])]
        prompt += tokens(rng.choice([0, 1, rng.randrange(20)]) or int(not prompt), rng.getrandbits(30))
        choices = {
            "temperature": 0.3, "top_p": 0.8, "top_k": 9, "min_p": 0.05, "repetition_penalty": 1.2,
            "frequency_penalty": 0.2, "presence_penalty": -0.5, "prompt_logprobs": 1, "min_tokens": 5,
            "logit_bias": {1: 4.0}, "stop_token_ids": (2, 17), "allowed_token_ids": (0, 1, 2, 3),
            "bad_words": ((1, 1, 0), (9,)), "cache_salt": "salt", "priority": -1,
        }  # fmt: skip
        fields = {name: value for name, value in choices.items() if rng.random() < 0.25}
        requests.append(request(id, prompt, rng.randrange(longest), seed=rng.getrandbits(63), **fields))
    return requests


def poison_free_pages(engine):
    cache = engine.runner.cache
    states = [cache.num_pages + state for state in cache.states.pool.empty_pages] if cache.states else []
    for page in (*(page for pool in cache.pools for page in pool.empty_pages), *states):
        engine.runner.program.poison(page)


def check_mix(
    model, draft_model, settings, seed, totals, adapters=(), count=20, ranks=1, parts=1, longest=40
):
    rng = random.Random(seed)
    fixed = {"max_model_len": LENGTH, "logprobs_mode": rng.choice(["raw_logprobs", "processed_logprobs"])}
    fixed |= settings | {"enable_lora": bool(adapters)}
    # The portable kernels are slow, so they get one short turn.
    portable = seed == 8
    requests = random_requests(rng, 8 if portable else count, longest)
    alone = start(model, threads=1, **fixed)
    if adapters:
        names = [None, *map(alone.load_adapter, adapters)]
        requests = [msgspec.structs.replace(each, adapter=rng.choice(names)) for each in requests]
    expected = cold(alone, requests)
    assert all(reply.finish_reason != "error" for reply in expected)
    speculations = [Speculation("none"), Speculation("ngram"), Speculation("draft_model", draft_model)]
    isa = "portable" if portable else rng.choice(INSTRUCTION_SETS[:-1] or ["portable"])
    # Only the engine that is under test takes the size below.
    fixed.pop("num_gpu_blocks_override", None)
    engine = start(
        model,
        isa,
        threads=rng.randint(1, 3),
        max_num_seqs=rng.choice([2, 5, 20]),
        max_num_batched_tokens=rng.choice([rng.randint(5, 40), 2048]),
        long_prefill_token_threshold=rng.choice([0, 0, 23]),
        enable_chunked_prefill=rng.random() < 0.9,
        enable_prefix_caching=rng.random() < 0.85,
        num_gpu_blocks_override=-(-rng.choice([20, 24, 200]) // parts),
        tensor_parallel_size=ranks,
        decode_context_parallel_size=parts,
        scheduling_policy=rng.choice(["fcfs", "priority"]),
        speculation=speculations[seed % 3],
        **fixed,
    )
    assert engine.info.fingerprint == alone.info.fingerprint
    for folder in adapters[::-1]:
        engine.load_adapter(folder)
    # This makes the engine speculate even where it would gain little.
    engine._rows_per_read = 1000
    for page in range(engine.runner.cache.num_pages + engine.info.states):
        engine.runner.program.poison(page)

    queue, replies, aborted = requests[::-1], {}, set()
    while queue or engine.busy:
        while queue and rng.random() < 0.4:
            replies[queue[-1].id] = Reply()
            engine.add(queue.pop())
        live = list(engine.scheduler.sequences)
        if live and rng.random() < 0.02:
            id = rng.choice(live)
            engine.abort(id)
            if rng.random() < 0.5:
                aborted.add(id)
            else:
                # The request is resubmitted with its output so far, as it is after a restart.
                engine.add(msgspec.structs.replace(requests[id], output=list(replies[id].tokens)))
        if rng.random() < 0.005:
            engine.reset_prefix_cache(preempt_running=True)
        poison_free_pages(engine)
        step = engine.step()
        for output in step.outputs:
            replies[output.id].take(output)
        totals.preemptions += step.stats.preemptions
        totals.draft_tokens += step.stats.draft_tokens
        totals.accepted_tokens += step.stats.accepted_tokens
    for id, reply in replies.items():
        assert reply == expected[id] or id in aborted, f"seed {seed}, request {id}"
    assert not any(cache.usage for cache in engine.scheduler.caches)


def write_adapters(folder, model):
    """Write one adapter for every module, and one of another rank for only parts of each fused matrix."""
    some = ["k_proj", "kv_b_proj", "up_proj", "w2", "gate", "in_proj_a", "in_proj_ba"]
    return [write_adapter(folder / "all", model), write_adapter(folder / "some", model, 1, 16, some)]
