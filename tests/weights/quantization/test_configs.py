"""What a config alone says about a checkpoint's format."""

import json
import re
from pathlib import Path
from typing import get_args

import pytest

from isoserve.config import Quantization
from isoserve.errors import SetupError
from isoserve.weights.quantization import SIDE_FILES, find_scheme
from isoserve.weights.quantization.base import Layout
from support.full_size_configs import QUANTIZATION_CONFIGS
from support.paths import PUBLISHED

FP8, AWQ = {"quant_method": "fp8"}, {"quant_method": "awq"}
GPTQ, BNB = {"quant_method": "gptq", "bits": 4}, {"quant_method": "bitsandbytes", "load_in_4bit": True}
GATE, QUERY = "model.layers.1.mlp.gate_proj", "model.layers.1.self_attn.q_proj"


def compressed(format="pack-quantized", targets=("Linear",), **weights):
    group = {"targets": targets, "weights": {"num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def scheme(settings):
    return find_scheme({"quantization_config": settings}, Path(__file__).parent)


LAYOUTS = {
    "fp8-block": Layout("float8", 128),
    "fp8-tensor": Layout("float8", None),
    "modelopt": Layout("float8", None),
    "ct-fp8": Layout("float8", None),
    "ct-w8a8": Layout("int8", None),
    "ct-w4a16": Layout("int4", 64),
    "awq": Layout("int4", 128),
    "gptq": Layout("int4", 32),
    "nf4": Layout("table", 64),
}


@pytest.mark.parametrize("name", QUANTIZATION_CONFIGS)
def test_each_tools_config_quantizes_the_projections_and_not_the_head(name):
    found = scheme(QUANTIZATION_CONFIGS[name])
    assert found.names[0] == QUANTIZATION_CONFIGS[name]["quant_method"]
    assert set(found.names) <= set(get_args(Quantization))
    assert found.layout(GATE) == found.layout(QUERY) == LAYOUTS[name]
    assert found.layout("lm_head") is None


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="The published configs aren't beside the repository.")
def test_published_configs_give_their_method_and_layout():
    found = {}
    for path in PUBLISHED.glob("*/config.json"):
        if each := find_scheme(json.loads(path.read_text()), path.parent):
            assert each.layout("lm_head") is None and each.names[0] in get_args(Quantization)
            found[path.parent.name] = each.names[0], each.layout(GATE)
    blocks = ("DeepSeek-V3", "DeepSeek-V3.1", "Qwen3-30B-A3B-FP8", "Qwen3-32B-FP8")
    assert found == dict.fromkeys(blocks, ("fp8", Layout("float8", 128))) | {
        "Llama-2-7B-AWQ": ("awq", Layout("int4", 128)),
        "Llama-2-7B-GPTQ": ("gptq", Layout("int4", 128)),
        "Llama-3.1-70B-Instruct-FP8": ("modelopt", Layout("float8", None)),
        "Llama-3.1-8B-Instruct-FP8-dynamic": ("compressed-tensors", Layout("float8", None)),
        "Llama-3.2-1B-Instruct-bnb-4bit": ("bitsandbytes", Layout("table", 64)),
    }


@pytest.mark.parametrize(
    ("file", "settings", "method", "layout"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "modelopt", Layout("float8", None)),
        ("quantize_config.json", {"bits": 4, "group_size": -1}, "gptq", Layout("int4", None)),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "awq", Layout("int4", 64)),
    ],
)
def test_a_file_beside_config_json_may_declare_the_format(file, settings, method, layout, tmp_path):
    assert find_scheme({"quantization_config": None}, tmp_path) is None
    (tmp_path / file).write_text(json.dumps(settings))
    found = find_scheme({}, tmp_path)
    assert file in SIDE_FILES and (found.names[0], found.layout(GATE)) == (method, layout)
    assert find_scheme({"quantization_config": BNB}, tmp_path).names == ("bitsandbytes",)


