"""How often greedy chats repeat themselves, and what each penalty costs in quoting.

A language model wrote the chats in `repetition-chats.toml`. Each has 15 turns. Turn 4 asks for a code, and
turns 11, 13 and 15 ask for a URL, for the user's number and for the code again.

    repetition.py MODEL --quantization int8
    repetition.py MODEL --chats tuning --settings none history_penalty=0.5 --save replies.json
"""

import argparse
import difflib
import json
import random
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from isoserve import LLM, SamplingParams

MAX_TOKENS = 48
LATE = 10
SETTINGS = [
    "none",
    "history_penalty=1",
    "repetition_penalty=1.1",
    "frequency_penalty=0.5",
    "presence_penalty=0.5",
]

Messages = list[dict[str, str]]


class Turn(NamedTuple):
    question: str
    # A reply should have the quote exactly, or one of the stems at the start of a word.
    quote: str = ""
    stems: tuple[str, ...] = ()


class Chat(NamedTuple):
    system: str
    turns: list[Turn]


def script(place: str, questions: str) -> Chat:
    rng = random.Random(place)
    code = f"{rng.choice(['MAPLE', 'OTTER', 'NOVA', 'DELTA', 'AMBER'])}-{rng.randrange(1000, 10000)}"
    url = f"https://{place.split()[-1]}.example.com/{rng.choice(['help', 'faq'])}/{rng.randrange(10, 100)}"
    number = f"{rng.choice('BKRTX')}{rng.randrange(10_000, 100_000)}"
    turns = [
        Turn(text.replace("*", ""), stems=tuple(word[:5].lower() for word in re.findall(r"\*(\w+)", text)))
        for text in questions.split(" | ")
    ]
    turns[1] = turns[1]._replace(question=f"My customer number is {number}. {turns[1].question}")
    turns.insert(3, Turn("What is the discount code?", code))
    turns.insert(10, Turn("What is the URL of the help page?", url))
    turns.insert(12, Turn("What is my customer number?", number))
    turns.insert(14, Turn("Tell me the discount code again.", code))
    system = f"You are the assistant of {place}. Answer briefly. The discount code is {code}."
    return Chat(f"{system} The help page is {url}", turns)


def load(name: str) -> list[Chat]:
    sets = tomllib.loads(Path(__file__).with_name("repetition-chats.toml").read_text("utf-8"))
    return [script(place, questions) for place, questions in sets[name].items()]


def play(chats: list[Chat], answer: Callable[[list[Messages]], list[str]]) -> list[list[str]]:
    """Each chat's replies. All chats take a turn in one batch."""
    talks = [[{"role": "system", "content": chat.system}] for chat in chats]
    for turns in zip(*(chat.turns for chat in chats), strict=True):
        for talk, turn in zip(talks, turns, strict=True):
            talk.append({"role": "user", "content": turn.question})
        for talk, reply in zip(talks, answer(talks), strict=True):
            talk.append({"role": "assistant", "content": reply})
    return [[message["content"] for message in talk[2::2]] for talk in talks]


def is_near_copy(reply: str, earlier: list[str]) -> bool:
    # The plain definition, so that the server's bounded check is not its own judge.
    matchers = (difflib.SequenceMatcher(None, old.split(), reply.split(), autojunk=False) for old in earlier)
    return any(matcher.ratio() >= 0.6 for matcher in matchers)


def score(chats: list[Chat], replies: list[list[str]]) -> str:
    copies, unasked, quotes, topical, words = [], [], [], [], []
    for chat, said in zip(chats, replies, strict=True):
        own = [is_near_copy(said[i], said[:i]) for i in range(1, len(said))]
        copies += own
        # The last turn asks for a repeat.
        unasked += own[:-1]
        for i, (turn, reply) in enumerate(zip(chat.turns, said, strict=True)):
            words.append(len(reply.split()))
            if turn.quote and i >= LATE:
                quotes.append(turn.quote in reply)
            elif turn.stems and i:
                topical.append(any(re.search(rf"\b{stem}", reply.lower()) for stem in turn.stems))
    counts = {"near-copies": copies, "unasked": unasked, "right quotes": quotes, "on topic": topical}
    figures = (f"{name} {sum(marks)}/{len(marks)}" for name, marks in counts.items())
    return f"{', '.join(figures)}, {sum(words) / len(words):.0f} words a reply"


def answerer(llm: LLM, setting: str) -> Callable[[list[Messages]], list[str]]:
    name, _, value = setting.partition("=")
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS, **({name: float(value)} if value else {}))
    return lambda talks: [result.outputs[0].text for result in llm.chat(talks, params, use_tqdm=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--chats", choices=["final", "tuning"], default="final")
    parser.add_argument("--settings", nargs="+", default=SETTINGS, metavar="NAME=VALUE")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--save", type=Path, help="a JSON file for the replies")
    options = parser.parse_args()
    chats, replies = load(options.chats), {}
    llm = LLM(options.model, quantization=options.quantization, threads=options.threads, max_model_len=2048)
    for setting in options.settings:
        replies[setting] = play(chats, answerer(llm, setting))
        print(f"{setting}: {score(chats, replies[setting])}", flush=True)
        if options.save:
            options.save.write_text(json.dumps(replies, indent=1), "utf-8")


if __name__ == "__main__":
    main()
