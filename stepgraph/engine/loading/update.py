"""New values for a model's weights, written in place."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepgraph.engine.loading.files import full_name, is_derived, is_finite
from stepgraph.engine.loading.layout import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    Part,
    layer_layouts,
    norm_layout,
    spread,
)
from stepgraph.engine.loading.schemes import FP8_BY_CHANNEL, to_fp8
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.kernels.grouped.formats import Matrix
from stepgraph.runtime.arrays.array import Array
from stepgraph.runtime.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, HostArray
from stepgraph.runtime.arrays.views import view
from stepgraph.runtime.cuda.streams import Stream

_FLOATS = BFLOAT16, FLOAT16, FLOAT32, np.dtype(np.float64)


@dataclass(frozen=True)
class Write:
    name: str  # as it was given
    source: Array
    window: Array  # of the model's weights
    part: Part
    dtype: DType  # that the source is rounded to

    def on_host(self) -> HostArray:
        """In the model's type. It waits for the work that makes the source."""
        with np.errstate(over="ignore"):
            return self.part.shifted(self.source.numpy()).astype(self.dtype, copy=False)

    def run(self, stream: Stream) -> None:
        """Waits, so that one tensor's staging memory is held at a time."""
        source, window = self.source, self.window
        alike = source.dtype == window.dtype and source.place is window.place
        if alike and source.size == window.size and not self.part.offset:
            window.copy_from(source.reshape(window.shape), stream=stream)
        else:
            window.copy_from(spread(self.on_host(), window.shape), stream=stream)
        stream.synchronize()


@dataclass(frozen=True)
class Fp8Write(Write):
    """It rounds the tensor as `quantize` does."""

    scales: Array

    def run(self, stream: Stream) -> None:
        host = self.on_host().swapaxes(1, 2) if self.part.transposed else self.on_host()
        for window, piece in zip((self.window, self.scales), to_fp8(host), strict=True):
            window.copy_from(piece.reshape(window.shape), stream=stream)
        stream.synchronize()


def _write(name: str, source: Array, held: Array | Matrix, part: Part, dtype: DType) -> Write:
    matrix = held if isinstance(held, Matrix) else Matrix(held)
    if matrix.scales is None:
        return Write(name, source, part.window(matrix.values), part, matrix.values.dtype)
    if matrix.encoding != FP8_BY_CHANNEL:
        raise ValueError(
            f"{name} cannot be updated: of small weights, only FP8 with scales by channel or "
            "tensor can"
        )
    scales = matrix.scales[..., : matrix.features].reshape(*matrix.values.shape[:-1], 1)
    return Fp8Write(
        name, source, part.upright.window(matrix.values), part, dtype, part.upright.window(scales)
    )


def _places(weights: ModelWeights) -> dict[str, tuple[Array | Matrix, Part]]:
    tables = {EMBEDDING: weights.embedding, HEAD: weights.lm_head}
    places = {name: (each, Part(weights.embedding.shape)) for name, each in tables.items()}
    norm = norm_layout(weights.architecture, FINAL_NORM).parts[FINAL_NORM]
    return (
        places
        | {FINAL_NORM: (weights.final_norm_weight, norm)}
        | {
            name: (getattr(layer, field), part)
            for index, layer in enumerate(weights.layers)
            for field, layout in layer_layouts(weights.architecture, index).items()
            for name, part in (layout.parts | layout.renamed).items()
        }
    )


def _pairs(tensors: Any) -> Iterator[tuple[str, Any]]:
    pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(
                "tensors must map a checkpoint's names to arrays, or be (name, array) pairs, "
                f"got {tensors!r:.60}"
            )
        yield pair[0], pair[1]


def _checked_source(name: str, tensor: Any, part: Part) -> Array:
    source = Array.of(view(tensor, name))
    if source.dtype not in _FLOATS:
        raise TypeError(
            f"{name} is {source.dtype}, but must be one of {', '.join(map(str, _FLOATS))}"
        )
    if source.shape != part.shape:
        raise ValueError(f"{name} has shape {source.shape}, but the model's has {part.shape}")
    if not source.pointer:
        raise ValueError(f"{name} has no memory of its own: for a DTensor, pass its full_tensor()")
    return source


def checked_writes(weights: ModelWeights, tensors: Any) -> list[Write]:
    """Values are checked last, since that reads each tensor into the host's memory."""
    places = _places(weights)
    writes: dict[str, Write] = {}
    for name, tensor in _pairs(tensors):
        if is_derived(name):
            continue
        if (full := full_name(name)) not in places:
            raise ValueError(
                f"the model has no tensor {name!r:.120}. Names are those of its checkpoint, such "
                "as 'model.layers.0.self_attn.q_proj.weight'"
            )
        if full in writes:
            raise ValueError(f"{full} is given twice, as {writes[full].name!r} and {name!r}")
        held, part = places[full]
        writes[full] = _write(name, _checked_source(name, tensor, part), held, part, weights.dtype)
    for write in writes.values():
        if not is_finite(write.on_host()):
            raise ValueError(f"{write.name} holds NaN or infinity, as {write.dtype}")
    if weights.lm_head is weights.embedding and writes.keys() >= {EMBEDDING, HEAD}:
        embedding, head = writes[EMBEDDING], writes.pop(HEAD)
        if not np.array_equal(embedding.on_host(), head.on_host()):
            raise ValueError(
                f"{embedding.name} and {head.name} differ, but the model ties them in one table"
            )
    return list(writes.values())
