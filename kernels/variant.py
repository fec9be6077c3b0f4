"""What the attention kernels are specialised on at compile time."""

from typing import NamedTuple

from stepgraph.kernels.cache import Layout
from stepgraph.kernels.operands import TYPE_NAMES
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


def common_config(variant: Variant | PrefillVariant) -> dict[str, int | str]:
    """The members of `Config` that decode and prefill both have."""
    return {
        "Query": TYPE_NAMES[variant.dtype],
        "Stored": TYPE_NAMES[variant.kv_dtype],
        "kHeadDim": variant.head_dim,
        "kValueDim": variant.value_dim,
        "kGroup": variant.group,
        "kSoftCap": variant.soft_cap,
        "kAlibi": variant.alibi,
    }
