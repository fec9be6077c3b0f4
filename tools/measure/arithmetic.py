"""The rate of matrix arithmetic that a device reaches, in its vendor's own GEMM."""

import functools

import numpy as np

import stepgraph as sg
from stepgraph.kernels.model.gemm import Gemm
from stepgraph.runtime.arrays.libraries import NATIVE
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.queue import Queue
from stepgraph.tools.measure.random_fill import fill_normal
from stepgraph.tools.measure.timing import settle, time_replays

_GPU_SIDE, _CPU_SIDE = 4096, 512  # of the square matrices


@functools.cache
def peak_flops(device: Device) -> float:
    """FLOPs a second, of bfloat16 by cuBLAS or of float32 by NumPy. Measured once."""
    if not device.is_gpu:
        ones = np.ones((2, _CPU_SIDE, _CPU_SIDE), np.float32)
        return 2e6 * _CPU_SIDE**3 / time_replays(lambda: ones[0] @ ones[1], device).median
    gemm, shape = Gemm(device, invariant=False), (_GPU_SIDE, _GPU_SIDE)
    # A GPU draws less power on constant data, and so runs faster than it would on a model's.
    left, right = (fill_normal(sg.empty(shape, "bfloat16", device), seed) for seed in range(2))
    arrays = left, right, sg.empty(shape, "float32", device)

    def multiply() -> None:
        with Queue(device, None, NATIVE) as queue:
            gemm.enqueue(queue, *arrays)

    multiply()  # it loads the kernel
    settle(multiply, device)
    return 2e6 * _GPU_SIDE**3 / time_replays(multiply, device).median
