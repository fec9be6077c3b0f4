"""Qwen3 with experts, in all its layers or some."""

from stepgraph.engine.families.family import (
    EXPERT_SETTINGS,
    NO_ATTENTION_BIAS,
    SILU,
    Blocks,
    Family,
    Settings,
    read_experts,
)
from stepgraph.engine.loading.config import flag, required


def _blocks(config: Settings) -> Blocks:
    period, dense = required(config, "decoder_sparse_step"), config.get("mlp_only_layers") or ()
    every = range(period - 1, required(config, "num_hidden_layers"), period)
    experts = read_experts(
        config,
        "moe_intermediate_size",
        layers=frozenset(every).difference(dense),
        normalised=flag(config, "norm_topk_prob"),
    )
    return Blocks(qk_norm=True, experts=experts if experts.layers else None)


QWEN3_MOE = Family(
    "Qwen3Moe",
    _blocks,
    settings=(
        *EXPERT_SETTINGS,
        "moe_intermediate_size",
        "norm_topk_prob",
        "decoder_sparse_step",
        "mlp_only_layers",
    ),
    ignored=("layer_types",),
    supported=SILU | NO_ATTENTION_BIAS,
)
