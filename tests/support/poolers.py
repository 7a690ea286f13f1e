"""Toy embedders, rerankers and classifiers, which transformers builds and saves."""

import json
import string

import numpy as np
import tokenizers

VOCAB = 120
_SIZES = dict(
    vocab_size=VOCAB, hidden_size=60, intermediate_size=76, num_hidden_layers=2, num_attention_heads=3,
    max_position_embeddings=320, pad_token_id=1,
)  # fmt: skip
CONFIGS = {
    "bert": _SIZES,
    "roberta": _SIZES | {"type_vocab_size": 1},
    "xlm-roberta": _SIZES | {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "mpnet": _SIZES,
    "distilbert": dict(vocab_size=VOCAB, dim=60, hidden_dim=76, n_layers=2, n_heads=3),
    "modernbert": _SIZES
    | dict(num_hidden_layers=3, local_attention=70, global_attn_every_n_layers=2, classifier_pooling="mean")
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
    "qwen3": _SIZES | {"num_key_value_heads": 1, "head_dim": 20},
}
ENCODERS = [family for family in CONFIGS if family != "qwen3"]
LENGTHS = (1, 2, 15, 33, 150, 300)


def inputs(lengths=LENGTHS):
    """Random ids, none of which is the padding token."""
    return [np.random.default_rng(length).integers(5, VOCAB, length).tolist() for length in lengths]


def write_pooler(folder, family, head="", **changes):
    """Save a toy whose class is `AutoModel{head}`, and return it.

    Its weights are the same on every machine.
    """
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | changes)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    for seed, (name, values) in enumerate(sorted(model.named_parameters())):
        draws = np.random.default_rng(seed).integers(-64, 65, values.shape) / 256
        is_gain = name.endswith("weight") and "norm" in name.lower()
        values.data = torch.tensor(draws + is_gain, dtype=torch.float32)
    model.save_pretrained(folder)
    _write_tokenizer(folder)
    return model


def _write_tokenizer(folder):
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "no", "yes", *string.ascii_lowercase]
    words += [f"##{letter}" for letter in string.ascii_lowercase]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({word: id for id, word in enumerate(words)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def write_pipeline(folder, mode="mean_tokens", *others, max_length=None):
    """Make the folder one of sentence-transformers, with these kinds of module after pooling."""
    kinds = ["Transformer", "Pooling", *others]
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}" if index else ""}
        for index, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text("\ufeff" + json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": max_length}))


def encoded(llm, sources, **options):
    """Return each input's numbers."""
    return [each.outputs.data for each in llm.encode(sources, use_tqdm=False, **options)]


def same_bits(first, second):
    return [each.tobytes() for each in first] == [each.tobytes() for each in second]
