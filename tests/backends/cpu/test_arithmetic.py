"""Each instruction set against the slow reference, and against digests that hold from release to release."""

import ctypes
import ctypes.util
import dataclasses
import functools
import hashlib
import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest

from isoserve.backends.cpu import kernels
from isoserve.backends.cpu import start as cpu
from isoserve.errors import SetupError
from support import arithmetic
from support.driver import CPU_FORMATS, INSTRUCTION_SETS, all_scores, request, run, start
from support.newer_families import NEWER
from support.numpy_backend import NumpyModel
from support.quantized.fixtures import FIXTURES, model_folder, plain_config, read_matrices
from support.reference import Reference
from support.toy_families import FAMILIES, adapter_factors, family_weights, write_adapter, write_family
from support.toys import ODD, WIDE, tokens, toy_config, toy_weights, write_toy

DIGESTS = json.loads((Path(__file__).parent / "digests.json").read_text())
# What the families add, spread over the formats: each one's changes to its config, and its settings.
CASES = {
    "mistral": ({"sliding_window": 131, "num_hidden_layers": 1}, {"dtype": "float16"}),
    "mixtral": ({"sliding_window": 5}, {"quantization": "int8"}),
    "qwen2": ({"use_sliding_window": True}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "qwen3": (
        {"rope_scaling": {"type": "yarn", "factor": 4}, "toy_cache_scales": True},
        {"dtype": "float32", "kv_cache_dtype": "fp8"},
    ),
    "qwen3_moe": ({"num_experts": 19, "mlp_only_layers": [0]}, {"quantization": "bitsandbytes"}),
    "gemma3": ({"num_hidden_layers": 2}, {}),
    "deepseek_v2": (
        {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "toy_cache_scales": True},
        {"quantization": "int4", "dtype": "float16", "kv_cache_dtype": "fp8"},
    ),
    "deepseek_v3": ({"num_hidden_layers": 2}, {}),
}
# The newer families take the formats in turn. These go past a window, a sparse top or a period of positions.
_NEWER_LENGTHS = {"gpt_oss": 40, "gemma4": 40, "deepseek_v32": 150, "glm_moe_dsa": 40, "ministral3": 70}
NEWER_CASES = {
    family: ({}, settings) for family, settings in zip(NEWER, itertools.cycle(CPU_FORMATS.values()))
} | {"deepseek_v32": ({"num_hidden_layers": 1}, {}), "glm_moe_dsa": ({}, {"kv_cache_dtype": "fp8"})}


def test_the_reference_fma_rounds_once():
    fmaf = ctypes.CDLL(ctypes.util.find_library("m") or "libm.so.6").fmaf
    fmaf.restype, fmaf.argtypes = ctypes.c_float, [ctypes.c_float] * 3
    # The product falls just short of half of c's last place, and float64 would round it up to the tie.
    a, b, c = np.float32([1 + 2**-23, 2**-24 - 2**-47, 1 + 2**-23])
    assert arithmetic.fma(a, b, c) == fmaf(a, b, c) != np.float32(float(a) * float(b) + float(c))


def test_exp_cos_and_sin_are_accurate():
    x = np.linspace(-60, 60, 200_001, dtype=np.float32)
    assert np.abs(arithmetic.exp(x) / np.exp(np.float64(x)) - 1).max() < 2.5e-7
    angles = np.geomspace(1e-6, 2**24, 100_001, dtype=np.float32)
    cos, sin = arithmetic.cos_sin(angles)
    assert np.abs(cos + 1j * sin - np.exp(1j * np.float64(angles))).max() < 1e-7


def check_kernels(model, reference, prompt, settings, adapter=None):
    expected = reference.logits(prompt)
    assert np.isfinite(expected).all()
    for isa in INSTRUCTION_SETS:
        engine = start(model, isa, logprobs_mode="raw_logits", enable_lora=bool(adapter), **settings)
        scores = all_scores(engine, prompt, adapter and engine.load_adapter(adapter))
        assert scores.tobytes() == expected.tobytes(), isa


@pytest.mark.parametrize("format", CPU_FORMATS)
@pytest.mark.parametrize(("shape", "length"), [(ODD, 165), (WIDE, 37)], ids=["odd", "wide"])
def test_kernels_equal_the_reference(tmp_path, shape, length, format):
    # These bring nothing new to attention, so one layer and a few rows do.
    brief = format in ("fp8", "nf4", "int8-hadamard")
    config = toy_config(shape, num_hidden_layers=1 if brief else 2)
    weights = toy_weights(config, dtype="float32")
    reference = Reference(config, weights, **CPU_FORMATS[format])
    check_kernels(
        write_toy(tmp_path, config, weights), reference, tokens(14 if brief else length), CPU_FORMATS[format]
    )


@pytest.mark.parametrize("width", [32, 96, 224, 1184])
def test_hadamard_sums_cannot_overflow_and_stay_accurate(tmp_path, width):
    """A row with one large input becomes a row of equal ones, which gives the largest sums of four."""
    config = toy_config(ODD, hidden_size=width, num_hidden_layers=1)
    weights = toy_weights(config, dtype="float32")
    spikes = np.eye(width, dtype=np.float32)[[0, 16, 1, width - 1]]
    weights["model.embed_tokens.weight"][:8] = np.vstack([spikes, -spikes])
    projection = weights["model.layers.0.self_attn.v_proj.weight"]
    projection[:8] = np.vstack([spikes, -spikes])
    settings = CPU_FORMATS["int8-hadamard"]
    reference = Reference(config, weights, **settings)
    check_kernels(write_toy(tmp_path, config, weights), reference, list(range(14)), settings)
    inputs = weights["model.embed_tokens.weight"]
    exact = inputs @ projection.T
    assert np.linalg.norm(arithmetic.hadamard_chain(inputs, projection) - exact) < 0.02 * np.linalg.norm(
        exact
    )


@pytest.mark.parametrize("format", ["bfloat16", "int8", "int8-hadamard"])
def test_many_threads_divide_the_columns_of_wide_inputs_to_the_same_bits(tmp_path, format):
    model = write_toy(tmp_path, toy_config(ODD, intermediate_size=9000, num_hidden_layers=1))
    for isa in INSTRUCTION_SETS[:-1]:
        one, many = (start(model, isa, threads=threads, **CPU_FORMATS[format]) for threads in (1, 32))
        for length in (3, 13, 140):
            assert all_scores(one, tokens(length)).tobytes() == all_scores(many, tokens(length)).tobytes()


@pytest.mark.parametrize("family", CASES)
def test_families_and_adapters_equal_the_reference(tmp_path, family):
    changes, settings = CASES[family]
    config, model = FAMILIES[family] | changes, write_family(tmp_path, family, **changes)
    reference = Reference(config, family_weights(config), factors=adapter_factors(config), **settings)
    # Past eight pages, where a window or a latent cache comes round to the first stripe again.
    length = {"mistral": 170, "gemma3": 150, "deepseek_v3": 150}.get(family, 35)
    check_kernels(model, reference, tokens(length), settings, write_adapter(tmp_path / "adapter", model))


@pytest.mark.parametrize("family", NEWER_CASES)
def test_newer_families_and_adapters_equal_the_numpy_operations(tmp_path, family):
    changes, settings = NEWER_CASES[family]
    model = write_family(tmp_path, family, **changes)
    reference = NumpyModel(model, adapter_factors(FAMILIES[family] | changes), **settings)
    prompt = tokens(_NEWER_LENGTHS.get(family, 14))
    check_kernels(model, reference, prompt, settings, write_adapter(tmp_path / "adapter", model))


def test_the_newer_activations_are_accurate():
    x = np.linspace(-30, 30, 60_001, dtype=np.float32)
    wide = np.float64(x)
    assert np.abs(arithmetic.softplus(x) / np.logaddexp(0, wide) - 1).max() < 5e-7
    assert np.abs(arithmetic.tanh(x) - np.tanh(wide)).max() < 2e-7
    assert np.abs(arithmetic.gelu_erf(x) - wide * np.vectorize(math.erfc)(-wide / 2**0.5) / 2).max() < 1e-6


@pytest.mark.parametrize("cache", ["float16", "float32"])
def test_a_wide_latent_cache_and_tied_experts_equal_the_reference(tmp_path, cache):
    config = FAMILIES["deepseek_v3"] | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    weights = family_weights(config)
    for name in ("weight", "e_score_correction_bias"):
        router = weights[f"model.layers.0.mlp.gate.{name}"]
        router[:] = router[[0, 0, 1] * 3 + [2, 0, 0]]
    settings = {"kv_cache_dtype": cache}
    check_kernels(
        write_toy(tmp_path, config, weights), Reference(config, weights, **settings), tokens(35), settings
    )


STORED = [
    "fp8-block",
    "ct-w8a8",
    "ct-w4a16-asymmetric",
    "ct-w4a16-channel",
    "gptq-desc-act",
    "fp4",
    "fp4-double",
]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in STORED), ("awq", "float32"), ("nf4", "float32")]
)
def test_stored_formats_equal_the_reference(tmp_path, name, dtype):
    config, model = plain_config(name), model_folder(name)
    weights = toy_weights(config) | {
        f"{module}.weight": matrix for module, matrix in read_matrices(name).items()
    }
    reference = Reference(config, weights, dtype, factors=adapter_factors(config))
    check_kernels(model, reference, tokens(14), {"dtype": dtype}, write_adapter(tmp_path, model))


