"""Random combinations of every feature against the reference, with unused memory full of NaN.

A variant is what the GPU compiles for. The variants are fixed by their seeds and are separate
tests, so that parallel workers share the compiling; Hypothesis draws all the rest.
"""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, note, seed
from hypothesis import strategies as st

import stepgraph as sg

from support.arrays import DTYPES, FP8, assert_same_bits, put
from support.attention.caches import LAYOUTS
from support.attention.problems import Problem, random_trees, slopes
from support.attention.strategies import PAGE_SIZES, drawing, scales_for
from support.attention.variants import WIDE_VARIANTS, Variant

pytestmark = pytest.mark.slow

DRAWS = {"cpu": 3, "cuda": 8}  # for each variant
HEADS = [(1, 1), (3, 3), (4, 2), (6, 2), (8, 2), (5, 1), (14, 2), (8, 1), (12, 1), (32, 2), (71, 1)]
TYPES = [("bfloat16", None), ("float16", None), ("float32", None)]
TYPES += [("bfloat16", FP8), ("float16", FP8)]
HEAD_SIZES = [8, 24, 40, 64, 72, 80, 96, 112, 128, 136, 192, 248, 256]
QUERY_TOKENS = [1, 1, 1, 1, 2, 3, 4, 7, 16]
LONGEST = 600


@dataclass(frozen=True)
class Case:
    variant: Variant
    layout: str
    soft_cap: bool
    alibi: bool
    tree: bool

    def __str__(self):
        options = [name for name in ("soft_cap", "alibi", "tree") if getattr(self, name)]
        return "-".join([str(self.variant), self.layout, *options])


def make_case(index):
    """Types, layouts and options go round, so that all pairs occur; the sizes are random."""
    rng = random.Random(index)
    (dtype, kv_dtype), layout = TYPES[index % len(TYPES)], LAYOUTS[index % len(LAYOUTS)]
    packed = 16 if layout == "classic" and kv_dtype else 8  # classic keys come in 16-byte pieces
    head_dim = rng.choice([size for size in HEAD_SIZES if size % packed == 0])
    value_dim = rng.choice(HEAD_SIZES) if rng.random() < 0.3 else None
    heads, page_size, tokens = map(rng.choice, (HEADS, PAGE_SIZES, QUERY_TOKENS))
    variant = Variant(*heads, head_dim, value_dim, page_size, dtype, kv_dtype, tokens)
    soft_cap, alibi, tree = (bool(index & bit) for bit in (4, 8, 16))
    return Case(variant, layout, soft_cap, alibi, tree and tokens > 1)


CASES = [make_case(index) for index in range(64)]
WITH_WIDE = CASES + [Case(each, "head_major", False, False, False) for each in WIDE_VARIANTS]


def test_the_variants_are_many_and_cover_every_feature():
    shapes = [case.variant for case in CASES]
    # Only the ratio of the heads is compiled in, and several layouts may share a kernel.
    compiled = {replace(g, query_heads=g.query_heads // g.kv_heads, kv_heads=1) for g in shapes}
    assert len(compiled) == len(CASES) >= 60
    assert len(CASES) * DRAWS["cuda"] >= 500
    assert {(g.query_heads, g.kv_heads) for g in shapes} == set(HEADS)
    assert {g.head_dim for g in shapes} == set(HEAD_SIZES)
    assert {g.page_size for g in shapes} == set(PAGE_SIZES)
    assert {g.query_tokens for g in shapes} == set(QUERY_TOKENS)
    assert {np.sign(g.value_dim - g.head_dim) for g in shapes if g.value_dim} >= {-1, 1}
    pairs = {((v.variant.dtype, v.variant.kv_dtype), v.layout) for v in CASES}
    assert len(pairs) == len(TYPES) * len(LAYOUTS)
    assert len({(v.soft_cap, v.alibi, v.tree) for v in CASES}) == 8


@st.composite
def problems(draw, case):
    """Hypothesis starts from each strategy's simplest value, so those are made to be useful."""
    g = case.variant
    edges = [n + step for n in (g.query_tokens, g.page_size, 64, 128) for step in (-1, 0, 1)]
    length = st.sampled_from([77, 0, *edges]) | st.integers(0, LONGEST)
    lengths = draw(st.lists(length, min_size=1, max_size=4))
    lengths.insert(draw(st.integers(0, len(lengths))), LONGEST - draw(st.integers(0, LONGEST)))
    rows, data_seed = len(lengths), draw(st.integers(0, 2**16))
    counts = st.lists(st.integers(0, g.query_tokens), min_size=rows, max_size=rows)

    options = {"scale": draw(st.sampled_from([None, 0.05, -0.1]))}
    if sink_type := draw(st.sampled_from([None, "float32", g.dtype])):
        options["sinks"] = np.linspace(4, -2, g.query_heads).astype(DTYPES[sink_type])
    if case.soft_cap:
        options["soft_cap"] = draw(st.sampled_from([1.5, 30.0]))
    if case.alibi:
        options["alibi_slopes"] = slopes(g.query_heads)
    if case.tree:
        options["tree_mask"] = random_trees(data_seed, rows, g.query_tokens)
    options |= draw(scales_for(g))
    step = {
        "window": draw(st.none() | st.integers(1, 20) | st.integers(21, LONGEST)),
        "counts": draw(st.none() | counts.map(lambda unused: [g.query_tokens - n for n in unused])),
        "new_tokens": not draw(st.booleans()),
        "seed": data_seed,
    }
    note(f"Problem({lengths}, {g!r}, **{step | options})")
    return Problem(lengths, g, **step, **options)


@pytest.mark.parametrize("case", WITH_WIDE, ids=str)
def test_any_combination(device, case):
    draws = 0

    @seed(WITH_WIDE.index(case))
    @drawing(DRAWS[device], device)
    @given(
        problem=problems(case),
        partition_tokens=st.none() | st.sampled_from([37, 64, 256]),
        batch_invariant=st.booleans(),
        spare_rows=st.sampled_from([0, 3]),
        spare_length=st.sampled_from([0, 1, 1000]),
        device_indices=st.sampled_from([None, np.int32, np.int64]),
    )
    def check(problem, partition_tokens, batch_invariant, spare_rows, spare_length, device_indices):
        nonlocal draws
        draws += 1
        keywords = {
            "partition_tokens": partition_tokens,
            "batch_invariant": batch_invariant,
            "max_batch": len(problem.lengths) + spare_rows,
            "max_length": int(problem.lengths.max(initial=1)) + spare_length,
        }
        size = sg.workspace_size(**problem.constructor(device, **keywords))
        workspace = sg.empty((size,), np.uint8, device=device)
        layer = problem.on(device, case.layout, workspace=workspace, **keywords)
        graph = layer.record()
        step = (problem.lengths, problem.table, problem.counts)
        if device_indices:
            step = [x if x is None else put(np.array(x, device_indices), device) for x in step]
        layer.attention.update(*step)

        workspace.fill(0xFF)
        graph.replay()
        out, lse = layer.verify()

        layer.poison()
        layer.launch()
        assert_same_bits(layer.out, out)
        assert_same_bits(layer.lse, lse)

    check()
    assert draws >= DRAWS[device]
