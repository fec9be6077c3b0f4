"""Qwen3."""

from stepgraph.engine.families.family import NO_ATTENTION_BIAS, SILU, Blocks, Family

QWEN3 = Family("Qwen3", lambda _: Blocks(qk_norm=True), supported=SILU | NO_ATTENTION_BIAS)
