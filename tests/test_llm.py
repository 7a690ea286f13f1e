"""The offline `LLM` class."""

import re

import numpy as np
import pytest

from isoserve import (
    LLM,
    GuidedDecodingParams,
    LoRARequest,
    RequestError,
    SamplingParams,
    SetupError,
    StructuredOutputsParams,
)
from support.harness import HELLO


@pytest.fixture(scope="module")
def llm(tiny_model):
    # What lm-evaluation-harness passes.
    flags = {
        "revision": None,
        "dtype": "auto",
        "tokenizer_mode": "auto",
        "tensor_parallel_size": 1,
        "seed": 1234,
    }
    return LLM(tiny_model, enable_lora=False, max_lora_rank=16, swap_space=4, device="cpu", **flags)


def test_it_gives_the_servers_bits(llm, tiny, capsys):
    fields = {"n": 2, "seed": 3, "top_p": 0.9, "max_tokens": 12, "presence_penalty": 1.0}
    (result,) = llm.chat(HELLO, SamplingParams(logprobs=2, **fields))
    assert "2/2" in capsys.readouterr().err
    served = tiny.post("/v1/chat/completions", messages=HELLO, logprobs=True, return_token_ids=True, **fields)
    assert (result.prompt_token_ids, result.system_fingerprint) == (
        served["prompt_token_ids"],
        served["system_fingerprint"],
    )
    for output, choice in zip(result.outputs, served["choices"], strict=True):
        assert (output.text, output.token_ids, output.seed) == (
            choice["message"]["content"],
            choice["token_ids"],
            choice["seed"],
        )
        values = [
            scores[token].logprob for token, scores in zip(output.token_ids, output.logprobs, strict=True)
        ]
        assert values == [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert output.cumulative_logprob == sum(values)


def test_every_form_of_prompt(llm, capsys):
    ids, params = llm.get_tokenizer().encode("The sky"), SamplingParams(temperature=0)
    forms = ["The sky", {"prompt": "The sky"}, {"prompt_token_ids": np.array(ids)}, ids]
    results = llm.generate(forms, params, use_tqdm=False)
    results += [llm.generate(form, params, use_tqdm=False)[0] for form in forms]
    results += llm.generate(prompt_token_ids=[ids], sampling_params=params, use_tqdm=False)
    assert len({result.outputs[0].text for result in results}) == 1 and len(results) == 9
    assert [result.prompt for result in results[:4]] == ["The sky", "The sky", None, None]
    assert results[0].outputs[0].cumulative_logprob is None
    assert llm.generate([], use_tqdm=False) == [] and capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, [7, 8, 9]),
        ({"truncate_prompt_tokens": 2, "truncation_side": "right"}, [5, 6]),
        ({"truncation": True, "max_length": 1, "padding": False}, [9]),
        ({"truncation": False, "max_length": 1, "add_special_tokens": None}, [5, 6, 7, 8, 9]),
    ],
)
def test_tokenization_kwargs(llm, options, kept):
    params = SamplingParams(max_tokens=1)
    (result,) = llm.generate([5, 6, 7, 8, 9], params, use_tqdm=False, tokenization_kwargs=options)
    assert (result.prompt_token_ids, params.truncate_prompt_tokens) == (kept, None)


def test_a_max_length_that_would_do_nothing_is_refused(llm):
    with pytest.raises(ValueError, match="max_length needs truncation"):
        llm.generate([5, 6, 7], tokenization_kwargs={"max_length": 1})


def test_vllms_harmless_arguments_change_nothing(llm):
    def reply(params, **options):
        (result,) = llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False, **options)
        return result.prompt_token_ids, result.outputs[0].token_ids

    harmless = dict(best_of=1, top_k=None, flat_logprobs=True, skip_reading_prefix_cache=True, extra_args={})
    params = SamplingParams.from_optional(seed=3, **harmless)
    assert reply(params, priority=1, mm_processor_kwargs={}) == reply(SamplingParams(seed=3))


def test_results_keep_their_order(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (9, 1, 5)]
    results = llm.chat([HELLO] * 3, params, use_tqdm=False)
    assert [len(result.outputs[0].token_ids) for result in results] == [9, 1, 5]


def test_scoring(llm):
    params = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": [100, 200, 300]}, params, use_tqdm=False)
    assert result.prompt_logprobs[0] is None and result.outputs[0].text == ""
    for token, scores in zip([200, 300], result.prompt_logprobs[1:], strict=True):
        assert next(iter(scores)) == token and min(entry.rank for entry in scores.values()) == 1
    assert llm.llm_engine.model_config.max_model_len == 8192


