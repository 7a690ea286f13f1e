"""Runs the reply parser on text, and holds sample replies in every tool call syntax."""

from isoserve.processing.parsers.reasoning import REASONING_PARSERS
from isoserve.processing.parsers.reply_parser import OutputFormat, ReplyParser
from isoserve.processing.parsers.tool_parsers import TOOL_PARSERS
from isoserve.processing.parsers.tools import tool_use

NESTED = '{"a":{"b":"}"}}'
TYPED_SCHEMA = {
    "type": "object",
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "b": {"type": "boolean"},
        "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "a": {"type": "object"},
    },
}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def output_format(
    parser=None, reasoning=None, choice="auto", tools=None, parallel=True, other=None
) -> OutputFormat:
    syntax = TOOL_PARSERS.get(parser)
    tools = tools or [tool("f", TYPED_SCHEMA), tool("g")]
    use = tool_use(tools, choice, parallel, other, syntax, True) if parser else None
    return OutputFormat(REASONING_PARSERS.get(reasoning), use)


def parse(reply_format: OutputFormat, *pieces: str):
    """Feed the pieces to a parser. Return the reasoning, the content and the (name, arguments) calls."""
    parser, texts, calls = ReplyParser(reply_format), {"reasoning": "", "content": ""}, []
    for index, piece in enumerate(pieces):
        for kind, text in parser.feed(piece, index == len(pieces) - 1):
            if kind == "call":
                calls.append((text, ""))
            elif kind == "arguments":
                calls[-1] = calls[-1][0], calls[-1][1] + text
            else:
                texts[kind] += text
    return texts["reasoning"], texts["content"], calls


def parse_at_every_split(reply_format: OutputFormat, text: str):
    """Like `parse`, and check that the result is the same wherever the text is split."""
    whole = parse(reply_format, text)
    assert parse(reply_format, *text, "") == whole, text
    for cut in range(len(text) + 1):
        assert parse(reply_format, text[:cut], text[cut:]) == whole, (text, cut)
    return whole


