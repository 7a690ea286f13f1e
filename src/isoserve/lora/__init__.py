"""LoRA adapters, under the module names that vLLM uses."""
