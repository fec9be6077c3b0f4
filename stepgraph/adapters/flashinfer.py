"""FlashInfer's wrappers over a paged KV cache, and its functions that fill one."""

from stepgraph.adapters._flashinfer.append import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
)
from stepgraph.adapters._flashinfer.batch_attention import BatchAttention
from stepgraph.adapters._flashinfer.decode import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    fast_decode_plan,
)
from stepgraph.adapters._flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from stepgraph.adapters._flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

__all__ = [
    "BatchAttention",
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "MLAPlanMetadata",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "fast_decode_plan",
    "get_batch_indices_positions",
    "get_seq_lens",
]