@functools.cache
def portable_logits(model, format):
    return all_scores(start(model, "portable", logprobs_mode="raw_logits", **CPU_FORMATS[format]), tokens(60))


@pytest.mark.parametrize("format", CPU_FORMATS)
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_every_tile_height_gives_the_same_bits(wide_model, isa, format):
    settings = {"logprobs_mode": "raw_logits", **CPU_FORMATS[format]}
    engines = [start(wide_model, isa, threads=threads, **settings) for threads in (1, 2, 3)]
    # The portable kernels are slow, but their tiles are short. Quantized weights add nothing to attention.
    brief = isa == "portable" or "quantization" in settings
    for rows in range(1, 14) if isa == "portable" else [*range(1, 22), 31]:
        engine, length = engines[rows % 3], rows + 1 if brief else 60
        # Cheaper than packing the weights again for each height.
        engine.scheduler.config = dataclasses.replace(engine.scheduler.config, max_num_batched_tokens=rows)
        engine.clear()
        assert (
            all_scores(engine, tokens(length)).tobytes()
            == portable_logits(wide_model, format)[:length].tobytes()
        ), rows


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_compression_loses_nothing_on_weights_of_any_size(tmp_path, monkeypatch, isa):
    config = toy_config(WIDE)
    weights = toy_weights(config)
    for name in ("model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight"):
        exponents = np.reshape(tokens(weights[name].size, vocab=60), weights[name].shape)
        weights[name] = (weights[name] * 2.0**-exponents * (exponents != 7)).astype("bfloat16")
    model = write_toy(tmp_path, config, weights)
    compressed = all_scores(start(model, isa), tokens(40))
    monkeypatch.setenv("ISOSERVE_COMPRESS", "0")
    assert compressed.tobytes() == all_scores(start(model, isa), tokens(40)).tobytes()


