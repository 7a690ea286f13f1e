"""Translates the body of a `/v1/messages` request into the fields of a chat completion."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from isoserve.bounds import bounds_of, brief
from isoserve.errors import RequestError
from isoserve.processing.templates.messages import BILLING_HEADER, texts_of
from isoserve.sampling_params import SamplingParams
from isoserve.server import protocol
from isoserve.server.api.blocks import (
    check_tools_remain,
    in_call_order,
    leave_out_builtin_tool,
    refuse_chat_fields,
)
from isoserve.server.protocol import Json, encode
from isoserve.server.service import Service

# This starts a signature that holds its block's thinking. It is base64 itself, as clients expect.
_HOLDS_THINKING = "omitted0"
_BLOCK_TYPES = """text image document search_result thinking redacted_thinking tool_use tool_result
    tool_reference tool_addition tool_removal""".split()  # noqa: SIM905


class Tool(msgspec.Struct):
    # A set of built-in tools has no name.
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChange(msgspec.Struct):
    """The tool that a system message adds or removes, by its name or by its definition."""

    name: str = ""
    definition: Tool | None = None


class Source(msgspec.Struct):
    type: str = ""
    data: str = ""
    url: str | None = None
    content: str | list[dict[str, Any]] | None = None


class ContentBlock(msgspec.Struct):
    type: Annotated[str, protocol.listed(*_BLOCK_TYPES)]
    text: str | None = None
    thinking: str = ""
    signature: str | None = None
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    # Only the result of a built-in tool has an object here.
    content: str | list["ContentBlock"] | dict[str, Any] | None = None
    is_error: bool | None = None
    # A document or an image has a `Source`, and a search result has a string.
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    citations: Any = None
    tool_name: str = ""
    tool: ToolChange | None = None


class InputMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None
    display: str | None = None


class OutputFormat(msgspec.Struct):
    schema: dict[str, Any]
    type: Literal["json_schema"] = "json_schema"


class OutputConfig(msgspec.Struct):
    effort: Annotated[str | None, protocol.EFFORTS] = None
    format: OutputFormat | None = None


class MessagesBody(msgspec.Struct, kw_only=True):
    """The fields that a chat has under another name, or not at all. The rest pass as they are."""

    messages: list[InputMessage]
    system: str | list[ContentBlock] = ""
    stop_sequences: Annotated[list[str] | None, bounds_of(SamplingParams)["stop"]] = None
    tools: list[Tool] = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}
    mcp_servers: list[Any] = []
    # Every prefix is cached without being asked.
    cache_control: Any = None


class RequiredFields(msgspec.Struct):
    """The fields that creating a message requires, and counting its tokens does not."""

    model: str
    max_tokens: int


def as_chat(service: Service, fields: Mapping[str, Any]) -> Json:
    body = protocol.convert(fields, MessagesBody)
    refuse_chat_fields(fields)
    if body.mcp_servers:
        raise RequestError("mcp_servers is not supported; list their tools in tools.", "mcp_servers")
    system = body.system
    if isinstance(system, list):
        system = [block for block in system if not _is_only_billing(block.text or "")]
    messages = ([InputMessage("system", system)] if system else []) + body.messages
    chat = {name: value for name, value in fields.items() if name not in MessagesBody.__struct_fields__}
    chat["messages"] = in_call_order(turn for message in messages for turn in _turns(message))
    if not body.messages or not chat["messages"]:
        raise RequestError("messages must hold at least one message.", "messages")
    last = chat["messages"][-1]
    if last["role"] == "assistant" and "tool_calls" not in last:
        chat.setdefault("continue_final_message", True)
    if body.stop_sequences:
        chat["stop"] = body.stop_sequences
    tools, choice = _current_tools(body), body.tool_choice
    if functions := [function for tool in tools if (function := _function(tool))]:
        chat["tools"] = functions
    elif tools:
        check_tools_remain(choice and choice.type)
    if choice and (functions or choice.type != "auto"):
        named = {"type": "function", "function": {"name": choice.name}}
        chat["tool_choice"] = {"any": "required", "tool": named}.get(choice.type, choice.type)
        chat["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    output = body.output_config or OutputConfig()
    if output.effort:
        chat["reasoning_effort"] = output.effort
    if wanted := output.format or body.output_format:
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.schema}}
    chat["chat_template_kwargs"] = body.chat_template_kwargs
    if thinking := body.thinking:
        if thinking.type == "enabled":
            if not service.processor.guided_decoding.reasoning_parser:
                raise RequestError("thinking needs a server started with --reasoning-parser.", "thinking")
            if thinking.budget_tokens is not None:
                chat["thinking_token_budget"] = thinking.budget_tokens
        # Templates differ in what they call the switch. Mistral's tokenizer has none.
        if service.processor.template.source is not None:
            switches = dict.fromkeys(("thinking", "enable_thinking"), thinking.type != "disabled")
            chat["chat_template_kwargs"] = switches | body.chat_template_kwargs
    return chat


def _is_only_billing(text: str) -> bool:
    return text.startswith(BILLING_HEADER) and "\n" not in text.rstrip()


def omits_thinking(fields: Mapping[str, Any]) -> bool:
    """Whether a body that `as_chat` has accepted asks for thinking blocks without their text."""
    return bool(fields.get("thinking", {}).get("display") == "omitted")


def signature_holding(thinking: str) -> str:
    """Returns a signature that holds omitted thinking, which a model needs again after its tool call."""
    return _HOLDS_THINKING + base64.b64encode(thinking.encode()).decode()


def _omitted_thinking(signature: str) -> str:
    if not signature.startswith(_HOLDS_THINKING):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_HOLDS_THINKING), validate=True).decode()
    except ValueError:
        raise RequestError(
            "A thinking block's signature is damaged; send it back unchanged.", "messages"
        ) from None


def _turns(message: InputMessage) -> list[Json]:
    """A message's tool results come first, each as a turn of its own."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    turns: list[Json] = []
    parts, thoughts, calls = [], [], []
    for block in message.content:
        if block.type == "tool_use":
            function = {"name": block.name, "arguments": encode(block.input).decode()}
            calls.append({"id": block.id, "type": "function", "function": function})
        elif block.type == "tool_result":
            turns.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": _result(block)})
        elif block.type == "thinking":
            thoughts.append(block.thinking or _omitted_thinking(block.signature or ""))
        elif block.type in ("server_tool_use", "mcp_tool_use") or block.type.endswith("_tool_result"):
            protocol.warn_once("Leaving out a built-in tool's call and result from a conversation.")
        elif block.type not in ("redacted_thinking", "tool_reference", "tool_addition", "tool_removal"):
            parts += _parts(block)
    # A system message may do nothing but change the tools.
    if parts or thoughts or calls or not (turns or message.role == "system"):
        extras = {"reasoning": "".join(thoughts), "tool_calls": calls}
        turns.append({"role": message.role, "content": parts} | {k: v for k, v in extras.items() if v})
    return turns


