"""Where the command's log lines go. `LLM` leaves logging to its caller."""

import logging
import os

from isoserve.errors import SetupError


def start_logging() -> None:
    level = os.environ.get("VLLM_LOGGING_LEVEL", "").upper() or "INFO"
    if level not in logging.getLevelNamesMapping():
        raise SetupError(f"VLLM_LOGGING_LEVEL must be DEBUG, INFO, WARNING or ERROR, not {level!r}.")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("isoserve").setLevel(level)
