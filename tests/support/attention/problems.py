"""One attention layer's inputs on the host, and the results that they must give.

By default pages are shuffled, unused slots and tokens hold NaN and unused table entries are -1, so
that whatever is read by mistake shows.
"""

from dataclasses import replace

import numpy as np

import stepgraph as sg

from support.arrays import DTYPES, FP8, assert_close, assert_lse_close, host, normal
from support.attention import records, reference
from support.attention.layers import Layer
from support.attention.variants import DS_MLA, STANDARD

DECODE_TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5, FP8: 1e-2, DS_MLA: 1e-2}
PREFILL_TOLERANCES = DECODE_TOLERANCES | {"float32": 1e-4}
RAGGED = (1, 0, 15, 16, 17, 130, 700)
# A prompt, no queries, a chunk, one token, nothing, too few keys, a chunk
MIXED = ((70, 70), (0, 20), (33, 200), (1, 131), (0, 0), (9, 4), (17, 48))


def slopes(heads):
    return np.exp2(-8 * np.arange(1, heads + 1) / heads).astype(np.float32)


def sink_logits(variant, dtype="float32"):
    return np.linspace(4, -2, variant.query_heads).astype(DTYPES[dtype])


def random_trees(seed, batch, tokens):
    """Masks in which each token sees itself and its ancestors; there may be several roots."""
    rng = np.random.default_rng(seed)
    masks = np.zeros((batch, tokens, tokens), bool)
    for mask in masks:
        for token in range(tokens):
            parent = rng.integers(-1, token)
            if parent >= 0:
                mask[token] = mask[parent]
            mask[token, token] = True
    return masks


def packed_trees(seed, rows, width, spare=0):
    """A line for each query of the packed `rows`. Those of a row too long for a tree are noise."""
    lines = np.random.default_rng(seed).random((sum(n for n, _ in rows) + spare, width)) < 0.5
    start = 0
    for (count, _), tree in zip(rows, random_trees(seed, len(rows), width), strict=True):
        if count <= width:
            lines[start : start + count, :count] = tree[:count, :count]
        start += count
    return lines


