"""KV cache formats whose scales are stored by slot: for each token, or NVFP4's for each block."""
