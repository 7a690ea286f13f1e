"""Sending weights over NCCL, which isoserve lacks. TRL imports these names whenever it finds vLLM."""
