"""How published checkpoints store a matrix of small weights, and how each is read.

A scheme names its tensors by what follows the module's name. It gives the bytes of
kernels/grouped/formats.cuh, and the scales as [..., feature, group].
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from stepgraph.engine.loading.files import Stored
from stepgraph.kernels.grouped.formats import STEP, WHOLE, Encoding, WeightFormat, with_zero_points
from stepgraph.runtime.arrays.dtypes import FLOAT8, FLOAT32, LARGEST_FLOAT8, UINT8, HostArray
from stepgraph.runtime.cuda.memory import ceil_div

Shape = tuple[int, ...]
Tensors = Mapping[str, HostArray]
Small = tuple[HostArray, HostArray]

FP8_BY_CHANNEL = Encoding(WeightFormat.FP8)
_WORDS, _BYTES = ("I32",), ("U8",)
_AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # that hold a word's 8 features
_ROUNDED_ROWS = 64  # that a thread takes at a time


class Scheme(Protocol):
    @property
    def encoding(self) -> Encoding: ...

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        """For [..., features, depth]. The first is there only if the matrix is quantised."""

    def read(self, tensors: Tensors, shape: Shape) -> Small: ...


def _bytes(words: HostArray) -> HostArray:
    return np.ascontiguousarray(words).view(UINT8)


def _nibbles(words: HostArray) -> HostArray:
    """Along the last axis, from the lowest."""
    both = _bytes(words)
    return np.stack([both & 15, both >> 4], axis=-1).reshape(len(both), -1)


@dataclass(frozen=True)
class Fp8:
    """A scale for each block of `features` x `group` weights, which WHOLE makes a row or all."""

    scale_name: str
    features: int = WHOLE
    group: int = WHOLE

    @property
    def encoding(self) -> Encoding:
        return Encoding(WeightFormat.FP8, self.group)

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        blocks = ceil_div(shape[0], self.features), ceil_div(shape[1], self.group)
        return {self.scale_name: Stored(blocks), ".weight": Stored(shape, ("F8_E4M3",))}

    def read(self, tensors: Tensors, shape: Shape) -> Small:
        scales = tensors[self.scale_name].reshape(-1, ceil_div(shape[1], self.group))
        return tensors[".weight"].view(UINT8), scales[np.arange(shape[0]) // self.features]


@dataclass(frozen=True)
class Mxfp4:
    """gpt-oss's experts."""

    encoding = Encoding(WeightFormat.MXFP4, STEP)

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        groups = *shape[:-1], shape[-1] // STEP
        return {"_blocks": Stored((*groups, STEP // 2), _BYTES), "_scales": Stored(groups, _BYTES)}

    def read(self, tensors: Tensors, shape: Shape) -> Small:
        if tensors["_scales"].max() == 255:
            raise ValueError("its scales hold NaN")
        return tensors["_blocks"].reshape(*shape[:-1], -1), tensors["_scales"]


@dataclass(frozen=True)
class _Int4:
    group: int

    @property
    def encoding(self) -> Encoding:
        return Encoding(WeightFormat.INT4, self.group)


@dataclass(frozen=True)
class Awq(_Int4):
    """Its GEMM layout: [depth, features], with 8 features interleaved in a word."""

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        (features, depth), groups = shape, ceil_div(shape[1], self.group)
        return {
            ".qweight": Stored((depth, ceil_div(features, 8)), _WORDS),
            ".qzeros": Stored((groups, ceil_div(features, 8)), _WORDS),
            ".scales": Stored((groups, features)),
        }

    def read(self, tensors: Tensors, shape: Shape) -> Small:
        features = np.arange(shape[0])
        order = features // 8 * 8 + np.take(_AWQ_NIBBLES, features % 8)
        numbers, zero_points = (_nibbles(tensors[name]) for name in (".qweight", ".qzeros"))
        values = (numbers[::2] | numbers[1::2] << 4).T[order]
        return values, with_zero_points(tensors[".scales"].T, zero_points.T[order])


@dataclass(frozen=True)
class Gptq(_Int4):
    """[depth, features], with 8 of the depth in a word."""

    zero_offset: int  # its first format stores each zero point less 1

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        (features, depth), groups = shape, ceil_div(shape[1], self.group)
        return {
            ".qweight": Stored((depth // 8, features), _WORDS),
            ".qzeros": Stored((groups, ceil_div(features, 8)), _WORDS),
            ".scales": Stored((groups, features)),
        }

    def read(self, tensors: Tensors, shape: Shape) -> Small:
        zero_points = _nibbles(tensors[".qzeros"]).T[: shape[0]] + self.zero_offset & 15
        return _bytes(tensors[".qweight"].T), with_zero_points(tensors[".scales"].T, zero_points)


@dataclass(frozen=True)
class Packed(_Int4):
    """compressed-tensors' pack-quantized. Signed numbers and zero points are stored plus 8."""

    symmetric: bool

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        (features, depth), groups = shape, ceil_div(shape[1], self.group)
        found = {
            ".weight_packed": Stored((features, depth // 8), _WORDS),
            ".weight_scale": Stored((features, groups)),
        }
        if not self.symmetric:
            found[".weight_zero_point"] = Stored((ceil_div(features, 8), groups), _WORDS)
        return found

    def read(self, tensors: Tensors, shape: Shape) -> Small:
        zero_points = (
            8 if self.symmetric else _nibbles(tensors[".weight_zero_point"].T).T[: shape[0]]
        )
        return _bytes(tensors[".weight_packed"]), with_zero_points(
            tensors[".weight_scale"], zero_points
        )


def to_fp8(weights: HostArray) -> Small:
    """In FP8_BY_CHANNEL. A feature's largest weight becomes E4M3's largest."""
    rows = weights.reshape(-1, weights.shape[-1])
    values, scales = np.empty(rows.shape, FLOAT8), np.empty((len(rows), 1), FLOAT32)

    def convert(start: int) -> None:
        own = slice(start, start + _ROUNDED_ROWS)
        wide = rows[own].astype(FLOAT32)
        largest = np.abs(wide).max(1, keepdims=True)
        scales[own] = np.maximum(largest / LARGEST_FLOAT8, np.finfo(FLOAT32).tiny)
        values[own] = wide / scales[own]

    with ThreadPoolExecutor() as pool:
        list(pool.map(convert, range(0, len(rows), _ROUNDED_ROWS)))
    return values.view(UINT8).reshape(weights.shape), scales.reshape(*weights.shape[:-1], 1)
