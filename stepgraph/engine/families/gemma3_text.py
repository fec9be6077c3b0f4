"""Gemma 3 without its vision tower."""

from stepgraph.engine.families.family import NO_ATTENTION_BIAS, Blocks, Family, Names, Settings
from stepgraph.engine.loading.config import positive, required


def _blocks(config: Settings) -> Blocks:
    return Blocks(
        qk_norm=True,
        score_scale=positive(config, "query_pre_attn_scalar") ** -0.5,
        gelu=True,
        post_norms=True,
        norm_offset=1,
        embedding_scale=required(config, "hidden_size") ** 0.5,
    )


GEMMA3_TEXT = Family(
    "Gemma3",
    _blocks,
    Names(mlp_norm="pre_feedforward_layernorm"),
    settings=("query_pre_attn_scalar", "sliding_window_pattern", "rope_local_base_freq"),
    supported={
        **NO_ATTENTION_BIAS,
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (False,),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
    },
    rope_by_layer_type=True,
)
