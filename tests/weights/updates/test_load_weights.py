"""After `LLM.load_weights`, an engine can't be told from one that started with those weights."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from isoserve import LLM, LoRARequest, RequestError, SamplingParams, SetupError
from isoserve.backends.cpu.backend import CpuBackend
from support.driver import CPU_FORMATS
from support.gguf_files import write_gguf
from support.gpus import SETTINGS, SMALL, needs_triton
from support.poolers import encoded, inputs, same_bits, write_pooler
from support.toy_families import FAMILIES, family_weights, write_adapter, write_family
from support.toys import ODD, WIDE, tokens, toy_config, toy_weights, write_toy

CONFIG = toy_config(ODD)
OLD, NEW = toy_weights(CONFIG), toy_weights(CONFIG, seed=1)
KEYS, NORM, EMBEDDING = "model.layers.0.self_attn.k_proj", "model.norm.weight", "model.embed_tokens.weight"
# One part of a fused matrix, the bias of a matrix that stays, and a vector.
SOME = {name: NEW[name] for name in (f"{KEYS}.weight", "model.layers.1.mlp.up_proj.bias", NORM)}


def start(model, **flags):
    return LLM(model, **{"skip_tokenizer_init": True, "threads": 1, "max_num_seqs": 4} | flags)


def bits(llm, prompt_length=40, max_tokens=4, **options):
    """The prompt fills pages of the prefix cache, which new weights must not find."""
    params = SamplingParams(max_tokens=max_tokens, seed=1, logprobs=2, ignore_eos=True)
    [result] = llm.generate(tokens(prompt_length), params, use_tqdm=False, **options)
    return result.system_fingerprint, result.outputs[0].token_ids, result.outputs[0].logprobs


@pytest.fixture
def fresh(tmp_path):
    """Starts an engine on a checkpoint of these weights."""
    return lambda weights, config=CONFIG, **flags: start(
        write_toy(tmp_path / str(len(list(tmp_path.iterdir()))), config, weights), **flags
    )


@pytest.mark.parametrize("format", CPU_FORMATS)
def test_some_and_then_all_weights_equal_a_fresh_start(fresh, format):
    flags = CPU_FORMATS[format]
    llm = fresh(OLD, **flags)
    before = bits(llm)
    llm.load_weights(SOME)
    assert bits(llm) == bits(fresh(OLD | SOME, **flags))
    assert bits(llm)[0] != before[0] and bits(llm)[2] != before[2]
    for pair in NEW.items():
        llm.load_weights([pair])
    assert bits(llm) == bits(fresh(NEW, **flags))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_new_weights(fresh, family):
    config = FAMILIES[family]
    old, new = family_weights(config), family_weights(config, seed=1)
    some = {name: new[name] for name in sorted(new)[3::11]}
    llm = fresh(old, config)
    llm.load_weights(some)
    assert bits(llm, 5, 1) == bits(fresh(old | some, config), 5, 1)


def test_torch_tensors_are_copied_and_keep_their_type(fresh):
    import torch

    floats = toy_weights(CONFIG, seed=1, dtype="float32")
    given = {name: torch.tensor(floats[name]).bfloat16().requires_grad_() for name in NEW}
    # This one isn't contiguous.
    given[EMBEDDING] = torch.tensor(floats[EMBEDDING].T.copy()).T
    llm = fresh(OLD)
    llm.llm_engine.model_executor.driver_worker.model_runner.reload_weights(weights_iterator=given.items())
    given[EMBEDDING].zero_()
    assert bits(llm) == bits(fresh(NEW | {EMBEDDING: floats[EMBEDDING]}))


@pytest.mark.parametrize("stores_head", [False, True])
def test_tied_weights_stay_tied(fresh, stores_head):
    config = toy_config(WIDE)
    old, new = toy_weights(config), toy_weights(config, seed=1)[EMBEDDING]
    names = [EMBEDDING, "lm_head.weight"][: 1 + stores_head]
    expected = bits(fresh(old | dict.fromkeys(names, new), config))
    for given in ([EMBEDDING], ["lm_head.weight"], [EMBEDDING, "lm_head.weight"]):
        llm = fresh(old | dict.fromkeys(names, old[EMBEDDING]), config)
        llm.load_weights(dict.fromkeys(given, new))
        assert bits(llm) == expected
    with pytest.raises(RequestError, match="differs from another tensor"):
        llm.load_weights({EMBEDDING: old[EMBEDDING], "lm_head.weight": new})


def with_last(value, dtype="bfloat16"):
    values = NEW[EMBEDDING].astype(dtype)
    values[-1, -1] = value
    return values


BAD = [
    ("no tensor named 'nope'", ("nope", NEW[NORM])),
    (r"shape \[70, 203\] where the model's is \[203, 70\]", (EMBEDDING, NEW[EMBEDDING].T)),
    ("isn't finite", (EMBEDDING, with_last(np.nan))),
    ("isn't finite", (EMBEDDING, with_last(-np.inf, "float16"))),
    ("isn't finite", (EMBEDDING, with_last(-np.nan, "float32"))),
    ("isn't finite in float16", (EMBEDDING, with_last(-1e5, "float32"))),
    ("the type float64", (EMBEDDING, with_last(0, "float64"))),
    ("is a list", (EMBEDDING, [1.0])),
    ("a pair of a name and a tensor", EMBEDDING),
]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_bad_tensor_leaves_every_weight_of_its_call_as_it_was(fresh, ranks):
    llm = fresh(OLD, dtype="float16", tensor_parallel_size=ranks, threads=ranks)
    llm.load_weights(SOME)
    for message, bad in BAD:
        with pytest.raises(RequestError, match=message):
            llm.load_weights([*(pair for pair in NEW.items() if pair[0] != EMBEDDING), bad])
    assert bits(llm) == bits(fresh(OLD | SOME, dtype="float16"))
    llm.sleep(2)
    llm.wake_up(["weights"])
    llm.load_weights(NEW)
    llm.wake_up(["kv_cache"])
    assert bits(llm) == bits(fresh(NEW, dtype="float16"))


@needs_triton
def test_the_gpu_back_end(fresh):
    config = toy_config(SMALL)
    old, new = toy_weights(config), toy_weights(config, seed=1)
    some, flags = {name: new[name] for name in (f"{KEYS}.weight", NORM)}, SETTINGS | {"quantization": "int8"}
    llm = fresh(old, config, **flags)
    llm.load_weights(some)
    assert bits(llm, 3, 1) == bits(fresh(old | some, config, **flags), 3, 1)
    llm.sleep(2)
    llm.load_weights(new)
    llm.wake_up()
    assert bits(llm, 3, 1) == bits(fresh(new, config, **flags), 3, 1)


def test_adapters_a_draft_model_and_the_disk_cache_follow(fresh, odd_model, tmp_path):
    adapter = LoRARequest("a", 1, write_adapter(tmp_path / "adapter", odd_model))
    draft = {"method": "draft_model", "model": odd_model}
    llm = start(odd_model, enable_lora=True, speculative_config=draft, disk_cache_dir=tmp_path / "cache")
    bits(llm, lora_request=adapter)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": write_toy(tmp_path / "some", CONFIG, SOME)})
    expected = bits(fresh(OLD | SOME, enable_lora=True), lora_request=adapter)
    assert bits(llm, lora_request=adapter) == expected
    llm.sleep(2)
    llm.wake_up()
    assert bits(llm, lora_request=adapter) == expected


def test_a_classifier_takes_a_new_head(tmp_path):
    model = write_pooler(tmp_path / "old", "bert", "ForSequenceClassification")
    llm, sources = start(tmp_path / "old"), inputs([5])
    before = encoded(llm, sources)
    model.classifier.weight.data *= 2
    model.save_pretrained(tmp_path / "new")
    llm.load_weights({"classifier.weight": model.classifier.weight})
    assert same_bits(encoded(llm, sources), encoded(start(tmp_path / "new"), sources))
    assert not same_bits(encoded(llm, sources), before)


def test_a_checkpoint_that_was_overwritten_is_never_mixed_in(fresh, tmp_path):
    llm = start(folder := write_toy(tmp_path / "model", CONFIG, OLD))
    before = bits(llm)
    write_toy(Path(folder), CONFIG, NEW)
    os.utime(Path(folder, "model.safetensors"), (0, 0))
    with pytest.raises(RequestError, match="has changed since"):
        llm.load_weights(SOME)
    assert bits(llm) == before
    llm.sleep(2)
    with pytest.raises(SetupError, match="has changed since"):
        llm.wake_up()
    llm.collective_rpc("reload_weights")
    shutil.rmtree(folder)
    assert bits(llm) == bits(fresh(NEW))


@pytest.mark.parametrize("ranks", [1, 2])
def test_sleep_outlasts_a_change_of_directory_and_a_refused_wake(tmp_path, monkeypatch, ranks):
    monkeypatch.chdir(tmp_path)
    folder = write_toy(tmp_path / "toy", CONFIG, OLD)
    llm = start("toy", tensor_parallel_size=ranks)
    before = bits(llm)
    monkeypatch.chdir(folder)
    llm.sleep(2)
    assert llm.wake_up() and bits(llm) == before
    llm.sleep(2)
    write_toy(tmp_path / "toy", CONFIG, NEW)
    with pytest.raises(SetupError, match="has changed"):
        llm.wake_up()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": tmp_path / "toy"})
    assert bits(llm) == bits(start(folder))


def test_other_sources_sleep_but_take_no_weights(odd_model, tmp_path):
    write_gguf(tmp_path / "m.gguf", "Q4_0")
    quantized = write_family(tmp_path / "fp8", "qwen3", fp8_block=[32, 32])
    for llm in start(tmp_path / "m.gguf"), start(quantized), start(odd_model, load_format="dummy"):
        before = bits(llm)
        with pytest.raises(RequestError, match="unquantized safetensors"):
            llm.load_weights(SOME)
        llm.sleep(2)
        llm.wake_up()
        assert bits(llm) == before


def test_a_small_update_packs_only_its_own_matrix(fresh, monkeypatch):
    llm, packed, linear = fresh(OLD), [], CpuBackend.linear
    monkeypatch.setattr(CpuBackend, "linear", lambda *a, **k: packed.append(len(a[1])) or linear(*a, **k))
    llm.load_weights({f"{KEYS}.weight": NEW[f"{KEYS}.weight"]})
    bits(llm)
    assert packed == [3]


def resident():
    return psutil.Process().memory_info().rss


def stored_bytes():
    """The size of the files that hold updated weights."""
    links = (Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd"))
    return sum(link.stat().st_size for link in links if "isoserve-weights-" in os.path.realpath(link))


def test_a_hundred_updates_take_no_more_memory_than_a_few(fresh):
    config = toy_config(WIDE)
    llm, weights = fresh(toy_weights(config), config), toy_weights(config, seed=1)
    names = sorted(weights)
    for step in range(110):
        if step == 10:
            memory, stored = resident(), stored_bytes()
        # Small updates leave replaced matrices between others that stay.
        llm.load_weights(
            {names[step % len(names)]: weights[names[step % len(names)]]} if step % 8 else weights
        )
        bits(llm, 2, 1)
    # The weights take 2 MB, and so a leak of them would be 25 MB or more.
    assert resident() - memory < 12e6
    assert 0 < stored_bytes() <= stored


def test_sleep_gives_back_the_cache_and_then_the_weights(tmp_path):
    shape = dict(vocab_size=40_000, hidden_size=256, num_attention_heads=16, num_key_value_heads=16)
    config = toy_config(WIDE, **shape, intermediate_size=32, num_hidden_layers=2)
    (tmp_path / "config.json").write_text(json.dumps(config))
    llm = start(tmp_path, load_format="dummy", dtype="float32")
    expected = bits(llm)
    llm.generate([tokens(200, seed) for seed in range(12)], SamplingParams(max_tokens=1), use_tqdm=False)
    sizes = [resident()]
    for level in (1, 2):
        llm.sleep(level)
        sizes.append(resident())
    # The cache has 2,400 tokens of 16 KB, and the weights take 50 MB.
    assert sizes[0] - sizes[1] > 35e6 and sizes[1] - sizes[2] > 45e6
    assert not llm.wake_up(["weights"])
    with pytest.raises(RequestError, match="asleep"):
        bits(llm)
    assert llm.wake_up(["kv_cache"])
    assert bits(llm) == expected
