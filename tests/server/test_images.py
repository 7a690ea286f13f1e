"""Images through each API of a real server."""

import base64
import json
import subprocess
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from isoserve import LLM, SamplingParams
from support.harness import CHAT, COMMAND, KEY, Server, error_message, wait_for
from support.vision import chat, data_url, picture, saved, toy

IMAGE = picture(50, 30)
URL = data_url(saved(IMAGE))
PART = {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}
QUESTION = {"type": "text", "text": "What is it?"}
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    flags = (
        "--limit-mm-per-prompt",
        "image=3",
        "--enable-prompt-tokens-details",
        "--served-model-name",
        "toy",
    )
    with Server(toy("idefics3").folder, *flags, "--audit-rate", "1") as running:
        yield running


@pytest.fixture(scope="module")
def expected():
    params = SamplingParams(**GREEDY, logprobs=0)
    return LLM(toy("idefics3").folder).chat(chat(IMAGE, QUESTION["text"]), params, use_tqdm=False)[0]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def logprobs(reply):
    return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]


def test_every_api_gives_the_reply_of_the_python_class(server, expected):
    [output], num_tokens = expected.outputs, len(expected.prompt_token_ids)
    reply = server.post(CHAT, messages=user(PART, QUESTION), logprobs=True, history_penalty=0.5, **GREEDY)
    assert logprobs(reply) == [
        row[token].logprob for token, row in zip(output.token_ids, output.logprobs, strict=True)
    ]
    assert reply["system_fingerprint"] == expected.system_fingerprint
    assert server.post("/tokenize", messages=user(PART, QUESTION))["tokens"] == expected.prompt_token_ids

    parts = {"type": "input_image", "image_url": URL}, QUESTION | {"type": "input_text"}
    response = server.openai.responses.create(
        model="toy", input=user(*parts), temperature=0, max_output_tokens=6, extra_body={"ignore_eos": True}
    )
    assert (response.output_text, response.usage.input_tokens) == (output.text, num_tokens)
    assert response.usage.input_tokens_details.cached_tokens == (num_tokens - 1) // 16 * 16

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(IMAGE)).decode()}
    asked = {"model": "toy", "messages": user({"type": "image", "source": source}, QUESTION)}
    assert (
        server.anthropic.messages.create(**asked, max_tokens=6, extra_body=GREEDY).content[0].text
        == output.text
    )
    assert server.anthropic.messages.count_tokens(**asked).input_tokens == num_tokens
    wait_for(lambda: server.metric("isoserve:audits_total") >= 3)
    assert "ERROR" not in server.log


def test_a_tool_result_may_have_an_image(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    turns = [*user(QUESTION), {"role": "assistant", "tool_calls": [call]}]
    count = server.post(
        "/tokenize", messages=[*turns, {"role": "tool", "tool_call_id": "1", "content": [PART]}]
    )["count"]
    items = [
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "1",
            "output": [{"type": "input_image", "image_url": URL}],
        },
    ]
    response = server.post("/v1/responses", input=[*user(QUESTION), *items], max_output_tokens=1)
    block = {"type": "image", "source": {"type": "url", "url": URL}}
    messages = [
        *user(QUESTION),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        *user({"type": "tool_result", "tool_use_id": "1", "content": [block]}),
    ]
    counted = server.post("/v1/messages/count_tokens", model="toy", messages=messages)
    assert response["usage"]["input_tokens"] == counted["input_tokens"] == count > 100


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": user(*[PART] * 4)}, "at most 3"),
        ({"messages": user(PART, {"type": "image_url", "image_url": "data:,"})}, "Image 2 can't be used"),
        ({"messages": user({"type": "image_url", "image_url": {"url": 5}})}, "neither a URL"),
        ({"messages": user({"type": "input_image", "file_id": "a"})}, "file id"),
        ({"messages": user(PART, {"type": "text", "text": "<image>"})}, "1 images and 2 places"),
        ({"messages": user({"type": "video_url", "video_url": {"url": URL}})}, "leave out the video"),
        ({"messages": user(PART, {"type": "input_audio", "input_audio": {}})}, "leave out the audio"),
        ({"messages": [{"role": "assistant", "content": [PART]}]}, "assistant"),
        ({"mm_processor_kwargs": {"fps": 1}}, "can't set 'fps'"),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 0}}}, "longest_edge"),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 2000}}}, "maximum context length"),
        ({"truncate_prompt_tokens": 28}, "cut an image in two"),
    ],
)
def test_refusals(server, fields, message):
    assert message in error_message(server.short_chat(**{"messages": user(PART, QUESTION)} | fields))


def test_truncation_drops_whole_images(server):
    other = {"type": "image_url", "image_url": data_url(saved(picture(20, 20, 1)))}
    keep = server.post("/tokenize", messages=user(PART, QUESTION))["count"]
    replies = (
        server.post(
            CHAT,
            messages=user(*first, PART, QUESTION),
            truncate_prompt_tokens=keep - 6,
            logprobs=True,
            **GREEDY,
        )
        for first in ([], [other])
    )
    assert logprobs(next(replies)) == logprobs(next(replies))


def test_a_stream_outlives_its_engine(server):
    body = {"messages": user(PART, QUESTION), **GREEDY, "max_tokens": 800, "return_token_ids": True}
    whole, ids = server.post(CHAT, **body)["choices"][0]["token_ids"], []
    engine = server.engine()
    with server.http.stream("POST", CHAT, json=body | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {") and (new := json.loads(line[6:])["choices"][0].get("token_ids")):
                if not ids:
                    engine.kill()
                ids += new
    assert ids == whole


def test_a_held_stream_opens_with_the_fingerprint_of_new_weights(server, expected, tmp_path):
    weights = load_file(Path(toy("idefics3").folder, "model.safetensors"))
    save_file(
        {name: -each for name, each in weights.items() if "mlp" in name}, tmp_path / "model.safetensors"
    )
    body = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "stream": True}
    server.post("/pause")
    with server.http.stream("POST", "/v1/messages", json=body) as stream:
        updated = server.post("/update_weights", update_info={"weights_path": str(tmp_path)})
        server.post("/resume")
        opening = next(line for line in stream.iter_lines() if line.startswith("data:"))
    server.post("/collective_rpc", method="reload_weights")
    assert updated["system_fingerprint"] in opening
    assert not expected.system_fingerprint.startswith(updated["system_fingerprint"])


def test_verify_and_run_batch(server, expected, tmp_path):
    for target in ([server.model], ["--url", server.url, "--api-key", KEY]):
        report = subprocess.run(
            [*COMMAND, "verify", *target, "--checks", "images"], capture_output=True, text=True, check=True
        )
        assert "identical, 6 of 6" in report.stdout
    line = {"custom_id": "a", "url": CHAT, "body": {"messages": user(PART, QUESTION), **GREEDY}}
    (tmp_path / "in").write_text(json.dumps(line))
    subprocess.run(
        [*COMMAND, "run-batch", server.model, "-i", tmp_path / "in", "-o", tmp_path / "out"], check=True
    )
    body = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert body["choices"][0]["message"]["content"] == expected.outputs[0].text
