"""Renders a conversation with the model's chat template, as transformers does."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from isoserve.config import TextConfig
from isoserve.errors import RequestError, SetupError
from isoserve.sampling_params import brief
from isoserve.text.tokenizer import Tokenizer

MAX_MESSAGES = 10_000

# Marks a place in the rendered text. No template writes it, and no filter but `upper` alters it.
_MARK = "isoserve-7f3a9c-mark"
_MEDIA = re.compile("(?:input_)?(image|audio|video)(?:s|_url|_embeds|_pil)?")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it does nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, and models were trained on neither.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Compiled(NamedTuple):
    template: jinja2.Template
    needs_parts: bool
    knows_developer: bool
    needs_argument_text: bool


@lru_cache(maxsize=16)
def _compile(source: str) -> _Compiled:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    template = environment.from_string(source.removeprefix("\ufeff"))

    def shows(content: Any, *later: Any) -> bool:
        try:
            messages = [{"role": "user", "content": content}, *later]
            return _MARK in template.render(messages=messages, bos_token="", eos_token="")
        except Exception:
            return False

    def shows_call(arguments: Any) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return shows("a", {"role": "assistant", "content": "", "tool_calls": [call]})

    return _Compiled(
        template,
        needs_parts=not shows(_MARK) and shows([{"type": "text", "text": _MARK}]),
        knows_developer="'developer'" in source or '"developer"' in source,
        # DeepSeek's templates add a call's arguments to a string.
        needs_argument_text=not shows_call({"a": _MARK}) and shows_call(json.dumps({"a": _MARK})),
    )


class ChatFormat(ABC):
    """Turns a conversation into a prompt: text, or the tokens themselves."""

    source: str | dict[str, str] | None = None
    """The template, if there is one. A checkpoint may have several, by name."""

    def __init__(self, config: TextConfig) -> None:
        self._config = config

    def render(
        self,
        messages: Sequence[Any],
        *,
        source: str | None = None,
        content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str | list[int]:
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise RequestError(f"messages must hold 1 to {MAX_MESSAGES} messages.", "messages")
        variables = {**self._config.default_chat_template_kwargs, **(variables or {})}
        for name in ("messages", "chat_template", "tokenize", "continue_final_message"):
            if name in variables:
                raise RequestError(f"chat_template_kwargs can't set {name}.", "chat_template_kwargs")
        for message in messages:
            _check_message(message)
        return self._render(
            messages, source, content_format, add_generation_prompt, continue_final_message, tools, variables
        )

    @abstractmethod
    def _render(
        self,
        messages: Sequence[Any],
        source: str | None,
        content_format: str,
        add_generation_prompt: bool,
        continue_final_message: bool,
        tools: Sequence[Any] | None,
        variables: Mapping[str, Any],
    ) -> str | list[int]: ...


class ChatTemplate(ChatFormat):
    def __init__(self, tokenizer: Tokenizer, config: TextConfig) -> None:
        super().__init__(config)
        self._named_tokens = tokenizer.named_tokens
        self.source = tokenizer.settings.get("chat_template")
        if config.chat_template is not None:
            self.source = _read_option(config.chat_template)
        self._sources = {"default": self.source} if isinstance(self.source, str) else self.source or {}

    def _render(
        self,
        messages: Sequence[Any],
        source: str | None,
        content_format: str,
        add_generation_prompt: bool,
        continue_final_message: bool,
        tools: Sequence[Any] | None,
        variables: Mapping[str, Any],
    ) -> str:
        source = source or (self._sources.get("tool_use") if tools else None) or self._sources.get("default")
        if source is None:
            raise RequestError("This model has no chat template; give one with --chat-template.", "messages")
        if content_format == "auto":
            content_format = self._config.chat_template_content_format

        try:
            compiled = _compile(self._sources.get(source, source))
            as_parts = content_format == "openai" or (content_format == "auto" and compiled.needs_parts)
            conversation = [_normalize(message, as_parts, compiled) for message in messages]
            if continue_final_message:
                _mark_end(conversation[-1])
            context = {"tools": tools, "documents": None, "add_generation_prompt": add_generation_prompt}
            text = compiled.template.render(
                {**self._named_tokens, **context, **variables}, messages=conversation
            )
        except RequestError:
            raise
        except Exception as error:
            # A template is a program, and the messages can make it raise anything.
            raise RequestError(f"The chat template failed: {str(error)[:500]}", "messages") from error
        return _cut_at_mark(text) if continue_final_message else text


def _read_option(value: str) -> str:
    """`--chat-template` is a path or the template itself."""
    try:
        if os.path.exists(value):
            value = Path(value).read_text(encoding="utf-8")
        elif "{" not in value:
            raise SetupError(
                f"--chat-template {brief(value)} is neither a file nor a template; check the path."
            )
        _compile(value)
    except (OSError, UnicodeError, jinja2.TemplateError) as error:
        raise SetupError(f"--chat-template must be a Jinja template in UTF-8 ({error}).") from error
    return value


def texts_of(content: Any) -> list[str]:
    """The text parts of a message's content."""
    if content is None:
        return []
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            kind = part.get("type", "text")
            # A media part may leave out its type.
            _refuse_media([kind, *(key for key, value in part.items() if value is not None)])
            if kind not in ("text", "input_text", "output_text", "refusal"):
                raise RequestError(f"Content of type {brief(kind)} is not supported; send text.", "messages")
            part = part.get("refusal" if kind == "refusal" else "text")
        if not isinstance(part, str):
            raise RequestError("A message's content must be a string or a list of text parts.", "messages")
        texts.append(part)
    return texts


def _refuse_media(names: Iterable[Any]) -> None:
    for name in names:
        if isinstance(name, str) and (match := _MEDIA.fullmatch(name)):
            raise RequestError(f"This server reads only text; leave out the {match[1]}.", "messages")


def _check_message(message: Any) -> None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("Each message must be an object with a role.", "messages")
    _refuse_media(key for key, value in message.items() if value not in (None, [], ""))


def _normalize(message: Mapping[str, Any], as_parts: bool, compiled: _Compiled) -> dict[str, Any]:
    # Templates test whether a key is there, and clients send back nulls and empty lists.
    result = {key: value for key, value in message.items() if value is not None and value != []}
    if result["role"] == "developer" and not compiled.knows_developer:
        result["role"] = "system"
    texts = texts_of(message.get("content"))
    result["content"] = [{"type": "text", "text": text} for text in texts] if as_parts else "\n".join(texts)
    if reasoning := result.get("reasoning") or result.get("reasoning_content"):
        result["reasoning"] = result["reasoning_content"] = reasoning
    if "tool_calls" in result:
        try:
            result["tool_calls"] = [
                _parse_call(call, compiled.needs_argument_text) for call in result["tool_calls"]
            ]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise RequestError(
                "Each of a message's tool_calls needs a function whose arguments are JSON.", "messages"
            ) from error
    return result


def _parse_call(call: Mapping[str, Any], as_text: bool) -> dict[str, Any]:
    given = call["function"].get("arguments") or {}
    arguments = json.loads(given) if isinstance(given, str) else given
    if as_text:
        arguments = given if isinstance(given, str) else _tojson(given)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _mark_end(message: dict[str, Any]) -> None:
    # The space after the mark shows whether the template trims the message.
    if isinstance(message["content"], str):
        message["content"] += _MARK + " "
    elif message["content"]:
        message["content"][-1]["text"] += _MARK + " "


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_MARK)
    if not mark:
        raise RequestError(
            "The chat template leaves out the last message, so it can't be continued.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
