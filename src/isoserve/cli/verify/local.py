"""`isoserve verify MODEL`. Each check creates a condition in the engines and compares answers under it.

A check adds its comparisons to its row, and returns the evidence that the condition arose. It raises
`Skipped` if there is none.
"""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable, Sequence

import msgspec
import uvloop

from isoserve.cli.syntax import parse_command
from isoserve.cli.verify import pooling
from isoserve.cli.verify.answers import Answer, Failure, Json
from isoserve.cli.verify.compare import TOLERANCE, Finding, Verdict, compare
from isoserve.cli.verify.deployment import Deployment, deployed
from isoserve.cli.verify.images import image_chat
from isoserve.cli.verify.report import Row, Skipped, chosen, conclude, progress
from isoserve.config import PAGE_SIZE, Config
from isoserve.logs import start_logging

Check = Callable[[Deployment, Row], Awaitable[str]]

# A very small model can finish a request before the next one, or a preemption, reaches it.
_TRIES = 20
_NO_CACHE = "prefix caching is off"


def _probes(deployment: Deployment) -> list[Json]:
    """Returns requests whose prompts end around a page boundary. Half are sampled, with penalties."""
    sampled = {"temperature": 1, "top_p": 0.95, "frequency_penalty": 0.2, "repetition_penalty": 1.1}
    probes = []
    for index, length in enumerate((1, 15, 16, 17, 32, 33, 70, 150)):
        length, reply = deployment.fit(length, 20)
        probes.append({"prompt": deployment.tokens(length, f"probe {index}"), "max_tokens": reply})
        probes[-1] |= {**sampled, "seed": index} if index % 2 else {}
    return probes


async def _compare_with_cold(
    deployment: Deployment, row: Row, bodies: Sequence[Json], answers: Sequence[Answer]
) -> None:
    cold_answers = {f"request {index + 1}": await deployment.cold(body) for index, body in enumerate(bodies)}
    for (name, cold), answer in zip(cold_answers.items(), answers, strict=True):
        others = {key: other for key, other in cold_answers.items() if other is not cold}
        row.add(name, compare(cold, answer, TOLERANCE, others))


async def _batched(deployment: Deployment, row: Row) -> str:
    if deployment.config.max_num_seqs == 1:
        raise Skipped("--max-num-seqs is 1")
    bodies = _probes(deployment) * deployment.config.data_parallel_size
    for _ in range(_TRIES):
        await deployment.empty_cache()
        seen = deployment.watch()
        await _compare_with_cold(deployment, row, bodies, await deployment.together(bodies))
        if seen.largest_batch > 1:
            return f"up to {seen.largest_batch} requests in a step"
    raise Skipped("no two requests shared a step")


async def _cached(deployment: Deployment, row: Row) -> str:
    if not deployment.config.enable_prefix_caching:
        raise Skipped(_NO_CACHE)
    bodies, answers = [], []
    for body in _probes(deployment)[3:]:
        # The longer prompt reads pages that the reply wrote.
        longer = body["prompt"] + [token.id for token in (await deployment.cold(body)).tokens[:-1]]
        await deployment.empty_cache()
        await deployment.ask(body)
        for each in (body, body | {"prompt": longer, "max_tokens": 1}):
            bodies.append(each)
            answers.append(await deployment.ask(each))
    await _compare_with_cold(deployment, row, bodies, answers)
    return _hits(answers)


def _hits(answers: Sequence[Answer]) -> str:
    if not (hits := sum(answer.cached_tokens or 0 for answer in answers)):
        raise Skipped(f"nothing came from the cache, whose pages hold {PAGE_SIZE} tokens")
    return f"{hits} tokens from the cache"


async def _chunked(deployment: Deployment, row: Row) -> str:
    config = deployment.config
    if not config.enable_chunked_prefill:
        raise Skipped("chunked prefill is off")
    # Each prompt is short enough for one step when it is alone. Together, one is split between steps.
    whole = min(
        deployment.context, config.max_num_batched_tokens, config.long_prefill_token_threshold or 212, 212
    )
    length = max(whole - 1, 1)
    for count in (4, 16, 64, 256, 1024):
        prompts = [deployment.tokens(length, f"chunk {index}") for index in range(count)]
        await deployment.empty_cache()
        seen = deployment.watch()
        answers = await deployment.choices({"prompt": prompts, "max_tokens": 1})
        if cut := sum(step.rows % length > 0 for step in seen.steps):
            await _compare_with_cold(
                deployment, row, [{"prompt": prompt, "max_tokens": 1} for prompt in prompts], answers
            )
            return f"{cut} steps had part of a prompt"
        if count >= config.max_num_seqs * config.data_parallel_size:
            break
    raise Skipped("with these limits, no step cuts a prompt that is read whole when alone")


