"""The shapes of request that coding agents send. `scripts/check-agents` runs the real agents."""

import json
import re

import openai
import pytest

from isoserve.server.api.responses_tools import custom_input
from support.byte_text import byte_backend
from support.harness import CHAT, HELLO, error_message
from support.tool_use import NO_THINKING, last_prompt, say

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": NO_ARGUMENTS}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /(?s:.+)/"},
}


def function(name, **more):
    return {"type": "function", "name": name, "strict": False, "parameters": NO_ARGUMENTS} | more


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "A group of tools.", "tools": list(tools)}


def calling(*calls):
    """Scripts a reply that has a call for each pair of a name and its arguments."""
    texts = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return NO_THINKING | say("".join(f"<tool_call>{text}</tool_call>" for text in texts))


def said(role, *texts):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": t} for t in texts]}


def anthropic_tool(name, **more):
    return {"name": name, "input_schema": NO_ARGUMENTS} | more


def prompt_of(server, path, **body):
    limit = {"max_output_tokens": 1} if path == RESPONSES else {"max_tokens": 1}
    server.post(path, model="m", **limit, **body)
    return last_prompt(server).replace("\\n", "\n")


def test_a_session_shaped_like_codex(server):
    request = dict(
        model="m",
        tools=[function("run"), namespace("mcp__vault", function("open")), PATCH, {"type": "web_search"}],
        tool_choice="auto",
        parallel_tool_calls=True,
        reasoning={"summary": "auto"},
        text={"verbosity": "low"},
        store=False,
        include=["reasoning.encrypted_content", "web_search_call.action.sources"],
        prompt_cache_key="session",
    )
    history = [said("developer", "A"), said("developer", "B", "C"), said("user", "Here"), said("user", "Go")]
    script = calling(("run", {}), ("mcp__vault__open", {}), ("patch", {"input": '+"ø"\n'}))
    events = list(server.openai.responses.create(input=history, stream=True, extra_body=script, **request))
    for event in events:
        # The client builds its objects without checking them.
        type(event).model_validate(event.to_dict())
    items = [event.item for event in events if event.type == "response.output_item.done"]
    assert items == events[-1].response.output
    assert [(item.type, item.namespace, item.name) for item in items] == [
        ("function_call", None, "run"),
        ("function_call", "mcp__vault", "open"),
        ("custom_tool_call", None, "patch"),
    ]
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == items[2].input == '+"ø"\n'

    history += [item.to_dict() | {"call_id": str(index)} for index, item in enumerate(items)]
    history += [
        {"type": "function_call_output", "call_id": "0", "output": "ran"},
        {"type": "function_call_output", "call_id": "1", "output": said("", "was", "open")["content"]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "patched"},
    ]
    del request["model"]
    prompt = prompt_of(server, RESPONSES, input=history, client_metadata={"turn": "2"}, **request)
    assert prompt.startswith("tool run;tool mcp__vault__open;tool patch;system:A\n\nB\nC;user:Here;user:Go;")
    assert 'assistant:run{}mcp__vault__open{}patch{"input": "+' in prompt
    assert prompt.endswith(";tool0:ran;tool1:was\nopen;tool2:patched;assistant:")
    for warning in ("built-in tool 'web_search'", "Ignoring text.verbosity", "Lark grammar is shown"):
        assert server.log.count(warning) == 1
    assert "client_metadata" not in server.log


