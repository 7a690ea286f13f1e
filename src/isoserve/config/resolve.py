"""Turns flags, from the command line or from `LLM`, and the environment into one `Config`."""

import difflib
import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from isoserve.bounds import brief
from isoserve.config import Config, LoraModule, Quantization, ServerConfig, Speculation, TextConfig
from isoserve.config.flags import SUPPORTED, SYNTAX, VARIABLES, as_flag
from isoserve.config.layout import checked
from isoserve.config.vllm_flags import NO_EFFECT, REFUSED
from isoserve.errors import SetupError

logger = logging.getLogger("isoserve")

_MAX_INTEGER = 2**63 - 1
_PAIRS = re.compile(r"\w+=\d{1,9}(, ?\w+=\d{1,9})*")


def parse_size(text: str) -> int | None:
    """`4k` is 4000 and `4K` is 4096. Only the first kind takes decimals."""
    if match := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)([kmgt])", text):
        return int(Decimal(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1))
    if match := re.fullmatch(r"(\d{1,20})([KMGT])", text):
        return int(match[1]) << 10 * ("KMGT".index(match[2]) + 1)
    return None


def parse_json(name: str, value: Any) -> Any:
    if name == "limit_mm_per_prompt" and isinstance(value, str) and _PAIRS.fullmatch(value):
        # This is the flag's form in vLLM's earlier releases.
        return {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", value)}
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{as_flag(name)} must be JSON ({error}).") from error


def resolve(flags: Mapping[str, Any], unknown: Sequence[str] = ()) -> Config:
    """Check the flags, and build the config from them and from the environment.

    `flags` maps names with underscores to strings or to Python values, where None means the default.
    `unknown` lists flags that the command line couldn't place, so that one error names them with the rest.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    _check_support(given, unknown)
    values = {name: _read(name, value) for name, value in given.items() if name in SUPPORTED}
    if "model" not in values:
        raise SetupError("Name a model: a folder or a Hugging Face hub id.")
    _fold_shorthands(values)
    _read_environment(values)
    values["text"] = _build(TextConfig, values)
    values["server"] = _build(ServerConfig, values)
    config: Config = _build(Config, values)

    if config.max_model_len == 0:
        raise SetupError("--max-model-len must be at least 1, or auto.")
    if config.max_num_batched_tokens < config.max_num_seqs:
        if {"max_num_batched_tokens", "max_num_seqs"} <= values.keys():
            raise SetupError("--max-num-batched-tokens must be at least --max-num-seqs; change one of them.")
        # Whichever was left out follows the one that was given.
        size = config.max_num_seqs if "max_num_seqs" in values else config.max_num_batched_tokens
        config = msgspec.structs.replace(config, max_num_seqs=size, max_num_batched_tokens=size)
    names = [module.name for module in config.server.lora_modules]
    if names and not config.enable_lora:
        raise SetupError("--lora-modules needs --enable-lora; add it.")
    if len(set(names)) < len(names):
        raise SetupError("--lora-modules gives two adapters one name; rename one.")
    if "disk_cache_bytes" in values and not config.disk_cache_dir:
        raise SetupError("--disk-cache-bytes needs --disk-cache-dir; name a folder.")
    if config.disk_cache_dir and not config.enable_prefix_caching:
        raise SetupError("--disk-cache-dir can't go with --no-enable-prefix-caching; remove one.")
    if "" in config.server.api_key:
        raise SetupError("--api-key must not be empty; give a key or leave the flag out.")
    checked(config)
    return config


def _check_support(given: Mapping[str, Any], unknown: Sequence[str]) -> None:
    """Name all the refused flags in one error, or else all the flags without effect in one warning."""
    refused = [_unknown(flag) for flag in unknown]
    without_effect = []
    for name, value in given.items():
        if name in NO_EFFECT or (name.startswith("mm_") and name not in SUPPORTED):
            without_effect.append(as_flag(name))
        elif name in REFUSED:
            if not _is_harmless(name, given):
                refused.append(f"{as_flag(name)} ({REFUSED[name].reason})")
        elif name not in SUPPORTED:
            refused.append(_unknown(as_flag(name)))
        elif name == "quantization" and _read(name, value) not in (None, *get_args(Quantization)):
            refused.append(f"--quantization {brief(value)} (there are {', '.join(get_args(Quantization))})")
        elif name == "kv_cache_dtype" and re.fullmatch("fp8_.*", str(_read(name, value))):
            refused.append(f"--kv-cache-dtype {brief(value)} (fp8 is e4m3)")
    if refused:
        raise SetupError(f"Remove what isoserve doesn't support: {', '.join(refused)}.")
    if without_effect:
        hint = " To limit the requests in a step, use --max-num-seqs."
        logger.warning(
            "No effect in isoserve: %s.%s",
            ", ".join(without_effect),
            hint if "max_seq_len_to_capture" in given else "",
        )


def _unknown(flag: str) -> str:
    """Describe an unknown flag, with the known one that is nearest in spelling."""
    negations = [f"no_{name}" for name, syntax in SYNTAX.items() if syntax == "switch"]
    nearest = difflib.get_close_matches(flag[:100], map(as_flag, [*SYNTAX, *negations]), 1, 0.8)
    return f"{brief(flag)} (unknown; did you mean {nearest[0]}?)" if nearest else f"{brief(flag)} (unknown)"


def _is_harmless(name: str, given: Mapping[str, Any]) -> bool:
    """Whether a refused flag's value asks for what happens anyway."""
    text = str(given[name])
    if name == "data_parallel_size_local":
        return text == str(given.get("data_parallel_size", 1))
    return given[name] is False or text in ("", "[]", "{}", *REFUSED[name].harmless)


def _read(name: str, value: Any) -> Any:
    """Turn a flag's value, as it was written, into one that `msgspec.convert` can take to its type."""
    syntax, flag = SUPPORTED[name].syntax, SUPPORTED[name].flag
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if flag.case and isinstance(value, str):
        value = flag.case(value)
    if flag.synonyms:
        # This also takes `torch.float16` and the like.
        text = str(value).removeprefix("torch.")
        value = flag.synonyms.get(text, text)
    if name == "hf_token" and isinstance(value, bool):
        return None
    if name == "limit_mm_per_prompt":
        return _media_limits(value)
    if syntax == "json":
        return parse_json(name, value)
    if syntax in ("values", "repeated"):
        return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]
    if syntax == "size" and isinstance(value, str):
        return parse_size(value) or value
    return value


