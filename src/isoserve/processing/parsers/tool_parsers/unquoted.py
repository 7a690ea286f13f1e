"""Values in the syntaxes that write a string without quotes, and every other value as JSON.

The tool's schema decides each value's type. A grammar cannot hold an unquoted string to a pattern or a
length, so it makes the model quote such strings.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from isoserve.processing.grammar.builder import GrammarBuilder, quote
from isoserve.processing.parsers.literals import encode_json
from isoserve.processing.parsers.scanner import ParseStep, Scanner, collect
from isoserve.processing.parsers.tool_calls import Tool, ToolCallWriter, has_only_keywords
from isoserve.processing.parsers.tool_parsers.parameter_types import allowed_types, convert_value


def is_unquoted(schema: Any) -> bool:
    """Whether the grammar has the model write a value of this schema as a string without quotes."""
    if (
        not isinstance(schema, dict)
        or schema.get("type") != "string"
        or not has_only_keywords(schema, "type", "enum")
    ):
        return False
    if "enum" not in schema:
        return True
    choices = schema["enum"]
    if not isinstance(choices, list) or not choices:
        return False
    # Without quotes, a choice that contains "<" could be taken for a tag.
    return all(isinstance(choice, str) and "<" not in choice for choice in choices)


def value_rule(grammar: GrammarBuilder, schema: Any, end: str, text: str) -> str:
    """Return the grammar of a value and the `end` after it. `text` is that grammar for any string."""
    if not is_unquoted(schema):
        return f"{grammar.json(schema)} {grammar.literal(end)}"
    if "enum" in schema:
        return grammar.either(f"{quote(choice)} {grammar.literal(end)}" for choice in schema["enum"])
    return text


def stream_string(scanner: Scanner, calls: ToolCallWriter, ends: Sequence[str]) -> ParseStep[None]:
    """Pass on the text before one of `ends` as a JSON string."""
    calls.arguments('"')
    yield from scanner.until(ends, lambda text: calls.arguments(encode_json(text)[1:-1]))
    calls.arguments('"')


def stream_value(
    scanner: Scanner, calls: ToolCallWriter, tool: Tool, key: str, ends: Sequence[str]
) -> ParseStep[None]:
    """Pass on a value as it arrives. A grammar guarantees that one of `ends` follows it."""
    schema = calls.parameter_schemas(tool.name).get(key)
    types = allowed_types(schema, tool.parameters)
    if tool.strict and not is_unquoted(schema):
        yield from scanner.value(calls.arguments)
    elif tool.strict or types == {"string"}:
        yield from stream_string(scanner, calls, ends)
    else:
        text = yield from collect(partial(scanner.until, ends))
        calls.arguments(encode_json(convert_value(text, types)))