class Problem:
    """NumPy arrays, which a test may edit before it puts them on a device.

    A row is `(queries, length)`, and its queries are its last tokens. The rows' queries are packed
    end to end, and `spare` tokens follow. If the rows are bare lengths, `q` is `padded` as decode
    takes it: each row has room for the variant's `query_tokens`, of which it uses `counts`, or all.

    All rows have their first `shared` pages in common, and each `(rows, begin, end)` of `common`
    gives some rows the same pages for those keys. `unused` fills whatever no query may read,
    the slots of `new_tokens` included. With None, all slots hold data and all pages stay in the
    table, so other lengths can be tried afterwards. `options` are keywords of the call.
    """

    def __init__(
        self,
        rows=RAGGED,
        variant=STANDARD,
        *,
        counts=None,
        spare=0,
        causal=True,
        window=None,
        page_size=None,
        shared=0,
        common=(),
        new_tokens=False,
        unused=np.nan,
        seed=0,
        **options,
    ):
        self.variant = v = replace(variant, page_size=page_size or variant.page_size)
        self.causal, self.window, self.counts, self.options = causal, window, counts, options
        self.padded = np.ndim(rows) == 1
        tolerances = DECODE_TOLERANCES if self.padded else PREFILL_TOLERANCES
        self.tolerance = tolerances[v.kv_dtype or v.dtype]
        self.set_rows(rows)
        if self.padded:
            self.starts = v.query_tokens * np.arange(len(rows) + 1, dtype=np.int32)
            tokens = (len(rows),) if v.query_tokens == 1 else (len(rows), v.query_tokens)
        else:
            tokens = (self.starts[-1] + spare,)

        rng, value_dim = np.random.default_rng(seed), v.value_dim or v.head_dim
        self.q = normal(rng, (*tokens, v.query_heads, v.head_dim), v.dtype)
        if not self.padded:
            self.d_out = normal(rng, (*tokens, v.query_heads, value_dim), v.dtype)
        if new_tokens:
            options["new_k"] = normal(rng, (*tokens, v.kv_heads, v.head_dim), v.dtype)
        if new_tokens and not v.latent:
            options["new_v"] = normal(rng, (*tokens, v.kv_heads, value_dim), v.dtype)
        if v.soft_cap:
            options.setdefault("soft_cap", 2.0)
        if v.alibi:
            options.setdefault("alibi_slopes", slopes(v.query_heads))

        # Page 0 and the last page stay unused: they are where a clamped index would land.
        columns = -(-self.lengths // v.page_size)
        owned = np.arange(columns.max(initial=1)) < columns[:, None]
        self.table = np.full(owned.shape, -1, np.int32)
        self.table[owned] = 1 + rng.permutation(columns.sum())
        self.table[:, :shared] = self.table[columns.argmax(), :shared]
        pages = self._join_rows(common, owned) if common else columns.sum()
        shape = pages + 2, v.page_size, v.kv_heads
        self.k_pages = self.encode(normal(rng, (*shape, v.head_dim), "float32"), "k")
        self.v_pages = None
        if not v.latent:
            self.v_pages = self.encode(normal(rng, (*shape, value_dim), "float32"), "v")
        if unused is not None:
            self._poison_unused(unused, new_tokens, frees_pages=not common)

    def _join_rows(self, common, owned):
        """Gives the number of pages that are left."""
        for rows, *keys in common:
            columns = slice(*(key // self.variant.page_size for key in keys))
            self.table[rows, columns] = self.table[rows[self.lengths[rows].argmax()], columns]
        self.table[~owned] = -1
        pages, numbers = np.unique(self.table[owned], return_inverse=True)
        self.table[owned] = 1 + numbers
        return len(pages)

    def encode(self, values, name):
        """What the pages of "k" or "v" hold for real `values`."""
        stored = self.variant.kv_dtype or self.variant.dtype
        if stored == DS_MLA:
            return records.pack(values)
        return reference.quantise(values, DTYPES[stored], self.options.get(f"{name}_scale"))

    def read(self, slots):
        """The real keys and values in some slots."""
        v, keys = self.variant, self.k_pages[slots]
        if v.kv_dtype == DS_MLA:
            keys = records.unpack(keys)
        else:
            keys = reference.dequantise(keys, self.options.get("k_scale"))
        if v.latent:
            return keys, keys[..., : v.value_dim]
        return keys, reference.dequantise(self.v_pages[slots], self.options.get("v_scale"))

    @property
    def caches(self):
        both = {"k": self.k_pages, "v": self.v_pages}
        return {name: pages for name, pages in both.items() if pages is not None}

    def _poison_unused(self, value, new_tokens, frees_pages):
        read, stored = np.zeros((2, *self.k_pages.shape[:2]), bool)
        for row, (queries, length) in enumerate(self.rows):
            end = length if queries or self.padded else 0
            first = max(length - queries + 1 - self.window, 0) if self.window else 0
            read[self.locate(row, range(first, end))] = True
            stored[self.locate(row, range(max(length - queries, 0), length))] = new_tokens
            self.table[row, : frees_pages * first // self.variant.page_size] = -1
            self.table[row, -(-end // self.variant.page_size) :] = -1
        for pages in self.caches.values():
            pages[stored | ~read] = records.NAN if self.variant.kv_dtype == DS_MLA else value
        if not self.padded:
            new = [self.options[f"new_{name}"] for name in self.caches if new_tokens]
            for array in self.q, self.d_out, *new:
                array[self.starts[-1] :] = value

    def set_rows(self, rows):
        """Go on to another step over the same arrays."""
        if self.padded:
            self.lengths = np.array(rows, np.int32)
        else:
            queries, self.lengths = np.array(rows, np.int32).T.copy()
            self.starts = np.array([0, *queries.cumsum()], np.int32)

    @property
    def rows(self):
        """`(queries, length)` of each row that both the step and `q` have."""
        queries = np.diff(self.starts) if self.counts is None else self.counts
        return [(int(n), int(length)) for n, length in zip(queries, self.lengths, strict=False)]

    @property
    def out_shape(self):
        return (*self.q.shape[:-1], self.variant.value_dim or self.variant.head_dim)

    def step(self):
        """The indices, as keywords of a call or an update."""
        step = {"lengths": self.lengths, "block_table": self.table[: len(self.lengths)]}
        if not self.padded:
            return step | {"query_starts": self.starts}
        return step if self.counts is None else step | {"query_counts": self.counts}

    def tokens(self, row):
        """A row's queries, among those of all rows."""
        start, end = map(int, self.starts[row : row + 2])
        return slice(start, end if self.counts is None else start + self.counts[row])

    def locate(self, row, keys):
        return reference.locate(self.table[row], keys, self.variant.page_size)

    def mask(self, row):
        """The keys that some query of a row sees, and `visible` and `distance` between the two."""
        tokens, tree = self.tokens(row), self.options.get("tree_mask")
        sizes = tokens.stop - tokens.start, int(self.lengths[row])
        if tree is not None and self.padded:
            tree = tree[row]
        elif tree is not None:
            tree = tree[tokens] if sizes[0] <= tree.shape[1] else None
        visible, distance = reference.visibility(*sizes, self.causal, self.window, tree)
        seen = np.flatnonzero(visible.any(axis=0))
        return seen, visible[:, seen], distance[:, seen]

    def score_options(self, row=None):
        """Keywords of `reference.attend`. Slopes by row need the `row`."""
        names = "scale", "soft_cap", "alibi_slopes", "sinks"
        options = {name: self.options.get(name) for name in names}
        if row is not None and np.ndim(options["alibi_slopes"]) == 2:
            options["alibi_slopes"] = options["alibi_slopes"][row]
        return options

    def advance(self, skip=()):
        """Do the step on the host, without the rows in `skip`, and give `(out, lse)`."""
        rows = {row: sizes for row, sizes in enumerate(self.rows) if row not in skip}
        for name, pages in self.caches.items():
            new = self.options.get(f"new_{name}")
            for row, (queries, length) in rows.items() if new is not None else ():
                positions = np.arange(length - queries, length)  # negative if it has too few keys
                given = _by_token(new)[self.tokens(row)][positions >= 0]
                slots = self.locate(row, positions[positions >= 0])
                pages[slots] = self.encode(given, name)
        q, sinks = _by_token(self.q), self.options.get("sinks")
        out = np.zeros((*q.shape[:2], self.out_shape[-1]))
        lse = np.full(q.shape[:2], -np.inf if sinks is None else sinks.astype(np.float64))
        for row in rows:
            (seen, *masks), tokens = self.mask(row), self.tokens(row)
            k, v = self.read(self.locate(row, seen))
            results = reference.attend(q[tokens], k, v, *masks, **self.score_options(row))
            out[tokens], lse[tokens] = results
        return out.reshape(self.out_shape), lse.reshape(self.out_shape[:-1])

    def assert_solved(self, out, lse=None, failed=()):
        """The results are the reference's, except that the rows in `failed` are all NaN."""
        want_out, want_lse = self.advance(skip=failed)
        good = np.ones(len(self.q), bool)
        for row in failed:
            good[row if self.padded else self.tokens(row)] = False
        out = host(out)
        assert (out.shape, out.dtype) == (self.out_shape, self.q.dtype)
        assert np.isnan(out[~good]).all()
        tiny_heads = min(self.q.shape[-1], out.shape[-1]) < 16
        assert_close(out[good], want_out[good], self.tolerance, (-2, -1) if tiny_heads else -1)
        if lse is not None:
            lse = host(lse)
            assert np.isnan(lse[~good]).all()
            assert_lse_close(lse[good], want_lse[good], self.tolerance)

    def constructor(self, device, **keywords):
        """The keywords of a `DecodeAttention` if `q` is padded, or else of a `PrefillAttention`."""
        own = {"max_batch": len(self.starts) - 1, "max_length": int(self.lengths.max(initial=1))}
        if not self.padded:
            own |= {"max_tokens": max(len(self.q), 1), "causal": self.causal}
        return self.variant.keywords() | own | {"window": self.window, "device": device} | keywords

    def on(self, device, layout=None, library="stepgraph", attention=None, **keywords):
        """A `Layer`. For decode it gets `attention`, or a new object made with `keywords`."""
        if self.padded and attention is None:
            attention = sg.DecodeAttention(**self.constructor(device, **keywords))
        else:
            assert not keywords, "no object is made here: for prefill, see Layer.plan"
        return Layer(self, device, layout, library, attention)


def _by_token(array):
    return array.reshape(-1, *array.shape[-2:])
