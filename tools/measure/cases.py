"""The benchmark cases: decode, the same with one option changed, prefill and serving steps."""

import fnmatch
import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from stepgraph.kernels.attention.kv_cache import head_bytes
from stepgraph.kernels.attention.kv_format import get_kv_dtype
from stepgraph.runtime.arrays.dtypes import DS_MLA, SCALED_FLOAT8, DType, get_dtype
from stepgraph.runtime.cuda.memory import ceil_div

Runs = tuple[tuple[int, int], ...]  # (how many rows, tokens in each)

FP8 = "float8_e4m3fn"
LAYOUTS = "token-major", "head-major", "classic"


@dataclass(frozen=True)
class Case:
    name: str
    runs: Runs
    query_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    dtype: str = "bfloat16"
    kv_dtype: str | None = None
    token_scales: bool = False  # of FP8. An int8 cache always has them
    window: int | None = None
    query_tokens: int = 1
    batch_invariant: bool = False
    layout: str = "token-major"
    sinks: bool = False
    soft_cap: float | None = None
    alibi: bool = False
    base: str | None = None  # the case that this one changes an option of
    bar: float | None = None  # its budget as a multiple of `base`, which only the JSON file shows
    queries: tuple[int, ...] | None = None  # in a serving step, a row's new tokens, for each run
    # Each run of so many rows begins with the same pages: (rows, tokens), the largest run first.
    shared: Runs | None = None
    latent: int | None = None  # the values are this many of the keys' columns
    top: int | None = None  # each query sees this many random keys, of an "fp8_ds_mla" cache

    @property
    def lengths(self) -> list[int]:
        return [tokens for rows, tokens in self.runs for _ in range(rows)]

    @property
    def query_counts(self) -> list[int]:
        queries = self.queries or [self.query_tokens] * len(self.runs)
        return [new for (rows, _), new in zip(self.runs, queries, strict=True) for _ in range(rows)]

    @property
    def batch(self) -> int:
        return sum(rows for rows, _ in self.runs)

    @property
    def longest(self) -> int:
        return max(tokens for _, tokens in self.runs)

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def stored(self) -> DType:
        if self.top:
            return DS_MLA
        return SCALED_FLOAT8 if self.token_scales else get_kv_dtype(self.kv_dtype, self.dtype)

    @property
    def token_bytes(self) -> int:
        """Of one token's keys and values, in one layer."""
        return self.kv_heads * head_bytes(
            self.stored, self.head_dim, 0 if self.latent else self.head_dim
        )

    @property
    def repeated_tokens(self) -> int:
        """Those that a row has in common with an earlier one."""
        levels = pairwise([(0, 0), *(self.shared or ())])
        return sum(
            (self.batch - ceil_div(self.batch, rows)) * (end - begin)
            for (_, begin), (rows, end) in levels
        )

    @property
    def bytes(self) -> int:
        """What one call has to read of the cache."""
        if self.top:
            return self.token_bytes * self.top * sum(self.query_counts)
        window = self.window or self.longest
        rows = zip(self.lengths, self.query_counts, strict=True)
        seen = sum(min(tokens, window + new - 1) for tokens, new in rows)
        return self.token_bytes * (seen - self.repeated_tokens)

    @property
    def query_bytes(self) -> int:
        """Of `q`, and about so many of `out`."""
        elements = sum(self.query_counts) * self.query_heads * self.head_dim
        return elements * get_dtype(self.dtype).itemsize

    def shape(self, max_batch: int = 1, max_length: int = 1) -> dict[str, Any]:
        """`DecodeAttention`'s keywords. Limits too tight for the case are raised to fit it."""
        return {
            "query_heads": self.query_heads,
            "kv_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "value_dim": self.value_dim,
            "page_size": self.page_size,
            "dtype": self.dtype,
            "kv_dtype": self.kv_dtype,
            "window": self.window,
            "query_tokens": self.query_tokens,
            "batch_invariant": self.batch_invariant,
            "max_batch": max(max_batch, self.batch),
            "max_length": max(max_length, self.longest),
        }

    def prefill_shape(self) -> dict[str, Any]:
        """The keywords of `Attention` and `PrefillAttention`."""
        shape = self.shape()
        del shape["query_tokens"], shape["batch_invariant"]
        return shape | {"max_tokens": sum(self.query_counts)}

    def resized(self, rows: int, queries: int, keys: int) -> "Case":
        return replace(self, runs=((rows, keys),), query_tokens=queries)

    def shrunk(self) -> "Case":
        """The same heads and options over a cache small enough for the CPU."""
        runs = tuple((min(rows, 2), max(tokens // 256, 24)) for rows, tokens in self.runs)
        queries = self.queries and tuple(min(new, 20) for new in self.queries)
        shared = self.shared and ((2, self.page_size),)
        window, top = self.window and min(self.window, 8), self.top and 64
        return replace(self, runs=runs, queries=queries, shared=shared, window=window, top=top)


def runs_of(lengths: Iterable[int]) -> Runs:
    return tuple((len(list(rows)), tokens) for tokens, rows in groupby(lengths))


STANDARD = (
    Case("b1-512", ((1, 512),)),
    Case("b1-4k", ((1, 4096),)),
    Case("b1-32k", ((1, 32768),)),
    Case("b1-128k", ((1, 131072),)),
    Case("b8-2k", ((8, 2048),)),
    Case("b32-2k", ((32, 2048),)),
    Case("b64-8k", ((64, 8192),)),
    Case("b256-512", ((256, 512),)),
    Case("one-giant", ((1, 65536), (63, 300))),
    Case("serving-mix", ((2, 16001), (6, 6007), (24, 1777), (40, 613), (28, 97))),
    Case("tp8-b1-32k", ((1, 32768),), query_heads=8, kv_heads=1),
    Case("tp8-b64-4k", ((64, 4096),), query_heads=8, kv_heads=1),
    Case("group7-b16-4k", ((16, 4096),), query_heads=28, kv_heads=4),
    Case("mha-b8-4k", ((8, 4096),), kv_heads=32),
    Case("d64-b1-1k", ((1, 1024),), head_dim=64),
    Case("d64-b32-4k", ((32, 4096),), query_heads=64, head_dim=64),
    Case("d64-window128", ((32, 4096),), query_heads=64, head_dim=64, window=128),
    Case("d256-b16-4k", ((16, 4096),), query_heads=16, head_dim=256),
    Case("fp8-b1-32k", ((1, 32768),), kv_dtype=FP8),
    Case("fp8-b32-2k", ((32, 2048),), kv_dtype=FP8),
    Case("fp8-b64-8k", ((64, 8192),), kv_dtype=FP8),
)


def _option(base: str, label: str, bar: float, **change: Any) -> Case:
    (case,) = (each for each in STANDARD if each.name == base)
    return replace(case, name=f"{base}+{label}", base=base, bar=bar, **change)


def _formats(base: str) -> tuple[Case, ...]:
    return (
        _option(base, "e5m2", 1.03, kv_dtype="float8_e5m2"),
        _option(base, "token-scales", 1.10, token_scales=True),
        _option(base, "int8", 1.10, kv_dtype="int8"),
        _option(base, "token-records", 1.10, token_scales=True, layout="record"),
        _option(base, "nvfp4", 0.80, kv_dtype="nvfp4"),
        _option(base, "nvfp4-head-major", 0.80, kv_dtype="nvfp4", layout="head-major"),
    )


OPTIONS = (
    _option("b32-2k", "sinks", 1.03, sinks=True),
    # Models cap at 30 or 50, which would change these scores too little for the check to see.
    _option("b32-2k", "soft-cap", 1.03, soft_cap=5.0),
    _option("b32-2k", "alibi", 1.03, alibi=True),
    _option("b32-2k", "4-tokens", 1.15, query_tokens=4),
    _option("b32-2k", "invariant", 1.10, batch_invariant=True),
    _option("b32-2k", "head-major", 1.10, layout="head-major"),
    _option("b32-2k", "classic", 1.10, layout="classic"),
    _option("b32-2k", "page1", 1.15, page_size=1),
    _option("b1-32k", "invariant", 1.20, batch_invariant=True),
    _option("serving-mix", "invariant", 1.20, batch_invariant=True),
    *_formats("fp8-b32-2k"),
    *_formats("fp8-b64-8k"),
)
CASES = {case.name: case for case in STANDARD + OPTIONS}
PROMPTS = (
    Case("b1-2k", ((1, 2048),), query_tokens=2048),
    Case("b1-8k", ((1, 8192),), query_tokens=8192),
    Case("b16-512", ((16, 512),), query_tokens=512),
    Case("b1-512-of-16k", ((1, 16384),), query_tokens=512),
    Case("d64-b4-2k", ((4, 2048),), query_heads=64, head_dim=64, query_tokens=2048),
)


def _step(name: str, *kinds: tuple[int, int, int], **shape: Any) -> Case:
    """Each kind is (rows, new tokens in each, tokens in each). The rows come in a fixed shuffle."""
    rows = [(new, tokens) for count, new, tokens in kinds for _ in range(count)]
    random.Random(0).shuffle(rows)
    runs = [(new, (len(list(alike)), tokens)) for (new, tokens), alike in groupby(rows)]
    return Case(name, tuple(run for _, run in runs), queries=tuple(new for new, _ in runs), **shape)


def _latent(name: str, heads: int, *kinds: tuple[int, int, int], top: int | None = None) -> Case:
    shape = {"query_heads": heads, "kv_heads": 1, "head_dim": 576, "latent": 512, "page_size": 64}
    return _step(name, *kinds, **shape, top=top)


SERVING = (
    _step("mix-chat", (63, 1, 2000), (1, 512, 512)),
    _step("mix-long", (32, 1, 8192), (1, 1024, 9216)),
    _step("mix-giant", (1, 1, 131072), (15, 1, 1000), (1, 256, 256)),
    _step("mix-tp8", (64, 1, 4096), (1, 2048, 2048), query_heads=8, kv_heads=1),
    _step("mix-fp8", (63, 1, 4000), (1, 1024, 4096), kv_dtype=FP8),
    _step("mix-no-prompt", (4, 1, 32768)),
    _step("turn-48-of-64k", (1, 48, 65536)),
    _step("turns-b8", (8, 100, 20000)),
    _step("draft4-g8", (32, 4, 4096), query_heads=64),
    _step("draft8-g16", (16, 8, 8192), query_heads=64, kv_heads=4),
    _step("draft16-g4", (8, 16, 8192)),
    _step("mqa64", (32, 1, 8192), query_heads=64, kv_heads=1),
    _step("prompt-8k", (1, 8192, 8192)),
    _step("prompts-b16", (16, 512, 512)),
    _step("prompt-fp8", (1, 4096, 8192), kv_dtype=FP8),
    _step("prompt-d256", (1, 8192, 8192), query_heads=16, head_dim=256, window=1024),
    _step("prefix-8k-b64", (64, 1, 8448), shared=((64, 8192),)),
    _step("prefix-2k-b256", (256, 1, 2248), shared=((256, 2048),)),
    _step("prefix-16x8", (128, 1, 4608), shared=((8, 4096),)),
    _step("prefix-nested", (128, 1, 3328), shared=((128, 2048), (8, 3072))),
    _step("d512-b16-8k", (16, 1, 8192), kv_heads=4, head_dim=512),
    _latent("mla16-b1-32k", 16, (1, 1, 32768)),
    _latent("mla16-b64-4k", 16, (64, 1, 4096)),
    _latent("mla16-mix", 16, (2, 1, 16001), (6, 1, 6007), (24, 1, 1777), (40, 1, 613), (28, 1, 97)),
    _latent("mla16-draft4", 16, (32, 4, 4096)),
    _latent("mla128-b64-4k", 128, (64, 1, 4096)),
    _latent("mla128-draft2", 128, (64, 2, 4096)),
    _latent("sparse64-b8", 64, (8, 1, 32768), top=2048),
    _latent("sparse128-b64", 128, (64, 2, 16384), top=2048),
)


def is_whole_prompt(case: Case) -> bool:
    """Whether every key has a query. Otherwise PyTorch's causal mask is not ours."""
    return case.query_tokens == case.longest


def shrunk_prompt(case: Case) -> Case:
    """The same heads, at a size for the CPU."""
    queries = 32 if case.query_tokens < 4096 else 64
    keys = queries if is_whole_prompt(case) else 4 * queries
    return case.resized(min(case.batch, 2), queries, keys)


def select(cases: Collection[Case], patterns: Sequence[str]) -> list[Case]:
    """The cases that match any glob, and the base of each. With no globs, all."""
    bases = {case.name: case.base for case in cases}
    names: set[str | None] = set()
    for pattern in patterns or ["*"]:
        matched = fnmatch.filter(bases, pattern)
        if not matched:
            raise ValueError(f"--case {pattern!r} matches none of {', '.join(bases)}")
        names.update(matched, map(bases.get, matched))
    return [case for case in cases if case.name in names]
