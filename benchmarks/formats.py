"""Single-stream decode in each weight format and with experts, as a share of the memory bandwidth.

The weights are random, in the shapes of real models. `--depth` keeps that share of the layers and of the
vocabulary, so that the output head weighs as much as in the whole model.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import limits
from isoserve.config import Config, Speculation
from isoserve.engine.engine import Engine
from isoserve.models.source import ModelSource
from isoserve.request import Request, Sampling

LLAMA_2_7B = dict(
    model_type="llama", vocab_size=32000, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32,
    num_attention_heads=32,
)  # fmt: skip
QWEN3_30B_A3B = dict(
    model_type="qwen3_moe", vocab_size=151936, hidden_size=2048, intermediate_size=6144, num_hidden_layers=48,
    num_attention_heads=32, num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8,
    moe_intermediate_size=768, norm_topk_prob=True,
)  # fmt: skip
DEEPSEEK_V2_LITE = dict(
    model_type="deepseek_v2", vocab_size=102400, hidden_size=2048, intermediate_size=10944,
    num_hidden_layers=27, num_attention_heads=16, q_lora_rank=None, first_k_dense_replace=1,
    n_routed_experts=64, num_experts_per_tok=6, moe_intermediate_size=1408,
)  # fmt: skip
GPT_OSS_20B = dict(
    model_type="gpt_oss", vocab_size=201088, hidden_size=2880, intermediate_size=2880, num_hidden_layers=24,
    num_attention_heads=64, num_key_value_heads=8, head_dim=64, num_local_experts=32, num_experts_per_tok=4,
)  # fmt: skip


def quantized(shape: dict[str, Any], method: str, **settings: Any) -> dict[str, Any]:
    return shape | {"quantization_config": {"quant_method": method, **settings}}


CASES = {
    "bfloat16": LLAMA_2_7B,
    "fp8": quantized(LLAMA_2_7B, "fp8", weight_block_size=[128, 128]),
    "gptq": quantized(LLAMA_2_7B, "gptq", bits=4, group_size=128),
    "nf4": quantized(LLAMA_2_7B, "bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "experts": QWEN3_30B_A3B,
    "experts-fp8": quantized(QWEN3_30B_A3B, "fp8", weight_block_size=[128, 128]),
    "latent-fp8": quantized(DEEPSEEK_V2_LITE, "fp8"),
    "experts-mxfp4": quantized(GPT_OSS_20B, "mxfp4", modules_to_not_convert=["model.layers.*.self_attn"]),
    "nvfp4": quantized(LLAMA_2_7B, "modelopt", quant_algo="NVFP4"),
}


def config_of(folder: str, fields: dict[str, Any]) -> Config:
    Path(folder, "config.json").write_text(json.dumps(fields))
    return Config(model=folder, load_format="dummy", max_model_len=1024, speculation=Speculation("none"))


def share_read(folder: str, fields: dict[str, Any]) -> float:
    """Of the weights, by a step of one token: it skips the embedding and the experts that aren't chosen."""
    chosen = fields.get("num_experts_per_tok")
    counts = dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), chosen)
    read = fields | {"tie_word_embeddings": True} | counts
    sizes = []
    for each in (read, fields):
        sizes.append(ModelSource(folder, None, {}, config_of(folder, each)).estimate_memory().bytes)
    return sizes[0] / sizes[1]


def at_depth(shape: dict[str, Any], depth: float) -> dict[str, Any]:
    """Return a model's config with this share of its layers and of its vocabulary."""
    return shape | {key: round(shape[key] * depth) for key in ("num_hidden_layers", "vocab_size")}


def start_streams(engine: Engine, streams: int, prompt: int, steps: int) -> None:
    """Empty the engine, and add requests that each decode for `steps` steps after their prompts."""
    engine.clear()
    for id in range(streams):
        tokens = [(id + 7 * i) % engine.info.vocab_size for i in range(prompt)]
        engine.add(
            Request(id=id, prompt=tokens, sampling=Sampling(max_tokens=steps + 1, temperature=1, seed=id))
        )


def seconds(engine: Engine, streams: int, prompt: int, steps: int) -> tuple[float, float]:
    """To read the prompts, and then the median for a step."""
    start_streams(engine, streams, prompt, steps)
    times = []
    while engine.busy:
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--depth", type=float, default=1 / 8)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    engines, read = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.cases:
            fields = at_depth(CASES[name], options.depth)
            engines[name] = Engine(config_of(folder, fields))
            read[name] = engines[name].info.weight_bytes * share_read(folder, fields)
    # The cases take turns, since a shared machine's speed drifts.
    steps: dict[str, list[float]] = {name: [] for name in engines}
    bandwidths = []
    for _ in range(options.rounds):
        bandwidths.append(limits.measure()["bytes_per_second"])
        for name, engine in engines.items():
            steps[name].append(seconds(engine, 1, 4, 10)[1])
    bandwidth = statistics.median(bandwidths)
    print(f"bandwidth: {bandwidth / 1e9:.1f} GB/s")
    for name, engine in engines.items():
        step, prefill, batch = (
            statistics.median(steps[name]),
            seconds(engine, 1, 256, 1)[0],
            seconds(engine, 16, 1, 4)[1],
        )
        print(
            f"{name}: {1 / step:.1f} tokens/s, {read[name] / 1e6:.0f} MB a token, "
            f"{read[name] / step / bandwidth:.0%} of "
            f"the bandwidth; prefill {256 / prefill:.0f} tokens/s; 16 streams {16 / batch:.0f} tokens/s"
        )


if __name__ == "__main__":
    main()
