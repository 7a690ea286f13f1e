"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from isoserve.config import Config
from isoserve.errors import SetupError, reading_model


@reading_model()
def locate(
    name: str, patterns: Sequence[str], revision: str | None, config: Config, *, progress: bool = False
) -> Path:
    """The folder of `name`, after downloading the files that match `patterns` if it is a hub id."""
    if Path(name).is_dir():
        return Path(name)
    # Imported late: a local model shouldn't wait for it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if progress else disable_progress_bars():
            folder = snapshot_download(
                name,
                revision=revision,
                cache_dir=config.download_dir,
                token=config.hf_token,
                allow_patterns=list(patterns),
            )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        # A token that no header can hold is quoted, header and all.
        reason = reason.partition("Bearer ")[0]
        raise SetupError(
            f"{name!r} is not a folder and can't be fetched from the Hugging Face hub ({reason}); "
            "check the name, --revision and the network, and set HF_TOKEN if the model is gated."
        ) from error
    return Path(folder)


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a checkpoint's JSON files."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"Can't read {path} ({error}); repair it or download the model again.") from error
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold a JSON object; repair it or download the model again.")
    return value
