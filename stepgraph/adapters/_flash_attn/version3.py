"""What FlashAttention-3's functions do around the attention, with queries, sinks and `out`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepgraph.adapters import _ops
from stepgraph.adapters._flash_attn import forks
from stepgraph.adapters._flash_attn.descales import descaled, is_fp8
from stepgraph.adapters._flash_attn.rows import Ragged, Result, check_rows, check_starts
from stepgraph.adapters._flash_attn.scores import Scores


def checked_rows(q: Tensor, cu_seqlens_q: Any, max_seqlen_q: Any) -> tuple[Ragged | None, Any]:
    """The rows if they are ragged, and the most queries that one may have."""
    if cu_seqlens_q is None:
        _ops.check_axes("batch, tokens, heads, dim", q=q)
        return None, q.shape[1]
    _ops.check_axes("tokens, heads, dim", q=q)
    check_starts(cu_seqlens_q=cu_seqlens_q)
    longest = q.shape[0] if max_seqlen_q is None else max_seqlen_q
    return Ragged(cu_seqlens_q, longest), longest


def checked_sinks(q: Tensor, sinks: Tensor | None, s_aux: Tensor | None) -> Tensor | None:
    name, found = forks.either(sinks=sinks, s_aux=s_aux)
    check_rows(q.shape[-2], **{name: found})
    return found if found is None or found.dtype == q.dtype else found.float()


def checked_qv(q: Tensor, v: Tensor, qv: Any, q_v: Any, scale: Any) -> tuple[Tensor | None, Any]:
    """The queries of the values, if any, and the scale. vLLM's default scale leaves them out."""
    name, found = forks.either(qv=qv, q_v=q_v)
    if found is None:
        return None, scale
    shape = *q.shape[:-1], v.shape[-1]
    if found.shape != shape or not found.dtype == q.dtype == v.dtype or is_fp8(v):
        raise ValueError(
            f"{name} must have shape {shape} and the dtype of q and the values, which cannot be "
            f"FP8, got {found.dtype} of shape {tuple(found.shape)} with values of {v.dtype}"
        )
    return found, (q.shape[-1] + v.shape[-1]) ** -0.5 if scale is None and name == "qv" else scale


def check_out(out: Tensor | None, shape: tuple[int, ...], dtype: Any, device: Any) -> None:
    if out is not None and (out.shape, out.dtype, out.device) != (shape, dtype, device):
        raise ValueError(
            f"out must be {dtype} of shape {shape} on {device}, "
            f"got {out.dtype} of shape {tuple(out.shape)} on {out.device}"
        )


def run(
    attend: Callable[[Tensor, Scores], Result],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ragged: Ragged | None,
    scores: Scores,
    descales: tuple[Any, Any, Any],
    out: Tensor | None,
    return_lse: bool,
) -> Any:
    """Returns `out`, or `(out, lse)` with the heads before the tokens in `lse`."""
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q must have a multiple of the {k.shape[-2]} KV heads, got {q.shape[-2]}")
    call = descaled(q, k, ragged, scores, *descales)
    check_out(out, (*q.shape[:-1], v.shape[-1]), call.q.dtype, q.device)
    found, lse = attend(call.q, call.scores)
    found = call.finished(found)
    out = found if out is None else out.copy_(found)
    return (out, lse.mT.contiguous()) if return_lse else out
