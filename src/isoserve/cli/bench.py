"""`isoserve bench`: times fixed workloads against any OpenAI-style server."""

import argparse
import itertools
import json
import os
import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from isoserve.cli.endpoint import Endpoint
from isoserve.cli.syntax import Parser
from isoserve.errors import SetupError

DEFAULT_VOCAB = 49152
# Prompts avoid both ends of the vocabulary, where the special tokens are.
_FIRST_ID = 300
_LONG_PROMPT = 7000


class Timing(NamedTuple):
    """Seconds from sending a request: to each chunk that has tokens, and to the stream's end."""

    chunks: list[float]
    end: float


class Target:
    """The server that is being timed. The workloads send their requests through it."""

    def __init__(
        self, url: str, vocab: int, api_key: str | None, model: str | None, once: bool = False
    ) -> None:
        """With `once`, the workloads of one client don't repeat their request."""
        if vocab // 2 <= _FIRST_ID:
            raise SetupError(f"--vocab must be the model's vocabulary size, and above {2 * _FIRST_ID + 1}.")
        self._vocab, self.once = vocab, once
        self._endpoint = Endpoint(
            url, api_key, "check the URL, --model, --vocab and the server's context length"
        )
        self.model = model or self._endpoint.first_model("--model")

    def tokens(self, count: int) -> list[int]:
        """Return fresh random ids, so that no run hits an earlier run's prefix cache."""
        return random.choices(range(_FIRST_ID, self._vocab // 2), k=count)

    def complete(self, prompt: list[int], count: int) -> Timing:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        data, start = json.dumps(body).encode(), time.perf_counter()
        with self._endpoint.open("/completions", data) as reply:
            pieces = [(time.perf_counter() - start, piece) for piece in iter(reply.read1, b"")]
        end = time.perf_counter() - start
        # Only the last event is parsed, so the client leaves the processor to the server.
        chunks, last, rest = [], b"{}", b""
        for at, piece in pieces:
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and b"{" in line:
                    last = line[5:]
                    if b'"text"' in line:
                        chunks.append(at)
        try:
            usage = json.loads(last)["usage"]
            right = (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), count)
        except (ValueError, KeyError, TypeError):
            right = False
        if not right or not chunks:
            raise SetupError(
                f"Asked for {len(prompt)} tokens in and {count} out, but the stream ended with "
                f"{last.strip()[-300:]!r}; the server must honour ignore_eos and report usage."
            )
        return Timing(chunks[:count], end)

    def embed(self, inputs: list[list[int]]) -> Timing:
        body = {"model": self.model, "input": inputs, "encoding_format": "base64"}
        data, start = json.dumps(body).encode(), time.perf_counter()
        with self._endpoint.open("/embeddings", data) as reply:
            reply.read()
        end = time.perf_counter() - start
        return Timing([end], end)


Measured = tuple[float, list[Timing]]


def _together(clients: int, client: Callable[[], list[Timing]]) -> Measured:
    """Run the clients at once. Return the seconds until all have finished, and their timings."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client) for _ in range(clients)]
    return time.perf_counter() - start, [timing for future in futures for timing in future.result()]


def _solo(target: Target) -> Measured:
    timings = [target.complete(target.tokens(32), 96) for _ in range(1 if target.once else 3)]
    return statistics.median(95 / (timing.end - timing.chunks[0]) for timing in timings), timings


def _prefill(target: Target) -> Measured:
    timings = [target.complete(target.tokens(1500), 1) for _ in range(1 if target.once else 2)]
    return statistics.mean(1500 / timing.end for timing in timings), timings


def _batch(target: Target) -> Measured:
    seconds, timings = _together(16, lambda: [target.complete(target.tokens(32), 96)])
    return 16 * 96 / seconds, timings


def _chat(target: Target) -> Measured:
    shared = target.tokens(1350)

    def client() -> list[Timing]:
        turns = target.tokens(3 * 24)
        return [target.complete(shared + turns[:length], 32) for length in (24, 48, 72)]

    seconds, timings = _together(10, client)
    return 10 * 3 * 32 / seconds, timings


def _long(target: Target) -> Measured:
    timing = target.complete(target.tokens(_LONG_PROMPT), 64)
    return 63 / (timing.end - timing.chunks[0]), [timing]


def _passages(target: Target) -> list[list[int]]:
    lengths = random.Random(3)
    return [target.tokens(lengths.randint(16, 256)) for _ in range(256)]


def _query(target: Target) -> Measured:
    timings = [target.embed([target.tokens(12)]) for _ in range(200)]
    return 200 * 12 / sum(timing.end for timing in timings), timings


def _index(target: Target) -> Measured:
    timing = target.embed(passages := _passages(target))
    return sum(map(len, passages)) / timing.end, [timing]


def _clients(target: Target) -> Measured:
    passages = _passages(target)
    shares = [passages[first::32] for first in range(32)]
    seconds, timings = _together(32, lambda: [target.embed([passage]) for passage in shares.pop()])
    return sum(map(len, passages)) / seconds, timings


_EMBEDDING = {"query": _query, "index": _index, "clients": _clients}
WORKLOADS = {"solo": _solo, "prefill": _prefill, "batch": _batch, "chat": _chat, "long": _long} | _EMBEDDING
# `long` takes minutes, and more context than some servers have.
DEFAULT_WORKLOADS = ("solo", "prefill", "batch", "chat")


def _percentiles(seconds: Iterable[float]) -> dict[str, float] | None:
    ordered = sorted(seconds)
    if not ordered:
        return None
    return {f"p{p}": round(1000 * ordered[(len(ordered) * p - 1) // 100], 2) for p in (50, 90, 99)}


def measure(
    url: str,
    only: Sequence[str] = DEFAULT_WORKLOADS,
    *,
    vocab: int = DEFAULT_VOCAB,
    api_key: str | None = None,
    model: str | None = None,
    once: bool = False,
) -> dict[str, dict[str, Any]]:
    """For each workload: `tokens_per_second`, and percentiles of `first_token_ms` and `inter_token_ms`.

    `long` also has `prompt_tokens_per_second`.
    """
    if unknown := [name for name in only if name not in WORKLOADS]:
        raise SetupError(f"{unknown[0]!r} is not a workload; choose from {', '.join(WORKLOADS)}.")
    target = Target(url, vocab, api_key, model, once)
    # A server's first request pays for its lazy set-up.
    if set(only) <= _EMBEDDING.keys():
        target.embed([target.tokens(40)])
    else:
        target.complete(target.tokens(40), 4)
    results = {}
    for name in only:
        rate, timings = WORKLOADS[name](target)
        gaps = (later - sooner for timing in timings for sooner, later in itertools.pairwise(timing.chunks))
        results[name] = {
            "tokens_per_second": round(rate, 2),
            "first_token_ms": _percentiles(timing.chunks[0] for timing in timings),
            "inter_token_ms": _percentiles(gaps),
        }
        if name == "long":
            results[name]["prompt_tokens_per_second"] = round(_LONG_PROMPT / timings[0].chunks[0], 1)
    return results


def _print_table(results: dict[str, dict[str, Any]]) -> None:
    from rich import box, print
    from rich.table import Column, Table

    titles = ("tokens/s", "first token, ms\np50 / p90 / p99", "between tokens, ms\np50 / p90 / p99")
    table = Table("workload", *(Column(title, justify="right") for title in titles), box=box.SIMPLE)
    for name, result in results.items():
        spreads = (result[key] or {} for key in ("first_token_ms", "inter_token_ms"))
        cells = (" / ".join(f"{value:.1f}" for value in spread.values()) for spread in spreads)
        table.add_row(name, f"{result['tokens_per_second']:.1f}", *cells)
        if prompt_rate := result.get("prompt_tokens_per_second"):
            table.add_row(f"{name}, prompt", f"{prompt_rate:.1f}")
    print(table)


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        "isoserve bench",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description="""Times an OpenAI-style server on prompts of random token ids.

  solo     1 client, 32 tokens in and 96 out; counts output after the first token
  prefill  1 client, 1,500 in and 1 out; counts the prompt
  batch    16 clients, 32 in and 96 out; counts output
  chat     10 clients that share 1,350 tokens, 3 turns of 24 in and 32 out; counts output
  long     1 client, 7,000 in and 64 out; counts the prompt, and output after the first token

For an embedder, each of these counts the inputs' tokens:

  query    1 client, 200 inputs of 12 tokens, one at a time
  index    256 inputs of 16 to 256 tokens, in one request
  clients  the same inputs from 32 clients, one in each request""",
    )
    server = parser.add_mutually_exclusive_group(required=True)
    server.add_argument("address", nargs="?", metavar="URL", help="such as http://127.0.0.1:8000")
    server.add_argument("--url", help="the same as URL")
    parser.add_argument(
        "--only", default=",".join(DEFAULT_WORKLOADS), help="workloads to run, with commas (the first four)"
    )
    parser.add_argument("--vocab", type=int, default=DEFAULT_VOCAB, help="the model's vocabulary size")
    parser.add_argument("--model", help="the name to ask for (default: the first that the server lists)")
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"), help="default: VLLM_API_KEY")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    options = parser.parse_args(arguments)
    only = [name.strip() for name in options.only.split(",")]
    url = options.url or options.address
    results = measure(url, only, vocab=options.vocab, api_key=options.api_key, model=options.model)
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        _print_table(results)
