"""Recurrent layers: what they compute, how ranks divide them, and how their states lie in memory.

A *state* holds one sequence's memory in every recurrent layer, in float32. For each layer it has:

- A history of the layer's inputs: the last `kernel_size - 1` tokens that the state has seen, and then up to
  `MAX_PENDING_TOKENS` draft tokens. The next step applies those of the draft tokens that were accepted.
- A `[key_size, value_size]` matrix for each head, as `[head, slab, key_size, SLAB_COLUMNS]`.

A *snapshot* is a state at a page boundary that the prefix cache keeps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.shards import Shard, even_part

# `csrc/recurrence.h` has the same four numbers.
MAX_PENDING_TOKENS = 7
MAX_SNAPSHOTS = 4
MAX_KERNEL_SIZE = 9
SLAB_COLUMNS = 32
PLAN_SIZE = 6 + 2 * MAX_SNAPSHOTS
NO_STATE = -1

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class RecurrentSpec:
    """A layer that keeps a state in place of keys and values.

    Its input has queries, keys and values, then each head's time step, and for the delta rule each head's
    strength. The first three go through a causal convolution. The rule "convolution" stops there: it has only
    values, and each channel counts as a head. Mamba2 calls the queries C, the keys B and the values x.
    """

    rule: Literal["convolution", "delta", "mamba"]
    kernel_size: int
    heads: int
    value_size: int = 1
    key_heads: int = 0
    key_size: int = 0

    @property
    def heads_per_key(self) -> int:
        return self.heads // self.key_heads if self.key_heads else 1

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size


@dataclass(frozen=True)
class RecurrentWeights:
    """The weights of a recurrence, apart from the projections around it."""

    # [channel, tap] from a model, and flattened [tap, channel] once a rank has cut out its channels.
    convolution: Floats
    bias: Floats | None = None
    # By head. A state decays by exp(-exp(log_rate) * step), where step = softplus(input + step_bias).
    log_rates: Floats | None = None
    step_biases: Floats | None = None
    # Mamba2 adds each value, times its head's skip, to the result.
    skips: Floats | None = None
    min_step: float = 0.0
    max_step: float = float("inf")


def _round_up(count: int) -> int:
    return -(-count // SLAB_COLUMNS) * SLAB_COLUMNS


class RecurrentShard:
    """One rank's heads of a recurrent layer. Ranks whose heads share a key head each compute that one."""

    def __init__(self, spec: RecurrentSpec, shard: Shard) -> None:
        self.spec, self.heads = spec, even_part(range(spec.heads), shard.rank, shard.ranks)
        first_key, self.first_head = divmod(self.heads.start, spec.heads_per_key)
        end_key = -(-self.heads.stop // spec.heads_per_key)
        self.key_heads = range(first_key, end_key) if spec.key_heads and self.heads else range(0)
        keys, steps = spec.key_heads * spec.key_size, int(spec.rule != "convolution")
        parts = [
            (0, self.key_heads, spec.key_size),
            (keys, self.key_heads, spec.key_size),
            (2 * keys, self.heads, spec.value_size),
            (spec.channels, self.heads, steps),
            (spec.channels + steps * spec.heads, self.heads, int(spec.rule == "delta")),
        ]
        # This rank's columns of each part of the input.
        self.columns = [slice(at + own.start * size, at + own.stop * size) for at, own, size in parts]
        self.history_width = sum(part.stop - part.start for part in self.columns)
        self.history_floats = _round_up((spec.kernel_size - 1 + MAX_PENDING_TOKENS) * self.history_width)
        self.floats = self.history_floats + len(self.heads) * spec.key_size * _round_up(spec.value_size)

    def cut(self, weights: RecurrentWeights) -> RecurrentWeights:
        heads = [slice(self.heads.start, self.heads.stop)]

        def own(values: Floats | None, parts: list[slice]) -> Floats | None:
            return None if values is None else np.concatenate([values[part] for part in parts])

        return replace(
            weights,
            convolution=np.concatenate([weights.convolution[part] for part in self.columns[:3]]).T.ravel(),
            bias=own(weights.bias, self.columns[:3]),
            log_rates=own(weights.log_rates, heads),
            step_biases=own(weights.step_biases, heads),
            skips=own(weights.skips, heads),
        )


class StateAt(NamedTuple):
    """A state's number, and how many tokens of its sequence it has seen."""

    state: int
    position: int


def state_plan(
    start: int, end: int, source: StateAt, target: StateAt, snapshots: Sequence[StateAt]
) -> list[int]:
    """Return the first `PLAN_SIZE` entries of a sequence's state table, for the span from `start` to `end`.

    The step starts from `source`, which is zeros for `NO_STATE`, and first applies its pending tokens up to
    `start`. It writes `target`, which may be the same state, and leaves the rest of the span pending there.
    """
    unused = [StateAt(NO_STATE, 0)] * (MAX_SNAPSHOTS - len(snapshots))
    return [start, end, *(number for each in (source, target, *snapshots, *unused) for number in each)]