def test_compression_saves_a_fifth(wide_model, monkeypatch):
    if INSTRUCTION_SETS == ["portable"]:
        pytest.skip("the portable kernels don't compress")
    compressed = start(wide_model, INSTRUCTION_SETS[0]).info.weight_bytes
    monkeypatch.setenv("ISOSERVE_COMPRESS", "0")
    assert compressed < 0.8 * start(wide_model).info.weight_bytes


def digest(model, isa, format):
    sha = hashlib.sha256()
    engine = start(model, isa, logprobs_mode="raw_logits", **CPU_FORMATS[format])
    sha.update(all_scores(engine, tokens(300)).tobytes())
    engine = start(model, isa, **CPU_FORMATS[format])
    draws = [
        {},
        {"top_p": 0.8, "repetition_penalty": 1.1},
        {"top_k": 20, "min_p": 0.02, "frequency_penalty": 0.3},
    ]
    requests = [
        request(i, tokens(20 + i), 24, temperature=0.9, seed=i, **draw) for i, draw in enumerate(draws)
    ]
    for reply in run(engine, requests):
        sha.update(np.int32(reply.tokens).tobytes())
        sha.update(np.float32([position.values for position in reply.logprobs]).tobytes())
    return f"{engine.info.fingerprint} {sha.hexdigest()[:32]}"


