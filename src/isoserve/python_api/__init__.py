"""The parts that `LLM` and `AsyncLLM` are made of."""
