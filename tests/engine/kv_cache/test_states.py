"""Where hybrid models leave snapshots, and so how much the prefix cache serves beside a dense model's."""

import random

import pytest

from isoserve.config import Speculation
from isoserve.errors import SetupError
from support.driver import cold, request, run, start
from support.toy_families import write_family
from support.toys import tokens


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5", max_position_embeddings=4096)


@pytest.mark.parametrize("chunk", [64, 2048])
@pytest.mark.parametrize("shared", [128, 700, 1031])
def test_ten_requests_that_arrive_together_compute_their_prefix_once(hybrid, shared, chunk):
    requests = [request(i, tokens(shared) + tokens(40, seed=i + 1), 1) for i in range(10)]
    engine, stats = start(hybrid, max_num_batched_tokens=chunk), []
    replies = run(engine, requests, stats)
    assert sum(step.rows for step in stats) == shared + 40 + 9 * (shared % 16 + 40)
    assert replies[-2:] == cold(engine, requests[-2:])


def cached_in_chats(model, keeps_reply):
    """Each of four chats starts in turn, behind one system prompt.

    A template's `<think>` ends each prompt.
    """
    engine, rng, total = (
        start(model, max_model_len=1024, speculation=Speculation("ngram")),
        random.Random(0),
        0,
    )
    chats = [tokens(300) for _ in range(4)]
    for turn in range(5):
        for index, chat in enumerate(chats):
            chat += tokens(rng.randint(10, 60), seed=100 * turn + index + 1)
            think = [] if keeps_reply else [201, 202]
            [reply] = run(engine, [request(0, chat + think, rng.randint(20, 60), temperature=1)])
            chat += reply.tokens if keeps_reply else tokens(12, seed=turn)
            total += reply.cached_tokens
    return total


@pytest.mark.parametrize("keeps_reply", [True, False])
def test_chats_get_nearly_as_many_cached_tokens_as_with_a_dense_model(hybrid, odd_model, keeps_reply):
    assert cached_in_chats(hybrid, keeps_reply) > 0.97 * cached_in_chats(odd_model, keeps_reply)


def test_a_long_reply_keeps_one_snapshot_of_its_own(hybrid):
    engine, stats = start(hybrid), []
    run(engine, [request(0, tokens(44), 300)], stats)
    assert (stats[5].held_states, stats[-1].held_states, stats[-1].snapshots) == (1, 0, 2)


def test_states_stay_within_the_caches_memory_and_limit_the_running_requests(hybrid):
    engine, stats = start(hybrid, max_model_len=256, kv_cache_memory_bytes=400_000), []
    info, requests = engine.info, [request(i, tokens(50, i), 30) for i in range(12)]
    assert 0 < info.state_bytes <= 200_000 < info.cache_bytes <= 400_000
    assert run(engine, requests, stats) == cold(start(hybrid), requests)
    assert max(step.running for step in stats) == info.max_num_seqs == info.states // 2 < 12
    with pytest.raises(SetupError, match="raise --kv-cache-memory-bytes"):
        start(hybrid, max_model_len=256, kv_cache_memory_bytes=100_000)
