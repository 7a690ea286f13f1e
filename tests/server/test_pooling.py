"""The routes that pool, on a server that has several models behind one port."""

import base64
import json
import subprocess
import time

import numpy as np
import pytest

from isoserve import LLM
from isoserve.cli import main
from isoserve.cli.syntax import parse_config
from isoserve.config.several import served_configs
from isoserve.engine.sharing import share_memory
from isoserve.errors import SetupError
from support.faults import cpu_seconds
from support.harness import COMMAND, KEY, Server, wait_for
from support.poolers import write_pipeline, write_pooler

TEXTS = ["a river", "the quiet market", "seven"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in ("embedder", "reranker", "classifier")}
    write_pooler(made["embedder"], "mpnet")
    write_pipeline(made["embedder"], "mean_tokens", "Normalize", max_length=64)
    write_pooler(made["reranker"], "bert", "ForSequenceClassification", num_labels=1)
    write_pooler(
        made["classifier"], "distilbert", "ForSequenceClassification", id2label={0: "bad", 1: "good"}
    )
    return {name: str(folder) for name, folder in made.items()}


@pytest.fixture(scope="module")
def server(tiny_model, folders, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "models.yaml"
    entries = "".join(
        f"  - model: {folder}\n    served-model-name: {name}\n" for name, folder in folders.items()
    )
    config.write_text(f"with-model:\n{entries}")
    with Server(tiny_model, "--config", str(config), "--audit-rate", "1") as server:
        yield server


def embed(server, inputs, **fields):
    return [
        each["embedding"]
        for each in server.post("/v1/embeddings", model="embedder", input=inputs, **fields)["data"]
    ]


def test_the_openai_client_gets_the_librarys_vectors(server, folders):
    expected = LLM(folders["embedder"]).embed(TEXTS, use_tqdm=False)
    reply = server.openai.embeddings.create(model="embedder", input=TEXTS)
    assert [each.embedding for each in reply.data] == [each.outputs.embedding for each in expected]
    assert reply.usage.prompt_tokens == sum(len(each.prompt_token_ids) for each in expected)
    assert reply.system_fingerprint == expected[0].system_fingerprint
    assert (
        embed(server, TEXTS[1])
        == embed(server, expected[1].prompt_token_ids)
        == [expected[1].outputs.embedding]
    )
    [packed] = embed(server, TEXTS[0], encoding_format="base64", embed_dtype="float16", endianness="big")
    assert np.array_equal(np.frombuffer(base64.b64decode(packed), ">f2"), np.float16(reply.data[0].embedding))


@pytest.mark.parametrize("model", ["reranker", "embedder"])
def test_reranking_sorts_by_the_scores(server, model):
    scores = [
        each["score"] for each in server.post("/score", model=model, text_1="bread", text_2=TEXTS)["data"]
    ]
    best = sorted(range(3), key=scores.__getitem__, reverse=True)[:2]
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = server.post(route, model=model, query="bread", documents=TEXTS, top_n=2)["results"]
        assert results == [
            {"index": i, "relevance_score": scores[i], "document": {"text": TEXTS[i]}} for i in best
        ]
    if model == "embedder":
        query, *documents = embed(server, ["bread", *TEXTS])
        assert np.allclose(scores, np.array(documents) @ query, atol=1e-6)


def test_classification_names_the_label_and_pooling_gives_each_token(server):
    for entry in server.post("/classify", model="classifier", input=TEXTS)["data"]:
        assert entry["label"] == ["bad", "good"][np.argmax(entry["probs"])]
        assert sum(entry["probs"]) == pytest.approx(1)
    [rows] = server.post("/pooling", model="embedder", input="a" * 40, task="token_embed")["data"]
    assert np.shape(rows["data"]) == (42, 60)


def test_truncation_keeps_the_special_tokens(server):
    assert embed(server, "a b c d", truncate_prompt_tokens=4) == embed(server, "a b")
    assert embed(server, "a b c d", truncate_prompt_tokens=4, truncation_side="left") == embed(server, "c d")


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/v1/embeddings", {"input": ["a", "b " * 99]}, "Input 1 has at least"),
        ("/v1/embeddings", {"input": []}, "1 to 2048"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "1 to 2048"),
        ("/v1/embeddings", {"input": [[5], [99999]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": [{"a": 1}]}, "Input 0"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, "is_matryoshka"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 65}, "from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "model": None}, "generates text"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, "tasks are classify"),
        ("/v1/completions", {"prompt": "a"}, "doesn't generate"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "doesn't generate"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"]}, "as many queries"),
        ("/rerank", {"query": "a", "documents": ["b"], "model": "classifier"}, "2 labels"),
    ],
)
def test_a_bad_request_says_why(server, route, body, message):
    response = server.http.post(route, json={"model": "embedder"} | body)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_every_model_is_listed_audited_and_idle_at_no_cost(server, tiny_model):
    assert [each.id for each in server.openai.models.list()] == [
        tiny_model,
        "embedder",
        "reranker",
        "classifier",
    ]
    assert "`classifier`" in server.http.post("/v1/embeddings", json={"model": "x", "input": "a"}).text
    embed(server, "a " * 50)
    wait_for(lambda: server.metric("isoserve:audits_total", model_name="embedder", result="equal"))
    assert not server.metric("isoserve:audits_total", result="mismatch")
    reranker = list(server.engines())[2]

    def reranker_is_idle():
        before = cpu_seconds(reranker)
        time.sleep(0.3)
        return before and cpu_seconds(reranker) == before

    wait_for(reranker_is_idle)


def test_one_models_crash_leaves_the_others_serving_and_its_bits_as_they_were(server):
    before = embed(server, TEXTS)
    list(server.engines())[1].kill()
    assert server.short_chat().status_code == 200 and embed(server, TEXTS) == before
    assert server.metric("isoserve:engine_restarts_total") == 1


def test_verify_takes_an_embedder(server, folders, capsys):
    assert (
        main(["verify", "--url", server.url, "--model", "embedder", "--api-key", KEY, "--checks", "listed"])
        == 0
    )
    assert main(["verify", folders["reranker"]]) == 0
    assert capsys.readouterr().out.count("identical, 10 of 10") == 5


def test_run_batch_answers_the_routes(server, folders, tmp_path):
    lines = [("/v1/embeddings", {"input": TEXTS}), ("/score", {"queries": "a", "documents": "a"})]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(
        "\n".join(json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in lines)
    )
    subprocess.run([*COMMAND, "run-batch", folders["embedder"], "-i", source, "-o", target], check=True)
    vectors, scores = (
        json.loads(line)["response"]["body"]["data"] for line in target.read_text().splitlines()
    )
    assert [each["embedding"] for each in vectors] == embed(server, TEXTS) and scores[0]["score"] == 1


def test_models_share_one_budget(tiny_model, folders):
    other = json.dumps({"model": tiny_model, "served_model_name": "second"})
    flags = [
        tiny_model,
        "--with-model",
        folders["embedder"],
        "--with-model",
        other,
        "--gpu-memory-utilization=0.5",
    ]
    first, embedder, second = share_memory(served_configs(parse_config("isoserve serve", flags)))
    assert first.neighbour_bytes == second.neighbour_bytes > 2 * 300 * 2**20
    assert first.num_cache_sharers == 2
    assert second.gpu_memory_utilization == 0.5
    assert embedder.model == folders["embedder"]


@pytest.mark.parametrize(
    ("value", "message"),
    [("m", "Two models are named 'm'"), ('{"model": "n", "port": 1}', "--port"), ("{", "JSON")],
)
def test_a_bad_extra_model_is_refused(value, message):
    with pytest.raises(SetupError, match=message):
        served_configs(parse_config("isoserve serve", ["m", "--with-model", value]))