def _media_limits(value: Any) -> Any:
    """A limit is a number, or an object with a `count`."""
    if not isinstance(limits := parse_json("limit_mm_per_prompt", value), dict):
        return limits
    if unknown := sorted(limits.keys() - {"image", "video", "audio"}):
        logger.warning(
            "These keys of --limit-mm-per-prompt have no effect: %r. Images are under image.", unknown
        )
    return {kind: each.get("count", 999) if isinstance(each, dict) else each for kind, each in limits.items()}


def _fold_shorthands(values: dict[str, Any]) -> None:
    """Rewrite the flags that are another way to give a setting, or a part of one."""

    def typed(name: str, default: Any = None) -> Any:
        return _convert(as_flag(name), values.get(name, default), SUPPORTED[name].type)

    rope = {name: typed(name) for name in ("rope_scaling", "rope_theta") if name in values}
    values["hf_overrides"] = typed("hf_overrides", {}) | rope

    if (task := typed("task")) in ("embed", "classify"):
        values.setdefault("convert", task)
    elif task:
        values.setdefault("runner", task)

    if values.get("load_format") == "bitsandbytes":
        if values.get("quantization") not in (None, "bitsandbytes"):
            raise SetupError("--load-format bitsandbytes can't go with another --quantization; remove one.")
        values |= {"load_format": "auto", "quantization": "bitsandbytes"}
    values["lora_modules"] = [_lora_module(text) for text in values.get("lora_modules", ()) if text]

    structured = dict(typed("structured_outputs_config", {}))
    if parser := structured.pop("reasoning_parser", None):
        values["reasoning_parser"] = values.get("reasoning_parser") or parser
    values["structured_outputs_config"] = structured

    keys = dict(typed("speculative_config", {}))
    for name, key in (
        ("spec_method", "method"),
        ("spec_model", "model"),
        ("spec_tokens", "num_speculative_tokens"),
    ):
        if name in values:
            keys[key] = values[name]
    if keys := {key: value for key, value in keys.items() if value is not None}:
        values["speculation"] = _speculation(keys)


def _lora_module(text: str) -> LoraModule:
    name, equals, path = text.partition("=")
    if equals and not text.lstrip().startswith("{"):
        return LoraModule(name, path)
    try:
        return msgspec.json.decode(text, type=LoraModule)
    except ValueError as error:
        raise SetupError(
            f"--lora-modules takes NAME=PATH, or JSON with name and path, not {brief(text)} ({error})."
        ) from error


