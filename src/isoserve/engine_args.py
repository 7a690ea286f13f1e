"""The keywords of `LLM` and `AsyncLLM` as one object, which is how some libraries pass them to vLLM."""

from types import SimpleNamespace
from typing import Any

from isoserve.config.flags import SUPPORTED
from isoserve.python_api.keywords import ModelConfig, offline_config


class EngineArgs(SimpleNamespace):
    """The arguments of `LLM`, as attributes. One that wasn't given reads as None, which means its default."""

    def __init__(self, model: str, **flags: Any) -> None:
        super().__init__(model=model, **flags)

    def __getattr__(self, name: str) -> None:
        if name not in SUPPORTED:
            raise AttributeError(f"isoserve's {type(self).__name__} has no {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,), vars(self)

    def create_engine_config(self, usage_context: object = None) -> SimpleNamespace:
        """Returns the few resolved settings by which Ray Data sizes its queues."""
        config = offline_config(self.model, vars(self))
        return SimpleNamespace(
            model_config=self.create_model_config(),
            scheduler_config=SimpleNamespace(max_num_seqs=config.max_num_seqs),
            parallel_config=SimpleNamespace(
                tensor_parallel_size=config.tensor_parallel_size,
                data_parallel_size=config.data_parallel_size,
                pipeline_parallel_size=1,
            ),
        )

    def create_model_config(self) -> ModelConfig:
        """Checks the arguments and reads the model's config, but not its weights."""
        # These are imported late, since `AsyncLLM`'s own process needs no model code.
        from isoserve.distributed.rank import find_sources
        from isoserve.engine.kv_cache.sizing import context_length

        config = offline_config(self.model, vars(self))
        limit = find_sources(config, fetch=False)[0].model.max_length
        return ModelConfig.of(config, context_length(config, limit))


class AsyncEngineArgs(EngineArgs):
    """The arguments of `AsyncLLM`, as attributes."""
