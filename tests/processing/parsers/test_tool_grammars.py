"""The grammars of forced and strict tool calls agree with the parsers."""

import json
import random

import jsonschema
import pytest

from isoserve.processing.parsers.tool_parsers import TOOL_PARSERS
from support.byte_grammars import accepts, matcher, random_text
from support.parsing import deepseek, dsml, kimi, output_format, parse, tool

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "flat": {
        "properties": {
            "text": {"type": "string"},
            "unit": {"type": "string", "enum": ["c", "1"]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "list": {"type": "array", "items": {"$ref": "#/$defs/small"}, "maxItems": 2},
            "maybe": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
        },
        "required": ["code"],
        "$defs": {"small": DIGIT},
    },
    "odd-one": {
        "anyOf": [{"properties": {"a b": DIGIT}, "required": ["a b"], "additionalProperties": False}]
    },
    "bare": None,
}


@pytest.mark.parametrize("kind", ["special", "added", "none"])
@pytest.mark.parametrize(
    "parser", sorted(TOOL_PARSERS.keys() - {"llama4_json", "qwen3_xml", "qwen3_json", "granite4"})
)
def test_whatever_a_forced_grammar_allows_parses_as_valid_calls(parser, kind):
    reply_format = output_format(parser, choice="required", tools=[tool(*each) for each in SCHEMAS.items()])
    start, rng, names = matcher(reply_format, kind), random.Random(1), []
    while len(set(names)) < len(SCHEMAS) or len(names) < 8:
        text = random_text(start, kind, rng)
        _, content, calls = parse(reply_format, text)
        assert calls and not content and parse(reply_format, *text) == ("", "", calls), text
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"const": {}})
            names.append(name)


CALL_TEMPLATES = {
    "hermes": '<tool_call>\n{"name": "NAME", "arguments": {"n": VALUE}}\n</tool_call>',
    "llama3_json": '{"name": "NAME", "parameters": {"n": VALUE}}',
    "mistral": '[TOOL_CALLS]NAME[ARGS]{"n": VALUE}',
    "deepseek_v3": deepseek('[[((function|NAME\n```json\n{"n": VALUE}\n```))]]'),
    "deepseek_v31": deepseek('[[((NAME|{"n": VALUE}))]]'),
    "qwen3_coder": "<tool_call>\n<function=NAME>\n<parameter=n>\nVALUE\n</parameter>\n"
    "</function>\n</tool_call>",
    "pythonic": "[NAME(n=VALUE)]",
    "glm47": "<tool_call>NAME<arg_key>n</arg_key><arg_value>VALUE</arg_value></tool_call>",
    "glm45": "<tool_call>NAME\n<arg_key>n</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="NAME">\n<parameter name="n">VALUE</parameter>\n'
    "</invoke>\n</minimax:tool_call>",
    "deepseek_v32": dsml(
        '<~function_calls>\n<~invoke name="NAME">\n'
        '<~parameter name="n" string="false">VALUE</~parameter>\n</~invoke>\n</~function_calls>'
    ),
    "kimi_k2": kimi('[[((functions.NAME:0|{"n": VALUE}))]]'),
    "gemma4": "<|tool_call>call:NAME{n:VALUE}<tool_call|>",
    "lfm2": "<|tool_call_start|>[NAME(n=VALUE)]<|tool_call_end|>",
    "olmo3": "<function_calls>NAME(n=VALUE)</function_calls>",
    "granite": '<|tool_call|>[{"name": "NAME", "arguments": {"n": VALUE}}]',
    "phi4_mini_json": 'functools[{"name": "NAME", "arguments": {"n": VALUE}}]',
}


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize("parser", CALL_TEMPLATES)
def test_only_strict_tools_are_held_to_their_schemas_under_auto(parser, kind):
    schema = {"properties": {"n": DIGIT}}
    reply_format = output_format(parser, tools=[tool("f", schema, strict=True), tool("g", schema)])
    start = matcher(reply_format, kind)
    assert accepts(start, " Just text.", kind) and parse(reply_format, " Just text.")[1] == " Just text."
    for name, value, allowed in (("f", 7, True), ("f", 70, False), ("g", 70, True), ("h", 7, False)):
        text = CALL_TEMPLATES[parser].replace("NAME", name).replace("VALUE", str(value))
        assert accepts(start, text, kind) == allowed, text
        if allowed:
            assert parse(reply_format, text)[2] == [(name, f'{{"n": {value}}}')]
        # Where a call may follow text, it is held there too. Elsewhere it is only text.
        later = accepts(start, "So " + text, kind) and parse(reply_format, "So " + text)[2]
        assert bool(later) == (allowed and parser not in ("llama3_json", "pythonic"))


def test_a_string_may_hold_the_start_of_its_closing_tag():
    schema = {"properties": {"s": {"type": "string"}}}
    start = matcher(output_format("deepseek_v32", choice="required", tools=[tool("f", schema)]))
    call = (
        CALL_TEMPLATES["deepseek_v32"].replace("NAME", "f").replace('"n" string="false"', '"s" string="true"')
    )
    assert accepts(start, call.replace("VALUE", "<b>1</b> </"))


def test_response_format_is_for_text_in_place_of_calls():
    reply_format = output_format("hermes", other="text")
    start = matcher(reply_format, "added", json={"type": "string"})
    call = CALL_TEMPLATES["hermes"].replace("NAME", "g").replace("VALUE", "1")
    assert (
        accepts(start, call, "added") and accepts(start, '"a"', "added") and not accepts(start, "a", "added")
    )
    assert parse(reply_format, '"<tool_call>{}"')[1:] == ('"<tool_call>{}"', [])
