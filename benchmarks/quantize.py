"""Quantizes a Hugging Face checkpoint to each stored format, with the format's own library.

Weights are rounded to nearest, without calibration. It needs libraries that isoserve doesn't:

    pip install compressed-tensors bitsandbytes auto-round
"""

import argparse
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from compressed_tensors.utils.match import match_targets
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers import AwqConfig, BitsAndBytesConfig, FineGrainedFP8Config, GPTQConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

# A module's tensors by suffix, and the float32 matrix that the library makes of them.
Result = tuple[dict[str, Tensor], Tensor]
# Nothing is calibrated: this only takes the place that a real checkpoint's has.
INPUT_SCALE = 0.25


@dataclass
class Format:
    settings: dict[str, Any]
    quantize: Callable[[str, Tensor], Result]
    # The file that holds `settings`, if not config.json.
    side_file: str | None = None


def whole_blocks(weight: Tensor, rows: int, columns: int) -> Tensor:
    return pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))


def ranges(weight: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Each block's least and greatest value."""
    blocks = whole_blocks(weight, rows, columns).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def linear(weight: Tensor) -> torch.nn.Linear:
    module = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    return module


def cast_fp8(module: str, weight: Tensor, *, per_output: bool = False) -> Result:
    sizes = weight.float().abs()
    scale = (sizes.amax(1, keepdim=True) if per_output else sizes.max()).clamp(min=1e-12) / 448
    codes = (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    static = {} if per_output else {"input_scale": torch.tensor(INPUT_SCALE)}
    return {"weight": codes, "weight_scale": scale, **static}, codes.float() * scale


def fp8_blocks() -> Format:
    config = FineGrainedFP8Config(weight_block_size=(128, 128))
    owner = SimpleNamespace(quantization_config=config)

    def quantize(module: str, weight: Tensor) -> Result:
        # transformers handles whole blocks only.
        crop = slice(weight.shape[0]), slice(weight.shape[1])
        codes, scales = Fp8Quantize(owner).convert({"weight": whole_blocks(weight, 128, 128)}).values()
        whole = {"weight": codes, "weight_scale_inv": scales}
        return whole | {"weight": codes[crop]}, Fp8Dequantize(owner).convert(whole)["weight"][crop]

    return Format(config.to_dict(), quantize)


def compressed(*groups: QuantizationScheme) -> Format:
    by_target = {target: group for group in groups for target in group.targets}

    def quantize(module: str, weight: Tensor) -> Result:
        group = by_target[match_targets(module, linear(weight), by_target)[0]]
        args = group.weights
        block = args.block_structure or (1, args.group_size or weight.shape[1])
        low, high = (weight.min(), weight.max()) if args.strategy == "tensor" else ranges(weight, *block)
        scale, zero = calculate_qparams(low, high, args)
        compressor = BaseCompressor.get_value_from_registry(group.format)
        state = {"weight": weight.float(), "weight_scale": scale.float(), "weight_zero_point": zero}
        tensors = compressor.compress(state, group)
        restored = compressor.decompress(tensors, group)["weight"]
        tensors["weight_scale"] = scale.to(weight.dtype)
        if group.input_activations and not group.input_activations.dynamic:
            tensors["input_scale"] = torch.tensor([INPUT_SCALE])
            tensors["input_zero_point"] = torch.tensor([-3], dtype=torch.int8)
        return tensors, restored

    config = QuantizationConfig(
        config_groups={f"group_{i}": group for i, group in enumerate(groups)},
        format=groups[0].format if len(groups) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    return Format(config.model_dump(mode="json"), quantize)


def scheme(kind: str, target: str = "Linear", *, static: bool = False, **weights: Any) -> QuantizationScheme:
    if kind == "int4":
        args = QuantizationArgs(num_bits=4, **weights)
        return QuantizationScheme(targets=[target], weights=args, format="pack-quantized")
    inputs = {"strategy": "tensor", "symmetric": False} if static else {"strategy": "token", "dynamic": True}
    return QuantizationScheme(
        targets=[target],
        weights=QuantizationArgs(type=kind, **weights),
        input_activations=QuantizationArgs(type=kind, **inputs),
        format=f"{kind}-quantized",
    )


def bitsandbytes(kind: str, *, nested: bool = False, storage: torch.dtype = torch.uint8) -> Format:
    def quantize(module: str, weight: Tensor) -> Result:
        codes, state = quantize_4bit(
            weight, blocksize=64, compress_statistics=nested, quant_type=kind, quant_storage=storage
        )
        tensors = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
        # As one row, because the library's CPU kernel can misplace the scales of blocks that span rows.
        state.dtype, state.shape = torch.float32, torch.Size((1, weight.numel()))
        return {"weight": codes, **tensors}, dequantize_4bit(codes, state).reshape(weight.shape)

    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
    )
    return Format(config.to_dict(), quantize)


def grid(weight: Tensor, group: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Scales that float16 holds exactly, and zeros, both [outputs, groups]."""
    low, high = ranges(weight, 1, weight.shape[1] if group == -1 else group)
    low, high = low.clamp(max=0), high.clamp(min=0)
    width = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (width / 15).clamp(min=1e-7).half().float()
    # GPTQ's first version can't store a zero of 0.
    return scales, torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(1, 15)


def gptq(group: int, *, symmetric: bool = False, version: str = "gptq", desc_act: bool = False) -> Format:
    layer = (qlinear_torch_zp if version == "gptq" else qlinear_torch).QuantLinear

    def pack(weight: Tensor, size: int, scales: Tensor, zeros: Tensor) -> torch.nn.Module:
        packed = layer(4, size, *weight.shape[::-1], bias=False)
        # The second version's packer reads this, and nothing sets it.
        packed.device = "cpu"
        packed.pack(linear(weight), scales, zeros.int(), device="cpu")
        return packed

    def restore(tensors: dict[str, Tensor], start: int, inputs: int) -> Tensor:
        part = layer(4, group, inputs, min(inputs, tensors["scales"].shape[1] - start), bias=False)
        part.qweight = tensors["qweight"][:, start : start + inputs]
        part.qzeros = tensors["qzeros"][:, start // 8 : (start + inputs) // 8]
        part.scales = tensors["scales"][:, start : start + inputs].float()
        part.g_idx = tensors["g_idx"]
        return part(torch.eye(inputs)).T

    def quantize(module: str, weight: Tensor) -> Result:
        weight, (outputs, inputs) = weight.float(), weight.shape
        # Calibration would rank the inputs, alike for modules that share them. A shuffle stands in.
        shuffle = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        order = shuffle if desc_act else torch.arange(inputs)
        g_idx = order.argsort() // (inputs if group == -1 else group)
        scales, zeros = grid(weight[:, order], group, symmetric)
        tensors = pack(weight[:, order], group, scales, zeros).state_dict() | {"g_idx": g_idx.int()}
        if desc_act:
            # The library packs consecutive groups only, so each input becomes a group.
            tensors["qweight"] = pack(weight, 1, scales[:, g_idx], zeros[:, g_idx]).qweight
        # Given a g_idx, it computes no more outputs than there are inputs.
        return tensors, torch.cat([restore(tensors, start, inputs) for start in range(0, outputs, inputs)])

    config = GPTQConfig(4, group_size=group, sym=symmetric, desc_act=desc_act, format=version)
    return Format(config.to_dict(), quantize)


def awq(group: int) -> Format:
    def quantize(module: str, weight: Tensor) -> Result:
        scales, zeros = (each.T.contiguous() for each in grid(weight.float(), group, symmetric=False))
        packed = WQLinear_GEMM.from_linear(
            linear(weight.float()), 4, group, scales=scales, zeros=zeros, device="cpu"
        )
        restored = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group)
        return packed.state_dict(), restored.T

    return Format(AwqConfig(group_size=group).to_dict(), quantize)


def formats(group: int) -> dict[str, Format]:
    fp8 = {"quant_method": "fp8", "ignored_layers": ["lm_head"]}
    modelopt = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    return {
        "fp8-tensor": Format(fp8 | {"activation_scheme": "static"}, cast_fp8),
        "fp8-channel": Format(fp8 | {"activation_scheme": "dynamic"}, partial(cast_fp8, per_output=True)),
        "fp8-block": fp8_blocks(),
        "modelopt": Format({"quantization": modelopt}, cast_fp8, "hf_quant_config.json"),
        "ct-fp8-channel": compressed(scheme("float", strategy="channel")),
        "ct-fp8-block": compressed(scheme("float", strategy="block", block_structure=[2 * group, group])),
        "ct-w8a8": compressed(scheme("int", strategy="channel")),
        "ct-w4a16": compressed(scheme("int4", group_size=group)),
        "ct-w4a16-asymmetric": compressed(scheme("int4", group_size=group, symmetric=False)),
        "ct-w4a16-channel": compressed(scheme("int4", strategy="channel", symmetric=False)),
        "ct-mixed": compressed(
            scheme("float", strategy="tensor"),
            scheme("int4", r"re:.*\.(mlp\.|self_attn\.k_)", group_size=group),
            scheme("int", "model.layers.0.mlp.up_proj", static=True, strategy="tensor"),
        ),
        "nf4": bitsandbytes("nf4"),
        "nf4-double": bitsandbytes("nf4", nested=True),
        "fp4": bitsandbytes("fp4", storage=torch.bfloat16),
        "fp4-double": bitsandbytes("fp4", nested=True),
        "gptq": gptq(group, symmetric=True),
        "gptq-v2": gptq(group, version="gptq_v2"),
        "gptq-channel": gptq(-1),
        "gptq-desc-act": gptq(group, desc_act=True),
        "awq": awq(group),
    }


def is_quantized(name: str, tensor: Tensor) -> bool:
    """Embeddings, heads and routers stay plain."""
    linear = tensor.ndim == 2 and name.endswith(".weight") and ".layers." in name
    return linear and not name.endswith(".gate.weight")


def start_folder(source: Path, target: Path, config: dict[str, Any]) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        if file.suffix in (".json", ".jinja", ".model", ".txt") and ".index." not in file.name:
            shutil.copyfile(file, target / file.name)
    (target / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def convert(source: Path, target: Path, format: Format, dequantized: Path | None = None) -> None:
    config = json.loads((source / "config.json").read_text())
    start_folder(
        source, target, config | ({} if format.side_file else {"quantization_config": format.settings})
    )
    if format.side_file:
        (target / format.side_file).write_text(json.dumps(format.settings, indent=1) + "\n")
    if dequantized:
        start_folder(source, dequantized, config)
    files = sorted(source.glob("model*.safetensors"))
    maps: dict[Path, dict[str, str]] = {}
    for file in files:
        stored, restored = {}, {}
        for name, tensor in load_file(file).items():
            if is_quantized(name, tensor):
                module = name.removesuffix(".weight")
                tensors, restored[name] = format.quantize(module, tensor)
                stored |= {f"{module}.{suffix}": value for suffix, value in tensors.items()}
            else:
                stored[name] = restored[name] = tensor
        for folder, tensors in ((target, stored), (dequantized, restored)):
            if folder:
                copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
                save_file(copies, folder / file.name, {"format": "pt"})
                maps.setdefault(folder, {}).update(dict.fromkeys(tensors, file.name))
    if len(files) > 1:
        for folder, names in maps.items():
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("out", type=Path, help="gets a folder for each format")
    parser.add_argument(
        "--formats", nargs="+", choices=list(formats(128)), metavar="FORMAT", help="%(choices)s"
    )
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--dequantized", action="store_true", help="also save what the library decodes")
    options = parser.parse_args()
    source = Path(options.model)
    if not source.is_dir():
        source = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))
    for name, format in formats(options.group_size).items():
        if not options.formats or name in options.formats:
            dequantized = options.out / f"{name}-dequantized" if options.dequantized else None
            convert(source, options.out / name, format, dequantized)
            print(options.out / name, flush=True)


if __name__ == "__main__":
    main()
