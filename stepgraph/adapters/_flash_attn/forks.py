"""The arguments of FlashAttention-3 and of vLLM's and SGLang's forks that only need checking.

Positions are FlashAttention-3's. Where a fork has another argument in a position, the two differ in
type, so these checks are strict about types.
"""

from typing import Any

from torch import Tensor

from stepgraph.adapters._numbers import number

_BY_KEYWORD = "vLLM's and SGLang's forks have another order, so pass their arguments by keyword"
_MASKS = "there are no custom masks or scores"
_SHARDED, _SPARSE = "there is no context parallelism", "there is no sparse attention"
# Each argument's value that asks for nothing, and why it can have no other.
_REFUSED: dict[str, tuple[Any, str]] = {
    "only_qv": (False, "q always counts in the scores"),
    "output_scale": (None, "there is no FP8 output"),
    "cp_world_size": (1, _SHARDED),
    "cp_rank": (0, _SHARDED),
    "cp_tot_seqused_k": (None, _SHARDED),
    "mask_mod": (None, _MASKS),
    "score_mod": (None, _MASKS),
    "aux_tensors": (None, _MASKS),
    "aux_tensor_leading_dims": (None, _MASKS),
    "dynamic_causal": (None, _MASKS),
    "block_sparse_tensors": (None, _SPARSE),
    "gather_kv_indices": (None, _SPARSE),
    "gather_kv_valid_length": (None, _SPARSE),
    "sm_margin": (0, "the kernels use every SM"),
}
VERSIONS = 2, 3


def check_keywords(**given: Any) -> None:
    for name, value in given.items():
        if name in ("fa_version", "ver"):
            if value not in VERSIONS:
                raise ValueError(f"{name} must be 2 or 3, got {value!r}")
        elif name not in _REFUSED:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        elif value is not (off := _REFUSED[name][0]) and (off is None or value != off):
            shown = "a tensor" if isinstance(value, Tensor) else f"{value!r:.60}"
            raise ValueError(f"{name} must be {off}, since {_REFUSED[name][1]}, got {shown}")


def _check_type(name: str, value: Any, fits: bool, wanted: str) -> None:
    if not fits:
        shown = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.60}"
        raise TypeError(f"{name} must be {wanted}, got {shown}. {_BY_KEYWORD}")


def check_offsets(cu_seqlens_q: Any) -> None:
    """vLLM has `max_seqlen_q` in its place."""
    fits = cu_seqlens_q is None or (isinstance(cu_seqlens_q, Tensor) and cu_seqlens_q.ndim == 1)
    _check_type("cu_seqlens_q", cu_seqlens_q, fits, "a tensor of shape [batch + 1]")


def check_positions(softmax_scale: Any, causal: Any, sm_margin: Any) -> None:
    """SGLang has `page_table`, `softmax_scale` and `only_qv` in their places."""
    _check_type("softmax_scale", softmax_scale, getattr(softmax_scale, "ndim", 0) < 2, "a number")
    _check_type("causal", causal, isinstance(number(causal, "causal"), bool), "True or False")
    _check_type("sm_margin", sm_margin, not isinstance(sm_margin, bool), "an integer")


def check_chunk(attention_chunk: Any, causal: bool, keys: Any) -> None:
    """One chunk that holds the longest row hides nothing more than the causal mask does."""
    if (chunk := number(attention_chunk, "attention_chunk")) is None:
        return
    _check_type("attention_chunk", chunk, isinstance(chunk, int), "an integer")
    if chunk and not (causal and chunk >= number(keys, "max_seqlen_k")):
        raise ValueError(
            f"attention_chunk must be 0, or with causal at least the {keys} keys that a row may "
            f"have, since there is no chunked mask, got {chunk}"
        )


def either(**synonyms: Any) -> tuple[str, Any]:
    """The name and value of the one that was given, or else of the first."""
    given = [(name, value) for name, value in synonyms.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(synonyms)} mean the same, so give only one")
    return given[0] if given else (next(iter(synonyms)), None)
