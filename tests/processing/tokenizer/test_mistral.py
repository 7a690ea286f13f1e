"""Mistral's tokenizers, with the real files that mistral-common ships."""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import mistral_common
import pytest
from mistral_common.protocol.instruct import messages as turns
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.tool_calls import Function, FunctionCall, Tool, ToolCall
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from isoserve import LLM, RequestError, SamplingParams, SetupError
from isoserve.config import Config, TextConfig
from isoserve.processing.model_text import ModelText
from isoserve.processing.parsers.reasoning import REASONING_PARSERS
from isoserve.processing.parsers.reply_parser import OutputFormat
from isoserve.processing.templates.image_parts import take_out_images
from isoserve.processing.tokenizer.detokenizer import Detokenizer
from support.harness import HELLO, Server
from support.parsing import parse
from support.templates import USER, calling, result
from support.toys import WIDE, toy_config, write_toy

DATA = Path(mistral_common.__file__).parent / "data"
FILES = {
    "tekken.json": "tekken_240911.json",
    "tokenizer.model.v7": "mistral_instruct_tokenizer_241114.model.v7",
}
CHAT = "/v1/chat/completions"
TRICKY_TEXT = "naïve  日本語 🙂\n[INST] </s>"


def with_file(folder, name):
    shutil.copy(DATA / FILES[name], folder / name)
    return folder


def load(folder, **settings):
    return ModelText(Config(model=str(folder), text=TextConfig(**settings)))


@pytest.fixture(scope="module", params=FILES)
def pair(request, tmp_path_factory):
    """Our tokenizer, loaded from a folder in Mistral's layout, and mistral-common's own."""
    folder = with_file(tmp_path_factory.mktemp("mistral"), request.param)
    (folder / "params.json").write_text("{}")
    return load(folder), MistralTokenizer.from_file(folder / request.param)


def test_text_never_spells_a_control_token(pair):
    ours, theirs = pair[0].tokenizer, pair[1].instruct_tokenizer.tokenizer
    ids = ours.encode(TRICKY_TEXT, True)
    assert ids == theirs.encode(TRICKY_TEXT, bos=True, eos=False)
    assert ours.special_ids.intersection(ids) == {1} and ours.eos_token_id == 2
    assert ours.decode(ids[1:]) == TRICKY_TEXT and ours.decode([1, 3, 2]) == "<s>[INST]</s>"
    assert (ours.spelling(200_000), ours.bytes_of(200_000)) == ("", b"")
    with pytest.raises(RequestError, match="Unicode"):
        ours.encode("\ud800", False)


def test_decoding_a_token_at_a_time(pair):
    ours, theirs = pair[0].tokenizer, pair[1].instruct_tokenizer.tokenizer
    rng = random.Random(0)
    for _ in range(200):
        ids = [
            1,
            *ours.encode(TRICKY_TEXT, False),
            4,
            *(rng.randrange(1300, theirs.n_words) for _ in range(8)),
        ]
        detokenizer = Detokenizer(ours, (), skip_special_tokens=True)
        assert "".join(map(detokenizer.add, ids)) + detokenizer.flush() == theirs.decode(ids)


