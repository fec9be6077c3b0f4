"""The operators of `torch.ops.stepgraph`, with their shapes for tracing and their gradients.

An operator that writes to an argument cannot have a gradient. So attention that can store new
tokens comes twice: as it is, and with `_append`, which takes `new_k` and `new_v` last.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import stepgraph as sg
from stepgraph.adapters._numbers import number
from stepgraph.graphs.attention.decode import checked_decode
from stepgraph.graphs.attention.sparse import checked_sparse
from stepgraph.kernels.attention.kv_cache import DS_MLA_NARROW
from stepgraph.kernels.attention.options import Options
from stepgraph.runtime.eager import run_function
from stepgraph.runtime.scalars import checked_number

_PAGES = "Tensor q, Tensor k_pages, Tensor? v_pages"
_STEP = "Tensor block_table, Tensor lengths"
FP8 = "Tensor? k_scale, Tensor? v_scale, str? kv_dtype"
_LATENT = "SymInt? value_dim"
DS_MLA = "fp8_ds_mla"
RANGES = "Tensor? key_ranges"
_GRADIENTS = "(Tensor, Tensor, Tensor, Tensor)"
SCORES = "float? scale, SymInt? window, float? soft_cap, Tensor? sinks, Tensor? alibi_slopes"


def _names(parameters: str) -> list[str]:
    return [each.split()[1] for each in parameters.split(", ")]


class Operator:
    """Hands its `parameters`, which are in schema syntax, to `function` by name.

    Optional ones at the end may be left out of a call.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        function: Callable[..., Any],
        returns: str = "()",
        shapes: Callable[..., Any] = lambda *_: None,
        written: tuple[str, ...] = (),
    ) -> None:
        names = _names(parameters)
        kinds = enumerate(zip(parameters.split(", "), names, strict=True))
        self._numbers = [(i, name) for i, (kind, name) in kinds if not kind.startswith("Tensor")]
        for index, each in enumerate(written):
            parameters = re.sub(rf"Tensor(\?? {each}\b)", rf"Tensor(a{index}!)\1", parameters)

        def run(*arguments: Any) -> Any:
            return function(**dict(zip(names, arguments, strict=True)))

        self._count = len(names)
        self._run, self._written = run, [names.index(each) for each in written]
        self.registered = torch.library.custom_op(
            f"stepgraph::{name}", run, mutates_args=written, schema=f"({parameters}) -> {returns}"
        )
        self.registered.register_fake(shapes)

    def __call__(self, *given: Any) -> Any:
        arguments = [*given, *[None] * (self._count - len(given))]
        for index, name in self._numbers:
            arguments[index] = number(arguments[index], name)
        if torch.compiler.is_compiling() or _is_watched(arguments):
            return self.registered(*arguments)
        # The dispatcher would take several times as long as a decode call.
        result = self._run(*arguments)
        if self._written:
            written = [arguments[i] for i in self._written if arguments[i] is not None]
            torch.autograd.graph.increment_version(written)
        return result


