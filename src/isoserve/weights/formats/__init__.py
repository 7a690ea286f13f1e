"""Quantized checkpoints: one file for each format."""
