"""The shapes and limits of an attention object or call."""

from dataclasses import dataclass
from typing import Any

from stepgraph.kernels.attention.kv_cache import head_bytes
from stepgraph.kernels.attention.kv_format import check_head_sizes, get_kv_dtype
from stepgraph.kernels.common.operands import FLOAT_DTYPES
from stepgraph.runtime.arrays.dtypes import NVFP4, DType, get_dtype
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.scalars import checked_flag, checked_integer

MAX_HEAD_DIM, MAX_VALUE_DIM = 576, 512
NARROW_DIM = 256  # the widest values that one warpgroup has the registers for, or with gradients
MAX_HEADS = 4096
MAX_QUERY_TOKENS = 16
MAX_BATCH = 1 << 20
MAX_LENGTH = 1 << 29  # so that the sum of any three token counts fits in an int
MAX_TABLE_ENTRIES = 1 << 30


@dataclass(frozen=True)
class Geometry:
    query_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    page_size: int
    dtype: DType
    kv_dtype: DType
    max_batch: int
    max_length: int
    window: int  # MAX_LENGTH or more hides nothing
    query_tokens: int
    partition_tokens: int | None
    batch_invariant: bool
    share_prefixes: bool

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.query_heads // self.kv_heads

    @property
    def fixed_splits(self) -> bool:
        """Whether a row's keys are split at the same places in any batch."""
        return self.batch_invariant or bool(self.partition_tokens)

    @property
    def expects_latent(self) -> bool:
        """Whether to plan and compile for latent values. Only a call can tell for sure."""
        return self.head_dim > max(self.value_dim, NARROW_DIM) and self.kv_dtype != NVFP4

    @property
    def key_bytes(self) -> int:
        """What a token is expected to take for each KV head."""
        return head_bytes(
            self.kv_dtype, self.head_dim, 0 if self.expects_latent else self.value_dim
        )

    @property
    def table_columns(self) -> int:
        return ceil_div(self.max_length, self.page_size)

    @property
    def partial_bytes(self) -> int:
        """Of one token's partial result: float32 values, a maximum and a sum for each head."""
        return self.query_heads * 4 * (self.value_dim + 2)

    @property
    def max_visible(self) -> int:
        """The most tokens of a row that its queries see between them."""
        return min(self.max_length, self.window + self.query_tokens - 1)


def checked_head_size(value: Any, name: str, most: int) -> int:
    size = checked_integer(value, name)
    if size % 8 or size > most:
        raise ValueError(f"{name} must be a multiple of 8 up to {most}, got {size}")
    return size


def make_geometry(
    *,
    query_heads: int,
    kv_heads: int,
    head_dim: int,
    page_size: int,
    max_batch: int,
    max_length: int,
    dtype: Any = "bfloat16",
    value_dim: int | None = None,
    kv_dtype: Any = None,
    window: int | None = None,
    query_tokens: int = 1,
    partition_tokens: int | None = None,
    batch_invariant: bool = False,
    share_prefixes: bool = False,
) -> Geometry:
    """Checks a user's arguments and fills in the defaults."""
    if partition_tokens is not None:
        partition_tokens = min(checked_integer(partition_tokens, "partition_tokens"), MAX_LENGTH)
    geometry = Geometry(
        query_heads=checked_integer(query_heads, "query_heads", most=MAX_HEADS),
        kv_heads=checked_integer(kv_heads, "kv_heads", most=MAX_HEADS),
        head_dim=checked_head_size(head_dim, "head_dim", MAX_HEAD_DIM),
        value_dim=checked_head_size(
            head_dim if value_dim is None else value_dim, "value_dim", MAX_VALUE_DIM
        ),
        page_size=checked_integer(page_size, "page_size", most=MAX_LENGTH),
        dtype=get_dtype(dtype, among=FLOAT_DTYPES),
        kv_dtype=get_kv_dtype(kv_dtype, dtype),
        max_batch=checked_integer(max_batch, "max_batch", most=MAX_BATCH),
        max_length=checked_integer(max_length, "max_length", most=MAX_LENGTH),
        window=MAX_LENGTH if window is None else min(checked_integer(window, "window"), MAX_LENGTH),
        query_tokens=checked_integer(query_tokens, "query_tokens", most=MAX_QUERY_TOKENS),
        partition_tokens=partition_tokens,
        batch_invariant=bool(batch_invariant),
        share_prefixes=checked_flag(share_prefixes, "share_prefixes"),
    )
    check_head_sizes(geometry.kv_dtype, geometry.head_dim, geometry.value_dim)
    if query_heads % kv_heads:
        raise ValueError(
            f"query_heads must be a multiple of kv_heads, got {query_heads} and {kv_heads}"
        )
    if (entries := geometry.max_batch * geometry.table_columns) > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"max_batch * max_length / page_size, the size of the table, must be at most "
            f"{MAX_TABLE_ENTRIES:,}, got {entries:,}"
        )
    return geometry