def test_tools_that_a_search_or_an_item_adds_can_be_called(server):
    first = server.post(RESPONSES, input="Go", tools=[SEARCH], **calling(("tool_search", {"query": "vault"})))
    [search] = first["output"]
    call = openai.types.responses.ResponseToolSearchCall.model_validate(search)
    assert (call.execution, call.arguments) == ("client", {"query": "vault"})

    found = [namespace("vault", function("open", defer_loading=True))]
    items = [
        {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": found},
        {"type": "additional_tools", "role": "developer", "tools": [*found, function("run")]},
    ]
    for history in (
        {"input": [*HELLO, search, *items]},
        {"input": items, "previous_response_id": first["id"]},
    ):
        [item] = server.post(RESPONSES, tools=[SEARCH], **history, **calling(("vault__open", {})))["output"]
        assert (item["namespace"], item["name"]) == ("vault", "open")
        assert last_prompt(server).startswith("tool tool_search;tool vault__open;tool run;user:")
        assert last_prompt(server).endswith(f'"vault"}};tool{call.call_id}:vault__open;assistant:')


def test_a_choice_names_a_custom_tool_or_one_in_a_namespace(server):
    code = {"type": "custom", "name": "code", "format": {"type": "grammar", "syntax": "regex"}}
    code["format"]["definition"] = "[0-9]{3}|x[0-9]"
    tools = [namespace("a", function("f"), function("g")), namespace("b", function("f")), code]

    def ask(**choice):
        return server.http.post(
            RESPONSES, json=dict(input="Go", tools=tools, tool_choice=choice) | NO_THINKING
        )

    for choice, expected in (
        ({"name": "g"}, ("a", "g")),
        ({"name": "b__f"}, ("b", "f")),
        ({"name": "f", "namespace": "b"}, ("b", "f")),
    ):
        [item] = ask(type="function", **choice).json()["output"]
        assert (item["namespace"], item["name"]) == expected
    assert "Several namespaces have 'f'" in error_message(ask(type="function", name="f"))
    [item] = ask(type="custom", name="code").json()["output"]
    assert re.fullmatch(code["format"]["definition"], item["input"])


def test_a_custom_tool_gets_the_text_before_a_cut():
    text = 'a"\\\n😀b'
    arguments = json.dumps({"input": text})
    inputs = [custom_input(arguments[:end], cut_short=True) for end in range(len(arguments) + 1)]
    assert list(dict.fromkeys(inputs)) == [text[:end] for end in range(len(text) + 1)]
    assert custom_input('{"other": 1}', cut_short=False) == '{"other": 1}'


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_allowed_tools_limits_the_calls_and_keeps_the_prompt(server, path, mode):
    token = byte_backend().token_to_id
    # The model wants to call a tool, prefers the name `a`, and closes the arguments at once.
    bias = {token("<tool_call>"): 100, token("a"): 100, token("}"): 100}
    body = {"logit_bias": bias, "parallel_tool_calls": False, "seed": 0} | NO_THINKING

    def called(allowed):
        if path == CHAT:
            entry = {name: {"type": "function", "function": {"name": name}} for name in "abc"}
            choice = {"allowed_tools": {"mode": mode, "tools": [entry[name] for name in allowed]}}
            choice["type"] = "allowed_tools"
            reply = server.post(CHAT, messages=HELLO, tools=[*entry.values()], tool_choice=choice, **body)
            return [call["function"]["name"] for call in reply["choices"][0]["message"]["tool_calls"]]
        listed = [{"type": "function", "name": name} for name in allowed]
        choice = {"type": "allowed_tools", "mode": mode, "tools": [*listed, {"type": "web_search"}]}
        reply = server.post(
            RESPONSES, input="Hello", tools=[*map(function, "abc")], tool_choice=choice, **body
        )
        return [item["name"] for item in reply["output"] if item["type"] == "function_call"]

    assert called("ab") == ["a"] and called("b") == ["b"]
    assert last_prompt(server) == "tool a;tool b;tool c;user:Hello;assistant:"


def test_allowed_tools_in_auto_mode_still_allows_text(server):
    bias = {byte_backend().token_to_id("x"): 100}
    for allowed in ([], [{"type": "function", "name": "a"}]):
        choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
        body = dict(tools=[*map(function, "ab")], tool_choice=choice, logit_bias=bias, max_output_tokens=3)
        [item] = server.post(RESPONSES, input="Hello", **body, **NO_THINKING)["output"]
        assert item["content"][0]["text"] == "xxx"


def allowing(mode, *names):
    return {"type": "allowed_tools", "mode": mode, "tools": [function(name) for name in names]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool_choice": allowing("auto", "z")}, "'z', which is not in tools"),
        ({"tool_choice": allowing("required")}, "must list a function"),
        ({"tool_choice": allowing("often", "a")}, "needs a mode"),
        ({"tool_choice": allowing("auto", "a")} | say("Hi"), "leave one out"),
        ({"tool_choice": {"type": "web_search"}}, "name a function"),
        ({"tools": [{"type": "web_search"}]}, "only built-in tools"),
        ({"tools": [function("a"), function("b", type="functon")]}, "not 'functon'"),
        ({"tools": [function("a__b"), namespace("a", function("b"))]}, "'a__b' twice"),
        ({"tools": [namespace("a", namespace("b"))]}, "inside another"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "set store to false"),
    ],
)
def test_what_responses_cannot_honour_is_refused(server, fields, message):
    body = {"input": "Hi", "tools": [function("a"), function("b")]} | fields
    assert message in error_message(server.http.post(RESPONSES, json=body))


