"""The server's insides, started for a batch."""

import hashlib
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from msgspec.structs import asdict, replace

from isoserve.config import Config, ServerConfig, TextConfig
from isoserve.engine.process import EngineProcess, replica_config
from isoserve.errors import RequestError, SetupError
from isoserve.server.client import EngineClient
from isoserve.server.job import ApiError
from isoserve.server.metrics import Metrics
from isoserve.server.service import Service, served_names
from isoserve.server.supervisor import Engines, LocalEngines
from isoserve.text.model_text import ModelText
from isoserve.text.processor import Processor

_SHAPES_REPLIES = (
    "response_role",
    "trust_request_chat_template",
    "exclude_tools_when_tool_choice_none",
    "enable_prompt_tokens_details",
    "return_tokens_as_token_ids",
    "max_choices",
    "max_prompts",
)
# These say where files are. What the files hold is digested instead.
_PLACES = ("tokenizer", "tokenizer_revision", "chat_template", "generation_config")


def for_batch(config: Config) -> Config:
    """Without what guards a port, or would make one line's result depend on the others."""
    server = replace(
        config.server,
        api_key=(),
        max_num_queued_reqs=None,
        max_num_queued_tokens=None,
        enable_responses_api_store=False,
    )
    return replace(config, server=server, text=replace(config.text, seed=config.text.seed or 0))


@asynccontextmanager
async def started(config: Config) -> AsyncIterator[tuple[Service, str]]:
    """The service, and a digest of all that decides its replies."""
    async with AsyncExitStack() as stack:
        engines: Engines
        if config.distributed_executor_backend == "ray":
            from isoserve.server.remote import RemoteEngines

            engines = RemoteEngines(config)
        else:
            loading = []
            for replica in range(config.data_parallel_size):
                loading.append(EngineProcess(replica_config(config, replica)))
                stack.callback(loading[-1].kill)
            engines = LocalEngines(config, loading)
        text = ModelText(config)
        metrics = Metrics(config, served_names(config)[0])
        client = EngineClient(config, metrics)
        stack.callback(client.stop)
        info = await client.start(engines)
        for module in config.server.lora_modules:
            try:
                await client.adapters.load(module)
            except (RequestError, ApiError) as error:
                raise SetupError(f"Can't load {module.name!r} of --lora-modules: {error}") from error
        service = Service(config, Processor(config, text, info), client, metrics)
        yield service, _digest(service, text)


def _digest(service: Service, text: ModelText) -> str:
    config, info = service.config, service.processor.info
    parts = [
        info.fingerprint,
        info.max_model_len,
        config.logprobs_mode,
        served_names(config),
        {name: adapter.digest for name, adapter in service.client.adapters.named.items()},
        {name: value for name, value in _changed(config.text).items() if name not in _PLACES},
        {name: value for name, value in _changed(config.server).items() if name in _SHAPES_REPLIES},
        text.defaults,
        text.max_tokens_cap,
        text.eos_token_ids,
        text.template and text.template.source,
        text.tokenizer
        and [text.tokenizer.eos_token_id, *map(text.tokenizer.spelling, range(info.vocab_size))],
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _changed(settings: TextConfig | ServerConfig) -> dict[str, Any]:
    """Without defaults, so that a release with one more flag resumes the files of the last."""
    defaults = asdict(type(settings)())
    return {name: value for name, value in asdict(settings).items() if value != defaults[name]}
