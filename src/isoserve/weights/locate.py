"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from isoserve.config import Config
from isoserve.errors import SetupError, reading_model

# For each file, the files in which a repository may repeat it, for older tools or in Mistral's layout.
_OTHER_FORMS = {
    "tokenizer.json": ("merges.txt", "vocab.*", "tokenizer.model"),
    "tekken.json": ("tokenizer.model*",),
    "config.json": ("params.json", "consolidated*"),
}


@reading_model()
def locate(
    name: str, patterns: Sequence[str], revision: str | None, config: Config, *, missing: bool = False
) -> Path:
    """Return the folder of `name`, after downloading the files that match `patterns` if it is a hub id.

    `missing` says that the caller has found the folder without these files. A progress bar is then shown.
    """
    if name in config.folders:
        known = Path(os.fsdecode(config.folders[name]))
        is_snapshot = known.parent.name == "snapshots"
        # On another node of a cluster, the hub's cache may have the same folder with only some of its files.
        if known.is_dir() and not (is_snapshot and missing):
            return known
        # Such a node downloads the same commit. A snapshot's folder is named for its commit.
        revision = known.name if is_snapshot else revision
    if Path(name).is_dir():
        return Path(name)
    if not os.path.exists(name) and (
        name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.lower().endswith(".gguf")
    ):
        raise SetupError(f"The path {name!r} doesn't exist; check it.")
    # This import is slow, and a local model doesn't need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    snapshot = partial(
        snapshot_download,
        name,
        revision=revision,
        cache_dir=config.download_dir,
        token=config.hf_token,
        allow_patterns=list(patterns),
    )
    try:
        with nullcontext() if missing else disable_progress_bars():
            try:
                folder = snapshot()
            except IncompleteSnapshotError as error:
                # The hub is out of reach, and whoever filled the cache may have left out redundant files.
                folder = snapshot(
                    local_files_only=True, ignore_patterns=_redundant(Path(error.snapshot_path))
                )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        # The error for a malformed token quotes the token, which must not reach a log.
        reason = reason.partition("Bearer ")[0]
        raise SetupError(
            f"{name!r} is not a folder and can't be fetched from the Hugging Face hub ({reason}); "
            "check the name, --revision and the network, and set HF_TOKEN if the model is gated."
        ) from error
    return Path(folder)


def _redundant(folder: Path) -> list[str]:
    """Return the patterns of the files that only repeat, in another form, what the folder already has."""
    return [
        pattern for file, others in _OTHER_FORMS.items() if (folder / file).exists() for pattern in others
    ]


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in one of a checkpoint's JSON files."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"Can't read {path} ({error}); repair it or download the model again.") from error
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold a JSON object; repair it or download the model again.")
    return value


class ModelFiles:
    """A model's folder, for the checkpoint readers. A model on the hub is downloaded piece by piece."""

    def __init__(self, name: str, revision: str | None, config: Config, patterns: Sequence[str]) -> None:
        """Find the model, and download the files that match `patterns`."""
        self._name, self._revision, self._config = name, revision, config
        self.folder = locate(name, patterns, revision, config)

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def download(self, patterns: Sequence[str]) -> Path:
        """Download more files, with a progress bar, and return the folder that holds them."""
        return locate(self._name, patterns, self._revision, self._config, missing=True)

    def read_config(self, file: str) -> dict[str, Any]:
        """Return the object in the JSON file that describes the model."""
        if not self.has(file):
            raise SetupError(
                f"{self._name!r} has no {file}; name a model in the Hugging Face layout or Mistral's, "
                "or for GGUF add the type, as in NAME:Q4_K_M."
            )
        return read_json(self.folder / file)
