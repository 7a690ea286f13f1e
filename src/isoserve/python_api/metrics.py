"""The server's metrics about an engine, as the objects that `LLM.get_metrics` returns."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry

from isoserve.client.job import Choice
from isoserve.config import Config, served_names
from isoserve.engine_metrics import EngineMetrics, Families
from isoserve.request import EngineInfo, Stats, Step


@dataclass
class Metric:
    """One series. Its name is the one on `/metrics`, without a counter's `_total`."""

    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    # By upper limit, of which the last is `+Inf`: the number of observations up to it.
    buckets: dict[str, int]


class OfflineMetrics:
    """Does for `LLM` the bookkeeping that the engine client does for the server."""

    def __init__(self, config: Config, info: EngineInfo) -> None:
        self._registry = CollectorRegistry()
        labels = {"model_name": served_names(config)[0], "engine": "0"}
        self._logger = EngineMetrics(config, Families(self._registry), labels)
        self._logger.engine_started(info)

    def apply_step(self, step: Step, choices: Mapping[int, Choice]) -> None:
        """Add each of a step's outputs to its choice, which `choices` has by request id, and count it."""
        now, tokens = time.monotonic(), 0
        for output in step.outputs:
            choice = choices[output.id]
            tokens += choice.add(output, now, self._logger.record_output)
            if reason := choice.reply.finish_reason:
                self._logger.record_finished(choice, reason)
                choice.job.unfinished -= 1
        self._logger.record_step(step.stats, tokens)

    def record_idle(self, stats: Stats) -> None:
        self._logger.record_step(stats, 0)

    def read(self) -> list[Metric]:
        return list(_read(self._registry))


def _read(registry: CollectorRegistry) -> Iterator[Metric]:
    for family in registry.collect():
        buckets: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for sample in family.samples:
            labels = {name: value for name, value in sample.labels.items() if name != "le"}
            match sample.name.removeprefix(family.name):
                case "":
                    yield Gauge(family.name, labels, sample.value)
                case "_total":
                    yield Counter(family.name, labels, int(sample.value))
                case "_bucket":
                    buckets[str(labels)][sample.labels["le"]] = int(sample.value)
                case "_sum":
                    own = buckets[str(labels)]
                    yield Histogram(family.name, labels, own["+Inf"], sample.value, own)
