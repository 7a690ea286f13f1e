"""Loads a tokenizer exactly as transformers would, without waiting for transformers each time.

transformers doesn't always use `tokenizer.json` as written, so only it can say what the ids
are. It also takes seconds to import, and loads PyTorch if it can. So a short-lived process
asks it once, and the answer is kept under a digest of everything that it depends on.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from isoserve import __version__
from isoserve.config import Config
from isoserve.errors import SetupError
from isoserve.text.tokenizer import Tokenizer
from isoserve.weights.locate import locate, read_json

FILES = (
    "config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*",
)


def load_tokenizer(config: Config, model_folder: Path) -> Tokenizer:
    name, revision = _source(config)
    trust = config.text.trust_remote_code
    patterns = [*FILES, "*.py", "*.model"] if trust else FILES
    located = (name, revision) == (config.model, config.revision) and not trust
    folder = model_folder if located else locate(name, patterns, revision, config)

    files = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    if all(file.name == "config.json" for file in files):
        raise SetupError(
            f"{name!r} has no tokenizer files; check the path, or pass --tokenizer or --skip-tokenizer-init."
        )
    digest = hashlib.sha256(repr((__version__, importlib.metadata.version("transformers"), trust)).encode())
    try:
        for file in files:
            digest.update(os.fsencode(file.name) + b"\0" + hashlib.sha256(file.read_bytes()).digest())
    except OSError as error:
        raise SetupError(f"Can't read the tokenizer's files ({error}); check their permissions.") from error
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    kept = Path(cache, "isoserve", "tokenizers", digest.hexdigest())
    # An entry that is missing, cut short or from another release of `tokenizers` is made again.
    with contextlib.suppress(Exception):
        return _parse(kept.read_bytes())

    command = [sys.executable, "-P", "-m", __name__, str(folder), "trust" if trust else ""]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".: ")
        raise SetupError(
            f"Can't load a tokenizer from {name!r} ({reason}); repair its files or pass --tokenizer."
        )
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=kept.parent, delete=False) as draft:
            draft.write(child.stdout)
        os.replace(draft.name, kept)
    return _parse(child.stdout)


def load_hf_tokenizer(config: Config) -> Any:
    """The same tokenizer, as a transformers object in this process."""
    name, revision = _source(config)
    return _from_pretrained(
        name,
        revision=revision,
        cache_dir=config.download_dir,
        token=config.hf_token,
        trust_remote_code=config.text.trust_remote_code,
    )


def _source(config: Config) -> tuple[str, str | None]:
    name = config.text.tokenizer or config.model
    return name, config.text.tokenizer_revision or (config.revision if name == config.model else None)


def _from_pretrained(name: str, **options: Any) -> Any:
    # Without this, the import warns that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    return importlib.import_module("transformers").AutoTokenizer.from_pretrained(name, **options)


def _parse(data: bytes) -> Tokenizer:
    settings, _, backend = data.partition(b"\n")
    return Tokenizer(tokenizers.Tokenizer.from_buffer(backend), json.loads(settings))


def _describe(folder: Path, trust_remote_code: bool) -> str:
    """The tokenizer's settings on one line, then its definition."""
    reference = _from_pretrained(str(folder), trust_remote_code=trust_remote_code)
    backend = getattr(reference, "backend_tokenizer", None)
    # Given no files, transformers makes up a tokenizer that has only special tokens.
    if backend is None or backend.get_vocab_size() <= len(reference.all_special_ids):
        raise SetupError("it has no tokenizer.json")
    if (folder / "tokenizer.json").is_file():
        written = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        # Some byte-level checkpoints name a SentencePiece class, which would garble their text.
        byte_level = tokenizers.decoders.ByteLevel
        if isinstance(written.decoder, byte_level) and not isinstance(backend.decoder, byte_level):
            backend = written
    settings: dict[str, Any] = {"tokenizer_class": type(reference).__name__}
    for name in ("tokenizer_config.json", "chat_template.json"):
        if (folder / name).is_file():
            settings |= read_json(folder / name)
    settings |= reference.special_tokens_map
    settings["chat_template"] = reference.chat_template or settings.get("chat_template")
    return json.dumps(settings) + "\n" + str(backend.to_str())


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            description = _describe(Path(sys.argv[1]), bool(sys.argv[2]))
    except Exception as error:
        sys.exit(" ".join(str(error).split())[:300] or type(error).__name__)
    sys.stdout.buffer.write(description.encode())