@pytest.mark.parametrize(
    ("fields", "method"),
    [
        ({"compression_config": compressed()}, "compressed-tensors"),
        (
            {"quantization_config": compressed() | {"sparsity_config": {"format": "dense"}}},
            "compressed-tensors",
        ),
        ({"text_config": {"quantization_config": FP8}}, "fp8"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"quant_algo": "FP8"}}, "modelopt"),
    ],
)
def test_other_ways_to_declare_a_format(fields, method, tmp_path):
    assert find_scheme(fields, tmp_path).names[0] == method


@pytest.mark.parametrize(
    "settings",
    [
        FP8 | {"modules_to_not_convert": ["model.layers.1.mlp.gate", QUERY]},
        FP8 | {"ignored_layers": [f"language_model.{QUERY}"]},
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["model.layers.1.self_attn*"]},
        AWQ | {"modules_to_not_convert": ["gate", "q_proj"]},
        BNB | {"llm_int8_skip_modules": ["model.language_model.layers.1.self_attn"]},
        GPTQ | {"modules_in_block_to_quantize": [["self_attn.k_proj"], ["mlp.up_proj", "mlp.gate_proj"]]},
        GPTQ | {"dynamic": {"-:.*q_proj": {}, "+:.*mlp": {"bits": 4}}},
        compressed() | {"ignore": ["re:.*mlp.gate$", "re:.*q_proj", "gate_proj", "re:mlp"]},
        compressed(targets=[GATE]),
    ],
)
def test_modules_that_the_config_exempts_stay_unquantized(settings):
    assert scheme(settings).layout(QUERY) is None and scheme(settings).layout(GATE) is not None


def test_a_head_may_be_quantized():
    for settings in (GPTQ | {"lm_head": True}, compressed()):
        assert scheme(settings).layout("lm_head") == Layout("int4", 128)


def test_identity_follows_what_decides_the_weights():
    assert scheme(GPTQ).identity == scheme(GPTQ | {"damp_percent": 0.1}).identity
    assert scheme(GPTQ).identity != scheme(GPTQ | {"checkpoint_format": "gptq_v2"}).identity


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("fp8", "must be an object"),
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"quant_method": ["fp8"]}, "['fp8']"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        (FP8 | {"fmt": "e5m2"}, "'e5m2'"),
        (FP8 | {"expert_dtype": "fp4"}, "'fp4'"),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "INT8_SQ"}, "'INT8_SQ'"),
        (BNB | {"load_in_8bit": True}, "8-bit bitsandbytes"),
        (BNB | {"bnb_4bit_quant_type": "int4"}, "'int4'"),
        ({"quant_method": "gptq"}, "bits"),
        (GPTQ | {"bits": 8}, "8-bit GPTQ"),
        (GPTQ | {"group_size": 0}, "group_size of 0"),
        (GPTQ | {"format": "bitblas"}, "'bitblas'"),
        (GPTQ | {"is_marlin_format": True}, "'marlin'"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}}}, "dynamic bits"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "broken pattern"),
        (AWQ | {"bits": 3}, "3-bit AWQ"),
        (AWQ | {"version": "gemv"}, "'gemv'"),
        (AWQ | {"format": "gemv_fast"}, "'gemv_fast'"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (AWQ | {"group_size": -2}, "group_size of -2"),
        (compressed(num_bits=8), "8-bit int weights in format 'pack-quantized'"),
        (compressed("nvfp4-pack-quantized", type="float"), "4-bit float"),
        (compressed("marlin-24"), "'marlin-24'"),
        (compressed("int-quantized", num_bits=8), "strategy 'group'"),
        (compressed("int-quantized", num_bits=8, group_size=-1, symmetric=False), "zero points"),
        (compressed("float-quantized", type="float", num_bits=8, strategy="block"), "block_structure"),
        (compressed(group_size=0), "group_size"),
        (compressed(actorder="group"), "actorder 'group'"),
        (compressed(actorder=True), "actorder True"),
        (compressed(targets=["Embedding"]), "Embedding"),
        (compressed(targets=["re:("]), "broken pattern"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unsupported_or_invalid_setting_is_refused_by_name(settings, named):
    with pytest.raises(SetupError, match=re.escape(named)):
        scheme(settings)