def _speculation(keys: dict[str, Any]) -> Speculation:
    if keys.get("model") in ("ngram", "[ngram]"):
        keys["method"] = "ngram"
    method = keys.setdefault("method", "draft_model" if "model" in keys else "ngram")
    if method not in ("none", "ngram", "draft_model"):
        logger.warning(
            "Speculation by %s isn't built, so ngram is used. Replies are the same.", brief(method)
        )
        keys["method"] = "ngram"
    if keys["method"] != "draft_model":
        keys.pop("model", None)
    elif "model" not in keys:
        raise SetupError("Speculation with a draft model needs one; name it with --spec-model.")
    if without_effect := keys.keys() - set(Speculation.__struct_fields__):
        logger.warning(
            "No effect in --speculative-config: %s.", ", ".join(map(brief, sorted(without_effect)))
        )
    if lookups := [keys[key] for key in ("prompt_lookup_min", "prompt_lookup_max") if key in keys]:
        keys["prompt_lookup_min"], keys["prompt_lookup_max"] = lookups[0], lookups[-1]
    speculation: Speculation = _build(Speculation, keys, "--speculative-config.{}".format)
    if (speculation.prompt_lookup_min or 0) > (speculation.prompt_lookup_max or 0):
        raise SetupError("--speculative-config needs a prompt_lookup_min of at most prompt_lookup_max.")
    return speculation


def _read_environment(values: dict[str, Any]) -> None:
    def number(variable: str) -> int | None:
        if text := os.environ.get(variable, "").strip():
            if not re.fullmatch("[0-9]{1,9}", text):
                raise SetupError(f"{variable} must be a whole number, not {brief(text)}.")
            return int(text)
        return None

    if key := os.environ.get("VLLM_API_KEY"):
        values.setdefault("api_key", [key])
    if gibibytes := number("VLLM_CPU_KVCACHE_SPACE"):
        values["kv_cache_memory_bytes"] = gibibytes << 30
    for name, (variable, kind) in VARIABLES.items():
        if kind is bool:
            values[name] = os.environ.get(variable, "").strip().lower() in ("1", "true")
        elif value := number(variable):
            values[name] = value

    binding = os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "").replace(" ", "")
    values["pins_threads"] = binding != "nobind"
    if binding not in ("", "auto", "all", "nobind"):
        lists = [_cores(text) for text in binding.rstrip("|").split("|")]
        if not all(lists):
            raise SetupError(
                "VLLM_CPU_OMP_THREADS_BIND must be auto, a list like 0-3,8, or one for each rank like "
                f"0-3|4-7, not {brief(binding)}."
            )
        values["cores"] = lists[0]
        values["rank_cores"] = lists if lists[1:] else []


def _cores(text: str) -> list[int]:
    """Read a list such as `0-3,8`. Return an empty list if the text has another form."""
    matches = [re.fullmatch("([0-9]{1,4})(?:-([0-9]{1,4}))?", part) for part in text.split(",")]
    ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0) for match in matches]
    return sorted({core for cores in ranges for core in cores}) if all(ranges) else []


def _build(struct: Any, values: Mapping[str, Any], label: Callable[[str], str] = as_flag) -> Any:
    """Make the struct from those values that are its fields, checking each one's type and range."""
    fields = {}
    for name, kind in get_type_hints(struct).items():
        if values.get(name) is None:
            continue
        value = fields[name] = _convert(label(name), values[name], kind)
        if type(value) in (int, float):
            flag = SUPPORTED[name].flag if name in SUPPORTED else None
            _check_range(label(name), value, flag.minimum if flag else 1, flag.maximum if flag else None)
    return struct(**fields)


def _check_range(label: str, value: float, minimum: float, maximum: float | None) -> None:
    highest = maximum or _MAX_INTEGER
    if not minimum <= value <= highest:
        allowed = f"from {minimum} to {highest}" if maximum or value > highest else f"at least {minimum}"
        raise SetupError(f"{label} must be {allowed}, not {brief(value)}.")


def _convert(label: str, value: Any, kind: Any) -> Any:
    try:
        return value if isinstance(value, msgspec.Struct) else msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        if get_args(kind)[1:] == (type(None),):
            kind = get_args(kind)[0]
        if get_origin(kind) is Literal:
            expected = "one of " + ", ".join(map(str, get_args(kind)))
        else:
            plain = get_origin(kind) if get_origin(kind) in (dict, tuple) else (get_args(kind) or [kind])[0]
            words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
            expected = {**words, dict: "a JSON object", tuple: "a JSON list of strings"}.get(plain, "valid")
        raise SetupError(f"{label} must be {expected}, not {brief(value)}.") from error
