"""An LLM engine that gives one request one answer, bit for bit.

The names in `__all__` are the public API, which every later release keeps working.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from isoserve.async_llm import AsyncLLM, AsyncLLMEngine
    from isoserve.client.errors import EngineError
    from isoserve.distributed.worker_group import RankError
    from isoserve.engine_args import AsyncEngineArgs, EngineArgs
    from isoserve.errors import RequestError, SetupError
    from isoserve.llm import LLM, TextPrompt, TokensPrompt
    from isoserve.lora.request import LoRARequest
    from isoserve.outputs import CompletionOutput, Logprob, RequestOutput
    from isoserve.pooling_outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from isoserve.pooling_params import PoolingParams
    from isoserve.python_api.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
    from isoserve.sampling_params import (
        GuidedDecodingParams,
        RepetitionDetectionParams,
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "GuidedDecodingParams",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RankError",
    "RepetitionDetectionParams",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "SetupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> Any:
    # Every process imports this package first, so each name loads only when it is used.
    if name in __all__:
        for module in (
            "errors",
            "sampling_params",
            "lora.request",
            "outputs",
            "pooling_params",
            "pooling_outputs",
            "client.errors",
            "python_api.beam_search",
            "llm",
            "engine_args",
            "async_llm",
            "distributed.worker_group",
        ):
            if value := getattr(import_module(f"isoserve.{module}"), name, None):
                return value
    raise AttributeError(f"module 'isoserve' has no attribute {name!r}")
