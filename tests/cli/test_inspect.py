"""`isoserve inspect` gives the right sizes, for tiny models that then load and for configs of real size."""

import json
import math
import re

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from isoserve.cli import main
from support.driver import all_scores, start
from support.full_size_configs import FULL_SIZE, QUANTIZATION_CONFIGS
from support.paths import PUBLISHED
from support.toy_families import FAMILIES, FIRST_FAMILIES, family_weights, module_shapes, write_family
from support.toys import tokens

needs_published = pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="No published configs beside the repository."
)


def inspect(capsys, *arguments):
    assert main(["inspect", *map(str, arguments)]) == 0
    return dict(re.findall(r"(.+?): +(.*)", capsys.readouterr().out))


def number(text):
    """Return the exact number in a line of the report, which may start with a rounded one."""
    return int(re.search(r"(?:^|\()([\d,]+)(?: bytes\)| of |$)", text)[1].replace(",", ""))


@pytest.mark.parametrize("family", FAMILIES)
def test_inspect_predicts_the_sizes_of_a_loaded_model(tmp_path, capsys, family):
    model = write_family(tmp_path, family)
    info = start(model, max_model_len=160, kv_cache_memory_bytes=2**20).info
    (tmp_path / "model.safetensors").unlink()
    report = inspect(capsys, model, "--max-model-len", 160, "--kv-cache-memory-bytes", 2**20)
    assert report["Supported"] == f"yes, as {FAMILIES[family]['model_type']} in bfloat16"
    assert number(report["Parameters"]) == sum(x.size for x in family_weights(FAMILIES[family]).values())
    assert number(report["Cache per token"]) == (info.cache_bytes - info.state_bytes) // (16 * info.pages)
    assert info.cache_bytes <= 2**20
    if info.states:
        assert f"({info.state_bytes // info.states:,} bytes) for each" in report["Recurrent state"]
    if "Sliding window" not in report or family in FIRST_FAMILIES:
        assert number(report["Requests that fit"]) == min(info.pages // 10, info.states // 2 or 2**20)


@pytest.mark.parametrize(
    ("layers", "kv_heads", "head_dim", "window", "num_windowed"),
    [(26, 1, 256, 512, 22), (62, 16, 128, 1024, 52)],
    ids=["Gemma 3 1B", "Gemma 3 27B"],
)
def test_inspect_counts_only_the_pages_that_windows_keep(
    tmp_path, capsys, layers, kv_heads, head_dim, window, num_windowed
):
    config = FAMILIES["gemma3"] | dict(
        num_hidden_layers=layers, num_attention_heads=16, num_key_value_heads=kv_heads, head_dim=head_dim,
        sliding_window=window, sliding_window_pattern=6, max_position_embeddings=32768,
    )  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = inspect(capsys, tmp_path, "--max-num-batched-tokens", 512)
    assert (
        report["Sliding window"] == f"{num_windowed} of {layers} layers keep only the last {window:,} tokens"
    )
    token_bytes = 2 * kv_heads * head_dim * 2
    assert number(report["Cache per token"]) == layers * token_bytes
    # A windowed layer holds its window and one step, which may start within a page.
    held = ((layers - num_windowed) * 32768 + num_windowed * (window + 512 + 16)) * token_bytes
    assert 0 <= number(report["Cache per request"]) - held < 16 * layers * token_bytes
    assert number(report["Cache per request"]) < 32768 * layers * token_bytes / 4


def test_inspect_tells_too_large_from_unsupported(tmp_path, capsys):
    model = write_family(tmp_path, "mixtral")
    huge = json.dumps({"hidden_size": 6 << 17, "intermediate_size": 2**20})
    assert inspect(capsys, model, "--hf-overrides", huge)["Requests that fit"].startswith("none.")
    assert main(["inspect", model, "--hf-overrides", '{"model_type": "mamba"}']) == 1
    assert "'mamba' isn't supported" in capsys.readouterr().err


def count_in_transformers(fields):
    """Count the parameters from one layer of each kind, because building them all would take seconds."""
    fields = {
        k: v
        for k, v in fields.get("text_config", fields).items()
        if k not in ("quantization_config", "auto_map")
    }
    layers, built = fields["num_hidden_layers"], fields.get("first_k_dense_replace", 0) + 1
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**fields | {"num_hidden_layers": built})
        )
    last = sum(tensor.numel() for tensor in model.model.layers[-1].state_dict().values())
    return (
        model.num_parameters()
        + (layers - built) * last
        + sum(tensor.numel() for name, tensor in model.named_buffers() if name.endswith("correction_bias"))
    )


