"""`LLM.beam_search` and `LLM.get_metrics`."""

import pytest
from safetensors.numpy import load_file

from isoserve import LLM, BeamSearchParams, RequestError, SamplingParams
from support.byte_text import EOS, byte_backend, write_byte_tokenizer
from support.toys import WIDE, toy_config, toy_weights, write_toy


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("beams")
    size = byte_backend().get_vocab_size()
    config = toy_config(WIDE, vocab_size=size, eos_token_id=EOS, tie_word_embeddings=False)
    write_byte_tokenizer(folder)
    return write_toy(folder, config, toy_weights(config, dtype="float32"))


@pytest.fixture
def llm(model):
    return LLM(model, dtype="float32", threads=1, max_model_len=32)


def test_the_beams_are_those_of_transformers(llm, model):
    import torch
    from transformers import AutoModelForCausalLM

    reference, prompts = AutoModelForCausalLM.from_pretrained(model), [[5, 6, 7], [40, 41]]
    results = llm.beam_search([{"prompt_token_ids": each} for each in prompts], BeamSearchParams(3, 6))
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference.generate(
            torch.tensor([prompt]),
            num_beams=3,
            num_return_sequences=3,
            max_new_tokens=6,
            output_scores=True,
            return_dict_in_generate=True,
        )
        assert [beam.tokens for beam in result.sequences] == expected.sequences.tolist()
        scores = [beam.cum_logprob / 6 for beam in result.sequences]
        assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-4)


def test_a_beam_ends_at_eos_or_at_the_end_of_the_context(llm, model):
    [result] = llm.beam_search("a" * 30, BeamSearchParams(2, 10))
    assert [(len(beam.tokens), beam.finish_reason) for beam in result.sequences] == [(32, "length")] * 2
    assert result.sequences[0].text.startswith("a" * 30)

    # With the likeliest token's row of the head, scaled up, EOS is likelier still.
    [best] = llm.beam_search("ab", BeamSearchParams(1, 1))[0].sequences
    head = load_file(f"{model}/model.safetensors")["lm_head.weight"]
    head[EOS] = 3 * head[best.tokens[-1]]
    llm.load_weights({"lm_head.weight": head})
    ended, whole = (
        llm.beam_search("ab", BeamSearchParams(2, 3, each))[0].sequences[0] for each in (False, True)
    )
    assert (ended.tokens[2:], ended.finish_reason, ended.text) == ([EOS], "stop", "ab")
    assert whole.tokens[2] == EOS and len(whole.tokens) == 5


def test_bad_beam_parameters(llm):
    with pytest.raises(RequestError, match="max_logprobs of at least 22"):
        llm.beam_search("a", BeamSearchParams(11, 1))
    with pytest.raises(RequestError, match="beam_width"):
        BeamSearchParams(0, 1)


def test_the_metrics_count_what_ran(llm):
    params = SamplingParams(n=2, max_tokens=5, ignore_eos=True)
    [result] = llm.generate(list(range(20)), params, use_tqdm=False)
    metrics = {
        each.name: each
        for each in llm.get_metrics()
        if each.labels.get("finished_reason") in (None, "length")
    }
    counts = {"prompt_tokens": 40, "generation_tokens": 10, "prefix_cache_hits": 16, "request_success": 2}
    for name, value in (counts | {"num_requests_running": 0}).items():
        assert metrics[f"vllm:{name}"].value == value, name
    sizes = metrics["vllm:request_generation_tokens"]
    assert (sizes.count, sizes.sum, sizes.buckets["2.0"], sizes.buckets["5.0"]) == (2, 10, 0, 2)
    times = result.metrics
    assert times.queued_ts <= times.scheduled_ts < times.first_token_ts < times.last_token_ts
