"""`isoserve verify MODEL`. Each check brings a condition about in the running engines, and proves it.

A check fills its row and returns the proof. It raises `Skipped` if there is none.
"""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence

import msgspec
import uvloop

from isoserve.cli.syntax import parse_command
from isoserve.cli.verify.answers import Answer, Failure, Json
from isoserve.cli.verify.compare import TOLERANCE, Finding, Verdict, compare
from isoserve.cli.verify.deployment import Deployment, deployed
from isoserve.cli.verify.report import Row, Skipped, chosen, conclude, progress
from isoserve.config import PAGE_SIZE, Config
from isoserve.logs import start_logging

Check = Callable[[Deployment, Row], Awaitable[str]]

# A very small model can finish a request before the next one, or a preemption, reaches it.
_TRIES = 20
_NO_CACHE = "prefix caching is off"


def _probes(site: Deployment) -> list[Json]:
    """Prompts on both sides of a page's end. Every other one is sampled, with penalties."""
    sampled = {"temperature": 1, "top_p": 0.95, "frequency_penalty": 0.2, "repetition_penalty": 1.1}
    probes = []
    for index, length in enumerate((1, 15, 16, 17, 32, 33, 70, 150)):
        length, reply = site.fit(length, 20)
        probes.append({"prompt": site.tokens(length, f"probe {index}"), "max_tokens": reply})
        probes[-1] |= {**sampled, "seed": index} if index % 2 else {}
    return probes


async def _judge(site: Deployment, row: Row, bodies: Sequence[Json], answers: Sequence[Answer]) -> None:
    colds = {f"request {index + 1}": await site.cold(body) for index, body in enumerate(bodies)}
    for (name, cold), answer in zip(colds.items(), answers, strict=True):
        others = {key: other for key, other in colds.items() if other is not cold}
        row.add(name, compare(cold, answer, TOLERANCE, others))


async def _batched(site: Deployment, row: Row) -> str:
    if site.config.max_num_seqs == 1:
        raise Skipped("--max-num-seqs is 1")
    bodies = _probes(site) * site.config.data_parallel_size
    for _ in range(_TRIES):
        await site.empty_cache()
        seen = site.watch()
        await _judge(site, row, bodies, await site.together(bodies))
        if seen.widest > 1:
            return f"up to {seen.widest} requests in a step"
    raise Skipped("no two requests shared a step")


async def _cached(site: Deployment, row: Row) -> str:
    if not site.config.enable_prefix_caching:
        raise Skipped(_NO_CACHE)
    bodies, answers = [], []
    for body in _probes(site)[3:]:
        # The second reads pages that the reply wrote.
        longer = body["prompt"] + [token.id for token in (await site.cold(body)).tokens[:-1]]
        await site.empty_cache()
        await site.ask(body)
        for each in (body, body | {"prompt": longer, "max_tokens": 1}):
            bodies.append(each)
            answers.append(await site.ask(each))
    await _judge(site, row, bodies, answers)
    return _hits(answers)


def _hits(answers: Sequence[Answer]) -> str:
    if not (hits := sum(answer.cached_tokens or 0 for answer in answers)):
        raise Skipped(f"nothing came from the cache, whose pages hold {PAGE_SIZE} tokens")
    return f"{hits} tokens from the cache"


async def _chunked(site: Deployment, row: Row) -> str:
    config = site.config
    if not config.enable_chunked_prefill:
        raise Skipped("chunked prefill is off")
    # Short enough to be read whole when alone. Together, the end of a step cuts one.
    whole = min(site.context, config.max_num_batched_tokens, config.long_prefill_token_threshold or 212, 212)
    length = max(whole - 1, 1)
    for count in (4, 16, 64, 256, 1024):
        prompts = [site.tokens(length, f"chunk {index}") for index in range(count)]
        await site.empty_cache()
        seen = site.watch()
        answers = await site.choices({"prompt": prompts, "max_tokens": 1})
        if cut := sum(step.rows % length > 0 for step in seen.steps):
            await _judge(site, row, [{"prompt": prompt, "max_tokens": 1} for prompt in prompts], answers)
            return f"{cut} steps had part of a prompt"
        if count >= config.max_num_seqs * config.data_parallel_size:
            break
    raise Skipped("with these limits, no step cuts a prompt that is read whole when alone")


