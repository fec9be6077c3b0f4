"""What the attention kernels are specialised on at compile time."""

from typing import NamedTuple

from stepgraph.kernels.cache import Layout
from stepgraph.runtime.dtypes import DType


class Variant(NamedTuple):
    dtype: DType
    kv_dtype: DType
    head_dim: int
    value_dim: int
    group: int
    query_tokens: int
    page_size: int
    layout: Layout
    soft_cap: bool
    alibi: bool
    tree: bool


class PrefillVariant(NamedTuple):
    dtype: DType
    kv_dtype: DType
    head_dim: int
    value_dim: int
    group: int
    aligned: bool  # every row that is read is whole, aligned chunks of adjacent elements
    soft_cap: bool
    alibi: bool
