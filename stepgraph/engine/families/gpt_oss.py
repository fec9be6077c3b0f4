"""gpt-oss."""

from stepgraph.engine.families.family import (
    EXPERT_SETTINGS,
    Blocks,
    Family,
    Names,
    Settings,
    read_experts,
)
from stepgraph.engine.loading.config import flag, positive
from stepgraph.kernels.grouped.launch import Clamp


def _blocks(config: Settings) -> Blocks:
    clamp = Clamp(positive(config, "swiglu_limit", 7), positive(config, "swiglu_alpha", 1.702))
    experts = read_experts(config, "intermediate_size", biased=True, clamp=clamp)
    biased = flag(config, "attention_bias", True)
    return Blocks(qkv_bias=biased, output_bias=biased, sinks=True, experts=experts)


GPT_OSS = Family(
    "GptOss",
    _blocks,
    Names(router="router", expert=None),
    settings=(*EXPERT_SETTINGS, "attention_bias", "swiglu_limit", "swiglu_alpha"),
)
