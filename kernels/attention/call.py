"""One layer's arguments, and the kernels' compile-time variants."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from stepgraph.kernels.attention.geometry import Geometry
from stepgraph.kernels.attention.kv_cache import KvCache, KvLayout
from stepgraph.kernels.attention.options import Options
from stepgraph.kernels.attention.score import ScoreVariant, score_params, score_variant
from stepgraph.kernels.common.operands import KERNELS, TYPE_NAMES, in_units, vector_view
from stepgraph.runtime.arrays.dtypes import FLOAT32, DType
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Config
from stepgraph.runtime.operation import Context

Results = read_struct(KERNELS / "attention/softmax.cuh", "Results")


class Variant(NamedTuple):
    dtype: DType
    kv_dtype: DType
    head_dim: int
    value_dim: int
    group: int
    layout: KvLayout = KvLayout.CONTIGUOUS
    score: ScoreVariant = ScoreVariant()
    latent: bool = False
    tree: bool = False
    listed: bool = False  # each row's table is a list of slots. Only prefill has it
    query_tokens: int = 0  # these three are only decode's
    page_size: int = 0
    ragged: bool = False
    ranges: bool = False  # whether a step may have `key_ranges`. Only prefill has it

    def config(self) -> Config:
        """The members of `Config` that decode and prefill both have."""
        types = {"Query": TYPE_NAMES[self.dtype], "Stored": TYPE_NAMES[self.kv_dtype]}
        sizes = {"kHeadDim": self.head_dim, "kValueDim": self.value_dim, "kGroup": self.group}
        flags = {"kLatent": self.latent, "kTree": self.tree}
        return {**types, **sizes, **flags, **self.score.config()}


def variant_of(geometry: Geometry, **others: Any) -> Variant:
    """Without `others`, the one that most calls are expected to take."""
    sizes = geometry.head_dim, geometry.value_dim, geometry.group
    usual: dict[str, Any] = {"latent": geometry.expects_latent}
    return Variant(geometry.dtype, geometry.kv_dtype, *sizes, **usual | others)


def with_one_head(mask: Strided | None) -> Strided | None:
    if mask is None:
        return None
    shaped = Strided.of(mask)
    shaped.shape = *mask.shape[:-1], 1, mask.shape[-1]
    shaped.strides = *mask.strides[:-1], 0, mask.strides[-1]
    return shaped


def results_of(view: Callable[..., Any], out: Strided | None, **others: Any) -> Any:
    packed = out is not None and in_units(out, 4 * out.dtype.itemsize)
    return bind(Results, out=view(out), packed=packed, **others)


class LayerCall(NamedTuple):
    """One call's arguments, already checked."""

    q: Strided
    cache: KvCache
    options: Options[Strided]

    @property
    def arrays(self) -> list[Strided]:
        arrays = self.q, self.cache.keys, self.cache.values, *self.cache.scales, *self.options
        return [each for each in arrays if isinstance(each, Strided)]

    @property
    def by_name(self) -> dict[str, object]:
        """As errors call them."""
        pages = {"the keys": self.cache.keys, "the values": self.cache.values}
        pages |= zip(("the keys' scales", "the values' scales"), self.cache.scales, strict=False)
        return {"q": self.q, **pages, **self.options._asdict()}

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.cache.value_dim)

    def with_results(self, context: Context, return_lse: bool) -> "LayerCall":
        """Asks for the results that the caller did not give."""
        q, cache, options = self
        if options.out is None:
            options = options._replace(out=context.result(q, self.out_shape, q.dtype))
        if return_lse and options.lse is None:
            options = options._replace(lse=context.result(q, q.shape[:-1], FLOAT32))
        return LayerCall(q, cache, options)

    def layout(self, unit: int, *others: Strided | None) -> KvLayout:
        """For a kernel that reads q, the new tokens and `others` in units of this many bytes."""
        rows = self.q, self.options.new_k, self.options.new_v, *others
        whole = all(each is None or in_units(each, unit) for each in rows)
        return self.cache.layout if whole else KvLayout.STRIDED

    def as_stored(self, geometry: Geometry) -> Geometry:
        """Only a call tells whether FP8 has a scale for each token."""
        return replace(geometry, kv_dtype=self.cache.dtype) if self.cache.scales else geometry

    def variant(self, geometry: Geometry, layout: KvLayout, **others: Any) -> Variant:
        flags = {"latent": self.cache.latent, "tree": self.options.tree_mask is not None}
        return variant_of(
            self.as_stored(geometry),
            layout=layout,
            score=score_variant(self.options),
            **flags | others,
        )

    def params(self, view: Callable[..., Any], mask: Any) -> dict[str, Any]:
        """The fields of CallParams (call.cuh). `view` makes the kernel's TensorView of an array."""
        q, cache, options = self
        k_pages, v_pages = cache.pages()
        sinks = vector_view(-math.inf if options.sinks is None else options.sinks)
        lse = view(options.lse, elements=False)
        return {
            "q": view(q),
            "k_pages": k_pages,
            "v_pages": v_pages,
            "new_k": view(options.new_k),
            "new_v": view(options.new_v),
            "tree_mask": view(with_one_head(options.tree_mask)),
            "results": results_of(view, options.out, lse=lse, sinks=sinks),
            "k_scale": vector_view(options.k_scale),
            "v_scale": vector_view(options.v_scale),
            **dict(zip(("k_slot_scales", "v_slot_scales"), cache.slot_scales(), strict=False)),
            "score": score_params(options),
            "mask": mask,
            "page_count": cache.page_count,
            "page_size": cache.page_size,
            "kv_heads": cache.heads,
            "query_heads": q.shape[-2],
        }
