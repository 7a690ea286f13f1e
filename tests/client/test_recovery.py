"""Engines that fail in planted ways, and what the server's clients see of it."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support.faults import PLANTED, RESTARTS, RUNNING, hanging_starts, holding_replies, interrupted_stream
from support.harness import EXACT, Server, bits, gone, wait_for
from support.planted import sitecustomize as faults
from support.toy_families import write_adapter, write_family
from support.toys import toy_weights, write_toy

NAN_TOKEN = 700
# A request that never generates the token above.
NEIGHBOUR = {"prompt": [100] * 20, "max_tokens": 100, "allowed_token_ids": list(range(600)), **EXACT}


@pytest.fixture(scope="module")
def command(narrow_model, tmp_path_factory):
    config = json.loads(Path(narrow_model[0], "config.json").read_text()) | {"tie_word_embeddings": False}
    weights = toy_weights(config)
    weights["model.embed_tokens.weight"][NAN_TOKEN] = np.nan
    model = write_toy(tmp_path_factory.mktemp("nan"), config, weights)
    return model, *narrow_model[1:], "--enable-lora", "--spec-method", "none", "--watchdog-timeout", "2"


@pytest.fixture(scope="module")
def server(command):
    with Server(*command, env=PLANTED | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        yield server


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_outlives_a_killed_or_hung_engine(server, signal_number):
    fields = NEIGHBOUR | {"temperature": 1, "seed": 7, "echo": True}
    fields |= {"frequency_penalty": 0.5, "repetition_penalty": 1.2}
    cold, engine, before = server.cold(**fields), server.engine(), server.metric(RESTARTS)

    def fault():
        engine.send_signal(signal_number)
        wait_for(lambda: server.http.get("/health").status_code == 503)

    parts = interrupted_stream(server, fault, **fields)
    assert "".join(part["text"] for part in parts) == cold["text"]
    for key, values in cold["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][key]] == values
    assert gone(engine) and server.http.get("/health").status_code == 200
    assert server.metric(RESTARTS) == before + 1


def test_a_hybrid_model_rebuilds_its_state_after_a_crash(tmp_path):
    model = write_family(tmp_path, "qwen3_5")
    fields = {"prompt": [7] * 40, "max_tokens": 100, "temperature": 1, "seed": 7, "ignore_eos": True}
    fields |= {"logprobs": 0, "return_tokens_as_token_ids": True}
    with Server(model, "--skip-tokenizer-init", env=PLANTED) as server:
        cold, engine = server.cold(**fields), server.engine()
        parts = interrupted_stream(server, engine.kill, **fields)
        assert server.metric(RESTARTS) == 1
    for key in ("tokens", "token_logprobs"):
        assert [value for part in parts for value in part["logprobs"][key]] == cold["logprobs"][key]


@pytest.mark.parametrize("token", [faults.DIES, faults.DIES_DECODING])
def test_a_request_that_keeps_killing_the_engine_fails_alone(server, token):
    cold, before = server.cold(**NEIGHBOUR), server.metric(RESTARTS)
    with ThreadPoolExecutor(1) as pool, holding_replies():
        neighbour = pool.submit(server.choice, **NEIGHBOUR)
        wait_for(lambda: server.metric(RUNNING))
        killer = server.http.post("/v1/completions", json={"prompt": [token], "max_tokens": 50, **EXACT})
        assert not neighbour.done()
    assert killer.status_code == 500 and "keeps stopping the engine" in killer.text
    assert bits(neighbour.result()) == bits(cold) and server.metric(RESTARTS) == before + 4


def test_all_of_a_replys_state_outlives_a_message_that_cannot_be_decoded(server, command, tmp_path):
    adapter = {"lora_name": "late", "lora_path": write_adapter(tmp_path, command[0])}
    assert server.http.post("/v1/load_lora_adapter", json=adapter).is_success
    fields = EXACT | {"model": "late", "max_tokens": 60, "temperature": 1, "seed": 3, "ignore_eos": False}
    fields |= {"structured_outputs": {"regex": "[a-d]{20}xyz"}, "stop": ["yz"], "frequency_penalty": 1}
    fields |= {"prompt": [faults.GARBLES], "repetition_penalty": 1.3}
    before = server.metric(RESTARTS)
    reply = server.choice(**fields)
    assert server.metric(RESTARTS) == before + 1 and "bad message" in server.log
    assert re.fullmatch("[a-d]{20}x", reply["text"]) and reply["stop_reason"] == "yz"
    with Server(*command, "--lora-modules", f"late={tmp_path}") as sound:
        assert bits(sound.choice(**fields)) == bits(reply)


def test_a_logit_that_is_not_finite_fails_only_its_request(server):
    cold, before = server.cold(**NEIGHBOUR), server.metric(RESTARTS)
    with ThreadPoolExecutor(1) as pool, holding_replies():
        neighbour = pool.submit(server.choice, **NEIGHBOUR)
        wait_for(lambda: server.metric(RUNNING))
        failed = server.http.post("/v1/completions", json={"prompt": [100] * 18 + [NAN_TOKEN] * 20})
        assert not neighbour.done()
    assert failed.status_code == 500 and "isn't finite" in failed.text
    assert bits(neighbour.result()) == bits(cold) and server.metric(RESTARTS) == before


def test_restarts_back_off_while_engines_die_soon_after_starting(server):
    def pauses():
        return [float(seconds) for seconds in re.findall(r"next starts in (\S+) s", server.log)]

    server.complete([100], max_tokens=1)
    earlier, before = len(pauses()), server.metric(RESTARTS)
    for death in range(6):
        wait_for(lambda: server.http.get("/health").status_code == 200)
        server.engine().kill()
        wait_for(lambda death=death: server.metric(RESTARTS) == before + death + 1)
    # It waits for an engine, and then ends the run of short lives.
    server.complete([100], max_tokens=1)
    server.engine().kill()
    server.complete([100], max_tokens=1)
    assert pauses()[earlier:] == [0.5, 1]


def test_a_new_engine_loads_the_first_ones_files_and_has_a_deadline(narrow_model, tmp_path):
    config = json.loads(Path(narrow_model[0], "config.json").read_text())
    newer = write_toy(tmp_path / "newer", config, toy_weights(config, seed=1))
    (link := tmp_path / "current").symlink_to(narrow_model[0])
    with Server(str(link), *narrow_model[1:], "--watchdog-timeout", "0.1", env=PLANTED) as server:
        before = server.cold(**NEIGHBOUR)
        link.unlink()
        link.symlink_to(newer)
        with hanging_starts():
            server.engine().kill()
            wait_for(lambda: "didn't start within" in server.log, 120)
        assert bits(server.choice(**NEIGHBOUR)) == bits(before)
