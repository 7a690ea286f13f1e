"""Llama's variants against transformers, and checkpoints that must be refused."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

from isoserve.config import Speculation
from isoserve.errors import SetupError
from support.driver import all_scores, start
from support.toys import ODD, WIDE, tokens, toy_config, toy_weights, write_toy

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "biases": toy_config(ODD),
    "tied": toy_config(WIDE),
    "linear": toy_config(ODD, rope_scaling={"type": "linear", "factor": 4.0}),
    "llama3": toy_config(ODD, rope_theta=500000.0, rope_scaling={"rope_type": "llama3", **LLAMA3}),
    "new layout": toy_config(ODD, rope_parameters={"rope_type": "llama3", "rope_theta": 300.0, **LLAMA3}),
    "one head each": toy_config(ODD, num_key_value_heads=10),
    "one head for all": toy_config(WIDE, num_attention_heads=16, head_dim=128),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_follow_transformers(tmp_path, name):
    model, prompt = write_toy(tmp_path, VARIANTS[name]), tokens(300)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(
            torch.tensor([prompt])
        ).logits
    ours = all_scores(start(model, dtype="float32"), prompt)
    assert np.abs(ours - logits[0].log_softmax(-1).numpy()).max() < 1e-3


def same(a, b, **settings):
    a, b = start(a, **settings), start(b)
    return np.array_equal(all_scores(a, tokens(20)), all_scores(b, tokens(20)))


def test_shards_that_transformers_saved_load_as_one_file_does(odd_model, tmp_path):
    AutoModelForCausalLM.from_pretrained(odd_model).save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert same(str(tmp_path), odd_model)
    assert start(str(tmp_path)).info.fingerprint == start(odd_model).info.fingerprint
    next(tmp_path.glob("*-00002-*")).unlink()
    with pytest.raises(SetupError, match="00002"):
        start(str(tmp_path))


def test_an_old_config_with_a_bom_and_crlf_loads(tmp_path):
    config = toy_config(WIDE, num_key_value_heads=3)
    weights = toy_weights(config) | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32, np.float32)}
    old = write_toy(tmp_path / "old", config, weights)
    fields = {k: v for k, v in config.items() if k not in ("num_key_value_heads", "rope_theta", "head_dim")}
    text = json.dumps(fields | {"rope_scaling": None}, indent=1).replace("\n", "\r\n")
    (tmp_path / "old/config.json").write_bytes(text.encode("utf-8-sig"))
    assert same(old, write_toy(tmp_path / "new", config))


def test_overriding_rope_theta_reaches_into_rope_parameters(odd_model, tmp_path):
    newer = write_toy(tmp_path, toy_config(ODD, rope_parameters={"rope_type": "default", "rope_theta": 50.0}))
    assert not same(newer, odd_model)
    assert same(newer, odd_model, hf_overrides={"rope_theta": 10000})


def test_a_stored_head_is_used_and_a_missing_one_is_tied(tmp_path, caplog):
    untied = toy_config(WIDE, tie_word_embeddings=False)
    weights = toy_weights(untied)
    reference = write_toy(tmp_path / "untied", untied, weights)
    assert same(write_toy(tmp_path / "differs", toy_config(WIDE), weights), reference)
    assert "using the stored one" in caplog.text

    caplog.clear()
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    reference = write_toy(tmp_path / "copy", untied, weights)
    assert same(write_toy(tmp_path / "equal", toy_config(WIDE), weights), reference)
    head_only = {name: value for name, value in weights.items() if "embed" not in name}
    assert same(write_toy(tmp_path / "head only", toy_config(WIDE), head_only), reference)
    del weights["lm_head.weight"]
    assert same(write_toy(tmp_path / "tied", toy_config(WIDE), weights), reference)
    assert not caplog.text
    with pytest.raises(SetupError, match=r"lm_head\.weight"):
        start(write_toy(tmp_path / "headless", untied, weights))


@pytest.mark.parametrize(("stored", "chosen"), [("float32", "bfloat16"), ("float16", "float16")])
def test_the_automatic_dtype_follows_the_stored_one(tmp_path, stored, chosen):
    config = toy_config(ODD)
    assert start(write_toy(tmp_path, config, toy_weights(config, dtype=stored))).info.dtype == chosen


def test_the_fingerprint_names_what_decides_the_answer(odd_model, tmp_path):
    config = toy_config(ODD)
    others = [{"dtype": "float32"}, {"kv_cache_dtype": "float32"}, {"quantization": "int8"}]
    others += [{"hf_overrides": {"rope_theta": 5}}, {"load_format": "dummy"}]
    prints = [start(odd_model, **settings).info.fingerprint for settings in [{}, *others]]
    prints.append(start(write_toy(tmp_path, config, toy_weights(config, seed=1))).info.fingerprint)
    assert len(set(prints)) == len(prints)
    assert start(odd_model, "portable", threads=1, max_model_len=99).info.fingerprint == prints[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "QuestionAnswering"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "xdrope", "factor": 2}}, "xdrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"factor": 16}}, "needs a type"),
        ({"rope_theta": 1e-50}, "rope_theta"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "70"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 21}, "head_dim"),
        ({"intermediate_size": 100}, "gate_proj.weight' has shape"),
        ({"num_hidden_layers": 3}, "lacks 'model.layers.2"),
        ({"num_hidden_layers": 1}, "holds 'model.layers.1"),
        ({"mlp_bias": False}, "holds .*bias"),
        ({"hidden_size": 2**20, "intermediate_size": 2**20}, "of memory"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(odd_model, changes, message):
    with pytest.raises(SetupError, match=message):
        start(odd_model, hf_overrides=changes)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: data[:100], "cut short"),
        ("model.safetensors", lambda data: b"", "cut short"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("model.safetensors", lambda data: data.replace(b'"shape"', b'"shap" ', 1), "shape"),
        ("model.safetensors", lambda data: data.replace(b'"BF16"', b'"F32" ', 1), "size of"),
        ("model.safetensors", None, "pickled"),
        ("config.json", lambda data: data[:-1], "config.json"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", None, "no config.json"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, name, change, message):
    model, file = write_toy(tmp_path, toy_config(ODD)), tmp_path / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(SetupError, match=message):
        start(model)


def test_a_path_that_cannot_be_read_is_refused():
    with pytest.raises(SetupError, match="Can't read"):
        start("/" + "x" * 300)


def test_integer_weights_are_refused(tmp_path):
    config = toy_config(ODD)
    model = write_toy(tmp_path, config)
    save_file(toy_weights(config, dtype="int8"), tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match="I8"):
        start(model)


def test_a_draft_model_needs_the_same_vocabulary(odd_model, wide_model):
    with pytest.raises(SetupError, match="same vocabulary"):
        start(odd_model, speculation=Speculation("draft_model", wide_model))
