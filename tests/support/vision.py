"""Toy models with vision towers, which transformers builds and saves, and images to show them."""

import base64
import functools
import io
import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
from PIL import Image

_SPECIAL = """<pad> <eos> <image> <fake_token_around_image> <end_of_utterance> <global-img> <|vision_start|>
<|image_pad|> <|vision_end|> <|video_pad|> <start_of_image> <image_soft_token> <end_of_image> <|image>
<|image|> <image|> <|video|> <|audio|> [IMG] [IMG_BREAK] [IMG_END]""".split()  # noqa: SIM905
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
ID = {token: index for index, token in enumerate(_SPECIAL)}
VOCAB = len(_SPECIAL) + 257
_TEMPLATE = """{% for message in messages %}{{ message.role }}:
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}<eos>{% endfor %}assistant:"""

_TEXT = dict(
    vocab_size=VOCAB, hidden_size=60, intermediate_size=76, num_hidden_layers=3, num_attention_heads=4,
    num_key_value_heads=2, head_dim=24, max_position_embeddings=1024, pad_token_id=0, bos_token_id=1,
    eos_token_id=1,
)  # fmt: skip
_TOWER = dict(hidden_size=40, intermediate_size=52, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
_QWEN_TOWER = dict(
    depth=3, hidden_size=40, intermediate_size=52, num_heads=2, patch_size=4, out_hidden_size=60
)
_QWEN3_TOWER = _QWEN_TOWER | dict(num_position_embeddings=25, deepstack_visual_indexes=[0, 1])
_QWEN_IDS = dict(image_token_id=ID["<|image_pad|>"], video_token_id=ID["<|video_pad|>"])
_QWEN_IMAGES = dict(patch_size=4, size={"shortest_edge": 256, "longest_edge": 4096})
_WINDOWS = dict(sliding_window=21, layer_types=["sliding_attention", "full_attention", "sliding_attention"])


def _mrope(*sections, **more):
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": list(sections),
            **more,
        }
    }


def _gemma4(text, tower):
    text = (
        _TEXT
        | _WINDOWS
        | text
        | dict(global_head_dim=32, vocab_size_per_layer_input=VOCAB, num_hidden_layers=4)
    )
    text["layer_types"] = ["sliding_attention", "full_attention"] * 2
    tower = (
        _TOWER
        | tower
        | dict(num_key_value_heads=2, head_dim=12, position_embedding_size=256, pooling_kernel_size=2)
    )
    ids = dict(image_token_id=ID["<|image|>"], video_token_id=ID["<|video|>"], audio_token_id=ID["<|audio|>"])
    return dict(model_type="gemma4", text_config=text, vision_config=tower, **ids)