def _parts(block: ContentBlock) -> list[Json]:
    if block.type != "image":
        return [{"type": "text", "text": text} for text in _texts(block)]
    source = block.source if isinstance(block.source, Source) else Source()
    return [
        {
            "type": "image_url",
            "image_url": f"data:;base64,{source.data}" if source.type == "base64" else source.url,
        }
    ]


def _result(block: ContentBlock) -> str | list[Json]:
    """Returns the content of a tool's turn. That has no flag for an error, so its text must say so."""
    if isinstance(block.content, list) and any(inner.type == "image" for inner in block.content):
        parts = [part for inner in block.content for part in _parts(inner)]
        return [{"type": "text", "text": "Error: "}, *parts] if block.is_error else parts
    text = "\n".join(_content_texts(block.content))
    return f"Error: {text}" if block.is_error and not text.lower().startswith("error") else text


def _texts(block: ContentBlock) -> list[str]:
    """Returns the text that the model reads for a block of a message or of a tool's result."""
    if block.type == "tool_reference":
        # The prompt already lists every tool, including the deferred ones.
        return [block.tool_name or block.name]
    if block.type not in ("document", "search_result"):
        return texts_of([{"type": block.type, "text": block.text}])
    if isinstance(block.citations, dict) and block.citations.get("enabled"):
        protocol.warn_once("Ignoring a document's request for citations; replies have none.")
    source = block.source
    if not isinstance(source, Source):
        texts = [source, *_content_texts(block.content)]
    elif source.type in ("text", "content"):
        texts = [source.data, *texts_of(source.content)]
    else:
        raise RequestError(
            f"A document must be text, so its source can't be of type {brief(source.type)}.",
            "messages",
        )
    return [text for text in (block.title, block.context, *texts) if text]


def _content_texts(content: str | list[ContentBlock] | Json | None) -> list[str]:
    if isinstance(content, list):
        return [text for block in content for text in _texts(block)]
    return texts_of(content)


def _current_tools(body: MessagesBody) -> list[Tool]:
    """Returns the tools after the conversation's additions and removals, as a template takes one list."""
    changes = [
        (message.role, block)
        for message in body.messages
        if not isinstance(message.content, str)
        for block in message.content
        if block.type in ("tool_addition", "tool_removal")
    ]
    if not changes:
        return body.tools
    tools, removed = {tool.name: tool for tool in body.tools}, {}
    for role, block in changes:
        if role != "system" or block.tool is None:
            raise RequestError(
                f"A {block.type} block needs a tool, and must be in a system message.", "messages"
            )
        name = block.tool.name
        if definition := block.tool.definition:
            name = definition.name
            tools[name] = definition
        elif name not in tools:
            raise RequestError(
                f"A {block.type} block names {brief(name)}, which is not in tools.", "messages"
            )
        removed[name] = block.type == "tool_removal"
    return [tool for name, tool in tools.items() if not removed.get(name)]


def _function(tool: Tool) -> Json | None:
    """Returns a tool as a chat lists it, or None for a built-in tool."""
    if tool.type not in (None, "custom") and tool.input_schema is None:
        leave_out_builtin_tool(tool.type or "")
        return None
    if tool.type not in (None, "custom") or tool.input_schema is None:
        raise RequestError(f"The tool {brief(tool.name)} needs an input_schema and no type.", "tools")
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }
