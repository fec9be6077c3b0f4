"""One layer's attention, on the plan that the builder made for the step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionImpl

import stepgraph as sg
from stepgraph.adapters._vllm_backend.context_parallel import ContextParallel
from stepgraph.adapters._vllm_backend.formats import KV_DTYPES, split_records

_logger = init_logger("vllm.stepgraph")  # vLLM shows only the loggers under its own


@dataclass
class StepgraphMetadata:
    """A step of one group of layers. vLLM's wrappers of a builder need a plain dataclass."""

    by_window: dict[int | None, sg.Attention | ContextParallel]
    fused: bool  # whether the attention call stores the new tokens, or they go by vLLM's slots


def unsupported(what: str) -> ValueError:
    return ValueError(f"stepgraph does not support {what}: choose another --attention-backend")


def check_engine(config: Any) -> None:
    """What some release of vLLM does not ask a backend about."""
    _logger.info_once("The CUSTOM attention backend is stepgraph %s.", sg.__version__)
    if config.parallel_config.decode_context_parallel_size > 1 and envs.VLLM_BATCH_INVARIANT:
        raise unsupported("batch invariance under context parallelism")
    if config.model_config.rswa_window is not None:
        raise unsupported("a window that keeps the prompt in sight (rswa_window)")
    if config.model_config.is_diffusion:
        raise unsupported("a diffusion model, whose rows are not all causal")


class StepgraphImpl(AttentionImpl):  # type: ignore[misc]
    can_return_lse_for_decode = supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        config = get_current_vllm_config()
        check_engine(config)
        self._layers = config.compilation_config.static_forward_context
        # vLLM reads these, by these names. The heads are this rank's.
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window, self.sinks = float(scale), sliding_window, sinks
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.logits_soft_cap = logits_soft_cap or None
        self.alibi_slopes = None
        if alibi_slopes is not None:  # vLLM builds a model with its device as the default
            self.alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self.kv_dtype = KV_DTYPES.get(kv_cache_dtype)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: StepgraphMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Tokens that only pad the step get 0, and store nothing."""
        if output_scale is not None or output_block_scale is not None:
            raise unsupported("a quantised output (output_scale)")
        if attn_metadata is None:  # vLLM is measuring its memory, and has no cache yet
            return output.zero_()
        # A drafter names its target only after construction, on the layer.
        if key is None or value is None or layer.kv_sharing_target_layer_name is not None:
            key = value = None
        elif not attn_metadata.fused:
            slots = get_forward_context().slot_mapping.get(layer.layer_name)
            if slots is not None:
                self.do_kv_cache_update(layer, key, value, kv_cache, slots)
        self.attend(layer, query, key, value, kv_cache, attn_metadata, output)
        return output

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        step: StepgraphMetadata,
        output: Tensor,
    ) -> None:
        attention: Any = step.by_window[self.sliding_window]
        if not step.fused and not isinstance(attention, ContextParallel):
            key = value = None
        pages, scales = self._cache(layer, kv_cache)
        attention(
            query,
            *pages,
            out=output,
            new_k=key,
            new_v=value,
            scale=self.scale,
            sinks=self.sinks,
            soft_cap=self.logits_soft_cap,
            alibi_slopes=self.alibi_slopes,
            **scales,
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Stores tokens by slot, and skips those of -1. Some drafters call this themselves."""
        tokens = min(key.shape[0], slot_mapping.shape[0])  # either may be padded
        new = key[:tokens], value[:tokens], slot_mapping[:tokens]
        pages, scales = self._cache(layer, kv_cache)
        sg.append(*pages, *new, kv_dtype=self.kv_dtype, **scales)

    def _cache(self, layer: Any, kv_cache: Tensor) -> tuple[tuple[Tensor, Tensor], dict[str, Any]]:
        """The pages, and the scales of the layer that writes them."""
        while self.kv_dtype and layer.kv_sharing_target_layer_name is not None:
            layer = self._layers[layer.kv_sharing_target_layer_name]
        return split_records(kv_cache, self.kv_cache_dtype, self.head_size, layer)
