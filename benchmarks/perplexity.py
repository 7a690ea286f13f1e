"""Perplexity in each format, on the prose of Python's own reference manual.

It scores the second half of each run of 512 tokens, as `llama-perplexity -c 512` does. `--save` writes the
text for that program to read.
"""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from isoserve import LLM, SamplingParams

RUN = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=24)
    parser.add_argument("--formats", nargs="+", default=["bfloat16", "int8", "int4"])
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    text = "\n".join(dict.fromkeys(part for part in paragraphs if len(part) > 200))
    if options.save:
        options.save.write_text(text, "utf-8")
    for format in options.formats:
        llm = LLM(options.model, **{"quantization" if format.startswith("int") else "dtype": format})
        ids = llm.get_tokenizer().encode(text)
        prompts = [{"prompt_token_ids": ids[i * RUN : (i + 1) * RUN]} for i in range(options.runs)]
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        logprobs = [
            result.prompt_logprobs[i][result.prompt_token_ids[i]].logprob
            for result in results
            for i in range(RUN // 2 + 1, RUN)
        ]
        print(f"{format}: {math.exp(-statistics.fmean(logprobs)):.3f}", flush=True)


if __name__ == "__main__":
    main()
