"""The families in `support.newer_families` match transformers, and the comparison catches planted faults."""

import functools
import json
import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from isoserve.errors import SetupError
from models.test_families import PROMPT, TOLERANCE, Case, error, logprobs, scores, swap
from support.driver import start
from support.newer_families import NEWER, stack_experts
from support.toy_families import family_weights, write_family
from support.toys import write_toy

# This maps each case to its changes to a toy's config. The family is the part of the name before any colon.
CHANGES = {
    **{family: {} for family in NEWER},
    "qwen3_next: options": {
        "attention_bias": True, "norm_topk_prob": False, "linear_conv_kernel_dim": 2,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
    "nemotron_h: latent experts": {
        "moe_latent_size": 18, "use_bias": True, "mlp_bias": True, "time_step_limit": [0.2, 0.6],
        "hybrid_override_pattern": "M*EM", "num_hidden_layers": 4, "use_conv_bias": False,
    },
    "granitemoehybrid: dense": {
        "num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope",
        "mamba_n_groups": 3,
    },
    "lfm2: biases": {
        "conv_bias": True, "layer_types": None, "full_attn_idxs": [2], "block_auto_adjust_ff_dim": False,
    },
    "smollm3: window": {"use_sliding_window": True, "sliding_window": 19},
    "phi3: long": {"original_max_position_embeddings": 64, "sliding_window": 50},
}  # fmt: skip
SETTINGS = {"phi3: long": {"max_model_len": 200}}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    @functools.cache
    def case(name):
        family = name.partition(":")[0]
        folder, config = write_family(tmp_path_factory.mktemp(family), family, **CHANGES[name]), NEWER[family]
        # The reference for Kimi K2 is transformers' DeepSeek V3.
        known = (
            {"config": AutoConfig.for_model(**config | {"model_type": "deepseek_v3"})}
            if family == "kimi_k2"
            else {}
        )
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True, **known
        )
        assert not any(report.values())
        return Case(folder, config | CHANGES[name], model, logprobs(model))

    yield case
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", CHANGES)
def test_families_follow_transformers(cases, tmp_path, name):
    case, settings = cases(name), SETTINGS.get(name, {})
    published = scores(case.folder, **settings)
    assert np.abs(published - case.expected).max() < TOLERANCE
    case.model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert np.array_equal(scores(tmp_path, **settings), published)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("qwen3_next", {"partial_rotary_factor": 0.5}),
        ("qwen3_next", {"norm_topk_prob": False}),
        ("qwen3_5", {"rms_norm_eps": 0.01}),
        ("nemotron_h", {"time_step_limit": [0.0, 0.3]}),
        ("nemotron_h", {"topk_group": 2}),
        ("granitemoehybrid", {"position_embedding_type": "rope"}),
        ("granitemoehybrid", {"residual_multiplier": 1.0}),
        ("lfm2_moe", {"norm_topk_prob": False}),
        ("smollm3", {"no_rope_layers": [1, 1]}),
        ("gpt_oss", {"sliding_window": 22}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("gemma4", {"sliding_window": 22}),
        ("glm4_moe", {"partial_rotary_factor": 1.0}),
        ("minimax_m2", {"rotary_dim": 24}),
        ("ministral", {"layer_types": None}),
        (
            "ministral3",
            {"rope_parameters": NEWER["ministral3"]["rope_parameters"] | {"llama_4_scaling_beta": 0}},
        ),
        ("deepseek_v32", {"index_topk": 25}),
        ("deepseek_v32", {"indexer_rope_interleave": True}),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}),
        ("phi3", {"max_position_embeddings": 1024}),
        *(("granite", {f"{part}_multiplier": 1.0}) for part in ("embedding", "attention", "residual")),
        ("granite", {"logits_scaling": 1.0}),
        ("olmo3", {"rope_scaling": None}),
    ],
    ids=str,
)
def test_the_comparison_catches_a_misread_config(cases, name, fault):
    assert error(cases(name).folder, cases(name).expected, hf_overrides=fault) > 10 * TOLERANCE


def changed(function):
    return lambda name, weights: np.ascontiguousarray(function(weights[name])).astype(weights[name].dtype)


@pytest.mark.parametrize(
    ("family", "pattern", "change"),
    [
        # As if the gates came after all the queries, or the projections weren't grouped by key head.
        ("qwen3_next", "q_proj", changed(lambda x: x.reshape(6, 2, 24, -1).swapaxes(0, 1).reshape(x.shape))),
        (
            "qwen3_next",
            "in_proj_ba",
            changed(lambda x: x.reshape(2, 2, 3, -1).swapaxes(0, 1).reshape(x.shape)),
        ),
        ("qwen3_next", "shared_expert_gate", changed(np.zeros_like)),
        ("qwen3_5", r"in_proj_[ab]\.", swap("in_proj_a", "in_proj_b")),
        ("qwen3_5", "conv1d", changed(lambda x: x[..., ::-1])),
        ("qwen3_5", "A_log", changed(np.exp)),
        ("qwen3_5", r"linear_attn\.norm", changed(lambda x: x + 1)),
        ("nemotron_h", r"\.D$", changed(np.zeros_like)),
        ("nemotron_h", r"conv1d\.bias", changed(np.zeros_like)),
        ("granitemoehybrid", "dt_bias", changed(np.zeros_like)),
        ("lfm2", r"conv\.in_proj", changed(lambda x: np.roll(x, 60, 0))),
        ("lfm2_moe", "expert_bias", changed(np.zeros_like)),
        ("gpt_oss", "sinks", changed(lambda x: x - 50)),
        ("gpt_oss", "gate_up_proj$", changed(lambda x: np.roll(x, 1, 2))),
        ("gpt_oss", "down_proj_bias", changed(np.zeros_like)),
        ("gemma4", "layer_scalar", changed(np.ones_like)),
        ("gemma4", "embed_tokens_per_layer", changed(lambda x: np.roll(x, 9, 1))),
        ("gemma4_moe", "per_expert_scale", changed(np.ones_like)),
        ("minimax_m2", "k_norm", changed(lambda x: np.roll(x, 24))),
        ("deepseek_v32", r"k_norm\.bias", changed(np.zeros_like)),
    ],
)
def test_the_comparison_catches_a_misread_tensor(cases, tmp_path, family, pattern, change):
    weights = family_weights(NEWER[family])
    weights |= {name: change(name, weights) for name in weights if re.search(pattern, name)}
    assert error(write_toy(tmp_path, NEWER[family], weights), cases(family).expected) > 10 * TOLERANCE