_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=20)
_DELTA = dict(
    layer_types=["linear_attention", "full_attention", "linear_attention"], linear_key_head_dim=8,
    linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4,
)  # fmt: skip
_QWEN25_TEXT = {key: value for key, value in _TEXT.items() if key != "head_dim"} | _mrope(2, 4, 4)
_QWEN3_TEXT = _TEXT | _mrope(6, 3, 3)
CONFIGS = {
    "idefics3": dict(
        text_config=_TEXT, vision_config=_TOWER | {"image_size": 24}, image_token_id=ID["<image>"],
        pad_token_id=0,
    ),
    "qwen2_5_vl": dict(
        text_config=_QWEN25_TEXT | {"num_attention_heads": 3, "num_key_value_heads": 1},
        vision_config=_QWEN_TOWER | dict(window_size=24, fullatt_block_indexes=[1]), **_QWEN_IDS,
    ),
    "qwen3_vl": dict(text_config=_QWEN3_TEXT, vision_config=_QWEN3_TOWER, **_QWEN_IDS),
    "qwen3_vl_moe": dict(text_config=_QWEN3_TEXT | _EXPERTS, vision_config=_QWEN3_TOWER, **_QWEN_IDS),
    "qwen3_5": dict(
        text_config=_TEXT | _DELTA | _mrope(2, 2, 2, partial_rotary_factor=0.5),
        vision_config=_QWEN_TOWER | {"num_position_embeddings": 25}, **_QWEN_IDS,
    ),
    "gemma3": dict(
        text_config=_TEXT | _WINDOWS, vision_config=_TOWER | {"image_size": 48}, mm_tokens_per_image=36,
        image_token_index=ID["<image_soft_token>"],
    ),
    "gemma4": _gemma4(
        dict(hidden_size_per_layer_input=8, num_kv_shared_layers=2), dict(use_clipped_linears=True)
    ),
    "gemma4_large": _gemma4(
        dict(hidden_size_per_layer_input=0, use_bidirectional_attention="vision"), dict(standardize=True)
    ),
    "mistral3": dict(
        text_config=_TEXT | {"model_type": "mistral", "sliding_window": None}, image_token_index=ID["[IMG]"],
        vision_config=_TOWER | dict(model_type="pixtral", image_size=64, hidden_act="silu"),
        tie_word_embeddings=False,
    ),
}  # fmt: skip
_QWEN = "Qwen2VL", _QWEN_IMAGES, "<|vision_start|><|image_pad|><|vision_end|>"
_GEMMA4 = "Gemma4", {}, "Gemma4", dict(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70), "<|image|>"
# Each toy has the name and settings of its processor, the name and settings of its image processor, and the
# placeholder that its template writes for an image.
_PROCESSORS = {
    "idefics3": (
        "Idefics3", {"image_seq_len": 9},
        "Idefics3", dict(size={"longest_edge": 60}, max_image_size={"longest_edge": 24}), "<image>",
    ),
    "qwen2_5_vl": ("Qwen2_5_VL", {}, *_QWEN),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5"), ("Qwen3VL", {}, *_QWEN)),
    "gemma3": (
        "Gemma3", {"image_seq_length": 36},
        "Gemma3", {"size": {"height": 48, "width": 48}}, "<start_of_image>",
    ),
    **dict.fromkeys(("gemma4", "gemma4_large"), _GEMMA4),
    "mistral3": (
        "Pixtral", dict(patch_size=4, spatial_merge_size=2),
        "Pixtral", {"size": {"longest_edge": 64}}, "[IMG]",
    ),
}  # fmt: skip


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    """Return the bytes of the image as a file in this format."""
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data, mime="image/png"):
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def chat(*parts):
    """Return a conversation of one user message. Each part is text or a PIL image."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def _tokenizer():
    import transformers

    # Ċ is the byte-level spelling of a line break. Two merge into one token, as in real tokenizers.
    words = [*_SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: id for id, word in enumerate(words)}, [("Ċ", "Ċ")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>"
    )


def _pixtral_processor():
    """Import `PixtralProcessor` without torchvision.

    It imports one function from a module that needs torchvision. The module for Pillow has that function too,
    so it stands in.
    """
    package = "transformers.models.pixtral"
    sys.modules.setdefault(
        f"{package}.image_processing_pixtral", import_module(f"{package}.image_processing_pil_pixtral")
    )
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


def _processor(family, folder):
    import transformers

    name, settings, image_name, image_settings, placeholder = _PROCESSORS[family]
    tokenizer = _tokenizer()
    images = getattr(transformers, f"{image_name}ImageProcessorPil")(**image_settings)
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", placeholder)
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)
    if name.startswith("Gemma"):
        marks = _SPECIAL[10:13] if name == "Gemma3" else _SPECIAL[13:16]
        tokenizer._set_model_specific_special_tokens(
            dict(zip(("boi_token", "image_token", "eoi_token"), marks, strict=True))
        )
        tokenizer._set_model_specific_special_tokens(
            dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|audio|>")
        )
    # A video processor would need torchvision.
    absent = {"video_processor": None} if "VL" in name or name == "Gemma4" else {}
    absent |= {"feature_extractor": None} if name == "Gemma4" else {}
    kind = _pixtral_processor() if name == "Pixtral" else getattr(transformers, f"{name}Processor")
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(image_processor=images, tokenizer=tokenizer, **absent, **settings)


def _mean_of(name, family):
    """Return the value around which a tensor's random values lie."""
    if name.endswith(("_min", "_max")):
        # These are the limits of Gemma 4's clamped matmuls.
        return -1.5 if name.endswith("_min") else 1.5
    is_norm_weight = ("norm" in name or "ln_" in name) and name.endswith("weight")
    # The RMS norms of these two families add 1 to their weights.
    is_gain = is_norm_weight and family not in ("gemma3", "qwen3_5")
    return 1 if is_gain or name.endswith(("_scalar", "_scale")) else 0


class Toy:
    """A saved model, with transformers' own model and processor.

    Its weights are the same on every machine.
    """

    def __init__(self, family):
        import torch
        import transformers

        self._directory = tempfile.TemporaryDirectory()
        self.folder = self._directory.name
        fields = json.loads(json.dumps({"model_type": family} | CONFIGS[family]))
        self.model = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(**fields)
        ).eval()
        for seed, (name, values) in enumerate(sorted(self.model.state_dict().items())):
            draws = np.random.default_rng(seed).integers(-64, 65, values.shape) / 256
            values.copy_(torch.tensor(draws + _mean_of(name, family)))
        self.model.save_pretrained(self.folder)
        self.processor = _processor(family, Path(self.folder))

    def inputs(self, messages, **options):
        text = self.processor.tokenizer.apply_chat_template(messages, tokenize=False)
        images = [
            part["image"] for message in messages for part in message["content"] if part["type"] == "image"
        ]
        return self.processor(text=[text], images=[images], return_tensors="pt", **options)

    def logprobs(self, inputs):
        import torch

        with torch.no_grad():
            return self.model(**inputs).logits[0].log_softmax(-1).numpy()


toy = functools.cache(Toy)


def all_logprobs(llm, messages, **options):
    """Return the prompt's ids, and the whole vocabulary's logprobs after each of them."""
    from isoserve import SamplingParams

    params = SamplingParams(max_tokens=1, logprobs=-1, prompt_logprobs=-1, detokenize=False)
    [result] = llm.chat(messages, params, use_tqdm=False, **options)
    rows = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return result.prompt_token_ids, np.array([[row[token].logprob for token in range(VOCAB)] for row in rows])
