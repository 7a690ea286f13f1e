"""Embedders, rerankers and classifiers agree with transformers, and give one input one answer."""

import hashlib
import json
import math

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file

from isoserve import LLM, PoolingParams, RequestError, SetupError
from isoserve.backends.cpu.kernels import supported
from isoserve.models.pooling import head
from support.poolers import CONFIGS, ENCODERS, encoded, inputs, same_bits, write_pipeline, write_pooler

pytestmark = pytest.mark.usefixtures("no_gradients")
RAW = PoolingParams(use_activation=False)
# The numbers of `test_digests`. They are part of the arithmetic `cpu-1`.
DIGESTS = {"bert": "c23cd2629c2310de", "mpnet": "7f30dd217bab0a69", "modernbert": "2d3180d93e8e7ce4"}


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def start(folder, **flags):
    return LLM(folder, **{"dtype": "float32", "threads": 2, "skip_tokenizer_init": True} | flags)


def hidden(model, tokens):
    return model(torch.tensor([tokens])).last_hidden_state[0].numpy()


def gap(results, expected):
    return max(np.abs(a - np.asarray(b)).max() for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize("family", CONFIGS)
def test_every_row_matches_transformers(tmp_path, family):
    model = write_pooler(tmp_path, family)
    rows = encoded(start(tmp_path), inputs(), pooling_params=RAW, pooling_task="token_embed")
    assert gap(rows, [hidden(model, each) for each in inputs()]) < 1e-4


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("modernbert", {"local_attention": 72}),
        ("roberta", {"pad_token_id": 0}),
        ("bert", {"hidden_act": "gelu_new"}),
    ],
)
def test_the_comparison_finds_a_planted_fault(tmp_path, family, fault):
    model = write_pooler(tmp_path, family)
    rows = encoded(
        start(tmp_path, hf_overrides=fault), inputs(), pooling_params=RAW, pooling_task="token_embed"
    )
    assert gap(rows, [hidden(model, each) for each in inputs()]) > 3e-4


@pytest.mark.parametrize("family", CONFIGS)
def test_a_classifier_matches_transformers(tmp_path, family):
    model = write_pooler(tmp_path, family, "ForSequenceClassification", num_labels=3)
    results = start(tmp_path).classify(inputs(), use_tqdm=False)
    expected = [model(torch.tensor([each])).logits[0].softmax(0) for each in inputs()]
    assert gap([np.array(each.outputs.probs) for each in results], expected) < 2e-5


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_a_token_classifier_matches_transformers(tmp_path, family):
    model = write_pooler(tmp_path, family, "ForTokenClassification")
    expected = [model(torch.tensor([each])).logits[0] for each in inputs((9, 40))]
    assert gap(encoded(start(tmp_path), inputs((9, 40)), pooling_params=RAW), expected) < 1e-4


@pytest.mark.parametrize("family", ENCODERS)
def test_a_checkpoint_for_masked_words_embeds(tmp_path, family):
    model = write_pooler(tmp_path, family, "ForMaskedLM").base_model
    assert (
        gap(encoded(start(tmp_path), inputs((9,)), pooling_params=RAW), [hidden(model, *inputs((9,)))[0]])
        < 1e-4
    )


@pytest.mark.parametrize("family", ["bert", "qwen3"])
@pytest.mark.parametrize(
    ("mode", "reduce"),
    [
        ("mean_tokens", lambda rows: rows.mean(0)),
        ("max_tokens", lambda rows: rows.max(0)),
        ("lasttoken", lambda rows: rows[-1]),
        ("mean_sqrt_len_tokens", lambda rows: rows.sum(0) / math.sqrt(len(rows))),
    ],
)
def test_a_folder_decides_its_pooling_dense_layers_and_length(tmp_path, family, mode, reduce):
    model = write_pooler(tmp_path, family)
    write_pipeline(tmp_path, mode, "Dense", "Normalize", max_length=40)
    weights = np.random.default_rng(0).normal(0, 0.1, (7, 60)).astype(np.float32)
    (dense := tmp_path / "2_Dense").mkdir()
    (dense / "config.json").write_text('{"in_features": 60, "out_features": 7, "bias": false}')
    save_file({"linear.weight": weights}, dense / "model.safetensors")
    llm, [tokens] = start(tmp_path), inputs((50,))
    with pytest.raises(RequestError, match=r"is 40 tokens\. Input 1 has"):
        encoded(llm, [tokens[:40], tokens])
    expected = np.tanh(weights @ reduce(hidden(model, tokens[:40])))
    assert gap(encoded(llm, tokens, truncate_prompt_tokens=-1), [expected / np.linalg.norm(expected)]) < 1e-5


@pytest.mark.parametrize("keep", [None, 7, 12, 13])
def test_a_cross_encoder_reads_a_pair_as_transformers_does(tmp_path, keep):
    model = write_pooler(tmp_path, "bert", "ForSequenceClassification", num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    documents = ["ab", "abcdef", "the long one of them"]
    results = LLM(tmp_path, dtype="float32").score("a query", documents, truncate_prompt_tokens=keep)
    for result, document in zip(results, documents, strict=True):
        pair = tokenizer(
            "a query", document, truncation=True, max_length=keep or 99, return_token_type_ids=True
        )
        assert result.prompt_token_ids == pair.input_ids
        expected = model(**{name: torch.tensor([value]) for name, value in pair.items()}).logits.sigmoid()
        assert abs(result.outputs.score - expected.item()) < 1e-5


def test_a_language_model_reranks_by_two_tokens_and_keeps_its_prefix_cache(tmp_path):
    model = write_pooler(tmp_path, "qwen3", "ForCausalLM")
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
    template = "{{ messages[0].content }} x {{ messages[1].content }}"
    llm = LLM(
        tmp_path,
        dtype="float32",
        hf_overrides=overrides | {"is_original_qwen3_reranker": True},
        chat_template=template,
    )
    cold, warm = (llm.score("a" * 40, "bc", use_tqdm=False)[0] for _ in range(2))
    expected = model(torch.tensor([cold.prompt_token_ids])).logits[0, -1, 4:6].softmax(0)[1]
    assert len(cold.prompt_token_ids) == 45 and abs(cold.outputs.score - expected) < 1e-5
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 32) and warm.outputs == cold.outputs


