"""Loads a tokenizer exactly as transformers would, without importing transformers at every start.

transformers doesn't always use `tokenizer.json` as written, so only it can say what the ids are. It also
takes seconds to import, and loads PyTorch if it can. So a short-lived process loads the tokenizer once, and
the result is cached under a digest of everything that it depends on.
"""

import contextlib
import fnmatch
import hashlib
import importlib.metadata
import importlib.resources
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import tokenizers

from isoserve import __version__
from isoserve.config import Config
from isoserve.errors import SetupError
from isoserve.ipc.channel import Channel, ChannelClosedError
from isoserve.ipc.child import ChildProcess, run_as_child
from isoserve.processing.model_data import ModelData
from isoserve.processing.templates.chat import ChatFormat, ChatTemplate
from isoserve.processing.tokenizer import tiktoken
from isoserve.processing.tokenizer.base import BaseTokenizer, Tokenizer
from isoserve.processing.tokenizer.cache import read_entry, write_entry
from isoserve.weights.locate import locate, read_json

if TYPE_CHECKING:
    from isoserve.weights.readers.gguf.header import Header

FILES = (
    "config.json",
    "params.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    tiktoken.FILE,
    "chat_template.*",
    "additional_chat_templates/*",
)


def load_text(config: Config, model: ModelData) -> tuple[BaseTokenizer, ChatFormat]:
    """Load the configured tokenizer and its chat format."""
    name, revision = _source(config)
    source = (
        model
        if (name, revision) == (config.model, config.revision)
        else ModelData(name, revision, config, FILES)
    )
    if source.gguf:
        return _with_template(_load_gguf(source.gguf), config, model)
    folder = source.folder
    if file := _mistral_file(config, folder):
        return _load_mistral(file, config)
    return _with_template(_load_tokenizer(config, folder), config, model)


def _with_template(tokenizer: Tokenizer, config: Config, model: ModelData) -> tuple[Tokenizer, ChatFormat]:
    mode, has_template = config.text.tokenizer_mode, tokenizer.settings.get("chat_template")
    if mode == "deepseek_v32" or (mode == "auto" and not has_template and model.model_type == "deepseek_v32"):
        template = importlib.resources.files("isoserve.processing.templates") / "deepseek_v32.jinja"
        tokenizer.settings["chat_template"] = template.read_text(encoding="utf-8")
    return tokenizer, ChatTemplate(tokenizer, config.text)


def _load_gguf(header: "Header") -> Tokenizer:
    from isoserve.processing.tokenizer.gguf import describe

    own = {key: value for key, value in header.metadata.items() if key.startswith("tokenizer.")}
    digest = hashlib.sha256(msgspec.msgpack.encode(("gguf", __version__, own))).hexdigest()
    return _cached(digest, lambda: describe(header).encode())


def _cached(digest: str, describe: Callable[[], bytes]) -> Tokenizer:
    if cached := read_entry(digest):
        # An entry that this release of `tokenizers` can't read is made again.
        with contextlib.suppress(Exception):
            return _parse(cached)
    write_entry(digest, description := describe())
    return _parse(description)


def _load_tokenizer(config: Config, folder: Path) -> Tokenizer:
    name, revision = _source(config)
    trust = _runs_code(config, folder)
    patterns = [*FILES, "*.py", "*.model"] if trust else FILES
    if trust:
        folder = locate(name, patterns, revision, config)

    files = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    if all(file.name in ("config.json", "params.json") for file in files):
        raise SetupError(
            f"{name!r} has no tokenizer files; check the path, or pass --tokenizer or --skip-tokenizer-init."
        )
    digest = hashlib.sha256(repr((__version__, importlib.metadata.version("transformers"), trust)).encode())
    try:
        for file in files:
            digest.update(os.fsencode(file.name) + b"\0" + hashlib.sha256(file.read_bytes()).digest())
    except OSError as error:
        raise SetupError(f"Can't read the tokenizer's files ({error}); check their permissions.") from error

    def describe() -> bytes:
        description, problem = _describe_in_child(folder, trust)
        if problem:
            raise SetupError(
                f"Can't load a tokenizer from {name!r} ({problem}); repair its files or pass --tokenizer."
            )
        return description

    return _cached(digest.hexdigest(), describe)


def load_hf_tokenizer(config: Config) -> Any:
    """Load the same tokenizer as a transformers object, for `LLM.get_tokenizer`."""
    name, revision = _source(config)
    source = ModelData(name, revision, config, FILES)
    if source.gguf:
        tokenizer = _load_gguf(source.gguf)
        return _transformers().PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend, **tokenizer.settings
        )
    if file := _mistral_file(config, folder := source.folder):
        return _transformers().MistralCommonBackend(file)
    if tiktoken.is_kimi(folder):
        return tiktoken.load_kimi(folder)
    return _from_pretrained(
        name,
        revision=revision,
        cache_dir=config.download_dir,
        token=config.hf_token,
        trust_remote_code=_runs_code(config, folder),
    )


def _source(config: Config) -> tuple[str, str | None]:
    """Return the tokenizer's repository or folder, and its revision."""
    name = config.text.tokenizer or config.model
    return name, config.text.tokenizer_revision or (config.revision if name == config.model else None)


