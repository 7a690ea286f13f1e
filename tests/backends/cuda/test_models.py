"""Every family and format against the numpy reference, which the CPU back end equals bit for bit."""

import numpy as np
import pytest

from isoserve import LLM
from support import vision
from support.driver import FORMATS, all_scores
from support.gguf_files import KERNEL_TYPES, write_gguf
from support.gpus import cases, needs_triton, slow, start
from support.newer_families import NEWER
from support.numpy_backend import NumpyModel
from support.poolers import encoded, inputs, same_bits, write_pooler
from support.quantized.fixtures import FIXTURES, model_folder, plain_config, read_matrices
from support.reference import Reference
from support.toy_families import (
    FAMILIES,
    FIRST_FAMILIES,
    adapter_factors,
    family_weights,
    write_adapter,
    write_family,
)
from support.toys import ODD, WIDE, tokens, toy_config, toy_weights, write_toy

pytestmark = needs_triton
SMALL_CACHE = {"num_gpu_blocks_override": 32, "max_num_seqs": 4, "max_num_batched_tokens": 128}


def errors(model, reference, length, adapter=None, **settings):
    """For each position, on average over the logits, which are about 1.5 in size."""
    engine = start(model, logprobs_mode="raw_logits", enable_lora=bool(adapter), **settings)
    scores = all_scores(engine, tokens(length), adapter and engine.load_adapter(adapter))
    return np.abs(scores - reference.logits(tokens(length))).mean(axis=1)


@pytest.mark.parametrize("family", cases(FIRST_FAMILIES, ["deepseek_v3"]))
def test_families_with_adapters(tmp_path, family):
    changes = {"num_hidden_layers": 2} if family == "deepseek_v3" else {}
    config, model = FAMILIES[family] | changes, write_family(tmp_path, family, **changes)
    reference = Reference(config, family_weights(config), "float32", factors=adapter_factors(config))
    length = 50 if family in ("mistral", "gemma3") else 5
    adapter = write_adapter(tmp_path / "adapter", model)
    assert errors(model, reference, length, adapter, dtype="float32").max() < 2e-5


@pytest.mark.parametrize("family", cases(FIRST_FAMILIES, ["gemma3"]))
def test_families_on_tensor_cores(tmp_path, family):
    changes = {"num_hidden_layers": 2, "sliding_window": 19} if family == "gemma3" else {}
    config, model = FAMILIES[family] | changes, write_family(tmp_path, family, **changes)
    # A rounding may change a position's experts, and nothing after it hides that.
    assert np.median(errors(model, Reference(config, family_weights(config)), 36)) < 0.02


@pytest.mark.parametrize("family", cases(NEWER, ["qwen3_5"]))
def test_newer_families_with_adapters(tmp_path, family):
    model = write_family(tmp_path, family)
    reference = NumpyModel(model, adapter_factors(NEWER[family]), dtype="float32")
    # These have a window, or pick their positions, or scale queries by position.
    length = {"gemma4": 25, "gpt_oss": 25, "deepseek_v32": 30, "glm_moe_dsa": 30, "ministral3": 67}.get(
        family, 5
    )
    assert (
        errors(model, reference, length, write_adapter(tmp_path / "adapter", model), dtype="float32").max()
        < 5e-5
    )


@slow
@pytest.mark.parametrize("format", FORMATS)
def test_formats_made_on_load(tmp_path, format):
    config = toy_config(WIDE if format in ("bfloat16", "int4") else ODD, num_hidden_layers=1)
    weights = toy_weights(config, dtype="float32")
    reference = Reference(config, weights, **FORMATS[format])
    # The CPU rounds the integer formats' inputs to 8 bits. Another choice of codes would cost far more.
    most = {"float32": 2e-5, "float16": 0.003, "bfloat16": 0.015, "fp8": 0.015}.get(format, 0.04)
    assert errors(write_toy(tmp_path, config, weights), reference, 12, **FORMATS[format]).mean() < most


@pytest.mark.parametrize("name", cases(FIXTURES, ["gptq-desc-act"]))
def test_stored_formats(name):
    config = plain_config(name)
    exact = {f"{module}.weight": matrix.float32() for module, matrix in read_matrices(name).items()}
    reference = Reference(config, toy_weights(config) | exact, "float16")
    assert errors(model_folder(name), reference, 6, dtype="float16").mean() < 0.003


@slow
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_an_fp8_cache_with_scales(tmp_path, family):
    config = FAMILIES[family] | {"toy_cache_scales": True}
    reference = Reference(config, family_weights(config), "float32", kv_cache_dtype="fp8")
    model = write_family(tmp_path, family, toy_cache_scales=True)
    assert np.median(errors(model, reference, 10, dtype="float32", kv_cache_dtype="fp8")) < 1e-4


@slow
@pytest.mark.parametrize("window", [None, 530])
def test_several_blocks_in_each_stripe(tmp_path, window):
    changes = {"num_hidden_layers": 1, "sliding_window": window, "num_attention_heads": 2}
    config, model = FAMILIES["mistral"] | changes, write_family(tmp_path, "mistral", **changes)
    reference = Reference(config, family_weights(config), "float16")
    assert errors(model, reference, 660, dtype="float16").max() < 0.004


@slow
def test_quantized_experts(tmp_path):
    config = FAMILIES["qwen3_moe"]
    reference = Reference(config, family_weights(config), "float32", "fp8")
    model = write_family(tmp_path, "qwen3_moe")
    assert errors(model, reference, 6, dtype="float32", quantization="fp8").max() < 2e-5


@pytest.mark.parametrize("family", cases(["bert", "mpnet", "modernbert", "qwen3"], ["mpnet", "modernbert"]))
def test_pooling_is_close_to_the_cpu_and_the_same_in_any_batch(tmp_path, family):
    write_pooler(tmp_path, family)
    sources, task = inputs((3, 70, 33)), {"pooling_task": "token_embed" if family != "qwen3" else "embed"}
    cpu, gpu = (LLM(tmp_path, dtype="float32", device=device, **SMALL_CACHE) for device in ("cpu", "cuda"))
    together = encoded(gpu, sources, **task)
    assert (
        max(np.abs(a - b).max() for a, b in zip(together, encoded(cpu, sources, **task), strict=True)) < 1e-5
    )
    assert same_bits(encoded(gpu, sources[1], **task), together[1:2])


@pytest.mark.parametrize("types", [KERNEL_TYPES[:6], KERNEL_TYPES[6:]])
def test_gguf_types_give_the_logits_of_their_decoded_weights(tmp_path, types):
    file = write_gguf(tmp_path / "m.gguf", *types, source=tmp_path / "source")
    engines = (
        start(model, logprobs_mode="raw_logits", dtype="float32", max_model_len=64)
        for model in (file, str(tmp_path / "source"))
    )
    assert np.allclose(*(all_scores(engine, tokens(5)) for engine in engines), atol=1e-4)


@pytest.mark.parametrize("family", cases(list(vision.CONFIGS), ["qwen3_vl", "gemma3"]))
def test_images_are_close_to_the_cpu_and_the_same_in_any_chunks(family):
    flags = {"dtype": "float32", "max_logprobs": -1, "max_model_len": 192, **SMALL_CACHE}
    messages = vision.chat("A", vision.picture(24, 17), "?")
    cpu, gpu, chunked = (
        vision.all_logprobs(LLM(vision.toy(family).folder, **flags | own), messages)[1]
        for own in ({"device": "cpu"}, {"device": "cuda"}, {"device": "cuda", "max_num_batched_tokens": 20})
    )
    assert np.abs(cpu - gpu).max() < 1e-4 and np.array_equal(gpu, chunked)