def write_config(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize("family", FULL_SIZE)
def test_parameters_of_full_size_configs_equal_transformers(tmp_path, capsys, family):
    fields = FULL_SIZE[family]
    report, parameters = inspect(capsys, write_config(tmp_path, fields)), count_in_transformers(fields)
    assert number(report["Parameters"]) == parameters
    # Norms, biases and routers take four bytes, and everything else takes two.
    assert 2 * parameters < number(report["Weights"]) < 2.01 * parameters
    head_dim = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
    values = 512 + 64 if "kv_lora_rank" in fields else 2 * fields["num_key_value_heads"] * head_dim
    assert number(report["Cache per token"]) == fields["num_hidden_layers"] * values * 2


def test_only_the_text_part_of_a_multimodal_config_counts(tmp_path, capsys):
    text = {key: value for key, value in FULL_SIZE["mistral"].items() if key != "architectures"}
    fields = {"model_type": "mistral3", "text_config": text, "vision_config": {"hidden_size": 1024}}
    report = inspect(capsys, write_config(tmp_path, fields))
    assert number(report["Parameters"]) == count_in_transformers(fields)


# The bits in a code, and how many inputs share a float32 scale. None stands for a whole row.
CODES = {
    "fp8-block": (8, 128), "fp8-tensor": (8, None), "modelopt": (8, None), "ct-fp8": (8, None),
    "ct-w8a8": (8, None), "ct-w4a16": (4, 64), "awq": (4, 128), "gptq": (4, 32), "nf4": (4, 64),
}  # fmt: skip


@pytest.mark.parametrize("name", QUANTIZATION_CONFIGS)
def test_quantized_weights_count_their_codes_and_scales(tmp_path, capsys, name):
    settings, (bits, group_size) = QUANTIZATION_CONFIGS[name], CODES[name]
    expected = 0
    for module, shape in module_shapes(FULL_SIZE["llama"]).items():
        if module.endswith("_proj"):
            outputs, inputs = shape
            expected += outputs * (inputs * bits // 8 + 4 * inputs // (group_size or inputs))
        else:
            expected += math.prod(shape) * (4 if module.endswith("norm") else 2)
    report = inspect(capsys, write_config(tmp_path, FULL_SIZE["llama"] | {"quantization_config": settings}))
    assert report["Supported"].endswith(f"quantized with {settings['quant_method']}")
    # Each matrix's estimate is rounded down to a whole byte.
    assert number(report["Weights"]) == pytest.approx(expected, abs=200)


def test_ranks_divide_the_matrices_and_each_holds_the_norms(tmp_path, capsys):
    fields = FULL_SIZE["qwen2"]
    alone = number(inspect(capsys, write_config(tmp_path, fields))["Weights"])
    divided = number(inspect(capsys, tmp_path, "--tensor-parallel-size", 4)["Weights"])
    norm_bytes = (2 * fields["num_hidden_layers"] + 1) * fields["hidden_size"] * 4
    assert divided == alone + 3 * norm_bytes


@needs_published
@pytest.mark.parametrize("name", sorted(path.parent.name for path in PUBLISHED.glob("*/config.json")))
def test_parameters_of_published_configs_equal_transformers(capsys, name):
    report = inspect(capsys, PUBLISHED / name)
    parameters = count_in_transformers(json.loads((PUBLISHED / name / "config.json").read_text()))
    assert number(report["Parameters"]) == parameters
    bits = 4 if re.search("AWQ|GPTQ|4bit", name) else 8 if re.search("FP8|DeepSeek-V3", name) else 16
    assert ("quantized" in report["Supported"]) == (bits < 16)
    # Embeddings stay in 16 bits, and they are a fifth of the smallest quantized model.
    assert bits <= 8 * number(report["Weights"]) / parameters < bits + 3
    if name == "DeepSeek-V3.1":
        assert parameters // 10**9 == 671 and number(report["Cache per token"]) == 61 * 576 * 2


FULL_WIDTH = {
    "deepseek_v3": dict(
        hidden_size=7168, num_attention_heads=128, num_key_value_heads=128, q_lora_rank=1536,
        kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
        moe_intermediate_size=2048, first_k_dense_replace=0, n_routed_experts=4, n_group=2, topk_group=1,
        num_experts_per_tok=2,
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
    ),
    # In four bits, which load several times as fast.
    "llama": dict(
        hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_key_value_heads=8,
        head_dim=128, attention_bias=False, mlp_bias=False, quantization_config={"quant_method": "awq"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("family", FULL_WIDTH)
def test_a_layer_as_wide_as_deepseek_v3s_or_llama_70bs_runs_in_the_predicted_memory(tmp_path, capsys, family):
    config = FAMILIES[family] | FULL_WIDTH[family] | {"num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = start(str(tmp_path), load_format="dummy", max_model_len=64)
    together = all_scores(engine, tokens(14))
    assert np.isfinite(together).all() and together.std() > 0.1
    assert np.array_equal(all_scores(engine, tokens(1)), together[:1])
    assert 0.9 < engine.info.weight_bytes / number(inspect(capsys, tmp_path)["Weights"]) <= 1.01
