"""Each vision tower against transformers' processor and model."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from isoserve import LLM, RequestError, SamplingParams
from isoserve.backends.cpu.kernels import supported
from isoserve.models.gemma3 import Gemma3
from isoserve.models.vision.base import ImageInputs
from support.vision import CONFIGS, all_logprobs, chat, picture, toy

MESSAGES = chat("Compare these:\n", picture(70, 45), "and", picture(20, 57, 1), "Which is larger?")
# These are digests of the logprobs in `test_digests`. They are part of the arithmetic `cpu-1`.
DIGESTS = {
    "gemma3": "a4a6fbe39a16",
    "gemma4": "8dd5080cc2d0",
    "gemma4_large": "911d2ca19474",
    "idefics3": "54e00e02c848",
    "mistral3": "e2959673c37a",
    "qwen2_5_vl": "2dd3ae5ba50a",
    "qwen3_5": "c1dd8105290b",
    "qwen3_vl": "3de3a8af0161",
    "qwen3_vl_moe": "075e2708d7e2",
}


def load(folder, **flags):
    return LLM(folder, **{"dtype": "float32", "max_logprobs": -1, "max_model_len": 512} | flags)


def gap(family, folder=None, messages=MESSAGES, **options):
    """Check that the prompt's ids equal transformers', and return the largest difference of a logprob."""
    case = toy(family)
    inputs = case.inputs(messages, **options)
    ids, found = all_logprobs(load(folder or case.folder), messages, mm_processor_kwargs=options)
    assert ids == inputs["input_ids"][0].tolist()
    return np.abs(found - case.logprobs(inputs)).max()


@pytest.mark.parametrize("family", CONFIGS)
def test_ids_and_logprobs_match_transformers(family):
    assert gap(family) < 1e-3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 23}, "resample": 3}),
        ("qwen3_vl", {"size": {"shortest_edge": 64, "longest_edge": 1000}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 19}),
        ("gemma4", {"max_soft_tokens": 140}),
    ],
)
def test_processor_options_match_transformers(family, options):
    assert gap(family, **options) < 1e-3


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "mistral3"])
def test_images_of_any_shape_get_the_processors_ids(family):
    case, llm = toy(family), load(toy(family).folder)
    sizes = [(1, 1), (150, 3), (3, 150), (24, 24), *np.random.default_rng(0).integers(2, 120, (12, 2))]
    for messages in (chat(picture(*size), "?") for size in sizes):
        [result] = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
        expected = case.inputs(messages)["input_ids"][0].tolist()
        assert result.prompt_token_ids == expected, messages[0]["content"][0]["image"].size


@pytest.mark.parametrize(
    ("family", "target", "name", "fault"),
    [
        ("gemma3", Gemma3, "sees_whole_images", lambda self, spec: False),
        ("qwen3_vl", ImageInputs, "rope_axes", lambda self, count: [0] * count),
        ("qwen2_5_vl", ImageInputs, "rope_axes", lambda self, count: []),
    ],
)
def test_the_comparison_notices_a_fault(monkeypatch, family, target, name, fault):
    monkeypatch.setattr(target, name, fault)
    assert gap(family) > 1e-2


@pytest.mark.parametrize("instruction_set", supported())
@pytest.mark.parametrize("family", CONFIGS)
def test_digests(monkeypatch, family, instruction_set):
    monkeypatch.setenv("ISOSERVE_ISA", instruction_set)
    logprobs = all_logprobs(load(toy(family).folder, dtype="bfloat16"), chat(picture(30, 20), "?"))[1]
    assert hashlib.sha256(logprobs.tobytes()).hexdigest()[:12] == DIGESTS[family]


def rewritten(family, folder, change):
    """Copy a toy into the folder, and replace its weights with `change(weights)`."""
    shutil.copytree(toy(family).folder, folder, dirs_exist_ok=True)
    file = str(folder / "model.safetensors")
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(file)), file)
    return folder


def test_qwen3_vls_published_experts_are_transposed(tmp_path):
    def transpose(weights):
        stacks = {
            name: values
            for name, values in toy("qwen3_vl_moe").model.state_dict().items()
            if ".experts." in name
        }
        return weights | {name: values.numpy().swapaxes(1, 2).copy() for name, values in stacks.items()}

    assert gap("qwen3_vl_moe", rewritten("qwen3_vl_moe", tmp_path, transpose)) < 1e-3


def test_qwen25_vls_published_config_is_flat(tmp_path):
    file = rewritten("qwen2_5_vl", tmp_path, dict) / "config.json"
    config = json.loads(file.read_text())
    text = config.pop("text_config")
    rope = {"type": "mrope", "mrope_section": text.pop("rope_parameters")["mrope_section"]}
    file.write_text(json.dumps(text | config | {"rope_scaling": rope, "rope_theta": 100.0}))
    assert gap("qwen2_5_vl", tmp_path) < 1e-3


def test_mistrals_own_layout_has_the_same_tower(tmp_path):
    names = {
        "language_model.lm_head": "output", "language_model.model.embed_tokens": "tok_embeddings",
        "language_model.model.": "", "vision_tower": "vision_encoder", "self_attn": "attention",
        "mlp.": "feed_forward.", "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm",
        "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", **{f"{x}_proj": f"w{x}" for x in "qkvo"},
        "multi_modal_projector.linear_1": "vision_language_adapter.w_in",
        "multi_modal_projector.linear_2": "vision_language_adapter.w_out",
        "multi_modal_projector.norm": "pre_mm_projector_norm", "multi_modal_projector.": "",
    }  # fmt: skip

    def translate(weights):
        for name, values in weights.items():
            for old, new in names.items():
                name = name.replace(old, new)
            if name.endswith(("wq.weight", "wk.weight")):
                # Mistral's layout interleaves the two halves of each head.
                half = 10 if "vision" in name else 12
                values = values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            yield name, values

    rewritten("mistral3", tmp_path, lambda weights: dict(translate(weights)))
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    (tmp_path / "preprocessor_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    tower = CONFIGS["mistral3"]["vision_config"] | dict(
        mm_projector_id="patch_merge",
        add_pre_mm_projector_layer_norm=True,
        spatial_merge_size=2,
        adapter_bias=False,
    )
    sizes = dict(
        dim=60, hidden_dim=76, n_layers=3, n_heads=4, n_kv_heads=2, head_dim=24, norm_eps=1e-6, rope_theta=1e4
    )
    (tmp_path / "params.json").write_text(
        json.dumps(sizes | {"vocab_size": config["text_config"]["vocab_size"], "vision_encoder": tower})
    )
    assert gap("mistral3", tmp_path) < 1e-3


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "mistral3"])
def test_text_keeps_its_bits_and_its_fingerprint(family):
    both, alone = (load(toy(family).folder, language_model_only=only) for only in (False, True))
    assert np.array_equal(*(all_logprobs(llm, chat("Only text."))[1] for llm in (both, alone)))
    text, with_image = both.chat([chat("a"), MESSAGES], SamplingParams(max_tokens=1), use_tqdm=False)
    assert text.system_fingerprint == alone.generate("a", use_tqdm=False)[0].system_fingerprint
    assert with_image.system_fingerprint.startswith(f"{text.system_fingerprint}-vision-")
    with pytest.raises(RequestError, match="only text, because of"):
        alone.chat(MESSAGES)


def test_a_model_without_its_towers_weights_still_reads_text(tmp_path, caplog):
    rewritten(
        "gemma3", tmp_path, lambda weights: {name: weights[name] for name in weights if "vision" not in name}
    )
    llm = load(tmp_path)
    assert "will read only text" in caplog.text and "patch_embedding" in caplog.text
    assert np.array_equal(*(all_logprobs(each, chat("Hi"))[1] for each in (llm, load(toy("gemma3").folder))))
    with pytest.raises(RequestError, match="reads only text"):
        llm.chat(MESSAGES)


def test_a_size_keeps_the_limit_that_it_does_not_name():
    folder = toy("qwen3_vl").folder
    llm = load(folder, mm_processor_kwargs={"max_pixels": 256})

    def prompt_length(**options):
        params = SamplingParams(max_tokens=1)
        return len(
            llm.chat(MESSAGES, params, use_tqdm=False, mm_processor_kwargs=options)[0].prompt_token_ids
        )

    assert (
        prompt_length(size={"shortest_edge": 1})
        == prompt_length()
        < prompt_length(size={"longest_edge": 4096})
    )
    with pytest.raises(ValueError, match="correct it"):
        load(folder, mm_processor_kwargs={"max_pixels": "many"})


def test_generate_takes_multi_modal_data():
    llm, images = load(toy("qwen3_vl").folder), [picture(30, 20), picture(9, 40)]
    text = "user:\n" + "<|vision_start|><|image_pad|><|vision_end|>" * 2 + "?<eos>assistant:"
    params = SamplingParams(max_tokens=4, logprobs=1, temperature=0)
    data = {"multi_modal_data": {"image": images}}
    [expected] = llm.chat(chat(*images, "?"), params, use_tqdm=False)
    prompts = [{"prompt": text, **data}, {"prompt_token_ids": llm.get_tokenizer().encode(text), **data}]
    for result in llm.generate(prompts, params, use_tqdm=False):
        assert (result.prompt_token_ids, result.outputs[0].logprobs) == (
            expected.prompt_token_ids,
            expected.outputs[0].logprobs,
        )
    with pytest.raises(RequestError, match="1 images and 2 places"):
        llm.generate({"prompt": text, "multi_modal_data": {"image": images[0]}})
    with pytest.raises(RequestError, match="video"):
        llm.generate({"prompt": text, "multi_modal_data": {"video": images}})


@pytest.mark.parametrize("part", ["vision_model", "text_model"])
def test_new_weights_and_sleep_cover_the_tower(tmp_path, part):
    changed = {}

    def change(weights):
        changed.update({name: -values for name, values in weights.items() if part in name and "mlp" in name})
        return weights | changed

    def reply(llm):
        [result] = llm.chat(MESSAGES, SamplingParams(max_tokens=2, logprobs=2, temperature=0), use_tqdm=False)
        return result.system_fingerprint, result.outputs[0].logprobs

    expected = reply(load(rewritten("idefics3", tmp_path / "new", change)))
    llm = load(toy("idefics3").folder, disk_cache_dir=tmp_path / "cache")
    assert all(old != new for old, new in zip(reply(llm), expected, strict=True))
    llm.load_weights(changed.items())
    assert reply(llm) == expected
    llm.sleep(level=2)
    llm.wake_up()
    assert reply(llm) == expected
