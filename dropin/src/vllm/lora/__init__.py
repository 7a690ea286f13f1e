"""Adapters."""

from vllm.lora import request

__all__ = ["request"]