@pytest.mark.parametrize("format", ["bfloat16", "float16", "float32", "int8", "int4", "int8-hadamard"])
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_digests_of_formats_are_the_released_ones(odd_model, wide_model, isa, format):
    """A change that moves these is a new arithmetic, and needs a new name."""
    assert [digest(odd_model, isa, format), digest(wide_model, isa, format)] == DIGESTS[format]


def short_digest(model, isa, length, adapter=None, **settings):
    """Of the logits without the adapter, and then with it."""
    engine = start(model, isa, logprobs_mode="raw_logits", enable_lora=True, **settings)
    sha = hashlib.sha256(all_scores(engine, tokens(length)).tobytes())
    if adapter:
        sha.update(all_scores(engine, tokens(14), engine.load_adapter(adapter)).tobytes())
    return f"{engine.info.fingerprint} {sha.hexdigest()[:32]}"


def family_digests(folder, family):
    changes, settings = (CASES | NEWER_CASES)[family]
    model = write_family(folder, family, **changes)
    adapter = write_adapter(folder / "adapter", model)
    return {short_digest(model, isa, 140, adapter, **settings) for isa in INSTRUCTION_SETS}


@pytest.mark.parametrize("family", CASES | NEWER_CASES)
def test_digests_of_families_are_the_released_ones(tmp_path, family):
    assert family_digests(tmp_path, family) == {DIGESTS[family]}


@pytest.mark.parametrize("name", FIXTURES)
def test_digests_of_stored_formats_are_the_released_ones(name):
    assert {short_digest(model_folder(name), isa, 14) for isa in INSTRUCTION_SETS} == {
        DIGESTS["stored"][name]
    }


def test_the_callers_denormals_survive(odd_model):
    run(start(odd_model), [request(0, tokens(5))])
    assert (np.float32([1e-38]) / np.float32(100)).view(np.uint32)[0] != 0


def test_kernels_that_give_other_bits_are_not_used(odd_model, monkeypatch, caplog):
    if INSTRUCTION_SETS == ["portable"]:
        pytest.skip("there is nothing to fall back from")
    probe = cpu._probe
    monkeypatch.delenv("ISOSERVE_ISA", raising=False)
    monkeypatch.setattr(
        cpu, "_probe", lambda isa, f: probe(isa, "float32" if isa == INSTRUCTION_SETS[0] else f)
    )
    assert start(odd_model).info.instruction_set == INSTRUCTION_SETS[1]
    assert "other bits" in caplog.text
    with pytest.raises(SetupError, match="other bits"):
        start(odd_model, INSTRUCTION_SETS[0])


def test_a_build_for_another_processor_runs_and_says_what_it_lacks(odd_model, monkeypatch, caplog):
    monkeypatch.delenv("ISOSERVE_ISA", raising=False)
    monkeypatch.setattr(kernels, "supported", lambda: ["unbuilt", "portable"])
    assert start(odd_model).info.instruction_set == "portable"
    assert "lacks the unbuilt kernels" in caplog.text


def test_recording_a_step_times_its_tasks_and_changes_no_bit(wide_model):
    engine = start(wide_model, threads=16)
    expected = all_scores(engine, tokens(40))
    engine.clear(), engine.backend.device.start_recording()
    assert all_scores(engine, tokens(40)).tobytes() == expected.tobytes()
    jobs = engine.backend.device.stop_recording()
    times = [time for job in jobs for time in job]
    assert times == sorted(times) and max(map(len, jobs)) > 16


def test_an_unknown_instruction_set_is_refused(odd_model):
    with pytest.raises(SetupError, match="portable"):
        start(odd_model, "mmx")
