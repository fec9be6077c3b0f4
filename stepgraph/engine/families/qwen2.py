"""Qwen2 and Qwen2.5."""

from stepgraph.engine.families.family import Blocks, Family

QWEN2 = Family("Qwen2", lambda _: Blocks(qkv_bias=True))
