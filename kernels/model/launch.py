"""Launches of the kernels that work row by row: embed.cu, epilogue.cu and sample.cu."""

import functools

import numpy as np

from stepgraph.kernels.attention.geometry import NARROW_DIM
from stepgraph.kernels.common.operands import KERNELS, TYPE_NAMES
from stepgraph.kernels.model import cpu
from stepgraph.kernels.model.epilogue import SQUARE_PARTS, Epilogue, EpilogueKind
from stepgraph.runtime.arrays.dtypes import DType
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Config, Template
from stepgraph.runtime.launch import Cost, Launch

EmbedArguments = read_struct(KERNELS / "model/embed.cu", "EmbedArguments")
EpilogueArguments = read_struct(KERNELS / "model/epilogue.cu", "EpilogueArguments")
SampleArguments = read_struct(KERNELS / "model/sample.cu", "SampleArguments")
_SamplingParams = read_struct(KERNELS / "model/sample.cu", "SamplingParams")
SAMPLING_PARAMS: DType = np.dtype(_SamplingParams)
MAX_STOP_TOKENS = SAMPLING_PARAMS["stop_tokens"].shape[0]
MAX_HIDDEN = SQUARE_PARTS * NARROW_DIM
MAX_VOCABULARY = 10 << 15  # the buckets' maxima fill static shared memory
_BLOCK_THREADS = 1024
_EPILOGUE_WARPS = 4
SAMPLE = Template(
    KERNELS / "model/sample.cu",
    "sample",
    SampleArguments,
    functools.partial(cpu.sample, SAMPLING_PARAMS),
    {"kMaxTokens": MAX_VOCABULARY},
    pointees=(_SamplingParams,),
)


@functools.cache
def embed_template(dtype: DType) -> Template:
    cpu_kernel = functools.partial(cpu.embed, dtype)
    config: Config = {"Element": TYPE_NAMES[dtype]}
    return Template(KERNELS / "model/embed.cu", "embed", EmbedArguments, cpu_kernel, config)


def embed_launch(
    table: Strided, tokens: Strided, lengths: Strided, frequencies: Strided, epilogue: Epilogue
) -> Launch:
    """`epilogue` is one that adds, with the `cos_sin` to be written."""
    assert epilogue.cos_sin is not None
    args = bind(
        EmbedArguments,
        table=table,
        tokens=tokens,
        lengths=lengths,
        frequencies=frequencies,
        cos_sin=epilogue.cos_sin,
        epilogue=epilogue.struct(table.shape[1]),
        rows=tokens.size,
        vocabulary=table.shape[0],
    )
    cost = Cost(2 * tokens.size * table.strides[0])
    template = embed_template(table.dtype)
    return Launch(template, table.place, (tokens.size, 1), _BLOCK_THREADS, args, cost=lambda: cost)


@functools.cache
def epilogue_template(dtype: DType, kind: EpilogueKind) -> Template:
    config: Config = {
        "Element": TYPE_NAMES[dtype],
        "kEpilogue": kind,
        "kWarps": _EPILOGUE_WARPS,
        "kPairs": NARROW_DIM // 64,
    }
    cpu_kernel = functools.partial(cpu.finish, dtype, kind)
    return Template(KERNELS / "model/epilogue.cu", "finish", EpilogueArguments, cpu_kernel, config)


def epilogue_launch(sums: Strided, epilogue: Epilogue, *, programmatic: bool = False) -> Launch:
    rows, features = sums.shape
    args = bind(EpilogueArguments, sums=sums, epilogue=epilogue.struct(features), rows=rows)
    args.span = args.epilogue.head_dim if epilogue.kind is EpilogueKind.ROTATE else NARROW_DIM
    grid = rows, ceil_div(features, args.span * _EPILOGUE_WARPS)
    template, threads = epilogue_template(epilogue.out.dtype, epilogue.kind), 32 * _EPILOGUE_WARPS
    cost = Cost(sums.nbytes + epilogue.out.nbytes)
    launch = Launch(
        template, sums.place, grid, threads, args, cost=lambda: cost, programmatic=programmatic
    )
    launch.chainable = True
    return launch


def sample_launch(logits: Strided, history: Strided, **arrays: Strided) -> Launch:
    """`arrays` are the other pointers of SampleArguments."""
    args = bind(SampleArguments, logits=logits, history=history, **arrays)
    (args.rows, args.pitch), args.history_size = logits.shape, history.shape[1]
    device, grid, cost = logits.place, (args.rows, 1), Cost(logits.nbytes)
    return Launch(SAMPLE, device, grid, _BLOCK_THREADS, args, cost=lambda: cost, programmatic=True)
