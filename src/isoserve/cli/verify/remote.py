"""`isoserve verify --url`: the checks that need only HTTP."""

import asyncio
import random
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from isoserve.cli.verify import pooling
from isoserve.cli.verify.answers import CHAT, COMPLETIONS, Answer, Failure, Json
from isoserve.cli.verify.compare import Finding, Verdict, compare, is_copy
from isoserve.cli.verify.images import image_chat
from isoserve.cli.verify.report import Row, Skipped, chosen, conclude, progress
from isoserve.cli.verify.server import Server, logprob_fields
from isoserve.errors import SetupError

_TOPICS = (
    *("the planets", "prime numbers", "baking bread", "the Roman empire", "how bees live", "chess openings"),
    *("volcanoes", "sorting a list", "the violin", "sailing", "vaccines", "glaciers"),
)
_WORDS = "stay kind brief clear and use plain words when you give a short true answer to each user"
_SLOW_SECONDS = 0.5


class _NoRoute(SetupError):
    """The model answers neither chats nor completions."""


class Question(NamedTuple):
    """One request of a check. Its `name` appears in the report."""

    name: str
    # What the user and the assistant said, in turn. Some templates have no system role.
    turns: tuple[str, ...]
    max_tokens: int = 24
    prompt_logprobs: bool = False
    # If this is set, the question has one turn, which starts with the image of this name.
    image: str = ""