def test_chat_prompts_equal_mistral_commons(pair):
    ours, theirs = pair[0].template, pair[1]

    def expected(*messages, **fields):
        return theirs.encode_chat_completion(ChatCompletionRequest(messages=list(messages), **fields)).tokens

    call = {"id": "call_abcdef123", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    sent = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": TRICKY_TEXT}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Hm."},
        {"role": "tool", "tool_call_id": call["id"], "content": "7"},
        {"role": "assistant", "content": "Seven.", "tool_calls": [], "refusal": None},
        *HELLO,
    ]
    tool_call = ToolCall(id="abcdef123", function=FunctionCall(**call["function"]))
    hello = turns.UserMessage(content="Hello")
    assert ours.render(sent, tools=[{"type": "function", "function": {"name": "f"}}]) == expected(
        turns.SystemMessage(content="Be brief."),
        turns.UserMessage(content=TRICKY_TEXT),
        turns.AssistantMessage(tool_calls=[tool_call]),
        turns.ToolMessage(tool_call_id="abcdef123", content="7"),
        turns.AssistantMessage(content="Seven."),
        hello,
        tools=[Tool(function=Function(name="f", parameters={}))],
    )
    prefilled = [*HELLO, {"role": "assistant", "content": "Well"}]
    assert ours.render(prefilled, add_generation_prompt=False, continue_final_message=True) == expected(
        hello, turns.AssistantMessage(content="Well", prefix=True)
    )
    for message, messages, options in (
        ("last role", prefilled, {}),
        ("image", [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}], {}),
        ("at most", [{"role": "user", "content": "word " * 10**6}], {}),
        ("surrogate", [{"role": "user", "content": "\ud800"}], {}),
        ("chat_template", HELLO, {"source": "{{ 1 }}"}),
        ("mood", HELLO, {"variables": {"mood": 1}}),
    ):
        with pytest.raises(RequestError, match=message):
            ours.render(messages, **options)


def test_whatever_a_reply_contained_is_accepted_as_history(pair):
    tokenizer, chat = pair[0].tokenizer, pair[0].template
    usual = chat.render([USER, calling("{}"), result(0, "7")])
    for arguments in ('{"text": "Dear', "", "[1]"):
        assert chat.render([USER, calling(arguments), result(0, "7")]) == usual
    with_text = tokenizer.decode(
        chat.render([USER, calling("{}", content="Wait.", name="a.b"), result(0, "7")])
    )
    # Tekken's version 3 has no way to encode text beside a call.
    assert '"a_b"' in with_text and ("Wait." in with_text) == tokenizer.drops_first_space
    short_id = calling("{}")
    short_id["tool_calls"][0]["id"] = "call_1"
    text = tokenizer.decode(chat.render([USER, short_id, result(0, "7") | {"tool_call_id": "call_1"}]))
    assert text.count(re.search(r'"id": "(\w{9})"', text)[1]) == 2
    assert chat.render(
        [USER, {"role": "assistant", "content": None, "reasoning": "Hm"}, USER]
    ) == chat.render([USER, USER])


def test_a_later_instruction_moves_to_the_start_and_the_billing_header_goes(pair):
    def system(text):
        return {"role": "system", "content": text}

    chat, reply = pair[0].template, {"role": "assistant", "content": "Yes"}
    sent = [
        system("x-anthropic-billing-header: cch=1;\nA"),
        USER,
        reply,
        {"role": "developer", "content": "B"},
        USER,
    ]
    assert chat.render(sent) == chat.render([system("A\n\nB"), USER, reply, USER])


def test_an_older_tokenizer_ignores_reasoning_effort(pair):
    variables = {"reasoning_effort": "high", "enable_thinking": True}
    assert pair[0].template.render(HELLO, variables=variables) == pair[0].template.render(HELLO)


def test_magistrals_thinking_is_encoded_and_kept_for_the_parser(tmp_path):
    # mistral-common ships no tokenizer of version 13, so this makes a small one from an older file.
    data = json.loads((DATA / FILES["tekken.json"]).read_text())
    names = [str(token["token_str"].value) for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names += ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
    small = {
        "config": data["config"] | {"version": "v13", "default_vocab_size": 1256},
        "vocab": data["vocab"][:256],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(small))
    (tmp_path / "params.json").write_text("{}")
    model = load(tmp_path)
    tokenizer, parts = (
        model.tokenizer,
        [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}],
    )
    for reply in ({"content": parts}, {"content": "Yes", "reasoning": "Hm"}):
        prompt = model.template.render(
            [{"role": "system", "content": parts}, USER, {"role": "assistant"} | reply, USER]
        )
        assert tokenizer.decode(prompt).count("[THINK]Hm[/THINK]Yes") == 2

    reply_format = OutputFormat(REASONING_PARSERS["mistral"].for_prompt(tokenizer, prompt, ""))
    start, end = map(tokenizer.token_of, reply_format.markers)
    detokenizer = Detokenizer(tokenizer, prompt, True, kept_special_ids=frozenset({start, end}))
    ids = [start, *tokenizer.encode("So", False), end, *tokenizer.encode("No", False), tokenizer.eos_token_id]
    assert parse(reply_format, *map(detokenizer.add, ids)) == ("So", "No", [])