async def _preempted(deployment: Deployment, row: Row) -> str:
    bodies, token = _probes(deployment), deployment.observer.token
    for _ in range(_TRIES):
        await deployment.empty_cache()
        seen = deployment.watch()
        replies = asyncio.create_task(deployment.together(bodies))
        replies.add_done_callback(lambda _: token.set())
        for step in range(9):
            token.clear()
            if not replies.done():
                await token.wait()
                if step % 4 == 0:
                    await deployment.empty_cache()
        await _compare_with_cold(deployment, row, bodies, await replies)
        if count := sum(step.preemptions for step in seen.steps):
            return f"{count} preemptions"
    raise Skipped("every reply ended before it could be preempted")


async def _speculated(deployment: Deployment, row: Row) -> str:
    if deployment.config.speculation.method == "none":
        raise Skipped("speculation is off")
    length, reply = deployment.fit(24, 24)
    accepted = drafted = 0
    for index, (choices, temperature) in enumerate(((1, 0), (2, 0), (2, 1))):
        # With so few tokens to choose from, any model repeats itself and drafts are accepted.
        allowed = deployment.tokens(choices, f"draft {index}")
        prompt = [allowed[token % choices] for token in deployment.tokens(length, "pattern")]
        body: Json = {"allowed_token_ids": allowed, "temperature": temperature}
        body |= {"frequency_penalty": 0, "presence_penalty": 0}
        await deployment.empty_cache()
        seen = deployment.watch()
        tokens = (await deployment.ask(body | {"prompt": prompt, "max_tokens": reply})).tokens
        accepted += sum(step.accepted_tokens for step in seen.steps)
        drafted += sum(step.draft_tokens for step in seen.steps)
        # The reference generates two tokens at a time, which leaves no room for a draft.
        plain = Answer({"text": ""}, [])
        while len(plain.tokens) < len(tokens):
            so_far, rest = [token.id for token in plain.tokens], len(tokens) - len(plain.tokens)
            part = await deployment.cold(body | {"prompt": prompt + so_far, "max_tokens": min(2, rest)})
            plain.tokens.extend(part.tokens)
            if any(step.drafts for step in deployment.observer.seen.steps):
                raise Skipped("the reference had drafts too")
        row.add(f"request {index + 1}", compare(plain, Answer(plain.output, tokens), TOLERANCE))
    if not accepted:
        raise Skipped(f"no draft token was accepted, of {drafted}")
    return f"{accepted} of {drafted} draft tokens accepted"


async def _adapters(deployment: Deployment, row: Row) -> str:
    names = [module.name for module in deployment.config.server.lora_modules]
    if not names:
        raise Skipped("there are no --lora-modules")
    length, reply = deployment.fit(40, 8)
    base = {"prompt": deployment.tokens(length, "adapters"), "max_tokens": reply}
    bodies = [base, *(base | {"model": name} for name in names)]
    await deployment.empty_cache()
    answers = [await deployment.ask(body) for body in bodies] + await deployment.together(bodies)
    await _compare_with_cold(deployment, row, bodies * 2, answers)
    if not (active := sum(answer.tokens != answers[0].tokens for answer in answers[: len(bodies)])):
        raise Skipped("no adapter changed the answer")
    return f"one prompt in turn and at once; {active} of {len(names)} adapters changed its answer"


async def _replicas(deployment: Deployment, row: Row) -> str:
    if (count := deployment.config.data_parallel_size) == 1:
        raise Skipped("there is one replica")
    body, answers, seen = _probes(deployment)[5], [], deployment.watch()
    for _ in range(count):
        # With nothing cached, the replicas take turns.
        await deployment.empty_cache()
        answers.append(await deployment.ask(body))
    await _compare_with_cold(deployment, row, [body] * count, answers)
    if len(seen.replicas) < count:
        raise Skipped(f"only {len(seen.replicas)} of {count} replicas answered")
    return f"each of {count} replicas answered"


async def _shared_prefix(deployment: Deployment, row: Row) -> str:
    if not deployment.config.enable_prefix_caching:
        raise Skipped(_NO_CACHE)
    answers, size = [], deployment.info.vocab_size
    # The shared lengths lie around one page, around one page on each of eight ranks, and at a long prompt.
    for shared, length in (*((shared, 150) for shared in (15, 16, 17, 32, 127, 128, 129)), (1000, 1024)):
        length, reply = deployment.fit(length, 8)
        if shared >= length and shared < 1000:
            continue
        shared = min(shared, length - 1)
        prompt = deployment.tokens(length, "shared")
        second = {"prompt": prompt, "max_tokens": reply, "temperature": 0.6}
        first = second | {"prompt": prompt[:shared] + [(token + 1) % size for token in prompt[shared:]]}
        cold = await deployment.cold(second)
        await deployment.empty_cache()
        before = {"the request before": await deployment.ask(first)}
        answers.append(answer := await deployment.ask(second))
        finding = compare(cold, answer, TOLERANCE, before)
        if (answer.cached_tokens or 0) > shared:
            detail = f"{answer.cached_tokens} came from the cache; {finding.detail}"
            finding = Finding(Verdict.FOREIGN, detail.rstrip("; "))
        row.add(f"{shared} tokens shared", finding)
    return _hits(answers)


