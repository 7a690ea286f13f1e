"""Each family against transformers, and planted faults that the comparison must catch."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from isoserve.backends.stored import rounded
from isoserve.errors import SetupError
from isoserve.models import gemma3
from isoserve.models.layers import attention, mlp, moe, rope
from support.driver import all_scores, start
from support.toy_families import FAMILIES, FIRST_FAMILIES, family_weights, write_family
from support.toys import tokens, write_toy

# Past every toy's window, and past RoPE's original length.
PROMPT, TOLERANCE = tokens(170), 1e-3
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GROUPED = {
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 16.0,
}
CHANGES = {
    **{family: {} for family in FIRST_FAMILIES if family != "llama"},
    "mistral: no window": {"sliding_window": None},
    "mixtral: window": {"sliding_window": 19},
    "qwen2: window": {"use_sliding_window": True},
    "qwen3: yarn": {"rope_scaling": YARN},
    "qwen3: yarn with options": {
        "rope_scaling": YARN | {"truncate": False, "attention_factor": 1.3, "beta_fast": 6, "beta_slow": 2},
        "rope_theta": 100.0,
        "attention_bias": True,
    },
    "qwen3_moe: dense layers": {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "norm_topk_prob": False,
        "use_sliding_window": True,
        "sliding_window": 30,
    },
    "gemma3: layer types": {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
    "deepseek_v2: groups": GROUPED | {"q_lora_rank": 27},
    "deepseek_v3: unequal mscales": {
        "rope_scaling": FAMILIES["deepseek_v3"]["rope_scaling"] | {"mscale": 0.6},
        "rope_interleave": False,
        "rms_norm_eps": 0.01,
    },
}


@dataclasses.dataclass
class Case:
    folder: str
    config: dict
    model: torch.nn.Module
    expected: np.ndarray


def logprobs(model, prompt=PROMPT):
    with torch.no_grad():
        return model(input_ids=torch.tensor([prompt])).logits[0].log_softmax(-1).numpy()


def scores(folder, prompt=PROMPT, **settings):
    return all_scores(start(str(folder), dtype="float32", threads=1, **settings), prompt)


def error(folder, expected, **settings):
    return np.abs(scores(folder, **settings) - expected).max()


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    @functools.cache
    def case(name):
        family = name.partition(":")[0]
        folder = write_family(tmp_path_factory.mktemp(family), family, **CHANGES[name])
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
        )
        assert not any(report.values())
        return Case(folder, FAMILIES[family] | CHANGES[name], model, logprobs(model))

    yield case
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", CHANGES)
def test_families_follow_transformers(cases, tmp_path, name):
    case = cases(name)
    published = scores(case.folder)
    assert np.abs(published - case.expected).max() < TOLERANCE
    case.model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    assert np.array_equal(scores(tmp_path), published)


def test_mistrals_window_is_4096_unless_it_is_null(tmp_path):
    small = dict(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, vocab_size=20)
    config = FAMILIES["mistral"] | small | {"max_position_embeddings": 8192}
    del config["sliding_window"]
    folder, prompt = write_toy(tmp_path, config, family_weights(config)), [3] * 64 + tokens(4096, vocab=20)
    expected = logprobs(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), prompt)
    absent, null = scores(folder, prompt), scores(folder, prompt, hf_overrides={"sliding_window": None})
    assert np.abs(absent - expected).max() < TOLERANCE < np.abs(null - expected).max()
    assert np.flatnonzero((absent != null).any(1))[0] == 4096


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("mistral", {"sliding_window": 36}),
        ("mistral", {"sliding_window": 38}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": True}),
        ("qwen2: window", {"max_window_layers": 0}),
        ("qwen3: yarn", {"rope_scaling": YARN | {"attention_factor": 1.0}}),
        ("qwen3: yarn", {"rope_scaling": YARN | {"truncate": False}}),
        ("qwen3: yarn", {"rope_scaling": YARN | {"original_max_position_embeddings": 1024}}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe: dense layers", {"norm_topk_prob": True}),
        ("gemma3", {"query_pre_attn_scalar": 34}),
        ("gemma3", {"sliding_window_pattern": 3}),
        ("gemma3", {"rope_local_base_freq": 1e6}),
        ("gemma3", {"rope_scaling": None}),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 8}}}),
        ("gemma3: layer types", {"layer_types": None}),
        ("deepseek_v2", {"rope_interleave": False}),
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("deepseek_v2: groups", {"topk_method": "greedy"}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"topk_group": 4}),
        ("deepseek_v3", {"norm_topk_prob": False}),
        ("deepseek_v3", {"routed_scaling_factor": 1.0}),
    ],
    ids=str,
)
def test_the_comparison_catches_a_misread_config(cases, name, fault):
    assert error(cases(name).folder, cases(name).expected, hf_overrides=fault) > 10 * TOLERANCE


def passing(block, **options):
    """Plants other arguments in a block's constructor."""
    return block, "__init__", lambda *args, init=block.__init__, **own: init(*args, **own | options)


