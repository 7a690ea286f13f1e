"""Times a 5-shot, 4-choice task against any OpenAI-style server, as lm-evaluation-harness sends it.

    python benchmarks/scoring.py http://127.0.0.1:8000

Each choice is one prompt of token ids: the examples, its question and itself. Only the choice's logprobs
count, but the API returns them all. The examples are the same for every question, as in MMLU, and the
ids are fresh in each run, so the time includes reading the examples once.
"""

import argparse
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

from isoserve.cli.endpoint import Endpoint

SHOTS, CHOICES = 5, 4


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("url")
    add("--questions", type=int, default=8)
    add("--question-tokens", type=int, default=60)
    add("--choice-tokens", type=int, default=4)
    add("--batch-size", type=int, default=8, help="prompts in a request (8)")
    add("--clients", type=int, default=1, help="requests at once (1)")
    add("--fresh-examples", action="store_true", help="give each question its own examples")
    add("--vocab", type=int, default=49152)
    add("--seed", type=int, help="fixes the ids, to compare servers' scores; use each seed once a server")
    add("--model")
    add("--api-key", default=os.environ.get("VLLM_API_KEY"))
    options = parser.parse_args()
    endpoint = Endpoint(options.url, options.api_key, "check the URL, --model and --vocab")
    model = options.model or endpoint.first_model("--model")
    ids = random.Random(options.seed)

    def tokens(count: int) -> list[int]:
        # The special tokens are at the ends of the vocabulary.
        return ids.choices(range(300, options.vocab // 2), k=count)

    def score(prompts: list[list[int]]) -> list[float]:
        body = {"model": model, "prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1}
        with endpoint.open("/completions", json.dumps(body | {"temperature": 0}).encode()) as reply:
            choices = sorted(json.load(reply)["choices"], key=lambda choice: choice["index"])
        values = [choice["logprobs"]["token_logprobs"] for choice in choices]
        if [len(each) for each in values] != [len(prompt) + 1 for prompt in prompts]:
            raise SystemExit("The server didn't score every token of each prompt.")
        return [sum(each[-1 - options.choice_tokens : -1]) for each in values]

    # A server's first request pays for its lazy set-up.
    score([tokens(options.choice_tokens + 40)])
    prompts: list[list[int]] = []
    for number in range(options.questions):
        if options.fresh_examples or not number:
            examples = tokens(SHOTS * (options.question_tokens + options.choice_tokens))
        question = tokens(options.question_tokens)
        prompts += [examples + question + tokens(options.choice_tokens) for _ in range(CHOICES)]
    batches = [prompts[at : at + options.batch_size] for at in range(0, len(prompts), options.batch_size)]
    start = time.perf_counter()
    with ThreadPoolExecutor(options.clients) as pool:
        scores = [value for batch in pool.map(score, batches) for value in batch]
    seconds = time.perf_counter() - start
    result = {
        "seconds": round(seconds, 2),
        "questions_per_second": round(options.questions / seconds, 3),
        "prompt_tokens": sum(map(len, prompts)),
        "mean_score": sum(scores) / len(scores),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
