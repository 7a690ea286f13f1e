"""NVIDIA GPUs, through Triton. docs/gpu.md defines the arithmetic."""
