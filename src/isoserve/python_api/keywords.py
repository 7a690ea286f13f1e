"""Resolves the keywords of `LLM` and `AsyncLLM` into a config."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from isoserve.config import Config, ServerConfig
from isoserve.config.resolve import resolve
from isoserve.errors import RequestError, SetupError


@dataclass
class ModelConfig:
    """What evaluation harnesses read from `llm.llm_engine.model_config`."""

    model: str
    tokenizer: str
    max_model_len: int

    @classmethod
    def of(cls, config: Config, max_model_len: int) -> "ModelConfig":
        return cls(config.model, config.text.tokenizer or config.model, max_model_len)


@contextmanager
def naming_keywords() -> Iterator[None]:
    """Make an error that names the flag `--max-model-len` name the keyword `max_model_len`."""
    try:
        yield
    except (SetupError, RequestError) as error:
        error.args = (
            re.sub(r"(?<![\w/-])--([a-z][a-z-]*)", lambda flag: flag[1].replace("-", "_"), str(error)),
        )
        raise


@naming_keywords()
def offline_config(model: str | os.PathLike[str], flags: Mapping[str, Any]) -> Config:
    """Resolve the keywords of `LLM`, some of whose defaults differ from the server's."""
    # Scripts pass these to vLLM's classes, and ours log neither statistics nor requests.
    unused = ("disable_log_stats", "enable_log_requests")
    given = {name: value for name, value in flags.items() if value is not None and name not in unused}
    if given.get("distributed_executor_backend") == "external_launcher":
        # A trainer starts one `LLM` in each of its processes. With one rank each, they needn't meet.
        if given.get("tensor_parallel_size", 1) != 1:
            raise SetupError("external_launcher needs tensor_parallel_size=1; for more ranks, use mp.")
        del given["distributed_executor_backend"]
    # The watchdog's timeout is also the time that a GPU gets for a step.
    server_only = set(ServerConfig.__struct_fields__) - {"served_model_name", "watchdog_timeout"}
    if misplaced := sorted(given.keys() & server_only):
        raise SetupError(f"Only the server takes {', '.join(misplaced)}; remove them from the keywords.")
    if not given.keys() & {"max_num_seqs", "max_num_batched_tokens"}:
        given |= {"max_num_seqs": 256, "max_num_batched_tokens": 4096}
    return resolve({"seed": 0, **given, "model": model})