def test_a_session_shaped_like_claude_code(server):
    reference = {"type": "tool_reference", "tool_name": "Open"}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Go", "cache_control": {"type": "ephemeral"}}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "Find", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [reference]}]},
        {"role": "system", "content": "A reminder"},
    ]
    request = dict(
        system=[{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Rules")],
        tools=[
            anthropic_tool("Find"),
            anthropic_tool("Open", defer_loading=True),
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        metadata={"user_id": "someone"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    for _ in range(2):
        assert prompt_of(server, MESSAGES + "?beta=true", messages=messages, **request) == (
            "tool Find;tool Open;system:Rules;user:Go;"
            "assistant:Find{};tool1:Open;system:A reminder;assistant:"
        )
    assert server.log.count("built-in tool 'web_search_20250305'") == 1


def test_omitted_thinking_comes_back_in_its_signature(server):
    messages = server.anthropic.messages
    bias = {byte_backend().token_to_id("x"): 100}
    request = dict(model="m", max_tokens=9, thinking={"type": "adaptive", "display": "omitted"})
    request["extra_body"] = {"thinking_token_budget": 3, "logit_bias": bias} | say("Hi")
    whole = messages.create(messages=HELLO, **request)
    with messages.stream(messages=HELLO, **request) as stream:
        streamed = stream.get_final_message()
    for reply in (whole, streamed):
        assert reply.content[0].thinking == ""
        messages.create(messages=[*HELLO, {"role": "assistant", "content": reply.content}, *HELLO], **request)
        assert last_prompt(server) == "user:Hello;assistant:(xxx)Hi;user:Hello;assistant:"


def test_results_are_put_in_the_order_of_their_calls(server):
    expected = "user:Hello;assistant:a{}b{};toola:A;toolb:B;assistant:"
    uses = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in "ab"]
    results = [{"type": "tool_result", "tool_use_id": name, "content": name.upper()} for name in "ba"]
    messages = [*HELLO, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    assert prompt_of(server, MESSAGES, messages=messages) == expected
    calls = [{"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "ab"]
    outputs = [{"type": "function_call_output", "call_id": name, "output": name.upper()} for name in "ba"]
    assert prompt_of(server, RESPONSES, input=[*HELLO, *calls, *outputs]) == expected


def test_system_messages_add_and_remove_tools(server):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    messages = [
        change("tool_removal", type="tool_reference", name="a"),
        change("tool_removal", type="tool_reference", name="b"),
        change("tool_addition", type="tool_reference", name="b"),
        change("tool_addition", type="tool_definition", definition=anthropic_tool("c")),
        *HELLO,
    ]
    prompt = prompt_of(server, MESSAGES, messages=messages, tools=[*map(anthropic_tool, "ab")])
    assert prompt == "tool b;tool c;user:Hello;assistant:"
    unlisted = server.http.post(MESSAGES, json={"model": "m", "max_tokens": 1, "messages": messages})
    assert "'a', which is not in tools" in error_message(unlisted)


def test_documents_and_search_results_are_read_as_text(server):
    text = [{"type": "text", "text": "Body"}]
    blocks = [
        {"type": "document", "title": "T", "context": "C", "source": {"type": "text", "data": "Plain"}},
        {"type": "document", "source": {"type": "content", "content": text}},
        {"type": "search_result", "title": "Hit", "source": "notes.txt", "content": text},
    ]
    expected = "T\nC\nPlain\nBody\nHit\nnotes.txt\nBody"
    result = {"type": "tool_result", "tool_use_id": "1", "content": blocks}
    prompt = prompt_of(server, MESSAGES, messages=[{"role": "user", "content": [result, *blocks]}])
    assert prompt == f"tool1:{expected};user:{expected};assistant:"
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
    body = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": [pdf]}]}
    assert "must be text" in error_message(server.http.post(MESSAGES, json=body))


def test_a_conversation_that_used_built_in_tools_elsewhere_continues(server):
    answer = {"type": "text", "text": "Found"}
    used = [
        {"type": "mcp_tool_use", "id": "0", "name": "echo", "server_name": "s", "input": {}},
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": {"error_code": "unavailable"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [{"type": "web_search_result"}]},
    ]
    expected = "user:Hello;assistant:Found;user:Hello;assistant:"
    messages = [*HELLO, {"role": "assistant", "content": [*used, answer]}, *HELLO]
    assert prompt_of(server, MESSAGES, messages=messages) == expected
    for kind in ("web_search_call", "image_generation_call", "local_shell_call"):
        items = [*HELLO, {"type": kind, "status": "completed"}, said("assistant", "Found"), *HELLO]
        assert prompt_of(server, RESPONSES, input=items) == expected


def test_instructions_in_one_block_with_the_billing_header_are_kept(server):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;\nRules"}]
    assert prompt_of(server, MESSAGES, system=system, messages=HELLO) == "system:Rules;user:Hello;assistant:"
