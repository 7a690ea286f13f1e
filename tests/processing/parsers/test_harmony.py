"""Replies in gpt-oss's harmony format, and their grammars."""

import json
import random

import pytest

from isoserve.processing.parsers.reply_parser import ReplyParser
from support.byte_grammars import accepts, matcher, random_text
from support.parsing import output_format, parse, parse_at_every_split, tool

THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}'
SCHEMA = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}


def harmony(**options):
    return output_format("openai", "openai_gptoss", **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (THOUGHT + FINAL + "Hi.", ("Hm.", "Hi.", [])),
        (FINAL + "Hi.<|return|>", ("", "Hi.", [])),
        (THOUGHT + CALL + "<|call|>", ("Hm.", "", [("f", '{"n": 1}')])),
        (THOUGHT + " to=functions.g<|channel|>commentary json<|message|>{}", ("Hm.", "", [("g", "{}")])),
        ("<|channel|>analysis to=functions.g<|channel|>commentary<|message|>{}", ("", "", [("g", "{}")])),
        ("<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + CALL, ("", "Wait.", [("f",
        '{"n": 1}')])),
        (THOUGHT + CALL[:-1], ("Hm.", '{"n": 1', [])),
        (THOUGHT + "<|channel|>fin", ("Hm.", "", [])),
        ("<|channel|>analysis<|message|>Cut", ("Cut", "", [])),
        ("No format.", ("", "No format.", [])),
    ],
)  # fmt: skip
def test_messages_become_reasoning_content_and_calls(text, expected):
    assert parse_at_every_split(harmony(), text) == expected


def test_only_the_text_of_the_analysis_counts_as_reasoning_tokens():
    parser, text = ReplyParser(harmony()), THOUGHT + FINAL + "Hi."
    parser.feed(text, True)
    assert parser.reasoning_tokens(range(len(text))) == len("Hm.")


def test_a_forced_call_may_follow_reasoning_and_nothing_else():
    reply_format = harmony(choice="required", tools=[tool("f", SCHEMA)])
    start = matcher(reply_format, budget=5)
    assert accepts(start, CALL) and accepts(start, THOUGHT + CALL)
    assert not accepts(start, THOUGHT + FINAL + "Hi.") and not accepts(start, CALL.replace("1", "3"))
    assert not accepts(start, THOUGHT.replace("Hm.", "Hmmmm.") + CALL)
    rng = random.Random(0)
    for _ in range(8):
        _, content, [(name, arguments)] = parse(reply_format, random_text(start, "special", rng))
        assert not content and name == "f" and json.loads(arguments)["n"] in (1, 2)


def test_a_response_format_holds_only_the_final_message():
    start = matcher(harmony(other="text"), json={"type": "integer"})
    assert accepts(start, THOUGHT + FINAL + "12") and accepts(start, THOUGHT + CALL)
    assert accepts(start, "<|channel|>final <|constrain|>json<|message|>12")
    assert not accepts(start, THOUGHT + FINAL + "twelve") and not accepts(start, "12")