async def _long_chats(deployment: Deployment, row: Row) -> str:
    # Without a cache every turn reads its whole chat again.
    chats, question, reply = 10 if deployment.config.enable_prefix_caching else 3, 6, 4
    system = deployment.tokens(min(100, deployment.context // 4), "system")
    if (turns := min(15, (deployment.context - len(system)) // (question + reply))) < 2:
        raise Skipped("the context has no room for two turns")
    prompts = [system] * chats
    bodies: list[Json] = []
    answers: list[Answer] = []
    await deployment.empty_cache()
    for turn in range(turns):
        asked: list[Json] = [
            {"prompt": prompt + deployment.tokens(question, f"turn {turn} of {chat}"), "max_tokens": reply}
            for chat, prompt in enumerate(prompts)
        ]
        replies = await deployment.together(asked)
        prompts = [b["prompt"] + [t.id for t in a.tokens] for b, a in zip(asked, replies, strict=True)]
        # Cold runs are slow, so one chat is checked at each turn, and all of them at the last.
        kept = slice(None) if turn == turns - 1 else slice(turn % chats, turn % chats + 1)
        bodies += asked[kept]
        answers += replies[kept]
    await _compare_with_cold(deployment, row, bodies, answers)
    hits = sum(answer.cached_tokens or 0 for answer in answers)
    return f"{chats} chats of {turns} turns at once, {hits} tokens from the cache"


async def _large_messages(deployment: Deployment, row: Row) -> str:
    length, reply = deployment.fit(500, 2)
    fields = {"max_tokens": reply, "prompt_logprobs": deployment.logprobs(20)}
    # Copies share their prompt logprobs through the cache, and so send as much for far less work.
    copies = 16 if deployment.config.enable_prefix_caching else 2
    bodies = [
        {"prompt": deployment.tokens(length, f"scored {index}"), **fields} for index in range(4)
    ] * copies
    await deployment.empty_cache()
    seen, deployment.observer.slow = deployment.watch(), True
    try:
        answers = await deployment.together(bodies)
    finally:
        deployment.observer.slow = False
    await _compare_with_cold(deployment, row, bodies, answers)
    if not seen.large_messages:
        raise Skipped("with this context and --max-logprobs, no message reached 64 KiB")
    return f"{seen.large_messages} messages of 64 KiB or more, to a front end that stalls"


async def _images(deployment: Deployment, row: Row) -> str:
    if not deployment.reads_images:
        raise Skipped("the model reads only text")
    asked = (("first", "Describe it."), ("second", "Describe it."), ("first", "What colour is it?"))
    bodies = [{"messages": image_chat(name, question), "max_tokens": 8} for name, question in asked]
    await deployment.empty_cache()
    answers = [*await deployment.together(bodies), *await deployment.together(bodies)]
    await _compare_with_cold(deployment, row, bodies * 2, answers)
    return f"2 images, and {sum(answer.cached_tokens or 0 for answer in answers)} tokens from the cache"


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
    "images": _images,
}


async def run_check(deployment: Deployment, name: str) -> Row:
    row, starts = Row(name), deployment.observer.starts
    try:
        row.note = await CHECKS[name](deployment, row)
    except Skipped as reason:
        row.note, row.skipped = str(reason), True
    except Failure as failure:
        row.add("a request", Finding(Verdict.FAILED, str(failure)))
    # The server hides an engine's death, or a message that it can't decode, from its clients.
    if deployment.observer.starts > starts:
        row.add("an engine", Finding(Verdict.FAILED, "it had to be replaced; see the log above"))
    return row


async def _run(config: Config, names: str | None) -> int:
    async with deployed(config) as deployment:
        if deployment.info.pooling:
            print(f"{deployment.info.fingerprint} on {deployment.info.instruction_set}\n")
            inputs = [
                deployment.tokens(min(length, deployment.context), f"input {length}")
                for length in pooling.LENGTHS
            ]
            return await pooling.check_pooling(deployment.pool, inputs, names)
        checks, rows = chosen(CHECKS, names), []
        for number, name in enumerate(checks, 1):
            progress(f"Check {number} of {len(checks)}: {name}")
            rows.append(await run_check(deployment, name))
        info = deployment.info
        print(f"{info.fingerprint} on {info.instruction_set}, {deployment.context} tokens of context")
        try:
            cold_answers = [(await deployment.cold(body)).tokens for body in _probes(deployment)]
            bits = msgspec.json.encode(
                [[(token.id, token.logprob) for token in cold] for cold in cold_answers]
            )
            print(f"Digest of the cold answers: {hashlib.sha256(bits).hexdigest()[:16]}\n")
        except Failure as failure:
            rows.append(Row("cold", [Finding(Verdict.FAILED, str(failure))]))
    return conclude(rows)


def main(arguments: Sequence[str]) -> int:
    start_logging()
    config, options = parse_command("isoserve verify", arguments, {"checks": ("value", [])})
    # A misspelled check is refused before the model loads.
    chosen({**CHECKS, **pooling.CHECKS}, options.get("checks"))
    # The engine's threads own the cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    progress("Loading the model")
    return uvloop.run(_run(config, options.get("checks")))
