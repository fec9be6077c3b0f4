"""FlashInfer's types, KV cache layouts and score options, in stepgraph's terms."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from stepgraph.adapters._numbers import number
from stepgraph.kernels.attention.kv_format import get_kv_dtype
from stepgraph.kernels.common.operands import FLOAT_DTYPES
from stepgraph.runtime.arrays.dtypes import get_dtype

Shape = dict[str, Any]  # keywords of an attention object, without its limits and its mask
Cache: TypeAlias = Tensor | tuple[Tensor, Tensor]


class Scores(NamedTuple):
    """What `plan` sets and `forward` replaces."""

    window_left: int
    causal: bool | None  # None in decode, which has no such keyword
    scale: float | None
    soft_cap: float | None
    alibi: bool

    @property
    def mask(self) -> tuple[int, bool | None]:
        """The part that an attention object is made for."""
        return self.window_left, self.causal


def refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} is not supported, and must be left at its default")


def check_choice(value: Any, name: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def is_head_major(kv_layout: str) -> bool:
    check_choice(kv_layout, "kv_layout", ("NHD", "HND"))
    return kv_layout == "HND"


def _dtype(dtype: Any) -> Any:
    """FlashInfer takes PyTorch's names for types, such as "half"."""
    return getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype


@functools.cache  # a tenth of a plan's host time
def checked_dtypes(q_data_type: Any, kv_data_type: Any, o_data_type: Any) -> Mapping[str, Any]:
    dtype = get_dtype(_dtype(q_data_type), "q_data_type", FLOAT_DTYPES)
    if o_data_type is not None:
        get_dtype(_dtype(o_data_type), "o_data_type", (dtype,))
    stored = get_kv_dtype(_dtype(kv_data_type), dtype, "kv_data_type", plain=True)
    return {"dtype": dtype, "kv_dtype": stored}


def checked_heads(num_qo_heads: int, num_kv_heads: int, page_size: int) -> Shape:
    return {
        "query_heads": number(num_qo_heads, "num_qo_heads"),
        "kv_heads": number(num_kv_heads, "num_kv_heads"),
        "page_size": number(page_size, "page_size"),
    }


def split_pages(fixed_split_size: int | None) -> int:
    """0 if the size is left to the plan, for which engines also pass -1."""
    return max(number(fixed_split_size, "fixed_split_size") or 0, 0)


def checked_window(window_left: int) -> int:
    window: int = number(window_left, "window_left")
    return max(window, -1)


def checked_scores(
    pos_encoding_mode: str,
    window_left: int,
    logits_soft_cap: float | None,
    sm_scale: float | None,
    causal: bool | None = None,
) -> Scores:
    if pos_encoding_mode not in ("NONE", "ALIBI"):
        raise ValueError(
            'pos_encoding_mode must be "NONE" or "ALIBI": rotate queries and keys beforehand. '
            f"Got {pos_encoding_mode!r}"
        )
    alibi, cap = pos_encoding_mode == "ALIBI", number(logits_soft_cap, "logits_soft_cap")
    cap = None if cap is None or cap <= 0 else cap
    if alibi and cap:  # FlashInfer caps after the bias, and we before
        raise ValueError('logits_soft_cap cannot go with pos_encoding_mode="ALIBI"')
    return Scores(checked_window(window_left), causal, number(sm_scale, "sm_scale"), cap, alibi)


def mask_keywords(scores: Scores) -> Shape:
    window = {"window": None if scores.window_left < 0 else scores.window_left + 1}
    return window if scores.causal is None else window | {"causal": scores.causal}


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """The ALiBi paper's: a geometric series for a power of two, and the rest between its terms."""
    power = 1 << (heads.bit_length() - 1)
    steps = [*range(1, power + 1), *(each + 0.5 for each in range(heads - power))]
    slopes = [2 ** (-8 * step / power) for step in steps]
    return torch.tensor(slopes, dtype=torch.float32, device=device)


def cache_pages(cache: Cache, head_major: bool) -> tuple[Tensor, Tensor]:
    """Views of the keys and the values as [pages, page_size, kv_heads, dim]."""
    if isinstance(cache, Tensor):
        if cache.ndim not in (4, 5) or cache.shape[1] != 2:
            raise ValueError(
                "paged_kv_cache must be a pair of tensors, or one whose second axis is keys "
                f"and values, got shape {tuple(cache.shape)}"
            )
        cache = cache.unbind(1)
    k, v = cache
    if k.ndim not in (3, 4) or v.ndim != k.ndim:
        raise ValueError(
            "paged_kv_cache must have keys and values of four axes each, or of three for pages of "
            f"one token, got shapes {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if k.ndim == 3:
        return k.unsqueeze(1), v.unsqueeze(1)
    return (k.transpose(1, 2), v.transpose(1, 2)) if head_major else (k, v)
