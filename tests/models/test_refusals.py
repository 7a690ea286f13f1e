"""A family's checkpoint loads whole, or is refused by the name of what is wrong."""

import re

import numpy as np
import pytest

from isoserve.errors import SetupError
from support.driver import request, run, start
from support.toy_families import FAMILIES, family_weights, write_family
from support.toys import tokens, write_toy

# What each family adds to Llama.
OWN = {
    "mistral": "self_attn.k_proj.weight",
    "mixtral": "block_sparse_moe.experts.4.w2.weight",
    "qwen2": "self_attn.v_proj.bias",
    "qwen3": "self_attn.k_norm.weight",
    "qwen3_moe": "mlp.gate.weight",
    "gemma3": "post_feedforward_layernorm.weight",
    "deepseek_v2": "self_attn.kv_b_proj.weight",
    "deepseek_v3": "mlp.gate.e_score_correction_bias",
}


@pytest.mark.parametrize("family", OWN)
def test_a_bad_tensor_is_named(tmp_path, family):
    config, name = FAMILIES[family], f"model.layers.1.{OWN[family]}"
    weights, beyond = family_weights(config), name.replace("layers.1", "layers.7")
    for changed, message in [
        ({key: value for key, value in weights.items() if key != name}, f"lacks '{name}'"),
        (weights | {beyond: weights[name].copy()}, f"holds '{beyond}'"),
        (weights | {name: weights[name][:-1]}, f"'{name}' has shape"),
        (weights | {name: np.zeros(weights[name].shape, np.int8)}, f"'{name}' is stored as 'I8'"),
    ]:
        with pytest.raises(SetupError, match=re.escape(message)):
            start(write_toy(tmp_path, config, changed))
    # Having the narrowest type, that tensor is the last in the file.
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(SetupError, match=re.escape(f"'{name}' is truncated")):
        start(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mistral", {"head_dim": None}, "q_proj.weight' has shape"),
        ("mistral", {"sliding_window": -1}, "sliding_window"),
        ("mistral", {"layer_types": ["full_attention"]}, "layer_types"),
        ("mistral", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("mixtral", {"num_local_experts": 6}, "gate.weight' has shape"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("qwen2", {"model_type": "llama", "architectures": None}, "holds .*bias"),
        ("qwen3", {"model_type": "llama", "architectures": None}, "holds .*k_norm"),
        ("qwen3", {"architectures": ["Qwen3ForQuestionAnswering"]}, "Qwen3ForQuestionAnswering"),
        ("qwen3", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn"}}, "factor"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "lacks 'model.layers.1.mlp.gate_proj"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "lacks 'model.layers.0.mlp.gate_proj"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "spiral"}}}, "spiral"),
        ("deepseek_v2", {"first_k_dense_replace": 2}, "lacks 'model.layers.1.mlp.gate_proj"),
        ("deepseek_v2", {"n_shared_experts": 1}, "shared_experts.gate_proj.weight' has shape"),
        ("deepseek_v2", {"topk_method": "lottery"}, "topk_method"),
        ("deepseek_v3", {"q_lora_rank": None}, "lacks .*q_proj"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group"),
        ("deepseek_v3", {"model_type": "deepseek_v4"}, "deepseek_v4"),
        ("qwen3_5", {"full_attention_interval": 1000}, "without any attention layer"),
        ("qwen3_5", {"linear_conv_kernel_dim": 10}, "linear_conv_kernel_dim"),
        ("qwen3_5", {"partial_rotary_factor": 0.3}, "even number"),
        ("nemotron_h", {"hybrid_override_pattern": "M*X"}, "hybrid_override_pattern"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("phi3", {"partial_rotary_factor": 1.0}, "10 short and long factors"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_its_family_is_refused(tmp_path, family, changes, message):
    with pytest.raises(SetupError, match=message):
        start(write_family(tmp_path, family), hf_overrides=changes)


def odd_configs(config, values):
    for value in values:
        yield from ({key: value} for key in config)
        yield from ({"rope_scaling": config["rope_scaling"] | {key: value}} for key in config["rope_scaling"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3"])
def test_an_odd_value_runs_or_is_refused(tmp_path, family):
    model, refused = write_family(tmp_path, family), []
    for changes in odd_configs(FAMILIES[family], [None, 0, 1e-320, 2**70, "x", [{}]]):
        try:
            engine = start(model, hf_overrides=changes, max_model_len=32, threads=1)
        except SetupError:
            refused.append(changes)
        else:
            assert run(engine, [request(0, tokens(3), 1)])[0].finish_reason
    assert {"hidden_size": 0} in refused and {"bos_token_id": None} not in refused
