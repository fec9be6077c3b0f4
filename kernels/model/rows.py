"""Launches of the kernels that work row by row: embed.cu, finish.cu and sample.cu."""

import functools

import numpy as np

from stepgraph.kernels.attend import InputLaunch
from stepgraph.kernels.geometry import MAX_HEAD_DIM
from stepgraph.kernels.model.ending import (
    FOLDER,
    SQUARE_PARTS,
    Ending,
    EndingStruct,
    Then,
)
from stepgraph.kernels.operands import TYPE_NAMES
from stepgraph.kernels.twins import model as twin
from stepgraph.kernels.twins import sample as sample_twin
from stepgraph.runtime.dtypes import DType
from stepgraph.runtime.launch import Launch, Template
from stepgraph.runtime.memory import ceil_div
from stepgraph.runtime.strided import Strided
from stepgraph.runtime.structs import read_struct

EmbedArguments = read_struct(FOLDER / "embed.cu", "EmbedArguments", EndingStruct)
FinishArguments = read_struct(FOLDER / "finish.cu", "FinishArguments", EndingStruct)
SampleArguments = read_struct(FOLDER / "sample.cu", "SampleArguments")
CHOICE: DType = np.dtype(read_struct(FOLDER / "sample.cu", "Choice"))
MOST_STOP_TOKENS = CHOICE["stop_tokens"].shape[0]
MOST_HIDDEN = SQUARE_PARTS * MAX_HEAD_DIM
MOST_VOCABULARY = 10 << 15  # the groups' maxima fill static shared memory
_BLOCK_THREADS = 1024
_FINISH_WARPS = 4
SAMPLE = Template(
    FOLDER / "sample.cu",
    "sample",
    SampleArguments,
    functools.partial(sample_twin.sample, CHOICE),
    {"kMostTokens": MOST_VOCABULARY},
)


@functools.cache
def embed_template(dtype: DType) -> Template:
    on_host = functools.partial(twin.embed, dtype)
    config: dict[str, int | str] = {"Element": TYPE_NAMES[dtype]}
    return Template(FOLDER / "embed.cu", "embed", EmbedArguments, on_host, config)


def embed_launch(
    table: Strided, tokens: Strided, lengths: Strided, frequencies: Strided, ending: Ending
) -> Launch:
    """`ending` is one that adds, with the `turns` to be written."""
    assert ending.turns is not None
    args = EmbedArguments(
        table=table.pointer,
        tokens=tokens.pointer,
        lengths=lengths.pointer,
        frequencies=frequencies.pointer,
        turns=ending.turns.pointer,
        ending=ending.struct(table.shape[1]),
        rows=tokens.size,
        vocabulary=table.shape[0],
    )
    keep = table, tokens, lengths, frequencies, *ending.arrays.values()
    template = embed_template(table.dtype)
    return Launch(template, table.place, (tokens.size, 1), _BLOCK_THREADS, args, keep)


@functools.cache
def finish_template(dtype: DType, then: Then) -> Template:
    config: dict[str, int | str] = {
        "Element": TYPE_NAMES[dtype],
        "kThen": then,
        "kWarps": _FINISH_WARPS,
        "kPairs": MAX_HEAD_DIM // 64,
    }
    on_host = functools.partial(twin.finish, dtype, then)
    return Template(FOLDER / "finish.cu", "finish", FinishArguments, on_host, config)


def finish_launch(sums: Strided, ending: Ending, *, programmatic: bool = False) -> Launch:
    rows, features = sums.shape
    args = FinishArguments(sums=sums.pointer, ending=ending.struct(features), rows=rows)
    args.span = args.ending.head_dim if ending.then is Then.ROTATE else MAX_HEAD_DIM
    grid = rows, ceil_div(features, args.span * _FINISH_WARPS)
    template, keep = finish_template(ending.out.dtype, ending.then), (sums, *ending.arrays.values())
    threads = 32 * _FINISH_WARPS
    return InputLaunch(template, sums.place, grid, threads, args, keep, programmatic=programmatic)


def sample_launch(logits: Strided, history: Strided, **arrays: Strided) -> Launch:
    """`arrays` are the other pointers of SampleArguments."""
    rows, pitch = logits.shape
    args = SampleArguments(
        logits=logits.pointer,
        history=history.pointer,
        rows=rows,
        pitch=pitch,
        history_size=history.shape[1],
        **{name: array.pointer for name, array in arrays.items()},
    )
    keep = logits, history, *arrays.values()
    return Launch(SAMPLE, logits.place, (rows, 1), _BLOCK_THREADS, args, keep, programmatic=True)