def routing(**changes):
    def faulty(*args, routing, init=moe.MixtureOfExperts.__init__, **options):
        init(*args, routing=dataclasses.replace(routing, **changes), **options)

    return moe.MixtureOfExperts, "__init__", faulty


FAULTS = {
    "mixtral: not renormalised": routing(normalize=False),
    "qwen3: no head norms": passing(attention.Attention, qk_norms=None),
    "gemma3: no head norms": passing(attention.Attention, qk_norms=None),
    "gemma3: no norm after attention": passing(attention.Attention, post_norm=None),
    "gemma3: no norm after the MLP": passing(mlp.GatedMlp, post_norm=None),
    "gemma3: SiLU": passing(mlp.GatedMlp, activation="silu"),
    "gemma3: norms without the 1": (gemma3.Gemma3, "norm_offset", 0.0),
    "gemma3: unscaled embeddings": (gemma3.Gemma3, "embedding_scale", lambda self, loader: 1.0),
    "deepseek_v2: no m squared": (rope.Yarn, "score_scale", lambda self: 1.0),
    "deepseek_v3: no m squared": (rope.Yarn, "score_scale", lambda self: 1.0),
    "deepseek_v3: scaled cosines": (rope.Yarn, "cos_sin_scale", lambda self: self._mscale(1)),
    "deepseek_v2: no shared experts": passing(moe.MixtureOfExperts, shared=None),
    "deepseek_v3: no bias": routing(bias=None),
    "deepseek_v3: groups ranked by their best": routing(group_top=1),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_comparison_catches_a_fault_in_the_code(cases, monkeypatch, name):
    case = cases(name.partition(":")[0])
    monkeypatch.setattr(*FAULTS[name])
    assert error(case.folder, case.expected) > 10 * TOLERANCE


def swap(a, b):
    return lambda name, weights: weights[name.replace(a, b) if a in name else name.replace(b, a)]


@pytest.mark.parametrize(
    ("family", "pattern", "change"),
    [
        ("mixtral", r"\.w[13]\.", swap("w1", "w3")),
        ("qwen2", "bias", lambda name, weights: np.zeros_like(weights[name])),
        ("qwen3", "[qk]_norm", swap("q_norm", "k_norm")),
        ("gemma3", "post_attention|pre_feedforward", swap("post_attention", "pre_feedforward")),
        ("deepseek_v2", "kv_a_layernorm", lambda name, weights: np.ones_like(weights[name])),
        # As if each head's values came before its keys.
        ("deepseek_v2", "kv_b_proj", lambda name, weights: np.roll(weights[name], 17, axis=0)),
        ("deepseek_v3", "correction_bias", lambda name, weights: weights[name].astype("bfloat16")),
    ],
)
def test_the_comparison_catches_a_misread_tensor(cases, tmp_path, family, pattern, change):
    weights = family_weights(FAMILIES[family])
    weights |= {name: change(name, weights) for name in weights if re.search(pattern, name)}
    assert error(write_toy(tmp_path, FAMILIES[family], weights), cases(family).expected) > 10 * TOLERANCE


@pytest.mark.parametrize("fault", [None, "a mask of zeros", "the bias in the weights"])
def test_the_comparison_catches_a_fault_in_routing(cases, monkeypatch, fault):
    """No setting makes the kernel do these, so they go into the other side of the comparison."""

    def route(self, x):
        logits = x.flatten(0, -2) @ self.weight.T
        biased = logits.sigmoid() + self.e_score_correction_bias
        groups = biased.unflatten(1, (4, 3))
        ranks = groups.topk(2).values.sum(-1, keepdim=True)
        kept = ranks >= ranks.topk(2, dim=1).values[:, 1:]
        experts = (
            groups.where(kept, 0 if fault == "a mask of zeros" else -torch.inf).flatten(1).topk(3).indices
        )
        weights = (biased if fault == "the bias in the weights" else logits.sigmoid()).gather(1, experts)
        return logits, 2.5 * weights / weights.sum(-1, keepdim=True), experts

    case = cases("deepseek_v3")
    monkeypatch.setattr(type(case.model.model.layers[1].mlp.gate), "forward", route)
    found = error(case.folder, logprobs(case.model))
    assert found > 10 * TOLERANCE if fault else found < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_gemmas_embedding_scale_rounds_as_in_torch(dtype):
    roots = np.sqrt([640, 1152, 2560, 3840, 5376])
    expected = torch.tensor(roots, dtype=torch.float32).to(getattr(torch, dtype))
    assert [rounded(root, dtype) for root in roots] == expected.tolist()


def test_deepseeks_prediction_layer_is_ignored(cases, tmp_path):
    case = cases("deepseek_v3")
    weights = family_weights(case.config)
    weights |= {k.replace("layers.2.", "layers.3."): v.copy() for k, v in weights.items() if "layers.2." in k}
    for name in ("embed_tokens", "shared_head.head", "shared_head.norm", "eh_proj", "enorm", "hnorm"):
        weights[f"model.layers.3.{name}.weight"] = np.ones(4, np.float32)
    folder = write_toy(tmp_path, case.config, weights)
    assert error(folder, case.expected) < TOLERANCE
    with pytest.raises(SetupError, match=r"holds 'model\.layers\.3"):
        start(folder, hf_overrides={"num_nextn_predict_layers": 0})


VISION = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28)
WRAPPERS = {
    "mistral": ("mistral3", "Mistral3", VISION | {"model_type": "pixtral", "head_dim": 8, "patch_size": 14}),
    "gemma3": ("gemma3", "Gemma3", VISION | {"model_type": "siglip_vision_model", "patch_size": 14}),
}


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_text_part_of_a_multimodal_model_follows_transformers(cases, tmp_path, family):
    case, (kind, architecture, vision) = cases(family), WRAPPERS[family]
    text = {key: value for key, value in case.config.items() if key not in ("architectures", "torch_dtype")}
    published = {"model_type": kind, "text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    published["architectures"] = [f"{architecture}ForConditionalGeneration"]
    config = AutoConfig.for_model(**json.loads(json.dumps(published)), tie_word_embeddings=family == "gemma3")
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    model.model.language_model.load_state_dict(case.model.model.state_dict())
    model.lm_head.load_state_dict(case.model.lm_head.state_dict())
    expected = logprobs(model)
    for original, prefix in ((True, "language_model.model."), (False, "model.language_model.")):
        folder = tmp_path / prefix
        model.save_pretrained(folder, save_original_format=original)
        names = list(load_file(folder / "model.safetensors"))
        assert f"{prefix}norm.weight" in names and any("vision_tower" in name for name in names)
        assert error(folder, expected) < TOLERANCE
        # Mistral's head is stored, and counts whatever the outer config says of tying.
        for tying in ({}, {"tie_word_embeddings": True}):
            (folder / "config.json").write_text(json.dumps(published | tying))
            assert error(folder, expected) < TOLERANCE


_MISTRALS_NAMES = {
    "model.embed_tokens": "tok_embeddings", "lm_head": "output", "model.": "",
    "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1", "mlp.down_proj": "feed_forward.w2", "mlp.up_proj": "feed_forward.w3",
    "block_sparse_moe": "feed_forward",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
}  # fmt: skip


def write_consolidated(folder, config, interleave=True, **extra):
    size = config.get("head_dim", 10)
    params = dict(
        dim=60, n_layers=2, n_heads=6, n_kv_heads=2, head_dim=size, hidden_dim=config["intermediate_size"],
        norm_eps=1e-5, vocab_size=203, rope_theta=1e6, sliding_window=config["sliding_window"],
        vision_encoder={"hidden_size": 8},
    )  # fmt: skip
    if experts := config.get("num_local_experts"):
        params["moe"] = {"num_experts": experts, "num_experts_per_tok": 2}
    vision = (
        "vision_encoder.ln_pre",
        "vision_language_adapter.w_in",
        "patch_merger.a",
        "pre_mm_projector_norm",
    )
    tensors = {f"{name}.weight": np.ones(8, np.float32) for name in vision}
    for name, value in family_weights(config).items():
        stored = value.copy()
        if interleave and re.search("[qk]_proj", name):
            for row in range(len(value)):
                half, pair = divmod(row % size, size // 2)
                stored[row - row % size + 2 * pair + half] = value[row]
        tensors[functools.reduce(lambda text, pair: text.replace(*pair), _MISTRALS_NAMES.items(), name)] = (
            stored
        )
    Path(folder, "params.json").write_text(json.dumps(params | extra))
    save_file(tensors, Path(folder, "consolidated.safetensors"))
    return str(folder)


@pytest.mark.parametrize("family", ["mistral", "mixtral"])
def test_mistrals_own_layout_gives_the_same_bits(cases, tmp_path, family):
    case = cases(family)
    assert np.array_equal(scores(write_consolidated(tmp_path, case.config)), scores(case.folder))
    assert error(write_consolidated(tmp_path, case.config, interleave=False), case.expected) > 10 * TOLERANCE


def test_ministral_3_in_mistrals_layout_has_yarn_and_scaled_queries(tmp_path):
    period = {"original_max_position_embeddings": 16}
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4, "mscale": 1, "mscale_all_dim": 1} | period
    config = FAMILIES["mistral"] | {"sliding_window": None}
    changes = {"model_type": "ministral3", "architectures": ["Ministral3ForCausalLM"], "rms_norm_eps": 1e-5}
    changes["rope_parameters"] = rope | {"llama_4_scaling_beta": 0.4}
    expected = scores(write_toy(tmp_path / "hf", config | changes, family_weights(config)))
    yarn = {"factor": 4, "apply_scale": False, "beta": 32, "alpha": 1} | period
    for beta in (0.4, 0.1):
        folder = write_consolidated(
            tmp_path, config, yarn=yarn, llama_4_scaling={"beta": beta} | period, max_seq_len=4096
        )
        assert np.array_equal(scores(folder), expected) == (beta == 0.4)


def test_mistrals_layout_is_preferred_unless_a_flag_or_a_missing_file_rules_it_out(cases, tmp_path):
    case = cases("mistral")
    other = scores(write_family(tmp_path, "mistral", seed=1, rope_theta=500.0))
    folder, own = write_consolidated(tmp_path, case.config), scores(case.folder)
    assert np.array_equal(scores(folder), own) and not np.array_equal(own, other)
    for flag in ("load_format", "config_format"):
        assert np.array_equal(scores(folder, **{flag: "hf"}), other)
        assert np.array_equal(scores(folder, **{flag: "mistral"}), own)
    with pytest.raises(SetupError, match="different layouts"):
        start(folder, load_format="hf", config_format="mistral")
    (tmp_path / "consolidated.safetensors").unlink()
    assert np.array_equal(scores(folder), other)
    with pytest.raises(SetupError, match=r"consolidated\.safetensors"):
        start(folder, load_format="mistral")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"yarn": {"factor": 16, "gamma": 1}}, "'yarn' in params.json"),
        ({"quantization": {"qformat_weight": "int4"}}, "'quantization' in params.json"),
        (
            {"moe": {"num_experts": 5, "num_experts_per_tok": 2, "num_shared_experts": 1}},
            "'moe' in params.json",
        ),
        ({"n_layers": 1}, r"holds 'layers\.1\."),
        ({"hidden_dim": 74}, r"'layers\.0\.feed_forward\.w1\.weight' has shape"),
    ],
)
def test_unsupported_params_are_refused_by_name(tmp_path, extra, message):
    with pytest.raises(SetupError, match=message):
        start(write_consolidated(tmp_path, FAMILIES["mistral"], **extra))
