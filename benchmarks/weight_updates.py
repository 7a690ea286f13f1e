"""Times an update of the weights beside loading them at start, and follows memory through updates and sleep.

python benchmarks/weight_updates.py [MODEL] [--updates 100]
"""

import argparse
import os
import statistics
import time

import psutil

from isoserve import LLM, SamplingParams
from isoserve.engine.engine import Engine
from isoserve.python_api.keywords import offline_config
from isoserve.weights.updates.inputs import from_folder

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--updates", type=int, default=100)
options = parser.parse_args()


def median_seconds(work, count=5):
    seconds = []
    for _ in range(count):
        start = time.monotonic()
        work()
        seconds.append(time.monotonic() - start)
    return statistics.median(seconds)


def megabytes():
    return round(psutil.Process().memory_info().rss / 1e6)


def update(tensors):
    llm.load_weights(tensors)
    # This packs what has changed, as the next request would.
    llm.wake_up()


def reload():
    llm.sleep(2)
    llm.wake_up()


def as_numpy(array):
    import ml_dtypes

    return array.values.view(ml_dtypes.bfloat16).copy() if array.dtype == "bfloat16" else array.values.copy()


config = offline_config(options.model, {})
folder = os.fsdecode(Engine(config).info.folders[config.model])
print(f"LLM(): {median_seconds(lambda: LLM(options.model)):.3f} s")
llm, weights = LLM(options.model), {name: as_numpy(array) for name, array in from_folder(folder)[1]}
print(f"Only loading the weights and making the cache: {median_seconds(reload):.3f} s")
name = next(name for name in weights if name.endswith("down_proj.weight"))
print(f"Updating one matrix: {median_seconds(lambda: update({name: weights[name]})):.3f} s")
update(weights)
before = megabytes()
print(f"Updating every tensor: {median_seconds(lambda: update(weights), options.updates):.3f} s")
print(f"Memory before and after {options.updates} updates: {before} and {megabytes()} MB")
weights.clear()
llm.generate([[index] * 500 for index in range(8)], SamplingParams(max_tokens=1), use_tqdm=False)
print(f"Memory with 4,000 tokens in the cache: {megabytes()} MB")
for level in (1, 2):
    llm.sleep(level)
    print(f"Memory asleep at level {level}: {megabytes()} MB")
