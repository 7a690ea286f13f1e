"""Each family's parsers are chosen for it, and read what its published chat template writes."""

import json
import logging

import pytest

from isoserve.config import TextConfig
from isoserve.errors import SetupError
from isoserve.processing.grammar.guided_decoding import GuidedDecoding
from isoserve.processing.parsers.families import tool_parser_of
from isoserve.processing.parsers.tool_parsers import TOOL_PARSERS
from isoserve.processing.templates.chat import ChatTemplate
from isoserve.processing.tokenizer.base import Tokenizer
from support.byte_text import byte_backend
from support.parsing import TYPED_SCHEMA, output_format, parse, parse_at_every_split, tool
from support.paths import PUBLISHED

AUTO = TextConfig(enable_auto_tool_choice=True)


def test_the_parser_is_chosen_from_the_family_and_logged(caplog):
    with caplog.at_level(logging.INFO, "isoserve"):
        assert GuidedDecoding(AUTO, "gemma4_text").tool_parser is TOOL_PARSERS["gemma4"]
    assert "gemma4 was chosen" in caplog.text
    assert GuidedDecoding(AUTO, "qwen3_moe", "<function=").tool_parser is TOOL_PARSERS["qwen3_coder"]
    with pytest.raises(SetupError, match="needs --tool-call-parser"):
        GuidedDecoding(AUTO, "deepseek_v2")


def test_gpt_oss_needs_no_flags():
    parsers = GuidedDecoding(TextConfig(), "gpt_oss")
    assert parsers.reasoning_parser and parsers.tool_parser and parsers.end_tokens == ("<|call|>",)


def test_kimi_ids_name_the_tool_and_count_on():
    assert output_format("kimi_k2").tools.call_id("f", 2) == "functions.f:2"


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [
        ("gemma4", "<|channel>thought\nHm.<channel|>Hi.", ("Hm.", "Hi.")),
        ("gemma4", "Hi.", ("", "Hi.")),
        ("granite", "Here is my thought process:Hm.Here is my response:Hi.", ("Hm.", "Hi.")),
        ("minimax_m2", "Hm.</think>Hi.", ("Hm.", "Hi.")),
        ("minimax_m2_append_think", "Hm.</think>Hi.", ("", "<think>Hm.</think>Hi.")),
    ],
)
def test_other_ways_to_mark_reasoning(parser, text, expected):
    assert parse_at_every_split(output_format(reasoning=parser), text)[:2] == expected


@pytest.mark.parametrize(
    ("folder", "model_type"),
    [
        ("GLM-4.5", "glm4_moe"),
        ("GLM-4.7-Flash", "glm4_moe_lite"),
        ("Kimi-K2-Instruct", "kimi_k2"),
        ("MiniMax-M2", "minimax_m2"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron_h"),
        ("Qwen3.5-35B-A3B", "qwen3_5_moe"),
        ("gemma-4-E2B-it", "gemma4"),
        ("gpt-oss-20b", "gpt_oss"),
        ("granite-4.0-h-tiny", "granitemoehybrid"),
    ],
)
def test_a_call_as_the_published_template_writes_it(folder, model_type):
    if not PUBLISHED.is_dir():
        pytest.skip("The published templates are not here.")
    source = next((PUBLISHED / "newer" / folder).glob("chat_template*")).read_text()
    template = ChatTemplate(Tokenizer(byte_backend(), {"chat_template": source}), TextConfig())
    arguments = {"a": {"k": [1.5, "x"]}, "b": True, "n": 2, "s": 'one "two"\n3'}
    call = {"id": "functions.f:0", "function": {"name": "f", "arguments": json.dumps(arguments)}}
    reply = {"role": "assistant", "reasoning": "A thought.", "tool_calls": [call]}
    messages = [{"role": "user", "content": "Question?"}, reply]
    tools = [tool("f", TYPED_SCHEMA, description="d")]
    text = template.render(messages, tools=tools, add_generation_prompt=False).partition("Question?")[2]
    parser = tool_parser_of(model_type, source)
    reply_format = output_format(parser, "openai_gptoss" if parser == "openai" else None)
    reasoning, _, [(name, found)] = parse(reply_format, text)
    assert (name, json.loads(found)) == ("f", arguments)
    assert parser != "openai" or reasoning == "A thought."
