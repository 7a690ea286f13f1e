"""The GPU back end against its three targets for speed, on random weights in the shape of Llama-3.1-8B.

    python benchmarks/gpu.py

With TRITON_INTERPRET=1 it runs a toy instead, which shows only that this script works.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isoserve.backends.devices import interpreted
from isoserve.config import Config, Speculation
from isoserve.engine.engine import Engine
from isoserve.request import Request, Sampling

TOY = interpreted()
DEVICE = "cpu" if TOY else "cuda"
MODEL: dict[str, Any] = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
    "head_dim": 128, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 500000.0,
}  # fmt: skip
if TOY:
    MODEL |= {
        "vocab_size": 200, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
    }  # fmt: skip
LONG_PROMPT, PROMPT, REPLY, STREAMS, TURNS = (40, 4, 3, 2, 1) if TOY else (2048, 128, 128, 64, 3)
_random = np.random.default_rng(0)


def seconds(work: Callable[[], object]) -> float:
    """The median, after one turn that warms up."""
    times = []
    for _ in range(1 + TURNS):
        start = time.perf_counter()
        work()
        if not TOY:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def generate(engine: Engine, streams: int, prompt: int, reply: int) -> None:
    for id in range(streams):
        tokens = _random.integers(MODEL["vocab_size"], size=prompt).tolist()
        engine.add(Request(id=id, prompt=tokens, sampling=Sampling(max_tokens=reply)))
    made = 0
    while engine.busy:
        made += sum(len(output.token_ids) for output in engine.step().outputs)
    assert made == streams * reply


def layer_shapes() -> list[tuple[int, int]]:
    width, inner, size = MODEL["hidden_size"], MODEL["intermediate_size"], MODEL["head_dim"]
    queries, keys = MODEL["num_attention_heads"] * size, MODEL["num_key_value_heads"] * size
    return [(queries + 2 * keys, width), (width, queries), (2 * inner, width), (width, inner)]


def copy_bandwidth() -> float:
    """Bytes read and written, each second."""
    source = torch.rand(2**16 if TOY else 2**28, device=DEVICE)
    target = torch.empty_like(source)
    return 20 * 2 * source.nbytes / seconds(lambda: [target.copy_(source) for _ in range(20)])


def matmul_seconds() -> float:
    """For the engine's products of the long prompt. Its last layer needs only keys and values."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)

    layer = [(random(LONG_PROMPT, inputs), random(outputs, inputs)) for outputs, inputs in layer_shapes()]
    products = layer * (MODEL["num_hidden_layers"] - 1) + layer[:1]
    return seconds(lambda: [torch.matmul(x, weights.T).shape for x, weights in products])


def transformers_seconds() -> float:
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**MODEL), dtype=torch.bfloat16).eval()
    prompts = torch.randint(MODEL["vocab_size"], (STREAMS, PROMPT), device=DEVICE)
    settings = {"min_new_tokens": REPLY, "max_new_tokens": REPLY, "do_sample": False, "pad_token_id": 0}
    return seconds(lambda: model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings))


def show(name: str, figures: str, ratio: float, target: float) -> None:
    verdict = "no GPU figure" if TOY else "met" if ratio >= target else "MISSED"
    print(f"{name:14}{ratio:6.2f} against a target of {target:.2f}, {verdict}: {figures}", flush=True)


def main() -> None:
    if TOY:
        print("This is a toy under Triton's interpreter. These are no GPU figures.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        config = Config(
            model=folder,
            device="cuda",
            load_format="dummy",
            # Random weights repeat themselves, which would flatter speculation.
            speculation=Speculation(method="none"),
            # It leaves room for transformers.
            num_gpu_blocks_override=2 * STREAMS * (PROMPT + REPLY) // 16 + 256,
        )
        start = time.perf_counter()
        engine = Engine(config)
    info = engine.info
    print(
        f"{info.instruction_set}, {info.arithmetic}: started in {time.perf_counter() - start:.0f} s",
        flush=True,
    )

    first, whole = (seconds(lambda n=n: generate(engine, 1, PROMPT, n)) for n in (1, REPLY))
    rate, bandwidth = (REPLY - 1) / (whole - first), copy_bandwidth()
    # Only one row of the embedding is read.
    read = rate * (info.weight_bytes - 2 * MODEL["vocab_size"] * MODEL["hidden_size"])
    figures = (
        f"{rate:.1f} tokens/s, {read / 1e9:.0f} GB/s of weights; a copy moves {bandwidth / 1e9:.0f} GB/s"
    )
    show("One stream", figures, read / bandwidth, 0.75)

    ours, theirs = seconds(lambda: generate(engine, 1, LONG_PROMPT, 1)), matmul_seconds()
    figures = f"{LONG_PROMPT} tokens in {1e3 * ours:.1f} ms; torch.matmul takes {1e3 * theirs:.1f} ms"
    show("Prefill", figures, theirs / ours, 0.8)

    ours, theirs = seconds(lambda: generate(engine, STREAMS, PROMPT, REPLY)), transformers_seconds()
    figures = (
        f"{STREAMS * REPLY / ours:.0f} tokens/s; transformers' generate gives {STREAMS * REPLY / theirs:.0f}"
    )
    show(f"{STREAMS} streams", figures, theirs / ours, 3)


if __name__ == "__main__":
    main()