def _runs_code(config: Config, folder: Path) -> bool:
    """Whether to trust remote code. Only a tokenizer's code may run, never a model's or a config's."""
    file = folder / "tokenizer_config.json"
    return config.text.trust_remote_code and file.is_file() and "auto_map" in read_json(file)


def _mistral_file(config: Config, folder: Path) -> Path | None:
    """Return the file to load with mistral-common, or None to use transformers."""
    mode = config.text.tokenizer_mode
    # The newest version comes first.
    versions = sorted(folder.glob("tokenizer.model.v*"), reverse=True)
    files = [*folder.glob("tekken.json"), *versions]
    if mode == "mistral":
        if files := files or list(folder.glob("tokenizer.model")):
            return files[0]
        raise SetupError(
            f"{_source(config)[0]!r} has no tekken.json or tokenizer.model.v*; "
            "remove --tokenizer-mode mistral."
        )
    if (
        mode == "auto"
        and files
        and (not (folder / "tokenizer.json").exists() or _has_mistral_weights(config, folder))
    ):
        return files[0]
    return None


def _has_mistral_weights(config: Config, folder: Path) -> bool:
    """Whether the repository has weights in Mistral's format, which is how vLLM chooses the tokenizer.

    tekken.json alone is not enough, because a fine-tune may keep it beside a chat template of its own.
    """
    name, revision = _source(config)
    names = os.listdir(folder)
    if not os.path.isdir(name):
        from huggingface_hub import list_repo_files

        try:
            names = list_repo_files(name, revision=revision, token=config.hf_token)
        except Exception:
            # Offline, the weights may not be among the cached files, but their config is.
            return "params.json" in names
    return bool(fnmatch.filter(names, "consolidated*.safetensors"))


def _load_mistral(file: Path, config: Config) -> tuple[BaseTokenizer, ChatFormat]:
    try:
        # mistral-common is optional and slow to import, so only the models that need it import it.
        from isoserve.processing.tokenizer.mistral import MistralChat, MistralTokenizer

        tokenizer = MistralTokenizer(file)
    except ImportError as error:
        raise SetupError(
            f"{file.name} needs mistral-common; run pip install 'isoserve[mistral]', "
            "or pass --tokenizer-mode hf if the model also has a tokenizer.json."
        ) from error
    except Exception as error:
        raise SetupError(f"Can't load {file} ({error!r:.300}); repair it or pass --tokenizer.") from error
    return tokenizer, MistralChat(tokenizer, config.text)


def _transformers() -> Any:
    # Without this, the import warns that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    return importlib.import_module("transformers")


def _from_pretrained(name: str, **options: Any) -> Any:
    # Left to itself, transformers picks another tokenizer when mistral-common happens to be installed.
    return _transformers().AutoTokenizer.from_pretrained(name, mistral_format=False, **options)


def _parse(data: bytes) -> Tokenizer:
    settings, _, backend = data.partition(b"\n")
    return Tokenizer(tokenizers.Tokenizer.from_buffer(backend), json.loads(settings))


def _describe(folder: Path, trust_remote_code: bool) -> str:
    """Serialize the tokenizer for the cache: its settings on the first line, then its definition."""
    if tiktoken.is_kimi(folder):
        reference = tiktoken.load_kimi(folder)
    else:
        reference = _from_pretrained(str(folder), trust_remote_code=trust_remote_code)
    backend = getattr(reference, "backend_tokenizer", None)
    # Given no files, transformers makes up a tokenizer that has only special tokens.
    if backend is None or backend.get_vocab_size() <= len(reference.all_special_ids):
        raise SetupError("it has no tokenizer.json")
    if (folder / "tokenizer.json").is_file():
        as_written = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        # Some byte-level checkpoints name a SentencePiece class, which would garble their text.
        byte_level = tokenizers.decoders.ByteLevel
        if isinstance(as_written.decoder, byte_level) and not isinstance(backend.decoder, byte_level):
            backend = as_written
    settings: dict[str, Any] = {"tokenizer_class": type(reference).__name__}
    for name in ("tokenizer_config.json", "chat_template.json"):
        if (folder / name).is_file():
            settings |= read_json(folder / name)
    settings |= reference.special_tokens_map
    settings["chat_template"] = reference.chat_template or settings.get("chat_template")
    return json.dumps(settings) + "\n" + str(backend.to_str())


def _describe_in_child(folder: Path, trust_remote_code: bool) -> tuple[bytes, str]:
    """Return what `_describe` gives in a child process, or else the problem."""
    with contextlib.closing(ChildProcess(__name__, quiet=True)) as child:
        try:
            child.channel.send(msgspec.msgpack.encode((os.fsencode(folder), trust_remote_code)))
            return msgspec.msgpack.decode(child.channel.receive(), type=tuple[bytes, str])
        except ChannelClosedError:
            return b"", f"transformers exited with status {child.kill()}"


def _main(channel: Channel) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    folder, trust_remote_code = msgspec.msgpack.decode(channel.receive())
    try:
        answer = _describe(Path(os.fsdecode(folder)), trust_remote_code).encode(), ""
    except Exception as error:
        problem = " ".join(str(error).split())[:300].rstrip(".: ") or type(error).__name__
        answer = b"", problem.encode(errors="backslashreplace").decode()
    channel.send(msgspec.msgpack.encode(answer))


if __name__ == "__main__":
    run_as_child(_main)