def _is_watched(arguments: list[Any]) -> bool:
    """Whether autograd, a tracer or a tensor subclass needs to see a call."""
    if type(arguments[0]) is not Tensor or torch._C._len_torch_dispatch_stack():
        return True
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        return True
    return bool(torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def needs_grad(*arrays: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arrays)


def is_on_host(x: Tensor) -> bool:
    """Whether its values can be checked at no cost. Elsewhere, bad ones must do no harm."""
    return bool(x.is_cpu and not torch.compiler.is_compiling())


def check_axes(axes: str, **arrays: Tensor) -> None:
    for name, array in arrays.items():
        if array.ndim != axes.count(",") + 1:
            raise ValueError(f"{name} must have shape [{axes}], got {tuple(array.shape)}")


def _scale(value: Tensor | float | None, name: str, pages: Tensor) -> Tensor | None:
    if isinstance(value, Tensor) and value.ndim > 1:  # no operator declares that it writes them
        raise ValueError(
            f"{name} must have shape [], [1] or [kv_heads], got {tuple(value.shape)}: for a scale "
            "for each token, use stepgraph's own functions"
        )
    if value is None or isinstance(value, Tensor):
        return value
    if not torch.compiler.is_compiling():  # else the number may be a symbol
        checked_number(value, name, positive=True)
    return torch.full((), value, dtype=torch.float32, device=pages.device)


def fp8_arguments(pages: Tensor, k_scale: Any, v_scale: Any, kv_dtype: Any) -> tuple[Any, ...]:
    """The last three arguments of an operator on pages, which takes scales as tensors only."""
    scales = _scale(k_scale, "k_scale", pages), _scale(v_scale, "v_scale", pages)
    return *scales, None if kv_dtype is None else str(kv_dtype)


def _attention(
    name: str, parameters: str, function: Callable[..., Any], written: tuple[str, ...] = ()
) -> Operator:
    """An operator from the queries, the keys, the values and more to `(out, lse)`."""

    def shapes(q: Tensor, k: Tensor, v: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
        given = dict(zip(_names(parameters)[3:], others, strict=True))
        if v is not None:
            width = v.shape[2 if k.ndim == 5 else -1]
        elif (width := given["value_dim"]) is None:
            width = DS_MLA_NARROW if given.get("kv_dtype") == DS_MLA else k.shape[-1]
        return q.new_empty((*q.shape[:-1], width)), q.new_empty(q.shape[:-1], dtype=torch.float32)

    return Operator(name, parameters, function, "(Tensor, Tensor)", shapes, written)


def define_pair(name: str, parameters: str, function: Callable[..., Any]) -> tuple[Any, Any]:
    """`name` and `name_append`, which also stores new tokens in the KV cache."""
    cache = tuple(_names(parameters)[1:3])
    storing = f"{parameters}, Tensor new_k, Tensor? new_v"
    plain = _attention(name, parameters, function)
    return plain, _attention(f"{name}_append", storing, function, written=cache)


def call_pair(pair: tuple[Any, Any], arguments: tuple[Any, ...], new_k: Any, new_v: Any) -> Any:
    if new_k is None and new_v is None:
        return pair[0](*arguments)
    if new_k is None:
        raise ValueError("new_k and new_v must be given together")
    return pair[1](*arguments, new_k, new_v)


def _add_gradient(forward: Any, name: str, parameters: str, function: Callable[..., Any]) -> None:
    """`parameters` are the forward operator's first ones, which the backward pass also takes."""
    names = _names(parameters)
    sinks_at, slopes_at = names.index("sinks"), names.index("alibi_slopes")

    def run(**arguments: Any) -> tuple[Tensor, ...]:
        if arguments["d_out"].stride(-1) != 1:  # a sum's gradient is one element, broadcast
            arguments["d_out"] = arguments["d_out"].contiguous()
        found: tuple[Tensor, ...] = function(**arguments)
        return found if len(found) == 4 else (*found, found[0].new_empty(0))  # no sinks

    def shapes(d_out: Tensor, out: Tensor, lse: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        sinks = inputs[sinks_at]
        d_sinks = out.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)
        return *(each.new_empty(each.shape) for each in inputs[:3]), d_sinks

    schema = f"Tensor d_out, Tensor out, Tensor lse, {parameters}"
    gradients = Operator(f"{name}_backward", schema, run, _GRADIENTS, shapes)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        if inputs[slopes_at] is not None and inputs[slopes_at].requires_grad:
            raise ValueError("alibi_slopes requires a gradient, but none is computed for it")
        ctx.mark_non_differentiable(output[1])
        ctx.count, inputs = len(inputs), inputs[: len(names)]
        ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]

    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        inputs = [c if t is None else t for t, c in zip(tensors, ctx.constants, strict=True)]
        found: list[Tensor | None] = [None] * ctx.count
        if latent := inputs[2] is None:
            inputs[2] = inputs[1][..., : out.shape[-1]]
        found[0], d_k, d_v, d_sinks = gradients(d_out, out, lse, *inputs)
        if latent:
            d_k, d_v = d_k + torch.nn.functional.pad(d_v, (0, d_k.shape[-1] - d_v.shape[-1])), None
        found[1:3] = d_k, d_v
        found[sinks_at] = None if inputs[sinks_at] is None else d_sinks
        return tuple(found)

    forward.registered.register_autograd(backward, setup_context=save)


def decode(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    block_table: Tensor,
    lengths: Tensor,
    *,
    query_counts: Tensor | None = None,
    window: int | None = None,
    kv_dtype: Any = None,
    partition_tokens: int | None = None,
    batch_invariant: bool = False,
    share_prefixes: bool = False,
    value_dim: int | None = None,
    **options: Any,
) -> Any:
    """Returns `(out, lse)`, or None if `out` is among the options.

    An engine calls it for every layer, and captures it for many batch sizes. The launch cache takes
    scratch memory from PyTorch's allocator, so all those calls reuse one piece of the graphs' pool.
    """
    allocates = "out" not in options
    modes = partition_tokens, batch_invariant, share_prefixes
    others = query_counts, window, kv_dtype, *modes, value_dim, None, allocates
    arguments = q, k_pages, v_pages, block_table, lengths, *others
    made = run_function(
        checked_decode, (*arguments, *Options(**options)), None, in_torch_capture=True
    )
    return (made[0], made[1]) if allocates else None


def _sparse(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    slots: Tensor,
    value_dim: int | None,
    kv_dtype: str | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Its scratch memory is PyTorch's, for the same reason as `decode`'s."""
    arguments = q, k_pages, v_pages, slots, value_dim, kv_dtype, True, *Options(**options)
    out, lse = run_function(checked_sparse, arguments, None, in_torch_capture=True)
    return out, lse


DECODE = define_pair(
    "decode",
    f"{_PAGES}, {_STEP}, Tensor? query_counts, Tensor? tree_mask, SymInt? partition_tokens, "
    f"bool batch_invariant, bool share_prefixes, {SCORES}, {FP8}, {_LATENT}",
    decode,
)

_SPARSE = f"{_PAGES}, Tensor slots, float? scale, float? soft_cap, Tensor? sinks, {FP8}, {_LATENT}"
SPARSE = _attention("sparse_attention", _SPARSE, _sparse)

_PREFILL = f"{_PAGES}, {_STEP}, Tensor? query_starts, bool causal, {SCORES}, {RANGES}"
PREFILL = define_pair(
    "prefill", f"{_PREFILL}, {FP8}, {_LATENT}", partial(sg.prefill, return_lse=True)
)
_add_gradient(PREFILL[0], "prefill", _PREFILL, sg.prefill_backward)

_DENSE = f"Tensor q, Tensor k, Tensor? v, bool causal, {SCORES}, {RANGES}"
DENSE = _attention(
    "dense_attention", f"{_DENSE}, {_LATENT}", partial(sg.dense_attention, return_lse=True)
)
_add_gradient(DENSE, "dense_attention", _DENSE, sg.dense_attention_backward)

_APPEND = f"Tensor k_pages, Tensor? v_pages, Tensor new_k, Tensor? new_v, Tensor slots, {FP8}"
APPEND = Operator("append", _APPEND, sg.append, written=("k_pages", "v_pages"))

MERGE_STATES = Operator(
    "merge_states",
    "Tensor[] outs, Tensor[] lses",
    sg.merge_states,
    "(Tensor, Tensor)",
    lambda outs, lses: (outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)),
)
