"""Llama."""

from stepgraph.engine.families.family import NO_ATTENTION_BIAS, SILU, Family

LLAMA = Family(
    "Llama",
    ignored=("sliding_window",),
    supported=SILU | NO_ATTENTION_BIAS | {"mlp_bias": (False,)},
)
