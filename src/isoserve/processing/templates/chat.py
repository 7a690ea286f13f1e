"""Renders a conversation with the model's chat template, as transformers does."""

import contextlib
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from isoserve.bounds import brief
from isoserve.config import TextConfig
from isoserve.errors import RequestError, SetupError
from isoserve.ipc.subprocess_pool import LimitExceededError, SubprocessPool
from isoserve.processing.templates import features, sandbox
from isoserve.processing.templates.adaptation import adapt_messages, order_of_images
from isoserve.processing.templates.budget import UNLIMITED, OverBudget, RenderBudget
from isoserve.processing.templates.features import MARKER
from isoserve.processing.templates.messages import check_message, clean_tool
from isoserve.processing.tokenizer.base import Tokenizer

logger = logging.getLogger(__name__)

MAX_MESSAGES = 10_000
# The CPU time allowed to the server's template, and to a template that a request sends.
MAX_SECONDS, MAX_OWN_SECONDS = 10.0, 2.0
MAX_MEMORY = 512 << 20
# A rendered prompt may be twice as long as the largest request body.
MAX_LENGTH = 2**26

Rendered = tuple[str | list[int], list[Any]]
"""A prompt as text or as token ids, and its images in the order of their markers."""


class Chat(NamedTuple):
    """A conversation that `ChatFormat.render` has validated, with the options that shape its prompt."""

    messages: Sequence[Any]
    # The request's own template, or the name of one of the checkpoint's.
    source: str | None
    content_format: str
    add_generation_prompt: bool
    continue_final_message: bool
    tools: Sequence[Any] | None
    variables: Mapping[str, Any]
    # The images that `take_out_images` has taken from the messages.
    images: Sequence[Any] = ()


class ChatFormat(ABC):
    """Turns a conversation into a prompt. The chat APIs and `LLM.chat` reach it as `Processor.template`.

    `ChatTemplate` renders text with Jinja, and `MistralChat` builds token ids with mistral-common.
    """

    source: str | dict[str, str] | None = None
    """The template's source, if there is one. A checkpoint may have several named templates."""

    def __init__(self, config: TextConfig) -> None:
        self._config = config

    def render(self, messages: Sequence[Any], **options: Any) -> str | list[int]:
        """Validate a conversation without images, and return its prompt as text or as token ids."""
        return self.render_with_images(messages, (), **options)[0]

    def render_with_images(
        self,
        messages: Sequence[Any],
        images: Sequence[Any],
        *,
        source: str | None = None,
        content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        budget: RenderBudget = UNLIMITED,
    ) -> Rendered:
        """Validate and render a conversation. `messages` and `images` come from `take_out_images`."""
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
            check_message(message)
        tools = tools and [clean_tool(tool) for tool in tools]
        chat = Chat(
            messages,
            source,
            content_format,
            add_generation_prompt,
            continue_final_message,
            tools,
            variables,
            images,
        )
        return self._render(chat, budget)

    @abstractmethod
    def _render(self, chat: Chat, budget: RenderBudget) -> Rendered: ...


