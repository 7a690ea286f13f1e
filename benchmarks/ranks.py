"""What each rank holds and sends, and two ranks of one core against one rank of two."""

import argparse
import os
import statistics
import time
from typing import Any
from unittest import mock

from isoserve.config import Config, Speculation
from isoserve.engine.engine import Engine
from isoserve.request import Request, Sampling

# Streams, prompt tokens and reply tokens, as in `isoserve bench`.
WORKLOADS = {"solo": (1, 32, 32), "prefill": (1, 1500, 1), "batch": (16, 32, 96)}


def start(model: str, ranks: int, parts: int = 1, gloo: bool = False, **settings: Any) -> Engine:
    layout = {"tensor_parallel_size": ranks, "decode_context_parallel_size": parts} | settings
    with mock.patch.dict(os.environ, {"ISOSERVE_COLLECTIVES": "gloo"} if gloo else {}):
        return Engine(Config(model=model, max_model_len=2048, speculation=Speculation("none"), **layout))


def rate(engine: Engine, streams: int, prompt: int, reply: int) -> float:
    engine.clear()
    began = time.perf_counter()
    for id in range(streams):
        tokens = [(id + 7 * i) % 1000 for i in range(prompt)]
        engine.add(Request(id=id, prompt=tokens, sampling=Sampling(max_tokens=reply)))
    while engine.busy:
        engine.step()
    return streams * (prompt if reply == 1 else reply) / (time.perf_counter() - began)


def holdings(model: str) -> None:
    for ranks, parts in [(1, 1), (2, 1), (2, 2), (4, 1), (4, 4), (8, 8)]:
        engine = start(model, ranks, parts, kv_cache_memory_bytes=2**27)
        weights = [rank.weight_bytes / 1e6 for rank in engine.info.ranks]
        rate(engine, 1, 1, 10)
        collectives, sent = engine.ranks.backend.traffic() if engine.ranks else (0, 0)
        print(
            f"{ranks} ranks, {parts} parts: weights {min(weights):.0f} to {max(weights):.0f} MB a rank; "
            f"{16 * engine.info.pages} tokens in 128 MiB a rank; for each token {collectives / 10:.0f} "
            f"collectives, and {sent / 10_000:.0f} kB from rank 0",
            flush=True,
        )


def speed(model: str, rounds: int) -> None:
    engines = {
        "one rank": start(model, 1, threads=2),
        "two ranks": start(model, 2, threads=1),
        "two ranks, divided cache": start(model, 2, 2, threads=1),
        "two ranks over gloo": start(model, 2, gloo=True, threads=1),
    }
    for workload, shape in WORKLOADS.items():
        # The layouts take turns, since a shared machine's speed drifts.
        turns = [[rate(engine, *shape) for engine in engines.values()] for _ in range(rounds)]
        for index, name in enumerate(engines):
            own, ratios = [turn[index] for turn in turns], [turn[index] / turn[0] for turn in turns]
            print(
                f"{workload}, {name}: {statistics.median(own):.0f} tokens/s, {statistics.median(ratios):.2f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("what", choices=["holdings", "speed"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    holdings(options.model) if options.what == "holdings" else speed(options.model, options.rounds)


if __name__ == "__main__":
    main()
