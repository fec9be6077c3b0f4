"""Latent attention (MLA): the part of vLLM's layer whose queries have absorbed the up-projection.

That is decodes, drafts and short prompts. vLLM itself expands the keys and values for a long
prompt, which then takes under a third of the arithmetic.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention as common
from vllm.v1.attention.backend import AttentionCGSupport

import stepgraph as sg
from stepgraph.adapters._vllm_backend.builder import step_limits, within_table
from stepgraph.adapters._vllm_backend.formats import BY_TENSOR
from stepgraph.adapters._vllm_backend.impl import check_engine, unsupported


@dataclass
class LatentStep(common.MLACommonDecodeMetadata):  # type: ignore[misc]
    attention: sg.Attention


class LatentImpl(common.MLACommonImpl):  # type: ignore[misc]
    can_return_lse_for_decode = supports_dcp = True
    supports_pcp = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        check_engine(get_current_vllm_config())
        super().__init__(*arguments, **keywords)
        self.supports_quant_query_input = False  # queries keep their 16 bits over an FP8 cache
        self.kv_dtype = BY_TENSOR.get(self.kv_cache_dtype)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """Stores tokens by slot, and skips those of -1. `skip_scale` says that the scale is 1."""
        if not kv_cache.numel():  # vLLM is measuring its memory
            return
        slots = slot_mapping.flatten()[: len(kv_c_normed)]  # either may be padded
        keys = torch.cat((kv_c_normed[: len(slots), None], k_pe[: len(slots)]), -1)
        scale = k_scale if self.kv_dtype else None
        pages = kv_cache[:, :, None]
        sg.append(pages, None, keys, None, slots, kv_dtype=self.kv_dtype, k_scale=scale)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        return self.attend(q, kv_c_and_k_pe_cache, attn_metadata.decode.attention, layer)

    def attend(
        self, q: Any, kv_cache: Tensor, attention: sg.Attention, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`q` may come as its latent and its rotary columns. Context parallelism needs `lse`."""
        q = torch.cat(q, -1) if isinstance(q, tuple) else q.contiguous()
        out, lse = q.new_empty(*q.shape[:2], self.kv_lora_rank), None
        if self.need_to_return_lse_for_decode:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        scale = layer._k_scale if self.kv_dtype else None
        attention(q, kv_cache[:, :, None], None, out=out, lse=lse, scale=self.scale, k_scale=scale)
        return out, lse


class LatentBuilder(common.MLACommonMetadataBuilder):  # type: ignore[misc]
    query_len_support = common.QueryLenSupport.VARLEN
    reorder_batch_threshold = 512  # the most queries of a row that come here, as for vLLM's FA3

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """Under context parallelism, vLLM takes every row of several queries as a prompt."""
        if vllm_config.parallel_config.decode_context_parallel_size > 1:
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        known = vllm_config.compilation_config.static_forward_context
        layers = [known[name] for name in layer_names]
        for layer in layers:
            if type(layer) is not common.MLAAttention:
                raise unsupported(f"{layer.layer_name}, which is a {type(layer).__name__}")
        first = layers[0]
        self._limits = step_limits(vllm_config, first)
        if envs.VLLM_BATCH_INVARIANT:  # so that prompts and decodes take one path
            self.reorder_batch_threshold = self._limits["max_tokens"]
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._attention = sg.Attention(
            query_heads=first.num_heads * self.dcp_world_size,
            kv_heads=1,
            head_dim=first.head_size,
            value_dim=first.kv_lora_rank,
            page_size=kv_cache_spec.block_size,
            dtype=vllm_config.model_config.dtype,
            kv_dtype=first.impl.kv_dtype,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            share_prefixes=True,
            device=str(device),
            **self._limits,
        )
        self._warm_up(first)

    def _warm_up(self, layer: Any) -> None:
        """Makes a layer's calls on an empty step, to compile and check them before serving."""
        spec, like = self.kv_cache_spec, {"dtype": self.model_config.dtype, "device": self.device}
        shape = 2, spec.block_size, layer.head_size
        cache = torch.zeros(shape, dtype=spec.dtype, device=self.device)
        q = torch.zeros(2, layer.num_heads * self.dcp_world_size, layer.head_size, **like)
        zeros = torch.zeros(2, dtype=torch.int64, device=self.device)
        new = q[:, 0, : layer.kv_lora_rank], q[:, :1, layer.kv_lora_rank :]
        layer.impl.do_kv_cache_update(*new, cache, zeros - 1, layer.kv_cache_dtype, layer._k_scale)
        self._attention.update(zeros[:1], zeros[None], zeros)
        layer.impl.attend(q, cache, self._attention, layer)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        dcp_tot_seq_lens_device: Tensor | None,
        **_: Any,
    ) -> LatentStep:
        """The rows that come here lead the batch. The lengths are of this rank's share."""
        table, most = block_table_tensor, self._limits["max_length"]
        lengths = within_table(seq_lens_device, table, self.kv_cache_spec.block_size, most)
        self._attention.update(lengths, table, query_start_loc_device)
        return LatentStep(table, seq_lens_device, dcp_tot_seq_lens_device, self._attention)
