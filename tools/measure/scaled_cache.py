"""A case's KV cache in a format that stores its scales by slot."""

from typing import NamedTuple

import numpy as np

import stepgraph as sg
from stepgraph.kernels.attention.kv_cache import element_bytes
from stepgraph.runtime.arrays.dtypes import FLOAT8, FLOAT32, INT8, INT32, NVFP4, UINT8
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.random_fill import fill_normal


class ScaledCache(NamedTuple):
    """The keys' and the values' arrays, each [layer, page, token, head, element or scale]."""

    pages: list[sg.Array]
    scales: list[sg.Array]

    def keywords(self, layer: int) -> dict[str, sg.Array]:
        keys, values = (each[layer] for each in self.scales)
        if keys.dtype == FLOAT32:
            return {"k_scale": keys[..., 0], "v_scale": values[..., 0]}
        return {"k_block_scales": keys, "v_block_scales": values}


def exact_tokens(like: sg.Array, seed: int) -> sg.Array:
    """New tokens that every such format stores as they are: a block's scale is then 0.25."""
    values = np.random.default_rng(seed).choice([-1.5, 0, 1.5], like.shape)
    return sg.asarray(values.astype(like.dtype), like.place)


def _byte_views(case: Case, memory: sg.Array, layers: int, pages: int) -> list[sg.Array]:
    """The elements and the scales, each [layer, keys or values, page, token, head, byte]."""
    size, heads = case.page_size, case.kv_heads
    narrow = element_bytes(case.stored, case.head_dim)
    if case.layout == "record":
        records = memory.reshape(layers, pages, heads, size, 2, -1).transpose(0, 4, 1, 3, 2, 5)
        return [records[..., :narrow], records[..., narrow:]]
    sides, cut = memory.reshape(layers, 2, -1), pages * size * heads * narrow
    parts = sides[..., :cut], sides[..., cut:]
    if case.layout == "token-major":
        return [each.reshape(layers, 2, pages, size, heads, -1) for each in parts]
    if case.layout == "head-major":
        shape = layers, 2, pages, heads, size, -1
        return [each.reshape(shape).transpose(0, 1, 2, 4, 3, 5) for each in parts]
    raise ValueError(f"layout must be token-major, head-major or record, got {case.layout!r}")


def scaled_cache(case: Case, memory: sg.Array, layers: int, pages: int) -> ScaledCache:
    """Fills `memory`, which is bytes, so that the real values have a variance of about 1."""
    stored = case.stored
    if stored == NVFP4:  # wrapped around, every byte is as likely
        fill_normal(memory.view(INT8), 0, exact_in=INT32, deviation=1e4)
        dtype, scale_dtype, deviation = UINT8, FLOAT8, 3.0
    else:
        dtype, scale_dtype, deviation = INT8 if stored == INT8 else FLOAT8, FLOAT32, 24.0
        fill_normal(memory.view(dtype), 0, deviation=deviation)
    elements, scales = _byte_views(case, memory, layers, pages)
    elements, scales = elements.view(dtype), scales.view(scale_dtype)

    drawn = sg.empty(scales.shape[1:], scale_dtype, memory.place)
    for layer in range(layers):
        scales[layer].copy_from(fill_normal(drawn, 4 + layer, deviation=1 / deviation))
    return ScaledCache([elements[:, 0], elements[:, 1]], [scales[:, 0], scales[:, 1]])
