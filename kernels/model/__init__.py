"""The kernels of a model's step, apart from attention."""
