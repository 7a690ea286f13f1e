"""A reply depends on its images' pixels, and on nothing about how the engine came to compute it."""

import random

import pytest
from msgspec.structs import replace

from isoserve.config import Config, Speculation
from isoserve.engine import engine as engine_module
from isoserve.engine.sequence import Sequence
from isoserve.processing.model_text import ModelText
from isoserve.processing.processor import Processor
from isoserve.sampling_params import SamplingParams
from support.driver import Reply, cold, request, run, start
from support.toys import tokens
from support.vision import chat, picture, toy

PICTURES = [picture(40, 30, 0), picture(40, 30, 1), picture(17, 60, 2)]


def requests_for(engine, folder, *conversations, **sampling):
    config = Config(model=folder)
    processor = Processor(config, ModelText(config), engine.info)
    prompts = [
        processor.prompt(processor.render(each, {}), SamplingParams(), False) for each in conversations
    ]
    return [
        replace(request(id, prompt.token_ids, **sampling), images=prompt.images)
        for id, prompt in enumerate(prompts)
    ]


def mixed_requests(engine, folder):
    first, second, third = PICTURES
    conversations = [
        chat(first, "abab abab abab"), chat(second, "abab abab abab"), chat(first, "Another question?"),
        chat("Some text before it.", third, first), chat("No image at all. " * 3), chat(first, second),
    ]  # fmt: skip
    requests = requests_for(engine, folder, *conversations, max_tokens=12)
    # One prompt ends with an image's last token, and one asks for its prompt's logprobs.
    requests[5] = replace(requests[5], prompt=requests[5].prompt[: requests[5].images[-1].end])
    requests[2] = replace(requests[2], sampling=replace(requests[2].sampling, prompt_logprobs=1))
    return requests


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4_large", "mistral3"])
def test_any_batch_chunk_and_preemption_gives_the_cold_bits(monkeypatch, family):
    folder, draw = toy(family).folder, random.Random(0)
    requests = mixed_requests(reference := start(folder, max_model_len=256), folder)
    expected = cold(reference, requests)
    monkeypatch.setattr(engine_module, "_TOWER_SECONDS", 0)
    for budget, speculation in ((5, "none"), (23, "ngram"), (200, "draft_model")):
        engine = start(
            folder, max_model_len=256, max_num_batched_tokens=budget, max_num_seqs=4,
            threads=3 if budget == 200 else 1,
            num_gpu_blocks_override=40 if family == "qwen3_5" else 20,
            speculation=Speculation(method=speculation, model=folder if budget == 200 else None),
        )  # fmt: skip
        replies, waiting = [Reply() for _ in requests], draw.sample(requests, len(requests))
        while waiting or engine.busy:
            if waiting and draw.random() < 0.3:
                engine.add(waiting.pop())
            if engine.scheduler.running and draw.random() < 0.02:
                engine.scheduler.preempt()
            for output in engine.step().outputs:
                replies[output.id].take(output)
        assert replies == expected, budget
        assert run(engine, [replace(each, audit=True) for each in requests[:2]]) == expected[:2]


@pytest.mark.parametrize(("family", "shards"), [("qwen3_vl", 1), ("gemma3", 2)])
def test_ranks_give_the_same_bits(family, shards):
    folder = toy(family).folder
    requests = mixed_requests(alone := start(folder), folder)
    ranks = start(folder, tensor_parallel_size=2 * shards, decode_context_parallel_size=shards, threads=1)
    assert run(ranks, requests) == cold(alone, requests) and ranks.info.vision == alone.info.vision


def test_only_the_same_image_shares_pages_and_its_tower_runs_once(monkeypatch):
    folder = toy("qwen3_vl").folder
    engine = start(folder)
    first, other, again, moved = requests_for(
        engine,
        folder,
        *(chat(PICTURES[index], "What is it? " * 3) for index in (0, 1, 0)),
        chat("Later:", PICTURES[0]),
    )
    assert first.prompt == other.prompt
    replies = [run(engine, [each])[0] for each in (first, other, again, moved)]
    assert [reply.cached_tokens for reply in replies] == [0, 0, (len(first.prompt) - 1) // 16 * 16, 0]
    assert replies[0] == replies[2] != replies[1] and engine.images.num_encoded == 2
    run(engine, [replace(first, cache_salt="another client")])
    assert engine.images.num_encoded == 3

    # Without the digests in the blocks' keys, the second image would get the first one's answer.
    monkeypatch.setattr(
        Sequence, "block_token_ids", lambda self, i: self.token_ids[16 * i : 16 * i + 16].tobytes()
    )
    engine.reset_prefix_cache()
    assert [run(engine, [each])[0] for each in (first, other)] == [replies[0]] * 2


def test_a_stream_gets_a_token_in_every_step_while_the_tower_runs(monkeypatch):
    monkeypatch.setattr(engine_module, "_TOWER_SECONDS", 0)
    folder = toy("idefics3").folder
    engine = start(folder)
    engine.add(request(9, tokens(5), 500))
    engine.add(*requests_for(engine, folder, chat(PICTURES[0], "?")))
    steps = []
    while not steps or 0 not in steps[-1]:
        steps.append([output.id for output in engine.step().outputs])
    assert len(steps) > 30 and all(9 in ids for ids in steps)


def test_the_disk_cache_tells_images_apart(tmp_path):
    folder = toy("gemma3").folder
    writer = start(folder, disk_cache_dir=str(tmp_path))
    requests = requests_for(writer, folder, *(chat(each, "What is it? " * 3) for each in PICTURES[:2]))
    run(writer, requests[:1])
    # Wait until the pages have been written.
    writer.scheduler.disk_cache._writer.submit(int).result()
    reader = start(folder, disk_cache_dir=str(tmp_path))
    replies = [run(reader, [each])[0] for each in requests]
    assert replies == cold(start(folder), requests)
    assert replies[0].cached_tokens > 48 and replies[1].cached_tokens == 0
