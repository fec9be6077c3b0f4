"""Makes the `sg.Attention` objects of a group of layers at start-up, and plans each step."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

import stepgraph as sg
from stepgraph.adapters._vllm_backend.context_parallel import ContextParallel
from stepgraph.adapters._vllm_backend.formats import record_size
from stepgraph.adapters._vllm_backend.impl import StepgraphMetadata, unsupported

# Drafters with no attention of their own. The others give some tokens of a live row no slot.
_PLAIN_DRAFTERS = "ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator"


def _check_layer(layer: Any) -> None:
    # vLLM's other subclasses change the mask or the slots behind the backend's back.
    if type(layer) not in (Attention, ChunkedLocalAttention):
        raise unsupported(f"{layer.layer_name}, which is a {type(layer).__name__}")
    if layer.head_size_v != layer.head_size:
        raise unsupported(f"values of {layer.head_size_v} beside keys of {layer.head_size} in vLLM")
    if layer.impl.dcp_world_size > 1:
        for what, present in (
            ("a window", layer.impl.sliding_window or type(layer) is ChunkedLocalAttention),
            ("ALiBi", layer.impl.alibi_slopes is not None),
            ("a shared cache", layer.kv_sharing_target_layer_name),
        ):
            if present:
                raise unsupported(f"{what} under context parallelism, as in {layer.layer_name}")


def step_limits(config: Any, layer: Any) -> dict[str, Any]:
    """Of the largest step, with its padding."""
    rows, drafts = config.scheduler_config.max_num_seqs, config.num_speculative_tokens
    tokens = max(
        config.scheduler_config.max_num_batched_tokens,
        config.compilation_config.max_cudagraph_capture_size or 0,
        rows * (1 + drafts),
    )
    if isinstance(layer, ChunkedLocalAttention):  # a row for each chunk that a request touches
        rows = 2 * rows + tokens // layer.attention_chunk_size
    return {
        "max_batch": rows,
        "max_tokens": tokens,
        "max_length": config.model_config.max_model_len,
    }


def within_table(lengths: Tensor, table: Tensor, block_size: int, max_length: int) -> Tensor:
    """Drafts that pass the model's length are thrown away, but must not turn a row to NaN."""
    return lengths.clamp(max=min(table.shape[1] * block_size, max_length))


class StepgraphBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    """A graph holds the addresses of the plans, and `build` writes them before each replay."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        known = vllm_config.compilation_config.static_forward_context
        layers = [known[name] for name in layer_names]
        for layer in layers:
            _check_layer(layer)
        first = layers[0]  # vLLM groups layers by their heads and cache, but not always by window
        self._limits = step_limits(vllm_config, first)
        self._ranks = first.impl.dcp_world_size
        kind: Any = sg.Attention
        if self._ranks > 1:
            interleave = vllm_config.parallel_config.cp_kv_cache_interleave_size
            kind = functools.partial(ContextParallel, interleave)
        self._by_window = {
            window: kind(
                query_heads=first.num_heads,
                kv_heads=first.num_kv_heads,
                head_dim=first.head_size,
                page_size=kv_cache_spec.block_size,
                dtype=first.dtype,
                kv_dtype=first.impl.kv_dtype,
                window=window,
                batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
                share_prefixes=True,
                device=str(device),
                **self._limits,
            )
            for window in {layer.impl.sliding_window for layer in layers}
        }
        drafter = vllm_config.speculative_config
        self._fused = self._ranks == 1 and (drafter is None or drafter.method in _PLAIN_DRAFTERS)
        self._warm_up(layers)

    def _warm_up(self, layers: list[Any]) -> None:
        """Makes each layer's calls on an empty step, to compile and check them before serving.

        Unless it captures graphs, vLLM's own warm-up may leave attention out.
        """
        first, spec = layers[0], self.kv_cache_spec
        shape = (
            2,
            spec.num_kv_heads,
            spec.block_size,
            record_size(first.impl.kv_cache_dtype, spec.head_size),
        )
        cache = torch.zeros(shape, dtype=spec.dtype, device=self.device)
        like = {"dtype": first.dtype, "device": self.device}
        q, out = torch.zeros(2, 2, first.num_heads, first.head_size, **like)
        k, v = torch.zeros(2, 2, first.num_kv_heads, first.head_size, **like)
        zeros = torch.zeros(2, dtype=torch.int64, device=self.device)
        step = self._planned(zeros[:1], zeros[None], zeros)
        for layer in layers:
            layer.impl.attend(layer, q, k, v, cache, step, out)
            if not self._fused:
                layer.impl.do_kv_cache_update(layer, k, v, cache, zeros - 1)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> StepgraphMetadata:
        """Reads only what is on the device: the host's lengths may be upper bounds."""
        given, rows = common_attn_metadata, common_attn_metadata.num_reqs
        if given.causal is not True:
            raise unsupported("attention that is not causal")
        lengths, table = given.seq_lens[:rows], given.block_table_tensor[:rows]
        starts = given.query_start_loc[: rows + 1]
        if self._fused:
            # The call stores through the table. An idle rank's dummy rows have stale tables, and
            # only their slots of -1 say so. A row of length 0 stores nothing.
            lengths = lengths.masked_fill(given.slot_mapping[starts[1:] - 1] < 0, 0)
        else:
            block_size = self.kv_cache_spec.block_size * self._ranks  # over all ranks
            lengths = within_table(lengths, table, block_size, self._limits["max_length"])
        return self._planned(lengths, table, starts)

    def _planned(self, *step: Tensor) -> StepgraphMetadata:
        for attention in self._by_window.values():
            attention.update(*step)
        return StepgraphMetadata(self._by_window, self._fused)
