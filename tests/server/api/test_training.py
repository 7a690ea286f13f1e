"""The routes for training, on a server with two replicas."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from isoserve import LLM, SamplingParams
from support.faults import PLANTED, RESTARTS, SAMPLED, holding_replies, interrupted_stream, scored
from support.harness import Server, error_message, wait_for
from support.toys import WIDE, toy_config, toy_weights, write_toy

CONFIG = toy_config(WIDE, hidden_size=32, intermediate_size=32, head_dim=16)
OLD, NEW = toy_weights(CONFIG), toy_weights(CONFIG, seed=1)
SOME = {"model.norm.weight": OLD["model.norm.weight"]}
GENERATE = "/inference/v1/generate"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("training")
    for name, weights in {"old": OLD, "new": NEW, "some": SOME, "mixed": NEW | SOME}.items():
        write_toy(root / name, CONFIG, weights)
    return root


@pytest.fixture(scope="module")
def expected(root):
    """By checkpoint: the fingerprint and the reply of a fresh start."""
    params, replies = SamplingParams(max_tokens=100, seed=7, logprobs=0, ignore_eos=True), {}
    for name in ("old", "new", "mixed"):
        [result] = LLM(root / name, skip_tokenizer_init=True).generate(
            SAMPLED["prompt"], params, use_tqdm=False
        )
        pairs = zip(result.outputs[0].token_ids, result.outputs[0].logprobs, strict=True)
        replies[name] = result.system_fingerprint, [(token, top[token].logprob) for token, top in pairs]
    return replies


@pytest.fixture(scope="module")
def running(root):
    flags = "--skip-tokenizer-init --spec-method none -dp 2 --threads 1 --audit-rate 1 --enable-sleep-mode"
    with Server(str(root / "old"), *flags.split(), env=PLANTED) as server:
        yield server
        assert "Traceback" not in server.log and "An audit failed" not in server.log


@pytest.fixture
def server(running):
    assert running.post("/collective_rpc", method="reload_weights") == {"results": [None]}
    return running


def reply(server):
    """The prompt's choices are spread over the replicas, and must agree."""
    body = server.complete(**SAMPLED | {"prompt": [SAMPLED["prompt"]] * 12})
    first, *others = map(scored, body["choices"])
    assert others == [first] * 11
    return body["system_fingerprint"], first


def update(server, folder):
    return server.http.post("/update_weights", json={"update_info": {"weights_path": str(folder)}})


def kill_engines(server):
    restarts, engines = server.metric(RESTARTS), list(server.engines())
    for engine in engines:
        engine.kill()
    wait_for(lambda: server.metric(RESTARTS) == restarts + len(engines))


def test_an_update_waits_for_running_replies_and_holds_new_ones(server, root, expected):
    with ThreadPoolExecutor() as pool:
        futures = []

        def start_update():
            futures.append(pool.submit(server.post, "/start_weight_update"))
            futures.append(pool.submit(update, server, root / "new"))
            with pytest.raises(TimeoutError):
                futures[1].result(0.1)

        assert scored(*interrupted_stream(server, start_update, **SAMPLED)) == expected["old"][1]
        assert futures[1].result().json()["system_fingerprint"] == expected["new"][0]
        held = pool.submit(reply, server)
        assert update(server, root / "some").status_code == 200 and not held.done()
        server.post("/finish_weight_update", weight_version="7")
        assert held.result() == expected["mixed"]
    info = {"weight_version": "7", "system_fingerprint": expected["mixed"][0]}
    assert server.http.get("/weight_info").json() == info


def test_a_pause_aborts_by_default(server, expected):
    with holding_replies(), ThreadPoolExecutor() as pool:
        before = server.metric("vllm:generation_tokens_total")
        pending = pool.submit(server.choice, **SAMPLED)
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > before)
        pausing = pool.submit(server.post, "/pause?clear_cache=false")
        choice = pending.result()
    assert pausing.result() == {"status": "paused"} and server.http.get("/is_paused").json()["is_paused"]
    assert choice["finish_reason"] == "abort" and scored(choice) == expected["old"][1][: len(scored(choice))]
    assert server.post("/resume") == {"status": "resumed"} and reply(server) == expected["old"]


def test_engines_that_die_asleep_come_back_with_every_update(server, root, expected):
    assert update(server, root / "new").status_code == 200
    assert server.post("/sleep?level=2") == {"status": "sleeping", "level": 2}
    assert server.post("/wake_up?tags=weights") == {"status": "sleeping", "tags": ["weights"]}
    assert update(server, root / "some").status_code == 200
    ready = server.log.count("The new engine is ready")
    kill_engines(server)
    wait_for(lambda: server.log.count("The new engine is ready") == ready + 2)
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert server.post("/wake_up?tags=kv_cache")["status"] == "awake"
    assert reply(server) == expected["mixed"]