def deepseek(text: str) -> str:
    """Expand `[[`, `]]`, `((`, `))` and `|` into DeepSeek's special tokens."""
    for short, name in (("[[", "calls begin"), ("]]", "calls end"), ("((", "call begin"), ("))", "call end")):
        text = text.replace(short, f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581"))
    return text.replace("|", "<\uff5ctool\u2581sep\uff5c>")


def dsml(text: str) -> str:
    """Expand `~` into the special token of DeepSeek-V3.2's tags."""
    return text.replace("~", "\uff5cDSML\uff5c")


def kimi(text: str) -> str:
    """Expand `[[`, `]]`, `((`, `))` and `|` into Kimi's special tokens."""
    text = text.replace("|", "<|tool_call_argument_begin|>")
    for short, name in (("[[", "s_section_begin"), ("]]", "s_section_end"), ("((", "_begin"), ("))", "_end")):
        text = text.replace(short, f"<|tool_call{name}|>")
    return text


BOTH_CALLS = [("g", "{}"), ("f", NESTED)]
BOTH_CALLS_SPACED = [("g", "{}"), ("f", '{"a": {"b": "}"}}')]
G_CALL, F_CALL = '{"name": "g", "arguments": {}}', f'{{"name":"f","arguments":{NESTED}}}'
CALL_CASES = [
    ("hermes", f"Hi <b>\n<tool_call>\n{G_CALL}\n</tool_call>\n<tool_call>{F_CALL}", "Hi <b>\n",
     BOTH_CALLS),
    ("hermes", '\n<tool_call>{"arguments": {"s": "</tool_call>\\""}, "name": "f"}</tool_call>\n', "",
     [("f", '{"s": "</tool_call>\\""}')]),
    ("hermes", '<tool_call>{"name": "g"}</tool_call> Done.', " Done.", [("g", "{}")]),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}', "", [("f", '{"n": 1}')]),
    ("llama3_json", f"<|python_tag|>{G_CALL.replace('arguments', 'parameters')}; {F_CALL} Done.", "",
     BOTH_CALLS),
    ("mistral", f"Hi[TOOL_CALLS] [{G_CALL}, {F_CALL}]", "Hi", BOTH_CALLS),
    ("mistral", f"[TOOL_CALLS]g{{}}[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{NESTED}", "", BOTH_CALLS),
    ("deepseek_v3", deepseek("Hi[[((function|g\n```json\n{}\n```))\n"
     f"((function|f\n```json\n{NESTED}\n```))]]"), "Hi", BOTH_CALLS),
    ("deepseek_v31", deepseek(f"Hi[[((g|{{}}))((f|{NESTED}))]]"), "Hi", BOTH_CALLS),
    ("qwen3_coder", "<tool_call>\n<function=g>\n</function>\n</tool_call>\n"
     '<tool_call><function=f><parameter=a>{"b":"}"}</parameter></function></tool_call>', "",
     BOTH_CALLS_SPACED),
    ("qwen3_xml", "<tool_call><function=f>\n<parameter=s>\n\n 1\"\n\n</parameter>\n"
     "<parameter=n>\n2\n</parameter><parameter=b>True</parameter><parameter=o>3</parameter>"
     "<parameter=x>4</parameter></function>", "",
     [("f", '{"s": "\\n 1\\"\\n", "n": 2, "b": true, "o": "3", "x": "4"}')]),
    ("pythonic", " [g(), f(a={'b': '}'})]\n", "", BOTH_CALLS_SPACED),
    ("pythonic", '[f(s="""a"b""", n=-1, b=True, o=null, a=(1, [false]),),]', "",
     [("f", '{"s": "a\\"b", "n": -1, "b": true, "o": null, "a": [1, [false]]}')]),
    ("glm47", 'Hi<tool_call>g</tool_call><tool_call>f<arg_key>a</arg_key><arg_value>{"b":"}"}</arg_value>'
     "</tool_call>", "Hi", BOTH_CALLS_SPACED),
    ("glm45", "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value> 1\n</arg_value>\n<arg_key>n</arg_key>\n"
     "<arg_value>2</arg_value>\n</tool_call>", "", [("f", '{"s": " 1\\n", "n": 2}')]),
    ("minimax_m2", '<minimax:tool_call>\n<invoke name="g">\n</invoke>\n<invoke name="f">\n'
     '<parameter name="a">{"b":"}"}</parameter>\n</invoke>\n</minimax:tool_call>', "", BOTH_CALLS_SPACED),
    ("deepseek_v32", dsml('Hi\n\n<~function_calls>\n<~invoke name="g">\n\n</~invoke>\n<~invoke name="f">\n'
     '<~parameter name="a" string="false">{"b":"}"}</~parameter>\n</~invoke>\n</~function_calls>'),
     "Hi\n\n", BOTH_CALLS_SPACED),
    ("deepseek_v32", dsml('<~function_calls><~invoke name="f"><~parameter name="s" string="true"><b>1</b>'
     "</~parameter></~invoke>"), "", [("f", '{"s": "<b>1</b>"}')]),
    ("kimi_k2", kimi(f"Hi[[((functions.g:0|{{}}))((functions.f:1|{NESTED}))]]"), "Hi", BOTH_CALLS),
    ("gemma4", '<|tool_call>call:g{}<tool_call|><|tool_call>call:f{a:{b:<|"|>}<|"|>}}<tool_call|>', "",
     BOTH_CALLS_SPACED),
    ("gemma4", '<|tool_call>call:f{s:<|"|>a"\n<|"|>,a:[-1.5,true,{<|"|>k<|"|>:None}]}', "",
     [("f", '{"s": "a\\"\\n", "a": [-1.5, true, {"k": null}]}')]),
    ("lfm2", "<|tool_call_start|>[g(), f(a={'b': '}'})]<|tool_call_end|>On it.", "On it.", BOTH_CALLS_SPACED),
    ("olmo3", "<function_calls>g()\nf(a={'b': '}'})</function_calls>", "", BOTH_CALLS_SPACED),
    ("granite", f"<|tool_call|>[{G_CALL}, {F_CALL}]", "", BOTH_CALLS),
    ("phi4_mini_json", f"functools[{G_CALL}, {F_CALL}]", "", BOTH_CALLS),
]  # fmt: skip
NOT_CALLS = [
    ("hermes", "  "),
    ("hermes", "a <tool_cal"),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1'),
    ("hermes", '<tool_call>{"name": "f", "arguments": {n: 1}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"name": "\\ud800"}'),
    ("llama3_json", '{"name": "Bob"} or {x}'),
    ("mistral", "[TOOL_CALLS] I won't."),
    ("deepseek_v31", deepseek("[[((f|{oops}))]]")),
    ("qwen3_coder", "<tool_call><function=f><parameter=s>cut"),
    ("pythonic", "[f(a=__import__('os').getpid())]"),
    ("pythonic", "[f(1)]"),
    ("pythonic", "[f(a=1j)]"),
    ("pythonic", "[g()] is how"),
    ("pythonic", "See [g()]"),
    (
        "glm47",
        "<tool_call>f<arg_key>s</arg_key><arg_value>a<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>",
    ),
    ("minimax_m2", '<minimax:tool_call><invoke name="f"><parameter name="s">cut'),
    (
        "deepseek_v32",
        dsml('<~function_calls><~invoke name="f"><~parameter name="n" string="false">x</~parameter>'),
    ),
    ("kimi_k2", kimi("[[((functions.f:0|{oops}))]]")),
    ("gemma4", "<|tool_call>call:f{s:two words}<tool_call|>"),
    ("gemma4", '<|tool_call>call:f{s:<|"|>cut'),
    ("phi4_mini_json", "x = functools[0]"),
]
