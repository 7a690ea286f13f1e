from isoserve import AsyncLLM

__all__ = ["AsyncLLM"]