def test_either_layout_of_experts_gives_the_same_bits(cases, tmp_path):
    weights = stack_experts(family_weights(NEWER["qwen3_next"]))
    assert weights["model.layers.0.mlp.experts.gate_up_proj"].shape == (7, 42, 60)
    assert np.array_equal(
        scores(write_toy(tmp_path, NEWER["qwen3_next"], weights)), scores(cases("qwen3_next").folder)
    )
    with pytest.raises(SetupError, match=r"gate_up_proj' has shape \[7, 42, 60\] for 6 experts"):
        weights["model.layers.0.mlp.gate.weight"] = weights["model.layers.0.mlp.gate.weight"][:6]
        start(write_toy(tmp_path, NEWER["qwen3_next"] | {"num_experts": 6}, weights))


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("qwen3_next", "mtp.layers.0.mlp.gate.weight"),
        ("qwen3_5", "mtp.fc.weight"),
        ("nemotron_h", "mtp.layers.0.eh_proj.weight"),
        ("glm4_moe", "model.layers.2.eh_proj.weight"),
        ("gemma4", "model.layers.4.self_attn.k_proj.weight"),
    ],
)
def test_tensors_that_only_published_files_have_are_skipped(cases, tmp_path, family, extra):
    weights = family_weights(NEWER[family]) | {extra: np.ones(4, np.float32)}
    assert np.array_equal(scores(write_toy(tmp_path, NEWER[family], weights)), scores(cases(family).folder))


_QWEN_VISION = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=60)
_GEMMA_VISION = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, position_embedding_size=4)


@pytest.mark.parametrize(
    ("family", "architecture", "vision"),
    [
        ("qwen3_5", "Qwen3_5", _QWEN_VISION),
        ("qwen3_5_moe", "Qwen3_5Moe", _QWEN_VISION),
        ("gemma4", "Gemma4", _GEMMA_VISION),
    ],
)
def test_the_text_part_of_a_multimodal_model_follows_transformers(
    cases, tmp_path, family, architecture, vision
):
    case, tied = cases(family), family != "qwen3_5_moe"
    text = {key: value for key, value in case.config.items() if key not in ("architectures", "torch_dtype")}
    config = AutoConfig.for_model(
        family, text_config=json.loads(json.dumps(text)), vision_config=vision, tie_word_embeddings=tied
    )
    model = AutoModelForImageTextToText.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    ).eval()
    model.model.language_model.load_state_dict(case.model.model.state_dict())
    model.lm_head.load_state_dict(case.model.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    assert type(model).__name__ == f"{architecture}ForConditionalGeneration"
    assert any("vis" in name for name in load_file(tmp_path / "model.safetensors"))
    assert error(tmp_path, logprobs(model)) < TOLERANCE


def test_kimi_k25_is_kimi_k2_inside_a_wrapper(cases, tmp_path):
    outer = {
        "model_type": "kimi_k25",
        "architectures": ["KimiK25ForConditionalGeneration"],
        "text_config": NEWER["kimi_k2"],
    }
    weights = {f"language_model.{name}": value for name, value in family_weights(NEWER["kimi_k2"]).items()}
    weights |= {f"{part}.weight": np.ones(4, np.float32) for part in ("vision_tower.a", "mm_projector.b")}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    save_file(weights, tmp_path / "model.safetensors")
    assert np.array_equal(scores(tmp_path), scores(cases("kimi_k2").folder))


def test_longrope_is_fixed_by_the_context_length_and_is_in_the_fingerprint(cases):
    folder = cases("phi3").folder
    default, short, long = (start(folder, max_model_len=length).info for length in (None, 1024, 1025))
    assert default.max_model_len == 1024
    assert default.fingerprint == short.fingerprint != long.fingerprint
    assert np.abs(scores(folder, PROMPT, max_model_len=1025) - cases("phi3").expected).max() > 10 * TOLERANCE


def test_each_unused_rope_key_gets_a_warning(tmp_path, caplog):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 16}
    start(write_family(tmp_path, "qwen3", rope_scaling=yarn | {"attn_factor": 0.87, "low_freq_factor": 2}))
    assert re.findall(r"RoPE setting '(\w+)'", caplog.text) == ["attn_factor", "low_freq_factor"]
