"""Writes a toy Llama as GGUF, with random blocks of any type, and the same weights as safetensors."""

import gguf
import numpy as np
import tokenizers

from support.blocks import random_blocks
from support.toys import write_toy

WIDTH, VOCAB, HEAD = 256, 260, 64
CONFIG = dict(
    model_type="llama", vocab_size=VOCAB, hidden_size=WIDTH, intermediate_size=512, num_hidden_layers=1,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=512, rms_norm_eps=2**-16,
)  # fmt: skip
KERNEL_TYPES = ["Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "MXFP4"]
_MATRICES = {
    "token_embd": ("model.embed_tokens", VOCAB, WIDTH),
    "blk.0.attn_q": ("model.layers.0.self_attn.q_proj", WIDTH, WIDTH),
    "blk.0.attn_k": ("model.layers.0.self_attn.k_proj", 128, WIDTH),
    "blk.0.attn_v": ("model.layers.0.self_attn.v_proj", 128, WIDTH),
    "blk.0.attn_output": ("model.layers.0.self_attn.o_proj", WIDTH, WIDTH),
    "blk.0.ffn_gate": ("model.layers.0.mlp.gate_proj", 512, WIDTH),
    "blk.0.ffn_up": ("model.layers.0.mlp.up_proj", 512, WIDTH),
    "blk.0.ffn_down": ("model.layers.0.mlp.down_proj", WIDTH, 512),
    "output": ("lm_head", VOCAB, WIDTH),
}
_NORMS = {
    "blk.0.attn_norm": "model.layers.0.input_layernorm",
    "blk.0.ffn_norm": "model.layers.0.post_attention_layernorm",
    "output_norm": "model.norm",
}
METADATA = {
    "llama.block_count": 1,
    "llama.context_length": 512,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": 512,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 2**-16,
    "general.sampling.temp": 0.6,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": [
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
        "hi",
        "<s>",
        "</s>",
        "<|im_end|>",
    ],
    "tokenizer.ggml.token_type": [1] * 257 + [3] * 3,
    "tokenizer.ggml.merges": ["h i"],
    "tokenizer.ggml.bos_token_id": 257,
    "tokenizer.ggml.eos_token_id": 258,
    "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}<|im_end|>",
}


def _stored(kind, outputs, inputs, seed):
    if kind in KERNEL_TYPES:
        return random_blocks(kind, outputs, inputs, seed).codes
    values = np.random.default_rng(seed).integers(-64, 65, (outputs, inputs)).astype(np.float32) / 1024
    return gguf.quantize(values, gguf.GGMLQuantizationType[kind])


def write_gguf(path, *types, metadata=None, source=None, **options):
    """Write a file whose matrices take `types` in turn. The folder `source` gets their decoded weights."""
    writer, weights = gguf.GGUFWriter(path, "llama", **options), {}
    for key, value in (METADATA | (metadata or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for seed, (name, (module, *shape)) in enumerate(_MATRICES.items()):
        kind = gguf.GGMLQuantizationType[types[seed % len(types)]]
        writer.add_tensor(f"{name}.weight", data := _stored(kind.name, *shape, seed), raw_dtype=kind)
        values = gguf.dequantize(data, kind)
        if name.endswith(("attn_q", "attn_k")):
            # The file has the two rows of each RoPE pair side by side, and safetensors has them in halves.
            values = np.vstack([head[half::2] for head in values.reshape(-1, HEAD, WIDTH) for half in (0, 1)])
        weights[f"{module}.weight"] = np.ascontiguousarray(values, np.float32)
    for name, module in _NORMS.items():
        weights[f"{module}.weight"] = np.linspace(0.25, 0.75, WIDTH).astype(np.float32)
        writer.add_tensor(f"{name}.weight", weights[f"{module}.weight"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if source:
        write_toy(source, CONFIG, weights)
    return str(path)