class Session:
    """Sends the checks' requests to one server. It finds the fields that work, and caches cold answers."""

    def __init__(self, server: Server, tolerance: float) -> None:
        self._server, self._tolerance = server, tolerance
        self._cold_answers: dict[Question, Answer] = {}
        # This is new for each run, so that no prompt meets an earlier run's cache.
        self._run = secrets.token_hex(3)
        context = server.models.get(server.model, {}).get("max_model_len")
        self.context = context if isinstance(context, int) else 4096
        self.route, self._fields = self._find_route(), dict[str, object]()
        answer = None
        for fields in (logprob_fields(self.route), {"return_token_ids": True}):
            if taken := self._try(fields):
                answer, self._fields = taken, self._fields | fields
        self.has_logprobs = bool(answer and answer.has_logprobs)
        self._takes_cache_salt = bool(self._try({"cache_salt": self._run}))
        # This field asks llama.cpp for a cold run.
        self._no_cache_fields = {"cache_prompt": False} if self._try({"cache_prompt": False}) else {}
        # The most that a cold answer took from the cache, if the server says.
        self.most_cached: int | None = None

    def _find_route(self) -> str:
        failures = []
        for self.route in (CHAT, COMPLETIONS):
            try:
                self._post(Question("", ("Hello",), 1), {})
                return self.route
            except Failure as failure:
                failures.append(f"{self.route}: {failure}")
        raise _NoRoute(f"No route answers ({'; '.join(failures)}); check --url and --model.")

    def _try(self, fields: Json) -> Answer | None:
        try:
            return self._post(Question("", ("Hello",), 2), self._fields | fields)
        except Failure:
            return None

    def _post(self, question: Question, fields: Json, delay: float = 0.0) -> Answer:
        body: Json = {"model": self._server.model, "temperature": 0, "max_tokens": question.max_tokens}
        if question.image:
            body["messages"] = image_chat(question.image, question.turns[0])
        elif self.route == CHAT:
            roles = ("user", "assistant")
            body["messages"] = [{"role": roles[i % 2], "content": t} for i, t in enumerate(question.turns)]
        else:
            body["prompt"] = "\n".join(question.turns) + "\n"
        body |= {"prompt_logprobs": 20} if question.prompt_logprobs else {}
        return self._server.ask(self.route, body | fields, delay)[0]

    def preamble(self, name: str, words: int) -> str:
        """Returns text that shares no prefix with the text for any other name."""
        draw = random.Random(f"{self._run} {name}")
        rules = " ".join(draw.choices(_WORDS.split(), k=min(words, self.context // 4)))
        return f"{draw.randrange(10**6)}. Rules: {rules}."

    def ask(self, question: Question, cache: str | None = None, delay: float = 0.0) -> Answer:
        """Requests that name one `cache` may share it. Without one, the server is asked to use none."""
        fields = self._fields | (self._no_cache_fields if cache is None else {})
        if self._takes_cache_salt:
            fields["cache_salt"] = f"{self._run}-{cache or secrets.token_hex(8)}"
        return self._post(question, fields, delay)

    def together(
        self, questions: Sequence[Question], cache: str | None = None, slow: bool = False
    ) -> list[Answer]:
        delays = [_SLOW_SECONDS * (slow and index % 3 == 0) for index in range(len(questions))]
        with ThreadPoolExecutor(len(questions)) as pool:
            return list(pool.map(self.ask, questions, [cache] * len(questions), delays))

    def cold(self, questions: Sequence[Question]) -> list[Answer]:
        """Returns the cold answers. If the server can't skip its cache, only a prompt's first use is cold."""
        for question in questions:
            if question not in self._cold_answers:
                answer = self._cold_answers[question] = self.ask(question)
                if answer.cached_tokens is not None:
                    self.most_cached = max(self.most_cached or 0, answer.cached_tokens)
        return [self._cold_answers[question] for question in questions]

    def compare_with_cold(self, row: Row, questions: Sequence[Question], answers: Sequence[Answer]) -> None:
        for question, cold, answer in zip(questions, self.cold(questions), answers, strict=True):
            others = {
                q.name: other
                for q, other in self._cold_answers.items()
                if (q.turns, q.image) != (question.turns, question.image)
            }
            finding = compare(cold, answer, self._tolerance, others)
            # A cold answer can be wrong too, if the server's cache can't be avoided.
            copied = next((name for name, other in others.items() if is_copy(cold, other)), None)
            if copied and finding.verdict is not Verdict.FOREIGN:
                finding = Finding(Verdict.FOREIGN, f"it has the very tokens and logprobs of {copied}")
            row.add(question.name, finding)


def _questions(session: Session, name: str, lengths: Sequence[int]) -> list[Question]:
    return [
        Question(
            f"{name} {i + 1}", (f"{session.preamble(f'{name} {i}', words)} Tell me about {_TOPICS[i]}.",)
        )
        for i, words in enumerate(lengths)
    ]


def _probes(session: Session) -> list[Question]:
    session.cold(questions := _questions(session, "question", (1, 5, 12, 20, 33, 50, 80, 150)))
    return questions


def _hits(answers: Sequence[Answer]) -> str:
    counts = [answer.cached_tokens for answer in answers if answer.cached_tokens is not None]
    if not counts:
        return "unconfirmed: the server doesn't report cached tokens"
    if not any(counts):
        raise Skipped("the server took nothing from a cache")
    return f"{sum(counts)} tokens from the cache"


def _repeated(session: Session, row: Row) -> str:
    questions = _probes(session)[::2]
    session.compare_with_cold(row, questions, [session.ask(question) for question in questions])
    return "each alone again"


def _batched(session: Session, row: Row) -> str:
    questions = _probes(session)
    session.compare_with_cold(row, questions, session.together(questions))
    return f"{len(questions)} sent at once"


def _cached(session: Session, row: Row) -> str:
    questions, answers = _probes(session)[4:], []
    for question in questions:
        session.ask(question, "cached")
        answers.append(session.ask(question, "cached"))
    session.compare_with_cold(row, questions, answers)
    return _hits(answers)


def _shared_prefix(session: Session, row: Row) -> str:
    questions = [
        Question(f"{topic!r} after {words} words", (f"{start} Tell me about {topic}.",))
        for words, start in ((words, session.preamble(f"shared {words}", words)) for words in (30, 130, 1000))
        for topic in _TOPICS[:2]
    ]
    session.cold(questions)
    answers = [session.ask(question, "shared") for question in questions]
    session.compare_with_cold(row, questions, answers)
    return _hits(answers)


def _long_chats(session: Session, row: Row) -> str:
    chats, turns, start = 4, min(len(_TOPICS), session.context // 80), session.preamble("chats", 60)
    if turns < 2:
        raise Skipped("the context has no room for two turns")
    histories: list[tuple[str, ...]] = [()] * chats
    questions, answers = [], []
    for turn in range(turns):
        asked = []
        for chat, history in enumerate(histories):
            text = f"{'' if turn else start} Tell me about {_TOPICS[(turn + 3 * chat) % len(_TOPICS)]}."
            asked.append(Question(f"turn {turn + 1} of chat {chat + 1}", (*history, text.strip()), 8))
        replies = session.together(asked, "chats")
        histories = [(*q.turns, a.output["text"] or "...") for q, a in zip(asked, replies, strict=True)]
        if turn in (turns // 2 - 1, turns - 1):
            questions += asked
            answers += replies
    session.compare_with_cold(row, questions, answers)
    return f"{chats} chats of {turns} turns at once"


def _large_messages(session: Session, row: Row) -> str:
    questions = [
        q._replace(max_tokens=2, prompt_logprobs=True)
        for q in _questions(session, "scored prompt", [300] * 4)
    ]
    if not session.cold(questions[:1])[0].prompt_logprobs:
        raise Skipped("the server gives no prompt_logprobs")
    session.cold(questions)
    session.compare_with_cold(row, questions * 4, session.together(questions * 4, "scored", slow=True))
    return "16 sent at once with prompt_logprobs 20, some read late"


def _images(session: Session, row: Row) -> str:
    seed, asked = (
        session.preamble("images", 1),
        ((1, "Describe it."), (2, "Describe it."), (1, "What colour is it?")),
    )
    questions = [
        Question(f"{text!r} about image {number}", (text,), 8, image=f"{seed} {number}")
        for number, text in asked
    ]
    try:
        session.cold(questions[:1])
    except Failure:
        raise Skipped("the server takes no images") from None
    session.cold(questions)
    answers = [*session.together(questions, "images"), *session.together(questions, "images")]
    session.compare_with_cold(row, questions * 2, answers)
    return _hits(answers)


CHECKS: dict[str, Callable[[Session, Row], str]] = {
    "repeated": _repeated,
    "batched": _batched,
    "cached": _cached,
    "shared-prefix": _shared_prefix,
    "long-chats": _long_chats,
    "large-messages": _large_messages,
    "images": _images,
}


def _check_embeddings(server: Server, names: str | None) -> int | None:
    """Returns the exit status, or None if the model gives no embeddings either."""
    for takes_salt in (True, False):
        with suppress(Failure):
            server.embed(["Hello"], {"cache_salt": "verify"} if takes_salt else {})
            break
    else:
        return None

    async def ask(inputs: list[str], salt: str) -> list[list[float]]:
        return await asyncio.to_thread(server.embed, inputs, {"cache_salt": salt} if takes_salt else {})

    print(f"{server.model!r} at {server.address}, through /embeddings\n")
    context = server.models.get(server.model, {}).get("max_model_len")
    return asyncio.run(
        pooling.check_pooling(ask, pooling.sample_texts(context if isinstance(context, int) else 256), names)
    )


def check_server(server: Server, names: str | None, tolerance: float) -> int:
    chosen({**CHECKS, **pooling.CHECKS}, names)
    try:
        session = Session(server, tolerance)
    except _NoRoute:
        if (status := _check_embeddings(server, names)) is None:
            raise
        return status
    checks, rows = chosen(CHECKS, names), []
    for number, (name, check) in enumerate(checks.items(), 1):
        progress(f"Check {number} of {len(checks)}: {name}")
        rows.append(row := Row(name))
        try:
            row.note = check(session, row)
        except Skipped as reason:
            row.note, row.skipped = str(reason), True
        except Failure as failure:
            if failure.refused:
                row.note, row.skipped = str(failure), True
            else:
                row.add("a request", Finding(Verdict.FAILED, str(failure)))
    print(f"{server.model!r} at {server.address}, through {session.route}")
    if not session.has_logprobs:
        print("The server gives no logprobs, so only text is compared, and drift can't be told from a fault.")
    if session.most_cached is None:
        print("The server doesn't report cached tokens, so the cold answers may have used its cache.")
    elif session.most_cached:
        print(f"The cold answers weren't wholly cold: one took {session.most_cached} tokens from the cache.")
    else:
        print("The cold answers took nothing from the cache.")
    print()
    return conclude(rows)
