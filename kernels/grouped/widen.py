"""Launches of widen.cu."""

import functools

from stepgraph.kernels.common.operands import KERNELS, TYPE_NAMES
from stepgraph.kernels.grouped import cpu
from stepgraph.kernels.grouped.formats import Matrix, WeightFormat
from stepgraph.runtime.arrays.dtypes import DType
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Config, Template
from stepgraph.runtime.launch import Cost, Launch

_FILE = KERNELS / "grouped/widen.cu"
WidenArguments = read_struct(_FILE, "WidenArguments")
_THREADS = 128


@functools.cache
def widen_template(dtype: DType, stored: WeightFormat) -> Template:
    config: Config = {"Element": TYPE_NAMES[dtype], "kFormat": stored, "kThreads": _THREADS}
    cpu_kernel = functools.partial(cpu.widen, dtype, stored)
    return Template(_FILE, "widen", WidenArguments, cpu_kernel, config)


def widen_launch(weights: Matrix, out: Strided) -> Launch:
    assert weights.scales is not None, "plain weights need no widening"
    args = bind(WidenArguments, weights=weights.values, scales=weights.scales, out=out)
    (args.features, args.depth), args.group_shift = out.shape, weights.encoding.group_shift
    args.scale_pitch = weights.scales.shape[-1]
    template = widen_template(out.dtype, weights.encoding.format)
    grid, cost = (weights.features, 1), Cost(weights.nbytes + out.nbytes)
    return Launch(template, out.place, grid, _THREADS, args, cost=lambda: cost, programmatic=True)
