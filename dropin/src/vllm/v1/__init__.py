"""The classes that vLLM defines under `vllm.v1`."""
