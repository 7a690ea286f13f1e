"""`AsyncLLM` gives the bits of `LLM`, through crashes, pauses and new weights."""

import asyncio
import json
import pickle
import shutil
from pathlib import Path

import psutil
import pytest

from isoserve import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    EngineError,
    LoRARequest,
    PoolingParams,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    SetupError,
    StructuredOutputsParams,
)
from support.byte_text import EOS, byte_backend, write_byte_tokenizer
from support.faults import PLANTED, holding_replies
from support.toy_families import write_adapter
from support.toys import WIDE, toy_config, toy_weights, write_toy

FLAGS = {"threads": 1, "enable_lora": True, "speculative_config": {"method": "none"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    shape = dict(
        vocab_size=byte_backend().get_vocab_size(), hidden_size=48, intermediate_size=32, head_dim=16
    )
    write_byte_tokenizer(folder)
    return write_toy(folder, toy_config(WIDE, **shape, eos_token_id=EOS))


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, **FLAGS)


@pytest.fixture(scope="module")
def engine(model):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in PLANTED.items():
            patch.setenv(name, value)
        engine = AsyncLLMEngine.from_engine_args(pickle.loads(pickle.dumps(AsyncEngineArgs(model, **FLAGS))))
        yield engine
        engine.shutdown()


def sampled(kind="CUMULATIVE", **fields):
    fields = {"max_tokens": 60, "seed": 3, "logprobs": 1, "ignore_eos": True} | fields
    return SamplingParams(output_kind=RequestOutputKind[kind], **fields)


def bits(result):
    return result.system_fingerprint, result.prompt_logprobs, result.outputs, result.finished


def offline(llm, params, **options):
    return bits(llm.generate("Hello", params, use_tqdm=False, **options)[0])


async def collect(stream):
    return [result async for result in stream]


def engine_processes():
    children = psutil.Process().children()
    return {
        each for each in children if each.status() != "zombie" and "isoserve.engine.process" in each.cmdline()
    }


def interrupted(engine, interrupt):
    """The last result of a request, which `interrupt` is awaited in the middle of."""

    async def run():
        with holding_replies():
            stream = engine.generate("Hello", sampled(), "id")
            assert not (await anext(stream)).finished
            await interrupt()
        return (await collect(stream))[-1]

    return asyncio.run(run())


def test_each_kind_of_output_adds_up_to_the_offline_result(engine, llm):
    fields = {"n": 2, "prompt_logprobs": 1, "stop": ["zq"]}

    async def run():
        streams = (engine.generate("Hello", sampled(k.name, **fields), k.name) for k in RequestOutputKind)
        return await asyncio.gather(*map(collect, streams))

    cumulative, (merged, *deltas), [final] = asyncio.run(run())
    assert deltas and not merged.finished and not any(each.finished for each in cumulative[:-1])
    for delta in deltas:
        assert delta.prompt_logprobs is None
        merged.add(delta, aggregate=True)
    assert bits(cumulative[-1]) == bits(merged) == bits(final) == offline(llm, sampled(**fields))
    assert final.request_id == "FINAL_ONLY" and final.metrics.num_generation_tokens == 120


def test_grammars_and_adapters(engine, llm, model, tmp_path):
    params = sampled(ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="[0-9]{5}"))
    adapter = LoRARequest("a", 1, write_adapter(tmp_path, model))
    for level in (0, 2):
        result = asyncio.run(collect(engine.generate("Hello", params, "id", lora_request=adapter)))[-1]
        assert bits(result) == offline(llm, params, lora_request=adapter) and result.outputs[0].text.isdigit()
        asyncio.run(engine.sleep(2 - level))
        assert asyncio.run(engine.is_sleeping()) and asyncio.run(engine.wake_up())


def test_abort_reaches_a_request_whose_grammar_is_being_compiled(engine):
    params = sampled(ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="[0-9]{50}"))

    async def run():
        with holding_replies():
            results = asyncio.create_task(collect(engine.generate("Hello", params, "id")))
            await asyncio.sleep(0)
            await engine.abort("id")
            return await asyncio.wait_for(results, 10)

    assert asyncio.run(run())[-1].outputs[0].finish_reason == "abort"


def test_abort_ends_a_request_with_the_tokens_that_it_has(engine, llm):
    async def interrupt():
        with pytest.raises(RequestError, match="no running request has"):
            await collect(engine.generate("Hello", sampled(), "id"))
        await engine.abort(["unknown", "id"])

    result, whole = interrupted(engine, interrupt), offline(llm, sampled())[2][0].token_ids
    [output] = result.outputs
    assert result.finished and output.finish_reason == "abort"
    assert 0 < len(output.token_ids) < 60 and output.token_ids == whole[: len(output.token_ids)]


def test_a_cancelled_request_frees_its_id(engine):
    async def run():
        await engine.pause_generation()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(collect(engine.generate("Hello", sampled(), "id")), 0.05)
        await engine.resume_generation()
        return await collect(engine.generate("Hello", sampled("FINAL_ONLY"), "id"))

    assert asyncio.run(run())[0].finished


def test_a_reply_outlives_its_engine(engine, llm):
    async def kill():
        [process] = engine_processes()
        process.kill()

    assert bits(interrupted(engine, kill)) == offline(llm, sampled())


def test_a_kept_reply_goes_on_unless_the_weights_change(engine, llm, model, tmp_path):
    config = json.loads(Path(model, "config.json").read_text())
    new = write_toy(Path(shutil.copytree(model, tmp_path / "new")), config, toy_weights(config, seed=1))

    async def run(folder):
        with holding_replies():
            begun = engine.generate("Hello", sampled(), "begun")
            await anext(begun)
            await engine.pause_generation(mode="keep")
        held = asyncio.create_task(collect(engine.generate("Hello", sampled(), "held")))
        await engine.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        assert await engine.is_paused() and not held.done()
        await engine.resume_generation()
        return (await collect(begun))[-1], (await held)[-1]

    before = offline(llm, sampled())
    assert [bits(result) for result in asyncio.run(run(model))] == [before, before]
    begun, held = asyncio.run(run(new))
    assert bits(held) == offline(LLM(new, **FLAGS), sampled()) != before
    [output] = begun.outputs
    assert (begun.system_fingerprint, output.finish_reason) == (before[0], "abort")
    assert output.logprobs == before[2][0].logprobs[: len(output.token_ids)]
    asyncio.run(engine.collective_rpc("reload_weights"))


def test_encode_and_shutdown(model):
    others, flags = engine_processes(), {"runner": "pooling", "threads": 1}
    engine, [expected] = AsyncLLM(model, **flags), LLM(model, **flags).encode("Hello", use_tqdm=False)

    async def run():
        [result] = await collect(engine.encode("Hello", PoolingParams(), "id"))
        assert result.outputs.data.tobytes() == expected.outputs.data.tobytes()
        assert result.system_fingerprint == expected.system_fingerprint
        await engine.pause_generation()
        waiting = asyncio.create_task(collect(engine.encode("Hello", PoolingParams(), "id")))
        await asyncio.sleep(0.05)
        engine.shutdown()
        for request in waiting, collect(engine.encode("Hello", PoolingParams(), "late")):
            with pytest.raises(EngineError):
                await request

    asyncio.run(run())
    assert engine.is_stopped and engine_processes() == others


def test_a_failed_start_is_raised(model):
    with pytest.raises(SetupError, match="max_model_len"):
        AsyncLLM(model, max_model_len=10**6)
