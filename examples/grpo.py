"""Trains SmolLM2-135M on a CPU with TRL's GRPOTrainer, which takes its rollouts from isoserve.

    pip install . ./dropin trl
    python examples/grpo.py

The reward is the share of a reply's characters that are digits. Two runs with one seed print the same
digests, also with another --max-num-seqs. With --no-vllm, TRL generates with transformers instead.
"""

import argparse
import hashlib
import statistics
import tempfile
import time
from functools import partial
from unittest import mock

import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

PROMPTS = ["The year was", "It costs about", "Chapter", "The answer is", "Call me at", "She counted"]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--tokens", type=int, default=16, help="the most tokens in a rollout")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--max-num-seqs", type=int, help="replaces the value that TRL gives the engine")
parser.add_argument("--dtype", help="the engine's; by default the checkpoint's bfloat16")
parser.add_argument("--sleep", action="store_true", help="free the engine's memory between rollouts")
parser.add_argument("--no-vllm", action="store_true")
options = parser.parse_args()
rollouts, rollout_seconds = hashlib.sha256(), []


def digits(completions, completion_ids, **_):
    rollouts.update(repr(completion_ids).encode())
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


config = GRPOConfig(
    output_dir=tempfile.mkdtemp(),
    use_vllm=not options.no_vllm,
    vllm_mode="colocate",
    vllm_enable_sleep_mode=options.sleep,
    vllm_max_model_length=256,
    use_cpu=True,
    bf16=False,
    activation_checkpointing=False,
    seed=options.seed,
    max_steps=options.steps,
    learning_rate=1e-4,
    per_device_train_batch_size=8,
    num_generations=4,
    max_completion_length=options.tokens,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
dataset = Dataset.from_dict({"prompt": PROMPTS})
make_trainer = partial(GRPOTrainer, options.model, digits, config, dataset)
if changes := {name: value for name in ("max_num_seqs", "dtype") if (value := getattr(options, name))}:
    from vllm import LLM

    # TRL has no options for these two settings.
    def engine(**flags):
        return LLM(**flags | changes)

    with mock.patch("trl.generation.vllm_generation.LLM", engine):
        trainer = make_trainer()
else:
    trainer = make_trainer()
trainer.remove_callback(PrinterCallback)


def timed(*arguments, generate=trainer._generate, **keywords):
    """A rollout's time includes sending the engine its new weights."""
    start = time.monotonic()
    result = generate(*arguments, **keywords)
    rollout_seconds.append(time.monotonic() - start)
    return result


trainer._generate = timed
seconds = trainer.train().metrics["train_runtime"]

steps = [entry for entry in trainer.state.log_history if "reward" in entry]
print("rewards:", *(f"{entry['reward']:.2f}" for entry in steps))
if config.use_vllm:
    gap = "sampling/sampling_logp_difference"
    mean, largest = statistics.mean(e[f"{gap}/mean"] for e in steps), max(e[f"{gap}/max"] for e in steps)
    print(f"gap between the trainer's logprobs and the engine's: mean {mean:.2g}, largest {largest:.2g}")
print(f"seconds: {seconds / options.steps:.2f} a step, {statistics.median(rollout_seconds):.2f} a rollout")
weights = hashlib.sha256()
for tensor in trainer.model.parameters():
    weights.update(tensor.detach().contiguous().view(torch.uint8).numpy())
print("digests: rollouts", rollouts.hexdigest()[:16], "weights", weights.hexdigest()[:16])
