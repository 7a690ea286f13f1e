"""`verify` passes what is sound, and names each planted fault rightly."""

import json
import os
import random
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from isoserve.cli import main
from isoserve.cli.verify.answers import Answer, Token
from isoserve.cli.verify.compare import Verdict, compare
from support.harness import COMMAND, HELLO, KEY
from support.toy_families import write_adapter

# Each process that Python starts runs this, and the engine's plants the faults.
PLANT = """
import sys
if "isoserve.engine.process" in sys.orig_argv:
    from isoserve.engine.engine import Engine
    from isoserve.engine.sequence import Sequence
{}
"""
FAULTS = """
    key, record = Sequence.block_key, Engine._process_output
    # A page's key covers half of its tokens.
    Sequence.block_key = lambda self, parent, index: (parent, key(self, parent, index)[1][:32])

    def faulty(self, span, *rest):
        sequence, output = span.sequence, record(self, span, *rest)
        resumed = span.start and not sequence.num_cached_tokens and len(sequence.token_ids) == 128
        if output and (span.draft_token_ids or sequence.was_preempted or (resumed and span.num_tokens > 30)):
            output.logprobs[0].values[0] -= 2**-10
        return output

    Engine._process_output = faulty
"""
BAD_MESSAGE = """
    import os
    from isoserve.ipc.channel import Channel
    send = Channel.send_nowait

    def faulty(self, data):
        if len(data) > 65536 and not os.path.exists(__file__ + ".done"):
            open(__file__ + ".done", "w").close()
            data += b"trailing"
        send(self, data)

    Channel.send_nowait = faulty
"""


def table(text):
    """Each check's result and condition."""
    rows = (re.split("  +", line) for line in text.splitlines() if re.match(r"[a-z-]+  ", line))
    return {name: " | ".join(rest) for name, *rest in rows if name != "check"}


def verify_model(model, flags, folder=None, plant=None):
    env = dict(os.environ)
    if plant:
        (folder / "sitecustomize.py").write_text(PLANT.format(plant))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(folder), env.get("PYTHONPATH"))))
    command = [*COMMAND, "verify", model, "--skip-tokenizer-init", "--threads", "1", *flags.split()]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert "check " in done.stdout, done.stderr
    return done.returncode, table(done.stdout), done.stdout


def test_a_sound_deployment_passes_every_check(odd_model, tmp_path, mock):
    # At this length one prompt's scores make a large message, however the requests fall into steps.
    (tmp_path / "serve.yaml").write_text("max-model-len: 320\ndata-parallel-size: 2\napi-key: secret\n")
    adapter, taken = write_adapter(tmp_path / "adapter", odd_model), mock().server_port
    flags = f"--config {tmp_path}/serve.yaml --host 127.0.0.1 --port {taken} --max-num-queued-reqs 1"
    status, rows, text = verify_model(odd_model, f"{flags} --enable-lora --lora-modules a={adapter}")
    assert rows.pop("images") == "skipped | the model reads only text"
    assert status == 0 and len(rows) == 10, text
    assert all(row.startswith("identical") for row in rows.values()), text


def test_a_check_whose_condition_cannot_happen_says_so(odd_model):
    flags = "--max-model-len 40 --max-num-seqs 1 --no-enable-prefix-caching --spec-method none"
    status, rows, text = verify_model(odd_model, f"{flags} --max-logprobs 0")
    assert status == 0, text
    ran = [name for name, row in rows.items() if not row.startswith("skipped | ")]
    assert ran == ["preempted", "long-chats"], text
    assert rows["cached"] == "skipped | prefix caching is off"


def test_faults_in_the_engine_are_named(odd_model, tmp_path):
    flags = (
        "--max-model-len 128 --max-num-batched-tokens 300 --checks chunked,preempted,speculated,shared-prefix"
    )
    status, rows, text = verify_model(odd_model, flags, tmp_path, FAULTS)
    assert status == 5
    assert rows["shared-prefix"].startswith("another request's answer"), text
    for name in ("chunked", "preempted", "speculated"):
        assert rows[name].startswith("only logprobs differ") and "0.00098" in rows[name], text
    token = r"'token_id:\d+' \(id \d+\) with logprob -[\d.]+"
    assert re.search(rf"preempted, request \d: reply token \d+ is {token} against {token}", text)


def test_a_bad_message_fails_though_the_server_hides_it(odd_model, tmp_path):
    flags = "--max-model-len 320 --no-enable-prefix-caching --checks large-messages"
    status, _, text = verify_model(odd_model, flags, tmp_path, BAD_MESSAGE)
    assert status == 4 and "an engine: it had to be replaced" in text


