"""The flags of 25 `vllm serve` lines from vLLM's published recipes, each under `isoserve inspect`.

Where a recipe's own model has no config here, a published config of the same family stands in.
"""

import shlex

import pytest

from isoserve.cli import main
from support.paths import PUBLISHED

pytestmark = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="No published configs beside the repository.")

AUTO = "--enable-auto-tool-choice --tool-call-parser"
ACCEPTED = [
    ("DeepSeek-V3.2",
    f"-tp 8 --tokenizer-mode deepseek_v32 {AUTO} deepseek_v32 --reasoning-parser deepseek_v3"),
    ("DeepSeek-V3.2", "-dp 8 --enable-expert-parallel"),
    ("GLM-4.7", f"--tensor-parallel-size 8 {AUTO} glm45 --reasoning-parser glm45"),
    ("GLM-4.7", "--tensor-parallel-size 4 --speculative-config.method mtp "
     f"--speculative-config.num_speculative_tokens 1 {AUTO} glm47 --reasoning-parser glm45"),
    ("GLM-5", "--tensor-parallel-size 8 --speculative-config.method mtp "
     f"--speculative-config.num_speculative_tokens 3 {AUTO} glm47 --reasoning-parser glm45 "
     "--chat-template-content-format=string --served-model-name glm-5.1-fp8"),
    ("gemma-4-26B-A4B", "--max-model-len 32768 --gpu-memory-utilization 0.90"),
    ("gemma-4-E2B-it", """--max-model-len 8192 --limit-mm-per-prompt '{"image": 4, "video": 1}'"""),
    ("gemma-4-26B-A4B", "--tensor-parallel-size 2 --max-model-len 32768 --no-enable-prefix-caching "
     """--limit-mm-per-prompt '{"image": 0, "audio": 0}' --async-scheduling"""),
    ("LFM2-1.2B", f"{AUTO} lfm2"),
    ("Phi-4-mini-instruct", "--host 0.0.0.0 --max-model-len 4000"),
    ("MiniMax-M2", f"--tensor-parallel-size 4 {AUTO} minimax_m2 --reasoning-parser minimax_m2 "
     """--compilation-config '{"mode":3,"pass_config":{"fuse_minimax_qk_norm":true}}' --trust-remote-code"""),
    ("MiniMax-M2",
    f"--data-parallel-size 8 --enable-expert-parallel {AUTO} minimax_m2 --reasoning-parser minimax_m2"),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4",
    "--trust-remote-code --async-scheduling --kv-cache-dtype fp8 -tp 1"),
    ("gpt-oss-20b", ""),
    ("gpt-oss-20b", "--tensor-parallel-size=8 --attention-backend ROCM_AITER_UNIFIED_ATTN --block-size=64 "
     "-cc.pass_config.fuse_rope_kvcache=True -cc.use_inductor_graph_partition=True "
     "--gpu-memory-utilization 0.95"),
    ("gpt-oss-20b", "--tensor_parallel_size 8 --max-model-len 131072 --max-num-batched-tokens 10240 "
     "--max-num-seqs 128 --gpu-memory-utilization 0.85 --no-enable-prefix-caching"),
    ("Qwen3-Next-80B-A3B-Instruct",
    "--tensor-parallel-size 4 --served-model-name qwen3-next "
     "--enable-prefix-caching"),
    ("Qwen3-Next-80B-A3B-Instruct",
     "--tokenizer-mode auto --gpu-memory-utilization 0.8 --tensor-parallel-size 4 "
     """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}' """
     "--no-enable-chunked-prefill"),
    ("Qwen3.5-35B-A3B", "--tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3"),
    ("Qwen3.5-122B-A10B-FP8", "-dp 8 --enable-expert-parallel --mm-encoder-tp-mode data "
     "--mm-processor-cache-type shm --reasoning-parser qwen3 --enable-prefix-caching"),
    ("Qwen3.5-122B-A10B-NVFP4", "-dp 4 --enable-expert-parallel --language-model-only "
     "--reasoning-parser qwen3 "
     "--enable-prefix-caching"),
    ("Kimi-K2.5",
    f"-tp 8 --mm-encoder-tp-mode data {AUTO} kimi_k2 --reasoning-parser kimi_k2 "
     "--trust-remote-code"),
]  # fmt: skip
REFUSED = [
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", f"--max-num-seqs 8 --max-model-len 262144 {AUTO} qwen3_coder "
     "--reasoning-parser-plugin nano_v3_reasoning_parser.py --reasoning-parser nano_v3", "plug-ins"),
    ("Kimi-K2-Instruct", "--trust-remote-code --tensor-parallel-size 8 --pipeline-parallel-size 2 "
     "--dtype bfloat16 --quantization fp8 --max-model-len 2048 --kv-cache-dtype fp8 -dcp 8",
     "--pipeline-parallel-size"),
    ("gemma-4-26B-A4B", "--quantization int8_per_channel_weight_only --max-model-len 32768",
    "--quantization"),
]  # fmt: skip


def inspect(folder, flags):
    return main(["inspect", str(PUBLISHED / "newer" / folder), *shlex.split(flags)])


@pytest.mark.parametrize(("folder", "flags"), ACCEPTED, ids=[folder for folder, _ in ACCEPTED])
def test_a_recipe_is_accepted(folder, flags, capsys):
    assert inspect(folder, flags) == 0, capsys.readouterr().err
    assert "yes, as" in capsys.readouterr().out


@pytest.mark.parametrize(("folder", "flags", "reason"), REFUSED, ids=[each[0] for each in REFUSED])
def test_a_recipe_is_refused_with_its_reason(folder, flags, reason, capsys):
    assert inspect(folder, flags) != 0
    assert reason in capsys.readouterr().err
