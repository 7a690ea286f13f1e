"""Times several servers on one model in alternating rounds, and prints the medians as JSON.

The plan is a TOML file; `smollm2.toml` is an example. Servers that aren't being timed are suspended.
"""

import argparse
import json
import os
import shlex
import signal
import statistics
import sys
import time
import tomllib
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import limits
from isoserve.cli.bench import WORKLOADS, Target, measure
from servers import Server, serve

GENERATING = ["solo", "prefill", "batch", "chat", "long"]


class Comparison:
    """Runs the servers of a plan, and collects their rates and the machine's limits."""

    def __init__(self, plan: dict[str, Any], once: bool) -> None:
        self._entries, self._once = plan["servers"], once
        self._config = json.loads((Path(os.path.expandvars(plan["model"])) / "config.json").read_bytes())
        self._rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._launch_seconds: dict[str, float] = {}
        self._limits: list[dict[str, float]] = []

    def run(self, workloads: dict[str, list[str]], rounds: int) -> None:
        """Start these servers together, and have them take turns on the workloads that each is given."""
        with ExitStack() as stack:
            servers = {name: self._start(name, stack) for name in workloads}
            for index in range(rounds):
                self._limits.append(limits.measure())
                for workload in WORKLOADS:
                    for name in list(servers)[:: -1 if index % 2 else 1]:
                        if workload in workloads[name]:
                            self._time(name, servers[name], workload)

    def summary(self) -> dict[str, Any]:
        machine = {key: statistics.median(each[key] for each in self._limits) for key in self._limits[0]}
        medians = {
            name: {workload: statistics.median(rounds) for workload, rounds in rates.items()}
            for name, rates in self._rates.items()
        }
        # The limits count the work of a dense Llama.
        if self._config["model_type"] == "llama":
            medians["limit"] = limits.ceilings(self._config, machine)
        return {
            "machine": machine,
            "seconds_to_first_token": self._launch_seconds,
            "median": medians,
            "rounds": self._rates,
        }

    def _start(self, name: str, stack: ExitStack) -> Server:
        words = shlex.split(self._entries[name]["command"])
        server = stack.enter_context(serve([os.path.expandvars(word) for word in words]))
        Target(server.url, self._config["vocab_size"], None, None).complete([1000], 1)
        self._launch_seconds[name] = round(time.perf_counter() - server.launched, 2)
        server.send(signal.SIGSTOP)
        return server

    def _time(self, name: str, server: Server, workload: str) -> None:
        server.send(signal.SIGCONT)
        result = measure(server.url, [workload], vocab=self._config["vocab_size"], once=self._once)[workload]
        server.send(signal.SIGSTOP)
        rates = {workload: result["tokens_per_second"]}
        if "prompt_tokens_per_second" in result:
            rates[f"{workload}, prompt"] = result["prompt_tokens_per_second"]
        for label, rate in rates.items():
            self._rates[name][label].append(rate)
            print(f"{name}, {label}: {rate}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--servers", nargs="+", metavar="NAME[:WORKLOAD,...]", help="names from the plan (default: all)"
    )
    parser.add_argument("--once", action="store_true", help="send one request in `solo` and in `prefill`")
    parser.add_argument(
        "--one-at-a-time", action="store_true", help="for servers that don't all fit in memory"
    )
    options = parser.parse_args()
    plan = tomllib.loads(options.plan.read_text("utf-8-sig"))
    workloads = {}
    for name, _, chosen in (each.partition(":") for each in options.servers or plan["servers"]):
        workloads[name] = chosen.split(",") if chosen else plan["servers"][name].get("only", GENERATING)
        if unknown := set(workloads[name]) - set(WORKLOADS):
            parser.error(f"{min(unknown)!r} is not a workload; choose from {', '.join(WORKLOADS)}")
    comparison = Comparison(plan, options.once)
    for together in (
        [{name: own} for name, own in workloads.items()] if options.one_at_a_time else [workloads]
    ):
        comparison.run(together, options.rounds)
    print(json.dumps(comparison.summary(), indent=1))


if __name__ == "__main__":
    main()
