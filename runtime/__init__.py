"""CUDA with no word of attention: devices, streams, memory, arrays, compiling and launching."""
