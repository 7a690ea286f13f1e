"""The engine's arguments, and `AsyncLLMEngine`."""