class ChatTemplate(ChatFormat):
    """Renders the model's Jinja template, the one from `--chat-template`, or the one in a request."""

    def __init__(self, tokenizer: Tokenizer, config: TextConfig) -> None:
        super().__init__(config)
        self._named_tokens = tokenizer.named_tokens
        self.source = tokenizer.settings.get("chat_template")
        if config.chat_template is not None:
            self.source = _read_template_flag(config.chat_template)
        self._sources = {"default": self.source} if isinstance(self.source, str) else self.source or {}
        self._warned_of_tools = False
        self._subprocesses = SubprocessPool(MAX_MEMORY)
        for source in self._sources.values():
            # Compiling at start-up spares running streams the delay. If the template is broken, each
            # chat request reports the error.
            with contextlib.suppress(Exception):
                sandbox.compile_template(source)

    def _render(self, chat: Chat, budget: RenderBudget) -> Rendered:
        source, content_format, tools = chat.source, chat.content_format, chat.tools
        from_request = bool(source) and source not in self._sources
        source = source or (self._sources.get("tool_use") if tools else None) or self._sources.get("default")
        if source is None:
            raise RequestError("This model has no chat template; give one with --chat-template.", "messages")
        if content_format == "auto":
            content_format = self._config.chat_template_content_format

        context = {"tools": tools, "documents": None, "add_generation_prompt": chat.add_generation_prompt}
        render_text = partial(
            _render_text,
            self._sources.get(source, source),
            chat.messages,
            content_format,
            chat.continue_final_message,
            bool(chat.images),
            {**self._named_tokens, **context, **chat.variables},
        )
        seconds = MAX_OWN_SECONDS if from_request else MAX_SECONDS
        try:
            with sandbox.time_limit(budget.seconds):
                if from_request:
                    # Even compiling a request's own template can take any time.
                    sandbox.refuse_under_time_limit()
                rendered = (
                    self._subprocesses.call(render_text, seconds) if budget.in_subprocess else render_text()
                )
        except LimitExceededError as error:
            limit = f"{seconds:g} seconds" if error.timed_out else f"{MAX_MEMORY >> 20} MiB"
            raise RequestError(
                f"The chat template takes more than {limit} on these messages; simplify one or the other.",
                "chat_template" if from_request else "messages",
            ) from None
        if isinstance(rendered, RequestError):
            raise rendered
        text = rendered.text
        if rendered.ignored_tools and not self._warned_of_tools:
            self._warned_of_tools = True
            logger.warning(
                "A request has tools, but the chat template does not show them to the model. Describe them "
                "in a system message, or pass a --chat-template that uses `tools`."
            )
        if len(text) > budget.characters:
            raise OverBudget
        images = [chat.images[number] for number in rendered.image_order]
        return _cut_at_marker(text) if chat.continue_final_message else text, images


class _Rendered(NamedTuple):
    text: str
    ignored_tools: bool
    image_order: list[int]


def _render_text(
    source: str,
    messages: Sequence[Any],
    content_format: str,
    continued: bool,
    has_images: bool,
    variables: dict[str, Any],
) -> _Rendered | RequestError:
    """Render the conversation. An error is returned, not raised, as this may run in a child process."""
    try:
        sandbox.compile_template(source)
        conversation = adapt_messages(source, messages, content_format, continued)
        if continued:
            _mark_end(conversation[-1])
        text = sandbox.render(source, variables | {"messages": conversation})
        ignored_tools = bool(variables["tools"]) and features.ignores_tools(source)
        image_order = order_of_images(source, messages, continued) if has_images else []
    except RequestError as error:
        return error
    except (OverBudget, MemoryError):
        sandbox.refuse_under_time_limit()
        raise
    except Exception as error:
        # A template is a program, and the messages can make it raise anything.
        reason = str(error)[:500].encode(errors="replace").decode()
        return RequestError(f"The chat template failed: {reason}", "messages")
    if len(text) > MAX_LENGTH:
        return RequestError(f"The chat template may write at most {MAX_LENGTH} characters.", "messages")
    return _Rendered(text, ignored_tools, image_order)


def _read_template_flag(value: str) -> str:
    """Return the source for `--chat-template`, which is either a path or the template itself."""
    try:
        if os.path.exists(value):
            value = Path(value).read_text(encoding="utf-8")
        elif "{" not in value:
            raise SetupError(
                f"--chat-template {brief(value)} is neither a file nor a template; check the path."
            )
        sandbox.compile_template(value)
    except (OSError, ValueError, SyntaxError, RecursionError, jinja2.TemplateError) as error:
        raise SetupError(f"--chat-template must be a Jinja template in UTF-8 ({error}).") from error
    return value


def _mark_end(message: dict[str, Any]) -> None:
    """Append the marker to a message that the model will continue."""
    # The space after the marker shows whether the template trims the message.
    if isinstance(message["content"], str):
        message["content"] += MARKER + " "
    elif message["content"] and "text" in message["content"][-1]:
        message["content"][-1]["text"] += MARKER + " "
    else:
        message["content"].append({"type": "text", "text": MARKER + " "})


def _cut_at_marker(text: str) -> str:
    """Remove the marker and the end of the turn after it, so that the prompt ends inside the message."""
    before, marker, after = text.rpartition(MARKER)
    if not marker:
        raise RequestError(
            "The chat template leaves out the last message, so it can't be continued.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
