"""Adapters as users meet them: by name on a server, and by path in `LLM`."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file

from isoserve import LLM, RequestError, SamplingParams
from isoserve.lora.request import LoRARequest
from support.harness import EXACT, HELLO, Server, bits, wait_for

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
PROMPT = list(range(100, 164))
FIELDS = {"max_tokens": 4, **EXACT}
ODD_NAME = 'b"} 1\\n é'


def write_adapter(folder: Path, seed: int, rank: int = 4) -> str:
    """An adapter for the tiny model."""
    generator, tensors = np.random.default_rng(seed), {}
    for layer in range(2):
        prefix = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        tensors[f"{prefix}.lora_A.weight"] = generator.standard_normal((rank, 64), np.float32) / 8
        tensors[f"{prefix}.lora_B.weight"] = generator.standard_normal((32, rank), np.float32) / 2
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]


@pytest.fixture(scope="module")
def server(tiny_model, folders):
    second = json.dumps({"name": ODD_NAME, "path": folders[1], "base_model_name": "other"})
    flags = "--served-model-name tiny --enable-prompt-tokens-details --max-num-seqs 4 --enable-lora"
    modules = ("--lora-modules", f"a={folders[0]}", second)
    with Server(
        tiny_model, *flags.split(), *modules, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    ) as server:
        yield server
        assert "Traceback" not in server.log


def load(server, name, path, **fields):
    response = server.http.post(LOAD, json={"lora_name": name, "lora_path": path} | fields)
    assert response.text == f"Success: LoRA adapter '{name}' added successfully."


def unload(server, name):
    response = server.http.post(UNLOAD, json={"lora_name": name})
    assert response.text == f"Success: LoRA adapter '{name}' removed successfully."


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_every_route_picks_by_model(server, tiny, folders):
    for card in server.openai.models.list():
        assert server.openai.models.retrieve(card.id).root == card.root
    cards = [(card.id, card.root, card.parent) for card in server.openai.models.list()]
    assert cards[1:] == [("a", folders[0], "tiny"), (ODD_NAME, folders[1], "other")]
    names = ["tiny", "a", ODD_NAME]
    replies = [server.complete(PROMPT, model=name, **FIELDS) for name in names]
    assert [reply["model"] for reply in replies] == names
    assert len({str(reply["choices"][0]["logprobs"]) for reply in replies}) == 3
    assert len({reply["system_fingerprint"] for reply in replies}) == 3
    plain = tiny.complete(PROMPT, **FIELDS)
    assert bits(replies[0]["choices"][0]) == bits(plain["choices"][0])
    assert replies[0]["system_fingerprint"] == plain["system_fingerprint"]

    fields = {"model": "a", "messages": HELLO, "max_tokens": 4, "seed": 0}
    whole = server.openai.chat.completions.create(**fields)
    chunks = list(server.openai.chat.completions.create(**fields, stream=True))
    assert {chunk.model for chunk in chunks} == {whole.model} == {"a"}
    assert whole.system_fingerprint == chunks[-1].system_fingerprint == replies[1]["system_fingerprint"]
    assert server.post("/invocations", **fields)["system_fingerprint"] == whole.system_fingerprint
    tokens = server.post("/tokenize", model="a", prompt="Hi")["tokens"]
    assert server.post("/detokenize", model="a", tokens=tokens) == {"prompt": "Hi"}
    assert tiny.http.post(LOAD, json={"lora_name": "a", "lora_path": folders[0]}).status_code == 404


def test_new_weights_under_an_old_name_and_path_never_use_the_old_pages(server, tmp_path):
    expected = bits(server.cold(PROMPT, model=ODD_NAME, **FIELDS))
    server.empty_cache()
    load(server, "x", write_adapter(tmp_path, 0))
    assert [cached(server.complete(PROMPT, model="x", **FIELDS)) for _ in range(2)] == [0, 48]
    load(server, "x", write_adapter(tmp_path, 1), load_inplace=True)
    reply = server.complete(PROMPT, model="x", **FIELDS)
    assert (cached(reply), bits(reply["choices"][0])) == (0, expected)
    unload(server, "x")
    assert server.http.post("/v1/completions", json={"model": "x", "prompt": "a"}).status_code == 404
    # The same content has another name, which keeps it and its pages.
    assert cached(server.complete(PROMPT, model=ODD_NAME, **FIELDS)) == 48


def test_a_salt_never_stands_for_an_adapter(server):
    server.empty_cache()
    digest = server.complete(PROMPT, model="a", **FIELDS)["system_fingerprint"].rpartition("-")[2]
    for salt in ("a", digest, None):
        assert cached(server.complete(PROMPT, cache_salt=salt, **FIELDS)) == 0


def test_bad_loads_harm_nothing(server, folders, tmp_path):
    engine, before = server.engine(), bits(server.cold(PROMPT, model="a", **FIELDS))
    large = write_adapter(tmp_path / "large", 0, rank=17)
    for said, fields in (
        ("load_inplace", {"lora_name": "a"}),
        ("base model", {"lora_name": "tiny", "load_inplace": True}),
        ("printable", {"lora_name": "a\nb"}),
        ("printable", {"lora_name": ""}),
        ("lora_name", {"lora_name": 5}),
        ("folder", {"lora_path": ""}),
        ("doesn't exist", {"lora_path": str(tmp_path / "none")}),
        ("adapter_config.json", {"lora_path": str(tmp_path)}),
        ("--max-lora-rank", {"lora_name": "a", "lora_path": large, "load_inplace": True}),
    ):
        response = server.http.post(LOAD, json={"lora_name": "new", "lora_path": folders[1]} | fields)
        assert response.status_code == 400 and said in response.json()["error"]["message"]
    assert server.http.post(UNLOAD, json={"lora_name": "new"}).status_code == 404
    assert server.http.post(UNLOAD, json={"lora_name": "a"}, headers={"Authorization": ""}).status_code == 401
    assert (bits(server.cold(PROMPT, model="a", **FIELDS)), server.engine()) == (before, engine)


def test_a_request_keeps_the_adapter_that_it_began_with(server, tmp_path):
    load(server, "x", write_adapter(tmp_path, 2))
    # More choices than fit in a step, so some reach the engine only after the adapter has lost its name.
    fields = EXACT | {"model": "x", "max_tokens": 150, "temperature": 1, "seed": 0, "n": 6}
    expected = server.complete([100], **fields)["choices"]
    with server.http.stream(
        "POST", "/v1/completions", json=fields | {"prompt": [100], "stream": True}
    ) as reply:
        lines = reply.iter_lines()
        first = next(lines)
        unload(server, "x")
        parts = [json.loads(line[6:])["choices"][0] for line in (first, *lines) if line.startswith("data: {")]
    for index, choice in enumerate(expected):
        assert [t for part in parts if part["index"] == index for t in part["token_ids"]] == choice[
            "token_ids"
        ]


def test_a_name_may_move_while_a_request_is_tokenized(server, tmp_path):
    paths = [write_adapter(tmp_path / str(seed), seed) for seed in (3, 4)]
    # Long enough to be prepared on another thread.
    body = {"model": "x", "prompt": "word " * 8000, "truncate_prompt_tokens": 8, **FIELDS}
    expected, done = {}, threading.Event()
    for path in paths:
        load(server, "x", path, load_inplace=True)
        reply = server.post("/v1/completions", **body)
        expected[reply["system_fingerprint"]] = bits(reply["choices"][0])

    def churn():
        while not done.is_set():
            unload(server, "x")
            for path in paths * 2:
                load(server, "x", path, load_inplace=True)

    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        try:
            responses = []
            while len(responses) < 25 or not any(response.is_success for response in responses):
                assert len(responses) < 2000
                responses.append(server.http.post("/v1/completions", json=body))
        finally:
            done.set()
        churning.result()
    unload(server, "x")
    assert {response.status_code for response in responses} - {404} == {200}
    for reply in (response.json() for response in responses if response.is_success):
        assert bits(reply["choices"][0]) == expected[reply["system_fingerprint"]]


def test_the_metric_names_the_adapters_in_use(server):
    def in_use():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        ((sample,),) = (family.samples for family in families if family.name == "vllm:lora_requests_info")
        return sample.labels["running_lora_adapters"], sample.labels["waiting_lora_adapters"]

    long = {"prompt": [100], "max_tokens": 8000, "ignore_eos": True}
    with server.send_only(model=ODD_NAME, n=4, **long):
        wait_for(lambda: in_use() == (ODD_NAME, ""))
        with server.send_only(model="a", **long):
            wait_for(lambda: in_use() == (ODD_NAME, "a"))
    wait_for(lambda: in_use() == ("", ""))


def test_a_new_engine_gets_the_same_adapters_or_none(server, tmp_path):
    fields = EXACT | {"prompt": [100], "max_tokens": 400}
    for seed, name in enumerate(("kept", "changed", "gone"), 5):
        load(server, name, write_adapter(tmp_path / name, seed))
    expected = bits(server.choice(model="kept", **fields))
    write_adapter(tmp_path / "changed", 0)
    shutil.rmtree(tmp_path / "gone")
    with ThreadPoolExecutor(2) as pool:
        changed = pool.submit(
            server.http.post, "/v1/completions", json=fields | {"model": "changed", "max_tokens": 8000}
        )
        wait_for(lambda: server.metric("vllm:num_requests_running"))
        kept = pool.submit(server.choice, model="kept", **fields)
        wait_for(lambda: server.metric("vllm:num_requests_running") == 2 or kept.done())
        server.engine().kill()
        assert bits(kept.result()) == expected
        assert changed.result().status_code == 500 and "load it again" in changed.result().text
    assert bits(server.choice(model="kept", **fields)) == expected
    assert [card.id for card in server.openai.models.list()] == ["tiny", "a", ODD_NAME, "kept"]
    unload(server, "kept")


def test_llm_trusts_only_the_files(server, tiny_model, folders, tmp_path):
    def served(model):
        reply = server.complete(PROMPT, model=model, **FIELDS)
        return sum(reply["choices"][0]["logprobs"]["token_logprobs"]), reply["system_fingerprint"]

    def generated(requests, count=1):
        params = SamplingParams(temperature=0, logprobs=0, max_tokens=4, ignore_eos=True)
        results = llm.generate([PROMPT] * count, params, lora_request=requests, use_tqdm=False)
        return [(result.outputs[0].cumulative_logprob, result.system_fingerprint) for result in results]

    llm = LLM(tiny_model, enable_lora=True, use_tqdm_on_load=False)
    base, a, b = map(served, ("tiny", "a", ODD_NAME))
    assert generated([None, *(LoRARequest("x", 1, folder) for folder in folders)], 3) == [base, a, b]
    request = LoRARequest("x", 1, tmp_path)
    with pytest.raises(RequestError, match=r"adapter_config\.json"):
        generated(request)
    for seed, expected in enumerate((a, b)):
        write_adapter(tmp_path, seed)
        assert generated(request, 2) == [expected] * 2
    for expected in (0, 16):
        (result,) = llm.chat(HELLO, lora_request=request, use_tqdm=False)
        assert (result.system_fingerprint, result.lora_request) == (b[1], request)
        assert result.num_cached_tokens == expected
    with pytest.raises(RequestError, match="one for each"):
        generated([request], 2)
    with pytest.raises(RequestError, match="lora_int_id"):
        LoRARequest("x", 0, folders[0])
