"""Accuracy over 2^20 keys, where one term outweighs each of the others by up to e^30.

A row repeats a few pages, so the reference weighs each slot by how often it is read.
"""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import DTYPES, FP8, assert_close, assert_lse_close, host, put
from support.attention import reference
from support.attention.mixed import kinds_of_work
from support.attention.problems import DECODE_TOLERANCES, PREFILL_TOLERANCES

pytestmark = pytest.mark.slow

LENGTH, PAGE_SIZE, PAGES = 1 << 20, 256, 8
GAPS = np.float32([0, 12, 14, 15, 16, 16.75, 17, 17.5, 18, 20, 24, 30])  # one for each head
TYPES = {
    "bfloat16": ("bfloat16", "bfloat16"),
    "float16": ("float16", "float16"),
    "float32": ("float32", "float32"),
    "fp8": ("bfloat16", FP8),
}
# (length, the dominant token). The shorter rows end around a flush of the accumulators.
ROWS = [(LENGTH, 0), (LENGTH, 300_007), (LENGTH, LENGTH - 1)]
ROWS += [(size + extra, 5) for size in (256, 2048, 8192, 32768, 131072) for extra in (0, 1, 200)]
each_type = pytest.mark.parametrize("types", TYPES)


class LongRows:
    """Page r holds row r's dominant token, and the rest of each row repeats the last pages."""

    def __init__(self, device, types, rows=ROWS, sinks=None):
        self.device, self.sinks = device, sinks
        dtype, self.kv_dtype = TYPES[types]
        dim, rows = (128, rows) if device == "cuda" else (8, rows[:1])
        rng = np.random.default_rng(0)
        k, v = rng.standard_normal((2, len(rows) + PAGES, PAGE_SIZE, 1, dim))
        q = rng.standard_normal((len(rows), len(GAPS), dim)) / (4 * dim**0.5)
        q[..., 0], k[..., 0] = GAPS, 0
        v += 2  # with a mean, what is dropped does not cancel
        self.table = len(rows) + rng.integers(PAGES, size=(len(rows), LENGTH // PAGE_SIZE))
        self.lengths = np.array([length for length, _ in rows])
        for row, (_, token) in enumerate(rows if sinks is None else []):
            column, offset = divmod(token, PAGE_SIZE)
            self.table[row, column], k[row, offset] = row, np.eye(dim)[0]
            v[row, offset] -= 2
        self.q = q.astype(DTYPES[dtype])
        self.k, self.v = (reference.quantise(x, DTYPES[self.kv_dtype]) for x in (k, v))

    def paged(self, function, *arguments, **options):
        q, k, v = (put(x, self.device) for x in (self.q, self.k, self.v))
        if self.sinks is not None:
            options["sinks"] = put(self.sinks, self.device)
        step = self.table, self.lengths, *arguments
        return function(q, k, v, *step, scale=1.0, return_lse=True, **options)

    def decode(self, **options):
        self.verify(*self.paged(sg.decode, **options), DECODE_TOLERANCES)

    def prefill(self):
        self.verify(*self.paged(sg.prefill, np.arange(len(self.q) + 1)), PREFILL_TOLERANCES)

    def mixed(self, queries, empty_rows=0, **keywords):
        """Each row's query comes this many times, and sees every key. Gives the kinds of work."""
        lengths, (_, heads, dim) = np.pad(self.lengths, (0, empty_rows)), self.q.shape
        rows, live = len(lengths), len(self.q) * queries
        shape = {"query_heads": heads, "kv_heads": 1, "head_dim": dim, "page_size": PAGE_SIZE}
        shape |= {"max_batch": rows, "max_length": LENGTH, "max_tokens": rows * queries}
        shape |= {"dtype": self.q.dtype, "kv_dtype": self.k.dtype, "causal": False}
        q = np.resize(self.q.repeat(queries, 0), (rows * queries, heads, dim))
        q, k, v = (put(x, self.device) for x in (q, self.k, self.v))
        lse = sg.empty(q.shape[:2], "float32", self.device)
        with sg.Attention(**shape, **keywords, device=self.device) as attention:
            attention.update(lengths, self.table, queries * np.arange(rows + 1))
            out, lse = host(attention(q, k, v, scale=1.0, lse=lse)), host(lse)
            kinds = kinds_of_work(attention) if self.device == "cuda" else None
        for query in range(queries):
            self.verify(out[query:live:queries], lse[query:live:queries], PREFILL_TOLERANCES)
        return kinds

    def verify(self, out, lse, tolerances):
        out, lse = host(out).reshape(self.q.shape), host(lse).reshape(self.q.shape[:2])
        k, v = (reference.dequantise(x.reshape(-1, *x.shape[2:])) for x in (self.k, self.v))
        ones = np.ones(len(GAPS))
        for row, length in enumerate(self.lengths):
            pages, offsets = reference.locate(self.table[row], np.arange(length), PAGE_SIZE)
            reads = np.bincount(pages * PAGE_SIZE + offsets, minlength=len(k))[None]
            bias = {"distance": -np.log(reads.clip(1)), "alibi_slopes": ones, "sinks": self.sinks}
            expected = reference.attend(self.q[row, None], k, v, reads > 0, scale=1.0, **bias)
            assert_close(out[row, None], expected[0], tolerances[self.kv_dtype])
            assert_lse_close(lse[row, None], expected[1], tolerances[self.kv_dtype])


@each_type
def test_one_block_attends_to_a_whole_row(device, types):
    LongRows(device, types).decode(partition_tokens=LENGTH)


@each_type
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_split_kv(device, types, batch_invariant):
    LongRows(device, types).decode(batch_invariant=batch_invariant)


@pytest.mark.gpu
@pytest.mark.parametrize("types", ["float16", "float32"])
def test_a_merge_of_many_parts(types):
    LongRows("cuda", types, ROWS[:2]).decode(partition_tokens=32)


@each_type
def test_prefill(device, types):
    LongRows(device, types).prefill()


@pytest.mark.parametrize("types", ["float16", "fp8"])
@pytest.mark.parametrize(
    ("queries", "batch_invariant"),
    [(1, False), (2, False), (2, True)],
    ids=["streamed", "split", "invariant"],
)
def test_a_mixed_step(device, types, queries, batch_invariant):
    LongRows(device, types).mixed(queries, batch_invariant=batch_invariant)


@pytest.mark.gpu
@each_type
def test_the_prefill_kernel_attends_to_whole_rows(types):
    """Among this many rows none is split, so its sums are flushed."""
    assert LongRows("cuda", types).mixed(2, empty_rows=300) == {"tiles"}


@pytest.mark.parametrize("types", ["float16", "float32"])
def test_a_sink_as_the_dominant_term(device, types):
    rows = LongRows(device, types, ROWS[:1], GAPS.clip(max=20))  # beyond, float16 has no result
    rows.decode(partition_tokens=LENGTH)
    rows.prefill()


def test_dense_attention(device):
    rows = LongRows(device, "float16", ROWS[:1])
    k, v = (put(x[rows.table[0]].reshape(1, LENGTH, 1, -1), device) for x in (rows.k, rows.v))
    results = sg.dense_attention(put(rows.q[None], device), k, v, scale=1.0, return_lse=True)
    rows.verify(*results, PREFILL_TOLERANCES)
