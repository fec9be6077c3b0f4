"""From a checkpoint's tensors to a model's weights on the device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepgraph.engine.loading.architecture import Architecture
from stepgraph.engine.loading.files import Checkpoint, Stored
from stepgraph.engine.loading.layout import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    Layout,
    Part,
    is_matrix,
    layer_layouts,
    norm_layout,
    spread,
    whole,
)
from stepgraph.engine.loading.schemes import FP8_BY_CHANNEL, Scheme, to_fp8
from stepgraph.engine.loading.weights import LayerWeights, ModelWeights, held_as, rope_frequencies
from stepgraph.engine.progress import counting
from stepgraph.kernels.grouped.formats import Encoding, Matrix
from stepgraph.runtime.arrays.array import Array, asarray
from stepgraph.runtime.arrays.dtypes import FLOAT32, UINT8, DType, HostArray
from stepgraph.runtime.cuda.device import Device

# Beside a quantised matrix. Activations are not quantised, and the KV cache's scales are 1.
_UNUSED = (
    ".input_scale",
    ".input_scale_ub",
    ".input_zero_point",
    ".output_scale",
    ".weight_shape",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
)
_GROUP_INDICES = ".g_idx", ".weight_g_idx"


def _module(name: str) -> str:
    return name.removesuffix(".weight")


@dataclass(frozen=True)
class _Entry:
    """An array of the model's, as this checkpoint has it."""

    layout: Layout
    scheme: Scheme | None = None

    def tensors(self) -> Iterator[tuple[str, Stored]]:
        for name, part in self.layout.parts.items():
            if self.scheme is None:
                yield name, Stored(part.shape)
                continue
            for suffix, stored in self.scheme.tensors(part.upright.shape).items():
                yield _module(name) + suffix, stored


def _entry(layout: Layout, scheme: Scheme | None, checkpoint: Checkpoint) -> _Entry:
    """Its tensors tell whether a matrix is quantised, so no list of exceptions need be read."""
    if scheme is not None and next((small := _Entry(layout, scheme)).tensors())[0] in checkpoint:
        return small
    renamed = any(name in checkpoint for name in layout.renamed)
    return _Entry(replace(layout, parts=layout.renamed) if renamed else layout)


def _harmless(checkpoint: Checkpoint, entries: list[_Entry]) -> set[str]:
    """The other tensors that quantisers write, once it is clear that they change nothing."""
    found = {name for name in checkpoint if name.endswith(_UNUSED)}
    needed = {name for each in entries for name, _ in each.tensors()}
    for entry in entries:
        if entry.scheme is None:
            continue
        for name, part in entry.layout.parts.items():
            groups = np.arange(part.shape[-1]) // entry.scheme.encoding.group
            for other in (_module(name) + suffix for suffix in _GROUP_INDICES):
                if other in checkpoint and not np.array_equal(checkpoint.read(other), groups):
                    raise ValueError(f"{other} reorders the groups, which is not supported")
                found.add(other)
            bias = f"{_module(name)}.bias"  # AutoGPTQ writes zeros for a module that has none
            if bias in checkpoint and bias not in needed and not checkpoint.read(bias).any():
                found.add(bias)
    return found


