"""FlashAttention's arguments for the mask and the scores, in stepgraph's terms."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from stepgraph.adapters._numbers import number


class Scores(NamedTuple):
    causal: bool
    right: int  # the keys after its own that a query sees, if a window limits them; else 0
    masked: bool  # whether the caller named a mask, even one that hides nothing
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    def keywords(self) -> dict[str, Any]:
        """In the order of `_ops.SCORES`."""
        return {
            "scale": self.scale,
            "window": self.window,
            "soft_cap": self.soft_cap,
            "sinks": self.sinks,
            "alibi_slopes": self.alibi_slopes,
        }

    def with_rows(self, arrange: Callable[[Tensor], Tensor]) -> "Scores":
        """For a call whose rows are the batch's, rearranged."""
        if self.alibi_slopes is None or self.alibi_slopes.ndim != 2:
            return self
        return self._replace(alibi_slopes=arrange(self.alibi_slopes))

    def paged_keywords(self) -> dict[str, Any]:
        return {**self.keywords(), "k_scale": self.k_scale, "v_scale": self.v_scale}


def check_dropout(dropout_p: float) -> None:
    if number(dropout_p, "dropout_p"):
        raise ValueError(f"dropout_p must be 0, since there is no dropout, got {dropout_p}")


def _sides(window_size: Any) -> tuple[int, int]:
    if window_size is None:
        return -1, -1
    if len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), got {len(window_size)} values")
    left, right = (-1 if side is None else number(side, "window_size") for side in window_size)
    return left, right


def make_scores(
    q: Tensor,
    max_seqlen_q: Any,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Scores:
    """A right window of 0 is the causal mask, and one that reaches the last key is none."""
    left, right = _sides(window_size)
    causal = bool(number(causal, "causal") or right == 0)
    masked = causal or left >= 0 or right >= 0
    # Only a right window depends on max_seqlen_q, so it is not read from the device without need.
    if causal or right < 0 or right >= number(max_seqlen_q, "max_seqlen_q") - 1:
        right = 0
    if not isinstance(right, int):
        raise TypeError(f"window_size must hold integers, got {(left, right)}")
    if alibi_slopes is not None and alibi_slopes.ndim == 2 and len(alibi_slopes) == 1:
        alibi_slopes = alibi_slopes[0]
    scale, softcap = number(softmax_scale, "softmax_scale"), number(softcap, "softcap")
    return Scores(
        causal=causal,
        right=right,
        masked=masked,
        scale=q.shape[-1] ** -0.5 if scale is None else scale,
        window=None if left < 0 else left + 1,
        soft_cap=None if softcap is None or softcap <= 0 else softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
    )