async def _preempted(site: Deployment, row: Row) -> str:
    bodies, token = _probes(site), site.witness.token
    for _ in range(_TRIES):
        await site.empty_cache()
        seen = site.watch()
        replies = asyncio.create_task(site.together(bodies))
        replies.add_done_callback(lambda _: token.set())
        for step in range(9):
            token.clear()
            if not replies.done():
                await token.wait()
                if step % 4 == 0:
                    await site.empty_cache()
        await _judge(site, row, bodies, await replies)
        if count := sum(step.preemptions for step in seen.steps):
            return f"{count} preemptions"
    raise Skipped("every reply ended before it could be preempted")


async def _speculated(site: Deployment, row: Row) -> str:
    if site.config.speculation.method == "none":
        raise Skipped("speculation is off")
    length, reply = site.fit(24, 24)
    accepted = drafted = 0
    for index, (choices, temperature) in enumerate(((1, 0), (2, 0), (2, 1))):
        # With so few tokens to choose from, any model repeats itself and drafts hold.
        allowed = site.tokens(choices, f"draft {index}")
        prompt = [allowed[token % choices] for token in site.tokens(length, "pattern")]
        body: Json = {"allowed_token_ids": allowed, "temperature": temperature}
        body |= {"frequency_penalty": 0, "presence_penalty": 0}
        await site.empty_cache()
        seen = site.watch()
        tokens = (await site.ask(body | {"prompt": prompt, "max_tokens": reply})).tokens
        accepted += sum(step.accepted_tokens for step in seen.steps)
        drafted += sum(step.draft_tokens for step in seen.steps)
        # The same reply, two tokens at a time, which leaves no room for a draft.
        plain = Answer({"text": ""}, [])
        while len(plain.tokens) < len(tokens):
            so_far, rest = [token.id for token in plain.tokens], len(tokens) - len(plain.tokens)
            part = await site.cold(body | {"prompt": prompt + so_far, "max_tokens": min(2, rest)})
            plain.tokens.extend(part.tokens)
            if any(step.drafts for step in site.witness.seen.steps):
                raise Skipped("the reference had drafts too")
        row.add(f"request {index + 1}", compare(plain, Answer(plain.output, tokens), TOLERANCE))
    if not accepted:
        raise Skipped(f"no draft token was accepted, of {drafted}")
    return f"{accepted} of {drafted} draft tokens accepted"


async def _adapters(site: Deployment, row: Row) -> str:
    names = [module.name for module in site.config.server.lora_modules]
    if not names:
        raise Skipped("there are no --lora-modules")
    length, reply = site.fit(40, 8)
    base = {"prompt": site.tokens(length, "adapters"), "max_tokens": reply}
    bodies = [base, *(base | {"model": name} for name in names)]
    await site.empty_cache()
    answers = [await site.ask(body) for body in bodies] + await site.together(bodies)
    await _judge(site, row, bodies * 2, answers)
    if not (active := sum(answer.tokens != answers[0].tokens for answer in answers[: len(bodies)])):
        raise Skipped("no adapter changed the answer")
    return f"one prompt in turn and at once; {active} of {len(names)} adapters changed its answer"


async def _replicas(site: Deployment, row: Row) -> str:
    if (count := site.config.data_parallel_size) == 1:
        raise Skipped("there is one replica")
    body, answers, seen = _probes(site)[5], [], site.watch()
    for _ in range(count):
        # With nothing cached, the replicas take turns.
        await site.empty_cache()
        answers.append(await site.ask(body))
    await _judge(site, row, [body] * count, answers)
    if len(seen.replicas) < count:
        raise Skipped(f"only {len(seen.replicas)} of {count} replicas answered")
    return f"each of {count} replicas answered"


async def _shared_prefix(site: Deployment, row: Row) -> str:
    if not site.config.enable_prefix_caching:
        raise Skipped(_NO_CACHE)
    answers, size = [], site.info.vocab_size
    # Around the ends of a page and of a page on each of eight ranks, then a long system prompt.
    for shared, length in (*((shared, 150) for shared in (15, 16, 17, 32, 127, 128, 129)), (1000, 1024)):
        length, reply = site.fit(length, 8)
        if shared >= length and shared < 1000:
            continue
        shared = min(shared, length - 1)
        prompt = site.tokens(length, "shared")
        second = {"prompt": prompt, "max_tokens": reply, "temperature": 0.6}
        first = second | {"prompt": prompt[:shared] + [(token + 1) % size for token in prompt[shared:]]}
        cold = await site.cold(second)
        await site.empty_cache()
        before = {"the request before": await site.ask(first)}
        answers.append(answer := await site.ask(second))
        finding = compare(cold, answer, TOLERANCE, before)
        if (answer.cached_tokens or 0) > shared:
            detail = f"{answer.cached_tokens} came from the cache; {finding.detail}"
            finding = Finding(Verdict.FOREIGN, detail.rstrip("; "))
        row.add(f"{shared} tokens shared", finding)
    return _hits(answers)


