"""NVIDIA GPUs, through Triton. docs/reference/gpu.md defines the arithmetic."""
