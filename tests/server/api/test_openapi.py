"""The OpenAPI description, and schemathesis on it."""

import re
from collections import Counter

import jsonschema
import pytest
import schemathesis
from hypothesis import given
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from support.fuzzing import LONGER, examples
from support.harness import HELLO, KEY

_PATHS = {
    "GET": """/v1/responses/{id} /v1/models /v1/models/{id} /health /ping /version /metrics /openapi.json
        /tokenizer_info /is_paused /is_sleeping /weight_info /get_world_size""",
    "POST": """/v1/chat/completions /v1/completions /invocations /v1/responses /v1/responses/{id}/cancel
        /v1/messages /v1/messages/count_tokens /tokenize /detokenize /ping /v1/load_lora_adapter
        /v1/unload_lora_adapter /reset_prefix_cache /inference/v1/generate /resume /wake_up
        /init_weight_transfer_engine /finish_weight_update /update_weight_version /v1/embeddings /pooling
        /classify /score /v1/score /rerank /v1/rerank /v2/rerank""",
    "DELETE": "/v1/responses/{id}",
}
OPERATIONS = [f"{method} {path}" for method, paths in _PATHS.items() for path in paths.split()]
# These would hold the requests of later tests, or read any folder on this machine.
NOT_FUZZED = {
    f"POST /{name}" for name in ("pause", "sleep", "start_weight_update", "update_weights", "collective_rpc")
}
GOOD = {
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1, "logprobs": True},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1, "model": "m"},
}
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def description(everything):
    return everything.http.get("/openapi.json").json()


def test_the_description_is_valid_and_has_every_route(description):
    schemathesis.openapi.from_dict(description).validate()
    listed = {f"{method.upper()} {path}" for path, each in description["paths"].items() for method in each}
    assert listed == {*OPERATIONS, *NOT_FUZZED}


def test_the_description_says_which_routes_need_a_key(everything, description):
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            status = everything.http.request(method, path, headers={"Authorization": ""}).status_code
            assert (status == 401) == bool(operation.get("security", description["security"])), path


@pytest.mark.parametrize("path", GOOD)
def test_the_described_ranges_are_the_servers(everything, description, path):
    schema = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.validate(GOOD[path], schema | {"components": description["components"]})

    def status(name, value):
        return everything.http.post(path, json=GOOD[path] | {name: value}).status_code

    # Their bounds also depend on other fields.
    dependent = {"max_tokens", "min_tokens", "truncate_prompt_tokens", "top_logprobs"}
    tried = 0
    for name, field in schema["properties"].items():
        for option in field.get("anyOf", [field]):
            for key, step in (("minimum", -1), ("maximum", 1)):
                if key in option:
                    assert name in dependent or status(name, option[key]) == 200, (name, key)
                    assert status(name, option[key] + step) == 400, (name, key)
                    tried += 1
    assert tried >= 25


@pytest.mark.parametrize("label", OPERATIONS)
def test_schemathesis_finds_no_fault(everything, description, tmp_path, label):
    method, path = label.split()
    operation = schemathesis.openapi.from_dict(description)[path][method]
    ends = Counter()
    engine = everything.engine()
    before = path in GOOD and everything.metric("vllm:generation_tokens_total")

    def send(case):
        if path == "/v1/load_lora_adapter" and isinstance(case.body, dict):
            # Any other path would be looked for on this machine, and then on the hub.
            case.body["lora_path"] = str(tmp_path)
        headers = {"Authorization": f"Bearer {KEY}"}
        response = case.call(everything.url, headers=headers, proxies={"http": None})
        streamed = "event-stream" in response.headers.get("content-type", [""])[0]
        case.validate_response(response, checks=CHECKS[:-1] if streamed else CHECKS)
        assert '"code":500' not in response.text and "event: response.failed\n" not in response.text
        # Random fields often conflict. Without the one that is blamed, the rest may reach the engine.
        if response.status_code in (400, 404) and isinstance(case.body, dict) and "lora" not in path:
            error = response.json().get("error", {})
            words = [error.get("param"), *re.findall(r"\w+", error.get("message", ""))]
            # Anthropic's errors name no field, and often it is a block of a message.
            blamed, body = next((word for word in words if word in case.body), "messages"), case.body
            case.body = {name: body[name] for name in body if name != blamed}
            case.body |= {name: value for name, value in GOOD.get(path, {}).items() if name == blamed}
            if case.body != body:
                return send(case)
        ends[response.status_code] += 1

    examples(6 if path in GOOD else 1)(given(operation.as_strategy())(send))()
    valid = ends.copy()
    if operation.body and LONGER > 1:
        negative = operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE)
        examples(1)(given(negative)(lambda case: send(case)))()
    print(label, dict(valid), dict(ends - valid))
    if path in GOOD:
        assert valid[200] and everything.metric("vllm:generation_tokens_total") > before
    assert everything.engine() == engine and everything.http.get("/health").status_code == 200
    assert "Traceback" not in everything.log
