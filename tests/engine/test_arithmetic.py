"""Each instruction set against the slow reference, and against digests that hold from release to release."""

import ctypes
import ctypes.util
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import arithmetic
from driver import FORMATS, INSTRUCTION_SETS, all_scores, request, run, start
from isoserve.backends.cpu import start as cpu
from isoserve.errors import SetupError
from isoserve.models.rope import Rope
from toys import ODD, WIDE, tokens, toy_config, toy_weights, write_toy

DIGESTS = json.loads((Path(__file__).parent / "digests.json").read_text())


def test_the_reference_fma_rounds_once():
    fmaf = ctypes.CDLL(ctypes.util.find_library("m") or "libm.so.6").fmaf
    fmaf.restype, fmaf.argtypes = ctypes.c_float, [ctypes.c_float] * 3
    # The product falls just short of half of c's last place, and float64 would round it up to the tie.
    a, b, c = np.float32([1 + 2**-23, 2**-24 - 2**-47, 1 + 2**-23])
    assert arithmetic.fma(a, b, c) == fmaf(a, b, c) != np.float32(float(a) * float(b) + float(c))


def test_exp_and_angles_are_accurate():
    x = np.linspace(-60, 60, 200_001, dtype=np.float32)
    assert np.abs(arithmetic.exp(x) / np.exp(np.float64(x)) - 1).max() < 2.5e-7
    angles = np.geomspace(1e-6, 2**24, 100_001, dtype=np.float32)
    cos, sin = arithmetic.cos_sin(angles)
    assert np.abs(cos + 1j * sin - np.exp(1j * np.float64(angles))).max() < 1e-7


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("shape", "length"), [(ODD, 165), (WIDE, 37)], ids=["odd", "wide"])
def test_kernels_equal_the_reference(tmp_path, shape, length, format):
    config, prompt = toy_config(shape), tokens(length)
    weights = toy_weights(config, dtype="float32")
    model = write_toy(tmp_path, config, weights)
    frequencies = Rope.of(config, 1024).frequencies(config["head_dim"])
    expected = arithmetic.llama_logits(config, weights, frequencies, prompt, format)
    for isa in INSTRUCTION_SETS:
        engine = start(model, isa, logprobs_mode="raw_logits", **FORMATS[format])
        assert all_scores(engine, prompt).tobytes() == expected.tobytes(), isa


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_every_tile_height_gives_the_same_bits(wide_model, isa, format):
    prompt, settings = tokens(60), {"logprobs_mode": "raw_logits", **FORMATS[format]}
    expected = all_scores(start(wide_model, "portable", **settings), prompt)
    for rows in [*range(1, 22), 31]:
        engine = start(wide_model, isa, max_num_batched_tokens=rows, threads=rows % 3 + 1, **settings)
        assert all_scores(engine, prompt).tobytes() == expected.tobytes(), rows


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
    engine = start(model, isa, logprobs_mode="raw_logits", **FORMATS[format])
    sha.update(all_scores(engine, tokens(300)).tobytes())
    engine = start(model, isa, **FORMATS[format])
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


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_digests(odd_model, wide_model, isa, format):
    """A change that moves these is a new arithmetic, and needs a new name."""
    assert [digest(odd_model, isa, format), digest(wide_model, isa, format)] == DIGESTS[format]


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


def test_an_unknown_instruction_set_is_refused(odd_model):
    with pytest.raises(SetupError, match="portable"):
        start(odd_model, "mmx")
