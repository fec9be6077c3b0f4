"""Launches of the kernels that work row by row: embed, epilogue, gather and sample."""

import functools

import numpy as np

from stepgraph.kernels.common.operands import KERNELS, TYPE_NAMES
from stepgraph.kernels.model import cpu, cpu_sampling
from stepgraph.kernels.model.epilogue import SQUARE_PARTS, Epilogue, EpilogueKind
from stepgraph.runtime.arrays.dtypes import DType
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_constant, read_struct
from stepgraph.runtime.jit.template import Config, Template
from stepgraph.runtime.launch import Cost, Launch

EmbedArguments = read_struct(KERNELS / "model/embed.cu", "EmbedArguments")
EpilogueArguments = read_struct(KERNELS / "model/epilogue.cu", "EpilogueArguments")
SampleArguments = read_struct(KERNELS / "model/sample.cu", "SampleArguments")
_SamplingParams = read_struct(KERNELS / "model/sample.cu", "SamplingParams")
_Alternative = read_struct(KERNELS / "model/sample.cu", "Alternative")
GatherArguments = read_struct(KERNELS / "model/gather.cu", "GatherArguments")
SAMPLING_PARAMS: DType = np.dtype(_SamplingParams)
ALTERNATIVE: DType = np.dtype(_Alternative)
MAX_ALTERNATIVES = read_constant(KERNELS / "model/sample.cu", "kMaxAlternatives")
MAX_STOP_TOKENS = SAMPLING_PARAMS["stop_tokens"].shape[0]
_SPAN = 256  # features that a warp of epilogue.cu takes at once
MAX_HEAD_DIM = _SPAN  # since a warp normalises a head
MAX_HIDDEN = SQUARE_PARTS * _SPAN
MAX_VOCABULARY = 10 << 15  # the buckets' maxima fill static shared memory
_BLOCK_THREADS = 1024
_EPILOGUE_WARPS = 4
_GATHER_THREADS = 256
SAMPLE = Template(
    KERNELS / "model/sample.cu",
    "sample",
    SampleArguments,
    functools.partial(
        cpu_sampling.sample, SAMPLING_PARAMS, np.dtype((ALTERNATIVE, MAX_ALTERNATIVES))
    ),
    {"kMaxTokens": MAX_VOCABULARY},
    pointees=(_SamplingParams, _Alternative),
)
GATHER = Template(
    KERNELS / "model/gather.cu",
    "gather",
    GatherArguments,
    cpu.gather,
    {"kThreads": _GATHER_THREADS},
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


def _spans(kind: EpilogueKind) -> int:
    """Of a warp. SwiGLU loads nothing but its sums, so it takes more to keep as many in flight."""
    return 4 if kind is EpilogueKind.ACTIVATE else 2


@functools.cache
def epilogue_template(dtype: DType, sum_dtype: DType, kind: EpilogueKind) -> Template:
    config: Config = {
        "Element": TYPE_NAMES[dtype],
        "Sum": TYPE_NAMES[sum_dtype],
        "kEpilogue": kind,
        "kWarps": _EPILOGUE_WARPS,
        "kSpans": _spans(kind),
    }
    cpu_kernel = functools.partial(cpu.finish, dtype, sum_dtype, kind)
    return Template(KERNELS / "model/epilogue.cu", "finish", EpilogueArguments, cpu_kernel, config)


def epilogue_launch(sums: Strided, epilogue: Epilogue) -> Launch:
    rows, features = sums.shape
    args = bind(EpilogueArguments, sums=sums, epilogue=epilogue.struct(features), rows=rows)
    args.span = _SPAN if epilogue.head_norm_weights is None else args.epilogue.head_dim
    grid = rows, ceil_div(features, args.span * _EPILOGUE_WARPS * _spans(epilogue.kind))
    template = epilogue_template(epilogue.out.dtype, sums.dtype, epilogue.kind)
    cost, threads = Cost(sums.nbytes + epilogue.out.nbytes), 32 * _EPILOGUE_WARPS
    launch = Launch(template, sums.place, grid, threads, args, cost=lambda: cost, programmatic=True)
    launch.chainable = True
    return launch


def gather_launch(**arrays: Strided) -> Launch:
    """`arrays` are the pointers of GatherArguments."""
    attended, residual = arrays["attended"], arrays["residual"]
    args = bind(GatherArguments, **arrays)
    args.rows, args.tokens = attended.shape[0], arrays["all_attended"].shape[0]
    args.attended_bytes, args.residual_bytes = attended.strides[0], residual.strides[0]
    cost = Cost(2 * (attended.nbytes + residual.nbytes))
    return Launch(GATHER, attended.place, (args.rows, 1), _GATHER_THREADS, args, cost=lambda: cost)


def sample_launch(logits: Strided, history: Strided, **arrays: Strided) -> Launch:
    """`arrays` are the other pointers of SampleArguments."""
    args = bind(SampleArguments, logits=logits, history=history, **arrays)
    (args.rows, args.pitch), (args.history_steps, args.history_rows) = logits.shape, history.shape
    device, grid, cost = logits.place, (args.rows, 1), Cost(logits.nbytes)
    return Launch(SAMPLE, device, grid, _BLOCK_THREADS, args, cost=lambda: cost, programmatic=True)
