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

import limits
from isoserve.cli.bench import WORKLOADS, Target, measure
from servers import serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--servers", nargs="+", help="names from the plan (default: all)")
    options = parser.parse_args()
    plan = tomllib.loads(options.plan.read_text("utf-8-sig"))
    config = json.loads((Path(os.path.expandvars(plan["model"])) / "config.json").read_bytes())
    entries = {name: plan["servers"][name] for name in options.servers or plan["servers"]}

    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    servers, starts, machine = {}, {}, []
    with ExitStack() as stack:
        for name, entry in entries.items():
            server = stack.enter_context(
                serve([os.path.expandvars(w) for w in shlex.split(entry["command"])])
            )
            Target(server.url, config["vocab_size"], None, None).complete([1000], 1)
            servers[name], starts[name] = server, round(time.perf_counter() - server.launched, 2)
            server.send(signal.SIGSTOP)
        for index in range(options.rounds):
            for workload in WORKLOADS:
                machine.append(limits.measure())
                rates["limit"][workload].append(round(limits.ceilings(config, machine[-1])[workload], 1))
                for name in list(entries)[:: -1 if index % 2 else 1]:
                    if workload not in entries[name].get("only", WORKLOADS):
                        continue
                    servers[name].send(signal.SIGCONT)
                    result = measure(servers[name].url, [workload], vocab=config["vocab_size"])[workload]
                    servers[name].send(signal.SIGSTOP)
                    rates[name][workload].append(result["tokens_per_second"])
                    print(
                        f"round {index + 1}, {workload}, {name}: {result['tokens_per_second']}",
                        file=sys.stderr,
                    )

    summary = {
        "machine": {key: statistics.median(each[key] for each in machine) for key in machine[0]},
        "seconds_to_first_token": starts,
        "median": {
            name: {w: statistics.median(r) for w, r in rounds.items()} for name, rounds in rates.items()
        },
        "rounds": rates,
    }
    print(json.dumps(summary, indent=1))


if __name__ == "__main__":
    main()