async def _long_chats(site: Deployment, row: Row) -> str:
    # Without a cache every turn reads its whole chat again.
    chats, question, reply = 10 if site.config.enable_prefix_caching else 3, 6, 4
    system = site.tokens(min(100, site.context // 4), "system")
    if (turns := min(15, (site.context - len(system)) // (question + reply))) < 2:
        raise Skipped("the context has no room for two turns")
    prompts = [system] * chats
    bodies: list[Json] = []
    answers: list[Answer] = []
    await site.empty_cache()
    for turn in range(turns):
        asked: list[Json] = [
            {"prompt": prompt + site.tokens(question, f"turn {turn} of {chat}"), "max_tokens": reply}
            for chat, prompt in enumerate(prompts)
        ]
        replies = await site.together(asked)
        prompts = [b["prompt"] + [t.id for t in a.tokens] for b, a in zip(asked, replies, strict=True)]
        # Cold runs are dear: one chat at each turn, and all at the last.
        kept = slice(None) if turn == turns - 1 else slice(turn % chats, turn % chats + 1)
        bodies += asked[kept]
        answers += replies[kept]
    await _judge(site, row, bodies, answers)
    hits = sum(answer.cached_tokens or 0 for answer in answers)
    return f"{chats} chats of {turns} turns at once, {hits} tokens from the cache"


async def _large_messages(site: Deployment, row: Row) -> str:
    length, reply = site.fit(500, 2)
    fields = {"max_tokens": reply, "prompt_logprobs": site.logprobs(20)}
    # Copies share their scores through the cache, and so send as much for far less work.
    copies = 16 if site.config.enable_prefix_caching else 2
    bodies = [{"prompt": site.tokens(length, f"scored {index}"), **fields} for index in range(4)] * copies
    await site.empty_cache()
    seen, site.witness.slow = site.watch(), True
    try:
        answers = await site.together(bodies)
    finally:
        site.witness.slow = False
    await _judge(site, row, bodies, answers)
    if not seen.large_messages:
        raise Skipped("with this context and --max-logprobs, no message reached 64 KiB")
    return f"{seen.large_messages} messages of 64 KiB or more, to a front end that stalls"


CHECKS: dict[str, Check] = {
    "batched": _batched,
    "cached": _cached,
    "chunked": _chunked,
    "preempted": _preempted,
    "speculated": _speculated,
    "adapters": _adapters,
    "replicas": _replicas,
    "shared-prefix": _shared_prefix,
    "long-chats": _long_chats,
    "large-messages": _large_messages,
}


async def run_check(site: Deployment, name: str) -> Row:
    row, starts = Row(name), site.witness.starts
    try:
        row.note = await CHECKS[name](site, row)
    except Skipped as reason:
        row.note, row.skipped = str(reason), True
    except Failure as failure:
        row.add("a request", Finding(Verdict.FAILED, str(failure)))
    # The server hides an engine's death, or a message that it can't decode, from its clients.
    if site.witness.starts > starts:
        row.add("an engine", Finding(Verdict.FAILED, "it had to be replaced; see the log above"))
    return row


async def _run(config: Config, checks: Mapping[str, Check]) -> int:
    async with deployed(config) as site:
        rows = []
        for number, name in enumerate(checks, 1):
            progress(f"Check {number} of {len(checks)}: {name}")
            rows.append(await run_check(site, name))
        print(f"{site.info.fingerprint} on {site.info.instruction_set}, {site.context} tokens of context")
        try:
            colds = [(await site.cold(body)).tokens for body in _probes(site)]
            bits = msgspec.json.encode([[(token.id, token.logprob) for token in cold] for cold in colds])
            print(f"Digest of the cold answers: {hashlib.sha256(bits).hexdigest()[:16]}\n")
        except Failure as failure:
            rows.append(Row("cold", [Finding(Verdict.FAILED, str(failure))]))
    return conclude(rows)


def main(arguments: Sequence[str]) -> int:
    start_logging()
    config, options = parse_command("isoserve verify", arguments, {"checks": ("value", [])})
    checks = chosen(CHECKS, options.get("checks"))
    # The engine's threads own the cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    progress("Loading the model")
    return uvloop.run(_run(config, checks))