def honest(prompt, *_):
    """For each token, the logprobs of two candidates. The third token is a near tie."""
    draw = random.Random(prompt)
    best = [-draw.random() / 10 - 1 for _ in range(5)]
    gaps = (3, 3, 0.01, 3, 3)
    # Prompts hold a random run id, so the words are long enough never to meet by chance.
    words = (f" w{draw.getrandbits(48):012x}" for _ in gaps)
    return [{word: top, " other": top - gap} for word, top, gap in zip(words, best, gaps, strict=True)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = json.dumps(body.get("messages") or body.get("prompt"))
        with mock.lock:
            steps = mock.model(prompt, [earlier for earlier, _ in mock.asked])
            mock.asked.append((prompt, body))
        if self.path not in mock.routes or body.keys() & mock.refuses:
            return self.reply(400, {"error": {"message": "No \x1b[2J"}})
        words = [max(step, key=step.get) for step in steps]
        entries = [
            {
                "token": word,
                "logprob": step[word],
                "top_logprobs": [{"token": t, "logprob": step[t]} for t in step],
            }
            for word, step in zip(words, steps, strict=True)
        ]
        choice = {"message": {"content": "".join(words)}} if "messages" in body else {"text": "".join(words)}
        choice |= {"logprobs": {"content": entries} if "logprobs" in body else None}
        self.reply(*mock.edit(200, {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}))

    def reply(self, status, body):
        self.server.heard.add((self.path, self.headers["Authorization"]))
        self.send_response(status)
        if status == 307:
            self.send_header("Location", body)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, model=honest, refuses=(), routes=None, models=("m",), edit=lambda *reply: reply):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model, self.refuses, self.models, self.edit = model, set(refuses), models, edit
        self.routes = routes or ("/v1/chat/completions", "/v1/completions")
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.asked, self.heard = [], set()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()


@pytest.fixture
def mock():
    servers = []
    yield lambda *args, **options: servers.append(Mock(*args, **options)) or servers[-1]
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def verify(capsys):
    def run(*arguments):
        status = main(["verify", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def nudged(position, amount, always=False):
    """From the second time that it sees a prompt, one token's logprob is lower."""

    def model(prompt, earlier):
        steps = honest(prompt)
        if always or prompt in earlier:
            steps[position][next(iter(steps[position]))] -= amount
        return steps

    return model


def previous(prompt, earlier):
    return honest(earlier[-1] if prompt in earlier else prompt)


def first_with_the_prefix(prompt, earlier):
    """Wrong from the start, so that no cold answer shows it."""
    return honest(next((other for other in earlier if other[:80] == prompt[:80]), prompt))


STRICT = ("logprobs", "cache_salt", "cache_prompt", "return_token_ids", "prompt_logprobs")


@pytest.mark.parametrize(
    ("model", "refuses", "status", "words"),
    [
        (honest, (), 0, "No difference: 6 passed, 1 skipped"),
        (honest, STRICT, 0, "gives no logprobs"),
        (nudged(1, 0.001), (), 2, "only logprobs differ, 8 of 8 (logprobs by up to 0.001)"),
        (nudged(2, 0.02), (), 3, "tokens differ at a near tie"),
        (nudged(2, 0.02), STRICT, 4, "no logprobs show why"),
        (nudged(1, 2), (), 5, "too large for rounding"),
        (nudged(1, 4), (), 5, "(they are at least 3 apart)"),
        (previous, (), 5, "another request's answer"),
        (previous, STRICT, 5, "it is the answer to question 8"),
        (first_with_the_prefix, (), 5, "the very tokens and logprobs of 'prime numbers' after 30 words"),
    ],
)
def test_a_servers_fault_is_named(mock, verify, model, refuses, status, words):
    server = mock(model, refuses)
    found, text = verify("--url", server.url)
    assert found == status and words in text, text
    assert status == 5 or "another request's" not in text
    assert "may have used its cache" in text and "\x1b" not in text
    assert {path for path, _ in server.heard} == {"/v1/models", "/v1/chat/completions"}


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        # The chosen token comes first.
        ({"a": -1, "b": -1.1}, {"b": -1, "a": -1.1}, Verdict.DRIFT),
        ({"a": -1, "b": -1.1}, {"b": -1, "a": -3}, Verdict.TOO_LARGE),
        ({"a": -1, "c": -4}, {"b": -1, "c": -4}, Verdict.TOO_LARGE),
        ({"a": -1, "c": -1.1}, {"b": -1, "c": -1.1}, Verdict.UNEXPLAINED),
        ({"a": -1, "<eos>": -1.1, "c": -9}, {"": -1, "a": -1.1}, Verdict.UNEXPLAINED),
        ({"a": -1, "b": -3}, {"b": -3, "a": -1}, Verdict.UNEXPLAINED),
        ({"a": -1, "b": -9}, {"b": -2, "a": -1}, Verdict.TOO_LARGE),
    ],
)
def test_only_logprobs_that_show_it_make_a_parting_drift_or_a_fault(first, second, verdict):
    tokens = [Token(None, *next(iter(top.items())), top) for top in (first, second)]
    a, b = (Answer({"text": token.text}, [token]) for token in tokens)
    assert compare(a, b, 0.5, strict=False).verdict is compare(b, a, 0.5, strict=False).verdict is verdict
    same = (a.tokens, a.prompt_logprobs) == (b.tokens, b.prompt_logprobs)
    assert same or compare(a, b, 0.5).verdict is not Verdict.IDENTICAL