def test_truncating_a_pair_keeps_the_end_of_its_template(tmp_path):
    write_pooler(tmp_path, "qwen3", "ForSequenceClassification", num_labels=1)
    llm = LLM(tmp_path, chat_template="{{ messages[0].content }} x {{ messages[1].content }} y z")
    cut, short = (
        llm.score("a", "b " * count, truncate_prompt_tokens=10, use_tqdm=False)[0] for count in (30, 4)
    )
    assert cut.prompt_token_ids == short.prompt_token_ids and len(cut.prompt_token_ids) == 10
    with pytest.raises(ValueError, match="no room for the document"):
        llm.score("a" * 9, "b", truncate_prompt_tokens=10)


def test_a_newer_folder_takes_its_length_from_the_tokenizer(tmp_path):
    write_pooler(tmp_path, "bert")
    write_pipeline(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 16}'
    )
    assert LLM(tmp_path).llm_engine.model_config.max_model_len == 16


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("bert", {"quantization": "int8"}),
        ("mpnet", {"dtype": "auto"}),
        ("modernbert", {"dtype": "bfloat16"}),
        ("qwen3", {}),
    ],
)
def test_an_input_has_the_same_bits_in_any_batch(tmp_path, family, flags):
    write_pooler(tmp_path, family)
    write_pipeline(tmp_path)
    alone = start(tmp_path, **flags | {"threads": 1})
    cold = [encoded(alone, each)[0] for each in inputs()]
    # The decoder's small cache and steps bring chunks and preemption.
    tight = {"max_num_batched_tokens": 37, "num_gpu_blocks_override": 22, "max_num_seqs": 4}
    for layout in (
        {"threads": 5},
        tight,
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 4, "threads": 1},
    ):
        together = encoded(start(tmp_path, **flags | layout), inputs()[::-1] * 2)
        assert same_bits(together, cold[::-1] * 2), layout


@pytest.mark.parametrize("instruction_set", supported())
@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_digests(tmp_path, monkeypatch, family, instruction_set):
    monkeypatch.setenv("ISOSERVE_ISA", instruction_set)
    write_pooler(tmp_path, family, "ForSequenceClassification")
    results = [encoded(start(tmp_path, quantization=each), inputs()) for each in (None, "int8")]
    assert hashlib.sha256(np.array(results).tobytes()).hexdigest()[:16] == DIGESTS.get(family)


def test_the_heads_functions_are_accurate():
    x = np.linspace(-12, 12, 1001)
    for name in ("tanh", "sigmoid", "gelu", "silu"):
        assert gap([getattr(head, name)(x)], [getattr(torch.nn.functional, name)(torch.tensor(x))]) < 1e-6
    assert [head.total(np.arange(1.0, count + 1)) for count in range(1, 9)] == [1, 3, 6, 10, 15, 21, 28, 36]


def test_dimensions_cut_only_a_matryoshka_model(tmp_path):
    write_pooler(tmp_path, "bert")
    with pytest.raises(RequestError, match="is_matryoshka"):
        encoded(start(tmp_path), [5], pooling_params=PoolingParams(dimensions=8))
    llm = start(tmp_path, hf_overrides={"is_matryoshka": True})
    [whole], [cut] = (encoded(llm, [5], pooling_params=PoolingParams(dimensions=size)) for size in (60, 8))
    assert gap([cut], [whole[:8] / np.linalg.norm(whole[:8])]) < 1e-6


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("bert", {"runner": "generate"}, "can't generate"),
        ("bert", {"convert": "classify"}, "lacks 'classifier"),
        ("bert", {"pooler_config": {"step_tag_id": 3}}, "step_tag_id"),
        ("bert", {"pooler_config": {"task": "classify"}}, "can't classify"),
        ("bert", {"hf_overrides": {"position_embedding_type": "alibi"}}, "position_embedding_type"),
        ("roberta", {"max_model_len": 319}, "only 318 positions"),
        ("qwen3", {"hf_overrides": {"is_causal": False}}, "is_causal"),
        ("qwen3", {"hf_overrides": {"architectures": ["Qwen3BidirectionalModel"]}}, "Bidirectional"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, family, flags, message):
    write_pooler(tmp_path, family)
    with pytest.raises(SetupError, match=message):
        start(tmp_path, **flags)


def test_an_unknown_module_or_pooling_is_refused(tmp_path):
    write_pooler(tmp_path, "bert")
    for arguments, message in ((["weightedmean_tokens"], "weightedmean"), (["cls_token", "LSTM"], "LSTM")):
        write_pipeline(tmp_path, *arguments)
        with pytest.raises(SetupError, match=message):
            start(tmp_path)
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "a.Pooling", "path": "../other"}]))
    with pytest.raises(SetupError, match=r"modules\.json"):
        start(tmp_path)