def test_a_stop_string_frees_the_engine(llm):
    params = SamplingParams(
        allowed_token_ids=llm.get_tokenizer().encode(" there"), stop="e t", max_tokens=None
    )
    for cached in (0, 32):
        (result,) = llm.generate([123] * 40, params, use_tqdm=False)
        assert (result.outputs[0].text, result.num_cached_tokens) == (" ther", cached)
    assert llm.reset_prefix_cache()
    assert llm.generate([123] * 40, params, use_tqdm=False)[0].num_cached_tokens == 0


def test_grammars_under_both_names(llm):
    params = [
        SamplingParams(structured_outputs=StructuredOutputsParams(regex="[0-9]{4}")),
        SamplingParams(guided_decoding=GuidedDecodingParams(choice=["yes", "no"])),
    ]
    digits, word = (result.outputs[0].text for result in llm.generate(["a", "b"], params, use_tqdm=False))
    assert re.fullmatch("[0-9]{4}", digits) and word in ("yes", "no")


def test_the_seed_makes_a_script_repeat(tiny_model):
    def script(**flags):
        return [
            result.outputs[0].text for result in LLM(tiny_model, **flags).generate(["a", "a"], use_tqdm=False)
        ]

    first = script()
    assert first == script() != script(seed=1) and first[0] != first[1]


def test_mistakes_are_refused_by_name(llm, tiny_model):
    for fields in (
        {"temperature": -1},
        {"max_tokens": 0},
        {"top_k": 1.5},
        {"stop": "a", "detokenize": False},
    ):
        with pytest.raises(ValueError, match=next(iter(fields))):
            SamplingParams(**fields)
    changed = SamplingParams()
    changed.top_p = 7
    for name, call in {
        "top_p": lambda: llm.generate("a", changed),
        "49152": lambda: llm.generate(["a", {"prompt_token_ids": [49152]}]),
        "no room.*index 1": lambda: llm.generate([[5], [5] * 9000, [5]]),
        "best_of": lambda: SamplingParams(best_of=3),
        "do_lower_case": lambda: llm.generate("a", tokenization_kwargs={"do_lower_case": True}),
        "padding": lambda: llm.generate("a", tokenization_kwargs={"padding": True}),
        "one for each": lambda: llm.generate(["a", "b"], [SamplingParams()]),
        "lora_request": lambda: llm.generate("a", lora_request=object()),
        "enable_lora": lambda: llm.generate("a", lora_request=LoRARequest("a", 1, "a")),
        "only text": lambda: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}),
        "no vectors": lambda: llm.embed("a"),
        "guided_decoding": lambda: SamplingParams(guided_decoding=object()),
    }.items():
        with pytest.raises(RequestError, match=name):
            call()
    assert len(llm.generate("a", use_tqdm=False)) == 1
    with pytest.raises(SetupError, match=r" pipeline_parallel_size \(use tensor_parallel_size\).*'nope'"):
        LLM(tiny_model, pipeline_parallel_size=2, nope=1)
    with pytest.raises(SetupError, match="did you mean max_model_len"):
        LLM(tiny_model, max_modle_len=9)
    with pytest.raises(SetupError, match=r"^max_model_len 9000 is more"):
        LLM(tiny_model, max_model_len=9000)
    with pytest.raises(SetupError, match="data_parallel_size"):
        LLM(tiny_model, data_parallel_size=2)
    with pytest.raises(SetupError, match="port"):
        LLM(tiny_model, port=1)


def test_a_run_of_right_guesses_ends_at_a_stop_string_or_the_length(real_model):
    asked = [
        SamplingParams(temperature=0, stop=stop, max_tokens=length, logprobs=1, seed=0)
        for stop in (" c", " c d a b")
        for length in range(1, 9)
    ]

    def replies(method):
        llm = LLM(real_model, speculative_config={"method": method, "num_speculative_tokens": 5})
        results = [
            llm.generate("a b c d " * 20 + "a b c d", each, use_tqdm=False)[0].outputs[0] for each in asked
        ]
        return [(r.text, r.token_ids, r.logprobs, r.finish_reason, r.stop_reason) for r in results]

    plain = replies("none")
    assert replies("ngram") == plain
    assert {reply[-1] for reply in plain} == {None, " c", " c d a b"}


def test_a_request_larger_than_the_cache_never_waits(tiny_model):
    with pytest.raises(SetupError, match="holds 256 tokens"):
        LLM(tiny_model, num_gpu_blocks_override=16)
    llm = LLM(tiny_model, num_gpu_blocks_override=16, max_model_len="auto")
    with pytest.raises(RequestError, match="256"):
        llm.generate([100] * 300)
    params = SamplingParams(max_tokens=200, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": [100] * size} for size in (200, 5)], params, use_tqdm=False)
    assert [len(result.outputs[0].token_ids) for result in results] == [56, 200]
