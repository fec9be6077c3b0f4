"""Mixtral."""

from stepgraph.engine.families.family import EXPERT_SETTINGS, Blocks, Family, Names, read_experts

MIXTRAL = Family(
    "Mixtral",
    lambda config: Blocks(experts=read_experts(config, "intermediate_size")),
    Names(moe="block_sparse_moe", expert=("w1", "w3", "w2")),
    settings=EXPERT_SETTINGS,
    ignored=("layer_types",),
)