def test_a_folder_is_not_needed_once_several_updates_have_replaced_it(server, root, expected, tmp_path):
    whole = shutil.copytree(root / "old", tmp_path / "whole")
    rest = write_toy(tmp_path / "rest", CONFIG, {name: NEW[name] for name in NEW.keys() - SOME.keys()})
    assert [update(server, each).status_code for each in (whole, rest, root / "some")] == [200] * 3
    shutil.rmtree(whole)
    kill_engines(server)
    assert reply(server) == expected["mixed"]


def test_an_engine_never_comes_back_with_other_weights(server, root, expected, tmp_path):
    folder = shutil.copytree(root / "new", tmp_path / "step")
    assert update(server, folder).status_code == 200
    write_toy(folder, CONFIG, OLD)
    # The running engines have their own copy.
    server.post("/sleep?level=2")
    server.post("/wake_up")
    assert reply(server) == expected["new"]
    kill_engines(server)
    wait_for(lambda: "Can't start a new engine" in server.log)
    assert server.http.get("/health").status_code == 503
    write_toy(folder, CONFIG, NEW)
    assert reply(server) == expected["new"]


def test_a_refused_wake_can_be_mended_and_a_paused_server_exits(root, expected, tmp_path):
    folder = shutil.copytree(root / "old", tmp_path / "model")
    with Server(str(folder), "--skip-tokenizer-init") as server:
        server.post("/sleep?level=2")
        write_toy(folder, CONFIG, NEW)
        assert "has changed" in error_message(server.http.post("/wake_up"))
        assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert update(server, folder).status_code == 200 and server.post("/wake_up")["status"] == "awake"
        assert reply(server) == expected["new"]

        server.post("/pause")
        with server.http.stream("POST", "/v1/completions", json=SAMPLED | {"stream": True}) as held:
            server.process.terminate()
            assert "The server is stopping" in held.read().decode()
        assert server.process.wait(10) == 0


def test_bad_calls_change_nothing(server, root, expected, tmp_path):
    bad = write_toy(tmp_path, CONFIG, NEW | {"zz": NEW["model.norm.weight"]})
    assert "no tensor named 'zz'" in error_message(update(server, bad))
    assert "is no folder" in error_message(update(server, tmp_path / "nowhere"))
    assert "has no model.safetensors" in error_message(update(server, root))
    assert "weights_path" in error_message(update(server, "a\0"))
    for path, body, said in [
        ("/update_weights", {"update_info": {"names": ["a"]}}, "NCCL"),
        ("/init_weight_transfer_engine", {"init_info": {"master_port": 1}}, "NCCL"),
        ("/collective_rpc", {"method": "save"}, "only the method reload_weights"),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"a": 1}}, "takes only"),
        ("/sleep?level=3", None, "level"),
        ("/pause?mode=x", None, "mode"),
        ("/wake_up?tags=x", None, "tags"),
    ]:
        assert said in error_message(server.http.post(path, json=body))
    assert reply(server) == expected["old"]
    assert server.http.get("/get_world_size").json() == {"world_size": 2}


def test_token_ids_in_and_out(server, expected):
    params = {"max_tokens": 100, "seed": 7, "logprobs": 1, "ignore_eos": True, "detokenize": False}
    body = {"token_ids": SAMPLED["prompt"], "sampling_params": params}

    def pairs(*choices):
        positions = [each for choice in choices for each in choice["logprobs"]["content"]]
        assert [each["token_id"] for each in positions] == [t for c in choices for t in c["token_ids"]]
        return [(each["token_id"], each["logprob"]) for each in positions]

    whole = server.post(GENERATE, **body)
    assert (whole["system_fingerprint"], pairs(*whole["choices"])) == expected["old"]
    streamed = [chunk["choices"][0] for chunk in server.stream(GENERATE, **body)]
    assert pairs(*streamed) == expected["old"][1] and streamed[-1]["finish_reason"] == "length"

    # Rescoring the rollout gives the logprobs with which it was sampled.
    rollout = SAMPLED["prompt"] + whole["choices"][0]["token_ids"]
    scores = server.post(GENERATE, token_ids=rollout, sampling_params={"max_tokens": 1, "prompt_logprobs": 0})
    rescored = [
        (token, top[str(token)]["logprob"])
        for token, top in list(zip(rollout, scores["prompt_logprobs"], strict=True))[20:]
    ]
    assert rescored == expected["old"][1]
    assert "features" in error_message(server.http.post(GENERATE, json=body | {"features": {}}))
    assert "token id 9999" in error_message(server.http.post(GENERATE, json=body | {"token_ids": [9999]}))
