"""Large requests and slow chat templates stay off the event loop, and templates are sandboxed."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from isoserve import RequestError
from isoserve.config import Config, TextConfig
from isoserve.processing.templates.budget import UNLIMITED, OverBudget, RenderBudget
from isoserve.processing.templates.chat import ChatTemplate
from isoserve.server import protocol
from isoserve.server.preprocess import Preprocessor
from support.harness import HELLO, error_message, gone, wait_for

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10**10 }}", "512 MiB"),
        ("{{ raise_exception('\\ud800') }}", "template failed"),
    ],
)
def test_a_requests_template_is_sandboxed(everything, template, reason):
    assert reason in error_message(everything.short_chat(chat_template=template))
    assert (
        everything.short_chat(chat_template="{{ 6 * 7 }}", return_prompt_text=True).json()["prompt_text"]
        == "42"
    )


def render(template, budget=UNLIMITED):
    tokenizer = SimpleNamespace(named_tokens={}, settings={"chat_template": template})
    return ChatTemplate(tokenizer, TextConfig()).render(HELLO, budget=budget)


def test_a_template_may_write_only_so_much(monkeypatch):
    monkeypatch.setattr("isoserve.processing.templates.chat.MAX_LENGTH", 10)
    with pytest.raises(RequestError, match="at most 10 characters"):
        render("{{ 'a' * 11 }}")


def test_the_models_template_is_sandboxed():
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ ''.__class__.__mro__ }}")


@pytest.mark.parametrize(
    "template",
    [
        ENDLESS,
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ 9 ** 999999999 }}",
        "{{ 'a' * 9999999999 }}",
    ],
)
def test_a_slow_template_is_interrupted_at_its_budget(template):
    with pytest.raises(OverBudget):
        render(template, RenderBudget(seconds=0.003))


def test_endless_templates_hold_up_only_each_other(everything):
    def renderers():
        children = psutil.Process(everything.process.pid).children()
        return {
            child
            for child in children
            if not gone(child) and "isoserve.ipc.subprocess_pool" in child.cmdline()
        }

    # A dead one is replaced, so the next two are those that render the templates.
    for old in renderers():
        old.kill()
        wait_for(lambda: gone(old) and old.num_threads() == 1)  # noqa: B023
    held = set()

    def hold():
        # Stopped, they stay busy for however long the other requests take.
        for renderer in renderers() - held:
            renderer.suspend()
            held.add(renderer)
        return len(held) == 2

    with ThreadPoolExecutor(2) as pool:
        slow = [
            pool.submit(everything.short_chat, chat_template=ENDLESS),
            pool.submit(everything.short_chat, chat_template_kwargs={"spin": 99999}),
        ]
        try:
            wait_for(hold)
            for size in (1, 2**15, 2**21):
                assert everything.short_chat(user="a" * size, stream=True).text.endswith("[DONE]\n\n")
        finally:
            for renderer in held:
                renderer.resume()
        assert all("takes more than 0.5 seconds" in error_message(each.result()) for each in slow)


def preprocess(fields, slow_under=0):
    """Returns where each attempt ran. The handler exceeds any time limit below `slow_under` seconds."""
    attempts = []

    def handler(service, fields, context):
        on_loop = threading.current_thread() is threading.main_thread()
        attempts.append("loop" if on_loop else "subprocess" if context.budget.in_subprocess else "thread")
        if context.budget.seconds < slow_under:
            raise OverBudget

    preprocessor = Preprocessor(SimpleNamespace(config=Config(model="m"), serving=lambda name: None))
    asyncio.run(
        preprocessor.run(handler, json.dumps(fields).encode(), SimpleNamespace(headers={}, receive=None))
    )
    return attempts


@pytest.mark.parametrize(
    ("fields", "where"),
    [
        ({"messages": HELLO, "n": 128}, "loop"),
        ({"prompt": [7] * 1000}, "loop"),
        ({"prompt": "a" * protocol.SMALL_BODY}, "thread"),
        ({"prompt": ["a", "b"], "n": 65}, "thread"),
        ({"prompt": "a", "n": "999"}, "thread"),
        ({"prompt": "a", "bad_words": ["b"] * 128}, "thread"),
        ({"input": "a", "previous_response_id": "resp_1"}, "thread"),
    ],
)
def test_only_a_small_and_simple_request_is_preprocessed_on_the_event_loop(fields, where):
    assert preprocess(fields) == [where]


def test_a_request_whose_template_is_slow_starts_again_further_from_the_event_loop():
    assert preprocess({}, slow_under=0.1) == ["loop", "thread"]
    assert preprocess({}, slow_under=60) == ["loop", "thread", "subprocess"]


def test_a_long_rendered_prompt_exceeds_a_budget():
    assert render("{{ 'a' * 10 }}", RenderBudget(characters=10)) == "a" * 10
    with pytest.raises(OverBudget):
        render("{{ 'a' * 11 }}", RenderBudget(characters=10))
