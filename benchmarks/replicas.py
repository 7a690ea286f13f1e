"""Measures replicas: how often a turn finds its cache, and how throughput grows.

python benchmarks/replicas.py hits MODEL
python benchmarks/replicas.py scaling MODEL
"""

import argparse
import itertools
import json
import os
import random
import statistics
import sys
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack

from isoserve.cli.bench import DEFAULT_VOCAB, Target
from servers import Server, serve


def start(model: str, *flags: str, cores: Sequence[int] = ()) -> AbstractContextManager[Server]:
    bound = ["env", f"VLLM_CPU_OMP_THREADS_BIND={'|'.join(map(str, cores))}"] if cores else []
    command = [sys.executable, "-m", "isoserve", "serve", model, "--host", "127.0.0.1", "--port", "{port}"]
    # Small models loop on random ids, which would flatter speculation.
    return serve([*bound, *command, "--spec-method", "none", "--disable-uvicorn-access-log", *flags])


def chat_hits(urls: list[str], options: argparse.Namespace) -> tuple[int, int]:
    """Cached and all prompt tokens. Requests take the URLs in rotation."""
    rotation = itertools.cycle(urls)

    def words(generator: random.Random, count: int) -> list[int]:
        return generator.choices(range(300, options.vocab // 2), k=count)

    def chat(seed: int) -> list[tuple[int, int]]:
        generator, history, counts = random.Random(seed), words(random.Random("system"), options.system), []
        for _ in range(options.turns):
            # Pauses keep the chats from falling into step with the rotation.
            time.sleep(generator.uniform(0, 0.3))
            history += words(generator, 48)
            body = {"prompt": history, "max_tokens": 48, "ignore_eos": True, "return_token_ids": True}
            request = urllib.request.Request(
                f"{next(rotation)}/v1/completions",
                json.dumps(body | {"seed": seed}).encode(),
                {"Content-Type": "application/json"},
            )
            with urllib.request.urlopen(request) as response:
                reply = json.load(response)
            counts.append((reply["usage"]["prompt_tokens_details"]["cached_tokens"], len(history)))
            history += reply["choices"][0]["token_ids"]
        return counts

    with ThreadPoolExecutor(options.chats) as pool:
        cached, total = zip(*itertools.chain(*pool.map(chat, range(options.chats))), strict=True)
    return sum(cached), sum(total)


def shares(url: str) -> list[int]:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        lines = response.read().decode().splitlines()
    return [int(float(line.split()[-1])) for line in lines if line.startswith("vllm:request_params_n_count")]


def hits(options: argparse.Namespace) -> None:
    flags, count = ("--enable-prompt-tokens-details", "--threads", "1"), options.replicas
    # Round robin is what a plain load balancer does in front of separate servers.
    for name, servers, replicas in (("by prefix", 1, count), ("round robin", count, 1), ("one cache", 1, 1)):
        with ExitStack() as stack:
            layout = *flags, "-dp", str(replicas)
            urls = [stack.enter_context(start(options.model, *layout)).url for _ in range(servers)]
            cached, total = chat_hits(urls, options)
            turns = [share for url in urls for share in shares(url)]
        print(f"{name:12} {cached / total:.1%} cached, {total - cached} tokens computed, turns {turns}")


def batch_rate(target: Target, clients: int) -> float:
    """The `batch` workload of `isoserve bench`, with any number of clients."""
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda _: target.complete(target.tokens(32), 96), range(clients)))
    return clients * 96 / (time.perf_counter() - began)


def scaling(options: argparse.Namespace) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < options.replicas:
        raise SystemExit(f"{options.replicas} replicas need as many cores, and there are {len(cores)}.")
    rates: dict[int, list[float]] = {1: [], options.replicas: []}
    with ExitStack() as stack:
        servers = {
            n: stack.enter_context(start(options.model, "-dp", str(n), cores=cores[:n])) for n in rates
        }
        targets = {n: Target(server.url, options.vocab, None, None) for n, server in servers.items()}
        # They take turns, so that a slow spell of the machine hits both. The first round warms up.
        for _ in range(1 + options.rounds):
            for n, target in targets.items():
                rates[n].append(batch_rate(target, n * options.clients))
    medians = {n: statistics.median(own[1:]) for n, own in rates.items()}
    for n, own in rates.items():
        print(
            f"{n} x 1 core, {n * options.clients} clients: {medians[n]:.0f} tokens/s "
            f"({min(own[1:]):.0f} to {max(own[1:]):.0f}), {medians[n] / medians[1]:.2f} times one"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for run, numbers in (
        (hits, {"replicas": 4, "chats": 16, "turns": 8, "system": 256}),
        (scaling, {"replicas": 2, "clients": 16, "rounds": 3}),
    ):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        command.add_argument("model")
        for name, default in (numbers | {"vocab": DEFAULT_VOCAB}).items():
            command.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
