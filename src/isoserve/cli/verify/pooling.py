"""`isoserve verify` for a model that pools, in a deployment or on a running server.

Each check sends inputs in some company, and compares their numbers with those that each input gets alone.
"""

import asyncio
import random
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from isoserve.cli.verify.answers import Failure
from isoserve.cli.verify.compare import Finding, Verdict
from isoserve.cli.verify.report import Row, chosen, conclude, progress

Ask = Callable[[list[Any], str], Awaitable[list[list[float]]]]
"""Sends some inputs in one request under a cache salt, and returns each one's numbers."""

_WORDS = "the a river stone light sails over under quiet market bread seven why green music north"
LENGTHS = (1, 5, 13, 14, 15, 30, 31, 60, 100, 180)
# Rounding in 16 bits moves no number by this share of the largest.
_ROUNDING = 0.05


def _compare(cold: list[float], other: list[float]) -> Finding:
    if cold == other:
        return Finding()
    if len(cold) != len(other):
        return Finding(Verdict.UNEXPLAINED, f"{len(cold)} numbers, and then {len(other)}")
    a, b = max(zip(cold, other, strict=True), key=lambda pair: abs(pair[0] - pair[1]))
    small = abs(a - b) <= _ROUNDING * max(map(abs, cold))
    return Finding(Verdict.NUMBERS if small else Verdict.TOO_LARGE, f"{a!r} became {b!r}")


def sample_texts(context: int) -> list[str]:
    draw = random.Random(0)
    return [" ".join(draw.choices(_WORDS.split(), k=max(1, min(length, context // 8)))) for length in LENGTHS]


async def _repeated(ask: Ask, inputs: Sequence[Any]) -> list[list[float]]:
    return [(await ask([each], secrets.token_hex(8)))[0] for each in inputs]


async def _listed(ask: Ask, inputs: Sequence[Any]) -> list[list[float]]:
    return (await ask(list(inputs[::-1]), secrets.token_hex(8)))[::-1]


async def _batched(ask: Ask, inputs: Sequence[Any]) -> list[list[float]]:
    return [
        values for (values,) in await asyncio.gather(*(ask([each], secrets.token_hex(8)) for each in inputs))
    ]


async def _cached(ask: Ask, inputs: Sequence[Any]) -> list[list[float]]:
    salt = secrets.token_hex(8)
    await ask(list(inputs), salt)
    return [(await ask([each], salt))[0] for each in inputs]


CHECKS = {"repeated": _repeated, "listed": _listed, "batched": _batched, "cached": _cached}
_CONDITIONS = {
    "repeated": "each alone again",
    "listed": "all in one request, longest first",
    "batched": "a request for each, sent at once",
    "cached": "each a second time under one cache salt",
}


async def check_pooling(ask: Ask, inputs: Sequence[Any], names: str | None) -> int:
    """Runs the checks that `--checks` names, prints their table, and returns the exit status."""
    checks, rows = chosen(CHECKS, names), []
    colds: list[list[float]] = []
    for number, (name, check) in enumerate(checks.items(), 1):
        progress(f"Check {number} of {len(checks)}: {name}")
        rows.append(row := Row(name, note=_CONDITIONS[name]))
        try:
            colds = colds or await _repeated(ask, inputs)
            for index, (cold, other) in enumerate(zip(colds, await check(ask, inputs), strict=True)):
                row.add(f"input {index + 1}", _compare(cold, other))
        except Failure as failure:
            row.add("a request", Finding(Verdict.FAILED, str(failure)))
    return conclude(rows)
