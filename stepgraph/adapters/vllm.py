"""The paged-attention functions of vLLM's `_custom_ops`, with their arguments and layouts."""

from typing import Any

import torch
from torch import Tensor

from stepgraph.adapters import _ops
from stepgraph.adapters._numbers import number
from stepgraph.runtime.cuda.memory import ceil_div

__all__ = [
    "paged_attention_v1",
    "paged_attention_v2",
    "reshape_and_cache",
    "reshape_and_cache_flash",
]

_CLASSIC = "blocks, kv_heads, head_size / x, block_size, x"

_DECODE_INTO = _ops.Operator(
    "decode_into",
    "Tensor out, Tensor q, Tensor k_pages, Tensor v_pages, Tensor block_table, Tensor lengths, "
    f"float scale, Tensor? alibi_slopes, {_ops.FP8}",
    _ops.decode,
    written=("out",),
)


def _fp8(kv_cache_dtype: str, cache: Tensor, k_scale: Any, v_scale: Any) -> tuple[Any, ...]:
    """vLLM always passes scales, and applies them only to an FP8 cache."""
    if kv_cache_dtype in ("fp8", "fp8_e4m3"):
        return _ops.fp8_arguments(cache, k_scale, v_scale, "float8_e4m3fn")
    if kv_cache_dtype != "auto" and f"torch.{kv_cache_dtype}" != str(cache.dtype):
        raise ValueError(
            'kv_cache_dtype must be "auto", "fp8", "fp8_e4m3" or the dtype of the cache, '
            f"got {kv_cache_dtype!r}"
        )
    if cache.element_size() == 1:
        raise ValueError(f'kv_cache_dtype must be "fp8" for a cache of {cache.dtype}')
    return None, None, None


def paged_attention_v1(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """Decodes one token a row into `out`. The last five arguments are for block sparsity alone."""
    num_kv_heads = number(num_kv_heads, "num_kv_heads")
    block_size, max_seq_len = number(block_size, "block_size"), number(max_seq_len, "max_seq_len")
    if number(blocksparse_vert_stride, "blocksparse_vert_stride") > 1:
        raise ValueError(
            "blocksparse_vert_stride must be 0 or 1, since there is no block-sparse attention, "
            f"got {blocksparse_vert_stride}"
        )
    _ops.check_axes(_CLASSIC, key_cache=key_cache)
    for name, given, axis in ("num_kv_heads", num_kv_heads, 1), ("block_size", block_size, 3):
        if given != key_cache.shape[axis]:
            raise ValueError(f"{name} is {given}, but key_cache has {key_cache.shape[axis]}")
    rows, columns = query.shape[0], max(1, ceil_div(max_seq_len, block_size))
    step = block_tables[:rows, :columns], seq_lens[:rows]
    fp8 = _fp8(kv_cache_dtype, key_cache, k_scale, v_scale)
    _DECODE_INTO(out, query, key_cache, value_cache, *step, scale, alibi_slopes, *fp8)


def paged_attention_v2(
    out: Tensor,
    exp_sum: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    *arguments: Any,
    **keywords: Any,
) -> None:
    """`paged_attention_v1`, whose other arguments it takes, since that already uses split-KV.

    `exp_sum`, `max_logits` and `tmp_out` are vLLM's scratch memory, and are left as they are.
    """
    paged_attention_v1(out, *arguments, **keywords)


def _store(key: Tensor, value: Tensor, cache: Any, slots: Tensor, fp8: Any) -> None:
    tokens = slots.shape[0]  # under CUDA graphs, keys and values are padded beyond it
    _ops.APPEND(*cache, key[:tokens], value[:tokens], slots, *fp8)


def _store_interleaved(key: Tensor, value: Tensor, cache: Any, slots: Tensor, fp8: Any) -> None:
    """The tokens that are x apart in a block lie as in ordinary pages, so there are x stores."""
    keys, values = cache
    blocks, heads, chunks, size, x = keys.shape
    if size % x or values.shape != (blocks, heads, chunks * x, size):
        raise ValueError(
            f"with interleaved_v, block_size must be a multiple of {x}, and value_cache must be "
            f"{(blocks, heads, chunks * x, size)}, got {tuple(values.shape)}"
        )
    lanes = values.view(blocks, heads, size // x, chunks * x, x)
    for lane in range(x):
        pages = keys[:, :, :, lane::x], lanes[..., lane].transpose(2, 3)
        _store(key, value, pages, torch.where(slots % x == lane, slots // x, -1), fp8)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    interleaved_v: bool = False,
) -> None:
    """Stores tokens in the layout that `paged_attention_v1` reads. A negative slot is skipped.

    With `interleaved_v`, which it cannot read, a head's V is [block_size / x, head_size, x].
    """
    _ops.check_axes(_CLASSIC, key_cache=key_cache)
    fp8 = _fp8(kv_cache_dtype, key_cache, k_scale, v_scale)
    store = _store_interleaved if interleaved_v else _store
    store(key, value, (key_cache, value_cache), slot_mapping, fp8)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """The same for caches of [blocks, block_size, kv_heads, head_size], with any strides."""
    _ops.check_axes("blocks, block_size, kv_heads, head_size", key_cache=key_cache)
    fp8 = _fp8(kv_cache_dtype, key_cache, k_scale, v_scale)
    _store(key, value, (key_cache, value_cache), slot_mapping, fp8)