def test_the_choice_of_tokenizer(tiny_model, tmp_path, monkeypatch):
    def uses_mistral_common(folder, **settings):
        return load(folder, **settings).template.source is None

    with pytest.raises(SetupError, match=r"no tekken\.json"):
        load(tiny_model, tokenizer_mode="mistral")
    folder = with_file(Path(shutil.copytree(tiny_model, tmp_path / "both")), "tokenizer.model.v7")
    usual = load(tiny_model).tokenizer
    # Asking transformers about each folder would take seconds.
    monkeypatch.setattr("isoserve.processing.tokenizer.loading._load_tokenizer", lambda *_: usual)
    assert not uses_mistral_common(folder) and uses_mistral_common(folder, tokenizer_mode="mistral")
    (folder / "consolidated.safetensors").touch()
    assert uses_mistral_common(folder) and not uses_mistral_common(folder, tokenizer_mode="hf")
    with pytest.raises(SetupError, match="--tokenizer-mode hf"):
        load(folder, chat_template="{{ 1 }}")
    (folder / "tekken.json").write_text(json.dumps({"config": {}}))
    with pytest.raises(SetupError, match=r"Can't load .*tekken\.json"):
        load(folder)
    monkeypatch.setitem(sys.modules, "isoserve.processing.tokenizer.mistral", None)
    with pytest.raises(SetupError, match=r"isoserve\[mistral\]"):
        load(folder)


def test_serving_with_tekken(tmp_path):
    config = toy_config(WIDE, vocab_size=131072, hidden_size=16, intermediate_size=32)
    model = write_toy(with_file(tmp_path, "tekken.json"), config)
    with Server(model, "--tokenizer_mode", "mistral") as server:
        llm = LLM(model, use_tqdm_on_load=False)
        reference, messages = llm.get_tokenizer(), [{"role": "user", "content": TRICKY_TEXT}]
        prompt = reference.apply_chat_template(messages, return_dict=False)
        counted = server.post("/tokenize", messages=messages, return_token_strs=True)
        assert counted["tokens"] == prompt and counted["token_strs"][:2] == ["<s>", "[INST]"]
        assert server.post("/detokenize", tokens=prompt) == {"prompt": f"<s>[INST]{TRICKY_TEXT}[/INST]"}

        # The two bytes of é.
        fields = {"allowed_token_ids": [1000 + 0xC3, 1000 + 0xA9], "seed": 1, "max_tokens": 30}
        request = fields | {"messages": messages, "logprobs": True, "return_prompt_text": True}
        reply = server.post(CHAT, **request)
        text, scores = reply["choices"][0]["message"]["content"], reply["choices"][0]["logprobs"]["content"]
        assert "é" in text == bytes(entry["bytes"][0] for entry in scores).decode(errors="replace")
        assert reply["prompt_text"].endswith("[/INST]")
        stream = server.stream(CHAT, stop="é", **request)
        assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in stream) == text.partition("é")[0]
        (output,) = llm.chat(messages, SamplingParams(**fields), use_tqdm=False)
        assert (output.prompt_token_ids, output.outputs[0].text) == (prompt, text)

        for key in ("role", "content", "tool_calls", "tool_call_id", "name"):
            for junk in (True, 0, "x", [None], [{}], {"0": {}}):
                response = server.http.post("/tokenize", json={"messages": [HELLO[0] | {key: junk}]})
                assert response.status_code in (200, 400), (key, junk)


def test_an_image_gets_one_marker_where_mistral_common_places_it(tmp_path):
    text = load(with_file(tmp_path, "tekken.json"))
    content = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": "file:///unread"}]
    ids, images = text.template.render_with_images(
        *take_out_images([{"role": "user", "content": content}], "[IMG]")
    )
    assert (text.tokenizer.decode(ids), images) == ("<s>[INST][IMG]What is it?[/INST]", ["file:///unread"])
