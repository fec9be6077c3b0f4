"""vLLM's names for KV cache formats, and where their parts lie in a token's record."""

from typing import Any

import torch
from torch import Tensor

from stepgraph.kernels.attention.kv_cache import NVFP4_BLOCK, WORD_BYTES

# vLLM keeps them all in pages of bytes.
BY_TENSOR = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
BY_TOKEN = {"fp8_per_token_head": "float8_e4m3fn", "int8_per_token_head": "int8"}
KV_DTYPES = BY_TENSOR | BY_TOKEN | {"nvfp4": "nvfp4"}


def record_size(kv_cache_dtype: str, head_size: int) -> int:
    """The elements of a token's key and value for one head, with any scales. It is vLLM's own."""
    if kv_cache_dtype == "nvfp4":
        return head_size + 2 * head_size // NVFP4_BLOCK
    return 2 * (head_size + WORD_BYTES * (kv_cache_dtype in BY_TOKEN))


def split_records(
    kv_cache: Tensor, kv_cache_dtype: str, head_size: int, layer: Any
) -> tuple[tuple[Tensor, Tensor], dict[str, Tensor]]:
    """The pages and the scales' keywords, from [blocks, kv_heads, block_size, record].

    The scales of the `layer` are tensors, so that a graph follows them.
    """
    records = kv_cache.transpose(1, 2)
    if kv_cache_dtype in BY_TOKEN:
        keys, k_scale, values, v_scale = records.split([head_size, WORD_BYTES] * 2, -1)
        k_scale, v_scale = (x.view(torch.float32)[..., 0] for x in (k_scale, v_scale))
        return (keys, values), {"k_scale": k_scale, "v_scale": v_scale}
    scales = {}
    if kv_cache_dtype in KV_DTYPES:
        scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
    if kv_cache_dtype == "nvfp4":  # the scales come last, so that they leave the values aligned
        narrow, blocks = head_size // 2, head_size // NVFP4_BLOCK
        keys, values, k_blocks, v_blocks = records.split([narrow, narrow, blocks, blocks], -1)
        return (keys, values), scales | {"k_block_scales": k_blocks, "v_block_scales": v_blocks}
    keys, values = records.chunk(2, -1)
    return (keys, values), scales