@dataclass(frozen=True)
class _Reader:
    checkpoint: Checkpoint
    dtype: DType
    device: Device
    quantize: bool
    advance: Callable[[], object]

    def read(self, name: str) -> HostArray:
        tensor = self.checkpoint.read(name)
        self.advance()
        return tensor

    def upload(self, host: HostArray, dtype: DType) -> Array:
        return asarray(np.ascontiguousarray(host, dtype), self.device)

    def fused(self, layout: Layout, dtype: DType) -> HostArray:
        if [*layout.parts.values()] == [Part(layout.shape)]:
            return self.read(*layout.parts).astype(dtype, copy=False)
        host = np.empty(layout.shape, dtype)
        for name, part in layout.parts.items():
            window = part.window(host)
            window[...] = spread(part.shifted(self.read(name)), window.shape)
        return host

    def vector(self, layout: Layout) -> Array:
        return self.upload(self.fused(layout, FLOAT32), FLOAT32)

    def small(self, layout: Layout, scheme: Scheme) -> Matrix:
        shape, (*_, groups, _) = scheme.encoding.shapes(layout.shape)
        arrays = (
            np.empty(shape, UINT8),
            np.empty((*shape[:-1], groups), scheme.encoding.scale_dtype),
        )
        for name, stored in layout.parts.items():
            part, module = stored.upright, _module(name)
            tensors = {suffix: self.read(module + suffix) for suffix in scheme.tensors(part.shape)}
            try:
                pieces = scheme.read(tensors, part.shape)
            except ValueError as error:
                raise ValueError(f"{module}: {error}") from None
            for window, piece in zip(map(part.window, arrays), pieces, strict=True):
                window[...] = piece.reshape(window.shape)
        return self.encoded(scheme.encoding, *arrays)

    def encoded(self, encoding: Encoding, values: HostArray, scales: HostArray) -> Matrix:
        return Matrix(
            self.upload(values, UINT8),
            self.upload(encoding.arranged(scales), scales.dtype),
            encoding,
        )

    def field(self, name: str, entry: _Entry) -> Any:
        if not is_matrix(name):
            return self.vector(entry.layout)
        if entry.scheme is not None:
            return self.small(entry.layout, entry.scheme)
        host = self.fused(entry.layout, self.dtype)
        if self.quantize and name != "router":
            return self.encoded(FP8_BY_CHANNEL, *to_fp8(host))
        return held_as(name, self.upload(host, self.dtype))

    def tables(self, entries: dict[str, _Entry], *, tied: bool) -> tuple[Array, Array | Matrix]:
        """The embedding and the LM head."""
        first, *others = (self.read(name) for name, each in entries.items() if not each.scheme)
        embedding = self.upload(first, self.dtype)
        if (head := entries.get(HEAD)) and head.scheme:
            return embedding, self.small(head.layout, head.scheme)
        if not others or (tied and np.array_equal(first.view(UINT8), others[0].view(UINT8))):
            return embedding, embedding
        return embedding, self.upload(others[0], self.dtype)


def load_weights(
    model: Architecture,
    checkpoint: Checkpoint,
    dtype: DType,
    device: Device,
    *,
    quantize: bool,
    progress: bool,
) -> ModelWeights:
    """The host holds one matrix at a time, or the embedding and the LM head."""

    def entry(layout: Layout, *, matrix: bool) -> _Entry:
        return _entry(layout, model.scheme if matrix else None, checkpoint)

    layers = [
        {name: entry(x, matrix=is_matrix(name)) for name, x in layer_layouts(model, index).items()}
        for index in range(len(model.windows))
    ]
    # A tied pair may be stored under either name. Where both are stored, both count.
    names = [name for name in (EMBEDDING, HEAD) if name in checkpoint or not model.tied]
    tables = {
        name: entry(
            whole(name, model.vocab_size, model.hidden_size), matrix=name == HEAD and not model.tied
        )
        for name in names or [EMBEDDING]
    }
    norm = norm_layout(model, FINAL_NORM)
    entries = [*tables.values(), *(x for layer in layers for x in layer.values()), _Entry(norm)]
    tensors = dict(pair for each in entries for pair in each.tensors())
    checkpoint.check(tensors, _harmless(checkpoint, entries) if model.scheme else set())

    with counting("Loading weights", len(tensors), shown=progress, transient=True) as advance:
        reader = _Reader(checkpoint, dtype, device, quantize, advance)
        embedding, lm_head = reader.tables(tables, tied=model.tied)
        return ModelWeights(
            architecture=model,
            embedding=embedding,
            layers=tuple(
                LayerWeights(**{name: reader.field(name, x) for name, x in each.items()})
                for each in layers
            ),
            final_norm_weight=reader.vector(norm),
            lm_head=lm_head,
            frequencies=rope_frequencies(model, device),
        )
