"""Recording and replay, and the attention objects and functions that enqueue the kernels."""
