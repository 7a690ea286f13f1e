"""vLLM's rules for `sleep` and `wake_up`, which `LLM` and the engine client share."""

from collections.abc import Collection
from typing import Literal, get_args

from isoserve.bounds import brief, check_integer
from isoserve.errors import RequestError

PauseMode = Literal["abort", "wait", "keep"]
"""What a pause does with the requests that are running."""

_MEMORY_TAGS = ("weights", "kv_cache")
_TAGS = (*_MEMORY_TAGS, "scheduling")


def check_pause_mode(mode: object) -> None:
    if mode not in get_args(PauseMode):
        raise RequestError(f"mode must be abort, wait or keep, not {brief(mode)}.", "mode")


class SleepState:
    """Tracks whether an engine sleeps. After level 1 or 2, it does until both memory tags have been woken."""

    def __init__(self) -> None:
        self.asleep = False
        self._sleeping_tags: set[str] = set()

    def sleep(self, level: int) -> None:
        if check_integer("level", level, 0, 2):
            self._sleeping_tags = set(_MEMORY_TAGS)
        self.asleep = True

    def wake_up(self, tags: Collection[str] | None) -> None:
        """None stands for all the tags."""
        if (
            isinstance(tags, str)
            or not isinstance(tags, Collection | None)
            or any(tag not in _TAGS for tag in tags or ())
        ):
            raise RequestError(f"tags must be a list of some of {', '.join(_TAGS)}.", "tags")
        self._sleeping_tags.difference_update(_TAGS if tags is None else tags)
        self.asleep = bool(self._sleeping_tags)
