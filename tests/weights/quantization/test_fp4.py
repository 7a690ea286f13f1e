"""MXFP4 and NVFP4: each layout of files against its own tools' decoding, and the kernels against numpy."""

import ml_dtypes
import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from isoserve.errors import SetupError
from isoserve.request import Stats
from support import gpus
from support.driver import INSTRUCTION_SETS, all_scores, start
from support.fp4 import CONFIG, GPT_OSS, LAYOUTS, decoded, encode_mxfp4, write_fp4, write_gpt_oss
from support.mix import check_mix, write_adapters
from support.numpy_backend import NumpyModel
from support.toy_families import family_weights
from support.toys import tokens, write_toy


def scores(model, isa="", **settings):
    return all_scores(start(model, isa, logprobs_mode="raw_logits", **settings), tokens(19))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_runs_the_weights_that_it_encodes(tmp_path, layout):
    model, weights = write_fp4(tmp_path / "fp4", layout)
    exact = scores(write_toy(tmp_path / "plain", CONFIG, weights), dtype="float32")
    assert np.abs(scores(model, dtype="float32") - exact).max() < 1e-4
    assert np.abs(scores(model) - exact).mean() < 0.05
    expected = NumpyModel(model).logits(tokens(19)).tobytes()
    assert all(scores(model, isa).tobytes() == expected for isa in INSTRUCTION_SETS)


def test_gpt_oss_experts_decode_as_in_transformers(tmp_path):
    model, stacks = write_gpt_oss(tmp_path / "fp4")
    plain = {
        name: convert_moe_packed_tensors(*map(torch.from_numpy, pair), dtype=torch.float32).numpy()
        for name, pair in stacks.items()
    }
    reference = write_toy(tmp_path / "plain", GPT_OSS, family_weights(GPT_OSS) | plain)
    assert np.array_equal(scores(model, dtype="float32"), scores(reference, dtype="float32"))
    assert start(model).info.weight_bytes < 0.7 * start(reference).info.weight_bytes


@pytest.mark.parametrize("layout", ["modelopt-mixed", "gpt-oss"])
def test_any_mix_equals_cold_on_several_ranks(tmp_path, layout):
    model, _ = write_gpt_oss(tmp_path) if layout == "gpt-oss" else write_fp4(tmp_path, layout)
    check_mix(model, model, {}, 5002, Stats(), write_adapters(tmp_path, model), 6, ranks=2)


@gpus.needs_triton
@pytest.mark.parametrize("layout", gpus.cases(LAYOUTS, ["modelopt-mixed"]))
def test_a_gpu_runs_each_layout(tmp_path, layout):
    model, _ = write_fp4(tmp_path, layout)
    found = all_scores(gpus.start(model, dtype="float32", logprobs_mode="raw_logits"), tokens(3))
    assert np.abs(found - scores(model, dtype="float32")[:3]).max() < 1e-4


def test_the_encoder_of_these_tests_rounds_to_nearby_values():
    weights = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
    pairs, exponents = encode_mxfp4(weights)
    restored = decoded(pairs, exponents.view(ml_dtypes.float8_e8m0fnu))
    assert np.linalg.norm(restored - weights) < 0.2 * np.linalg.norm(weights)


def test_a_scale_that_is_not_a_number_is_refused(tmp_path):
    model, _ = write_fp4(tmp_path, "ct-mxfp4", damage=True)
    with pytest.raises(SetupError, match="holds a NaN"):
        start(model)


def test_a_cache_scale_for_each_head_and_zero_points_are_taken(tmp_path):
    def write(folder, key_scale, **extra):
        scales = {"k_scale": np.float32(key_scale), "v_scale": np.float32([0.5])} | extra
        added = {f"model.layers.1.self_attn.{name}": np.asarray(value) for name, value in scales.items()}
        return write_toy(tmp_path / folder, CONFIG, family_weights(CONFIG) | added)

    zeros = np.zeros((2, 1, 1), "float8_e4m3fn")
    by_head = write("heads", [[[0.01]], [[0.03]]], k_zero_point=zeros, v_zero_point=zeros)
    found, largest, smallest = (
        scores(model, kv_cache_dtype="fp8") for model in (by_head, write("a", [0.03]), write("b", [0.01]))
    )
    assert np.array_equal(found, largest) and not np.array_equal(found, smallest)
