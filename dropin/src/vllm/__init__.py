"""isoserve, under vLLM's names."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from isoserve import (
        LLM,
        AsyncEngineArgs,
        AsyncLLM,
        AsyncLLMEngine,
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        EngineArgs,
        PoolingOutput,
        PoolingParams,
        PoolingRequestOutput,
        RequestOutput,
        SamplingParams,
        ScoringOutput,
        ScoringRequestOutput,
        TextPrompt,
        TokensPrompt,
    )

__version__ = "0.32.0+isoserve"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> Any:
    # Each name loads when it is used, so that the command starts at once.
    if name not in __all__:
        if name.isidentifier() and find_spec(f"vllm.{name}"):
            return import_module(f"vllm.{name}")
        raise AttributeError(f"isoserve's vllm package has no {name!r}")
    return getattr(import_module("isoserve"), name)
