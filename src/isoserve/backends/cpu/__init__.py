"""The CPU back end: a thin layer over the native kernels."""