def test_a_server_without_chats_that_breaks(mock, verify):
    server = mock(routes=["/v1/completions"], edit=lambda *reply: (200, []) if server.asked[12:] else reply)
    status, text = verify("--url", server.url, "--checks", "batched")
    assert status == 4 and "through /completions" in text and "isn't a completion" in text


def test_isoserve_over_http(tiny, verify, tmp_path):
    assert verify("--url", tiny.url, "--api-key", "wrong")[1].endswith("set --api-key.\n")
    status, text = verify("--url", tiny.url, "--api-key", KEY, "--checks", "batched,cached")
    assert status == 0 and "took nothing from the cache" in text
    assert re.fullmatch(r"identical, 4 of 4 \| \d+ tokens from the cache", table(text)["cached"])
    bodies = [{"messages": HELLO, "n": 2, "stream": True}, {"prompt": ["a", "b c"], "echo": True}]
    file = write(tmp_path, *(body | {"max_tokens": 3} for body in bodies), {"prompt": []})
    keys = ("--api-key", KEY, "--against-api-key", KEY)
    status, text = verify("--url", tiny.url, "--requests", file, "--against", tiny.url, *keys)
    assert status == 0 and re.search(r"\n2 +identical\n1 +refused by both\n2 may sample", text), text


def write(folder, *lines):
    # As Windows saves it.
    text = "".join(f"{json.dumps(line)}\r\n\r\n" for line in lines)
    (folder / "requests.jsonl").write_bytes(text.encode("utf-8-sig"))
    return folder / "requests.jsonl"


def calling(id, arguments):
    def edit(status, body):
        call = {"id": id, "function": {"name": "f", "arguments": arguments}}
        body["choices"][0]["message"] = {"content": None, "tool_calls": [call]}
        return status, body

    return {"edit": edit}


CALL = calling("one", '{"a": 1, "b": 2}')


@pytest.mark.parametrize(
    ("first", "second", "status", "words"),
    [
        ({}, {"refuses": STRICT}, 0, "gave no logprobs for 1"),
        ({}, {"model": nudged(2, 0.02, True)}, 3, "line 1 ('x'): tokens differ at a near tie: reply token 2"),
        ({}, {"edit": lambda s, body: (s, body | {"usage": {"prompt_tokens": 7}})}, 4, "prompts differ"),
        ({}, {"refuses": ["messages"]}, 4, r"answered 400 'No \x1b[2J'"),
        (CALL, calling("two", '{"b":2,"a":1}'), 0, "identical"),
        (CALL, calling("one", '{"a": 1}'), 4, "replies differ: tool calls"),
        (CALL, {}, 4, "(the tokens are the same)"),
        ({"refuses": ["messages"]}, {"refuses": ["messages"]}, 1, "No request could be compared"),
    ],
)
def test_a_replay_says_where_two_servers_part(mock, verify, tmp_path, first, second, status, words):
    line = {"custom_id": "x", "url": "/v1/chat/completions", "body": {"messages": HELLO}}
    file = write(tmp_path, line, line | {"url": "/v1/load_lora_adapter"})
    found, text = verify("--url", mock(**first).url, "--requests", file, "--against", mock(**second).url)
    assert found == status and words in text and "skipped: neither" in text, text


def test_each_server_gets_its_own_key_and_model(mock, verify, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "ambient")
    a, b = mock(models=("base", "sql")), mock(models=("other",))
    file = write(tmp_path, {"model": "sql", "prompt": "Hi", "temperature": 0.7, "n": 3, "stream": True})
    status, text = verify("--url", a.url, "--api-key", "a", "--requests", file, "--against", b.url)
    assert status == 0 and "ran 'other' for 'sql'" in text and "1 may sample" in text
    [(_, to_a)], [(_, to_b)] = a.asked, b.asked
    assert (to_a.pop("model"), to_b.pop("model")) == ("sql", "other")
    assert to_a == to_b == {"prompt": "Hi", "temperature": 0, "logprobs": 5, "return_token_ids": True}

    moved = mock(edit=lambda *_: (307, f"{b.url}/v1/completions"))
    status, text = verify(
        "--url", a.url, "--requests", file, "--against", moved.url, "--against-api-key", "c"
    )
    assert status == 1 and "answered 307" in text
    keys = [{key for _, key in server.heard} for server in (a, b, moved)]
    assert keys == [{"Bearer a", None}, {None}, {"Bearer c"}]


@pytest.mark.parametrize("bad", [[1], {"body": 1}, {"input": "Hi"}])
def test_a_bad_line_is_named_before_anything_is_sent(mock, verify, tmp_path, bad):
    server, file = mock(), write(tmp_path, {"prompt": "Hi"}, bad)
    status, text = verify("--url", server.url, "--requests", file, "--against", server.url)
    assert status == 1 and "Line 3 of" in text and not server.heard
