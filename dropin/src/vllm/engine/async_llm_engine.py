from isoserve import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
