"""Writes toys in each layout of FP4 checkpoints. ml_dtypes does all the rounding and decoding."""

import ml_dtypes
import numpy as np

from support.newer_families import NEWER
from support.toy_families import family_weights
from support.toys import write_toy

_FP4 = ml_dtypes.float4_e2m1fn
# The gated delta net's result is a multiple of 16 but not of 32, which only NVFP4 allows.
CONFIG = NEWER["qwen3_5"] | dict(hidden_size=64, intermediate_size=96, head_dim=32, linear_value_head_dim=24)
GPT_OSS = NEWER["gpt_oss"] | dict(hidden_size=64, intermediate_size=96)
LAYOUTS = ["modelopt", "modelopt-mixed", "ct-nvfp4", "ct-mxfp4"]


def _pairs(weights, scales):
    levels = weights / scales.astype(np.float32).repeat(weights.shape[-1] // scales.shape[-1], -1)
    codes = levels.clip(-6, 6).astype(_FP4).view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def decoded(pairs, scales):
    levels = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1).view(_FP4).astype(np.float32)
    return levels * scales.astype(np.float32).repeat(levels.shape[1] // scales.shape[1], 1)


def _largest(weights, size):
    return np.abs(weights).reshape(*weights.shape[:-1], -1, size).max(-1)


def encode_mxfp4(weights):
    exponents = (np.frexp(_largest(weights, 32))[1] + 124).astype(np.uint8)
    return _pairs(weights, exponents.view(ml_dtypes.float8_e8m0fnu)), exponents


def _encode(layout, name, weights):
    """Return a module's tensors by their suffixes, and the weights that those stand for."""
    if layout == "ct-mxfp4":
        if weights.shape[1] % 32:
            return {"": weights}, weights
        pairs, exponents = encode_mxfp4(weights)
        return {"_packed": pairs, "_scale": exponents}, decoded(
            pairs, exponents.view(ml_dtypes.float8_e8m0fnu)
        )
    if layout == "modelopt-mixed" and "mlp" not in name and "k_proj" not in name:
        scale = np.abs(weights).max() / np.float32(448)
        codes = (weights / scale).astype("float8_e4m3fn")
        return {"": codes, "_scale": np.asarray(scale)}, codes.astype(np.float32) * scale
    outer = np.abs(weights).max() / np.float32(6 * 448)
    scales = (_largest(weights, 16) / 6 / outer).astype("float8_e4m3fn")
    pairs = _pairs(weights / outer, scales)
    if layout == "ct-nvfp4":
        tensors = {"_packed": pairs, "_scale": scales, "_global_scale": np.float32([1 / outer])}
    else:
        tensors = {"": pairs, "_scale": scales, "_scale_2": np.asarray(outer)}
    return tensors, decoded(pairs, scales) * outer


def _settings(layout):
    if layout.startswith("modelopt"):
        return {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4" if layout == "modelopt" else "MIXED_PRECISION",
        }
    sizes = (
        {"strategy": "tensor_group", "group_size": 16}
        if layout == "ct-nvfp4"
        else {"strategy": "group", "group_size": 32}
    )
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4} | sizes}}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{layout[3:]}-pack-quantized",
        "config_groups": groups,
    }


def write_fp4(folder, layout, damage=False):
    """Return the folder, and the float32 weights that it holds.

    As published, the small projections stay plain.
    """
    plain, stored = family_weights(CONFIG, dtype="float32"), {}
    for name, weights in plain.items():
        tensors = {"": weights}
        if weights.ndim == 2 and "_proj" in name and not name.endswith(("_a.weight", "_b.weight")):
            tensors, plain[name] = _encode(layout, name, weights)
        stored |= {name + suffix: value for suffix, value in tensors.items()}
    if damage:
        stored["model.layers.0.mlp.up_proj.weight_scale"][3, 1] = 255
    return write_toy(folder, CONFIG | {"quantization_config": _settings(layout)}, stored), plain


def write_gpt_oss(folder):
    """Return the folder, and the blocks and scales of each stack of experts."""
    weights, stacks = family_weights(GPT_OSS), {}
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        pairs, exponents = encode_mxfp4(
            np.ascontiguousarray(weights.pop(name).astype(np.float32).swapaxes(1, 2))
        )
        stacks[name] = pairs.reshape(*exponents.shape, 16), exponents
        weights[f"{name}_blocks"], weights[f"{name}_scales"] = stacks[name]
    return write_toy(folder, GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}, weights), stacks
