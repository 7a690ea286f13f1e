"""Perplexity in each format, on the prose of Python's own reference manual.

It scores the second half of each run of 512 tokens, as `llama-perplexity -c 512` does. `--save` writes the
text for that program to read.

    perplexity.py MODEL --formats bfloat16 fp8 bitsandbytes
    perplexity.py QUANTIZED... --formats auto
    perplexity.py MODEL --formats auto --set kv_cache_dtype=fp8
"""

import argparse
import itertools
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, get_args

import yaml

from isoserve import LLM, SamplingParams
from isoserve.config import Quantization

RUN = 512


def perplexity(llm: LLM, text: str, runs: int) -> float:
    ids = llm.get_tokenizer().encode(text)
    prompts = [{"prompt_token_ids": ids[i * RUN : (i + 1) * RUN]} for i in range(runs)]
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    logprobs = [
        result.prompt_logprobs[i][result.prompt_token_ids[i]].logprob
        for result in results
        for i in range(RUN // 2 + 1, RUN)
    ]
    return math.exp(-statistics.fmean(logprobs))


def setting(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    return name, yaml.safe_load(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--runs", type=int, default=24)
    parser.add_argument(
        "--formats", nargs="+", default=["bfloat16", "int8", "int4"], help="dtypes or quantizations"
    )
    parser.add_argument("--set", nargs="+", type=setting, default=[], metavar="NAME=VALUE", help="for LLM")
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    text = "\n".join(dict.fromkeys(part for part in paragraphs if len(part) > 200))
    if options.save:
        options.save.write_text(text, "utf-8")
    for model, format in itertools.product(options.models, options.formats):
        settings = {
            "quantization" if format in get_args(Quantization) else "dtype": format,
            **dict(options.set),
        }
        print(f"{model} {format}: {perplexity(LLM(model, **settings), text, options.runs):.3f}", flush=True)


if __name__ == "__main__":
    main()
