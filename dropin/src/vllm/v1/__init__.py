"""The homes of some classes since vLLM replaced its first engine."""
