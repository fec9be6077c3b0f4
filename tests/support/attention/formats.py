"""Quantised KV caches, written from the formats' definitions and from vLLM's layouts."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from support.arrays import DTYPES, FP8, host, normal, put
from support.attention import reference

E4M3, E2M1 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float4_e2m1fn)
ELEMENTS = {FP8: E4M3, "float8_e5m2": ml_dtypes.float8_e5m2, "int8": np.int8, "nvfp4": np.uint8}
TENSOR_SCALES = np.float32(0.3), np.float32(0.02)  # of the keys and the values


@dataclass(frozen=True)
class Format:
    kv_dtype: str  # FP8 stands for scales for each token
    layout: str = "apart"  # or "record", "page" or "unaligned"; see `Side`
    dims: tuple[int, int] = (128, 128)
    page_size: int = 16
    dtype: str = "bfloat16"
    query_heads: int = 8
    kv_heads: int = 2

    @property
    def by_token(self):
        return self.kv_dtype in (FP8, "int8")

    def keywords(self):
        names = "kv_dtype", "page_size", "dtype", "query_heads", "kv_heads"
        sizes = {"head_dim": self.dims[0], "value_dim": self.dims[1]}
        return sizes | {name: getattr(self, name) for name in names}

    def __str__(self):
        return f"{self.kv_dtype}-{self.layout}-d{self.dims[0]}"


def quantise(kv_dtype, real, scale):
    """The elements and the scales of `[..., dim]` values, in float32 steps as the libraries do."""
    real = real.astype(np.float32)
    if kv_dtype == "float8_e5m2":
        stored = (real / scale).clip(-57344, 57344).astype(ELEMENTS[kv_dtype])
        return stored, np.zeros((*real.shape[:-1], 0), np.float32)
    if kv_dtype == "nvfp4":
        blocks = real.reshape(*real.shape[:-1], real.shape[-1] // 16, 16)
        scales = (np.abs(blocks).max(-1) / (6 * scale)).clip(0, 448).astype(E4M3)
        steps = scales.astype(np.float32)[..., None] * scale
        inverse = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
        codes = (blocks * inverse).clip(-6, 6).astype(E2M1).view(np.uint8).reshape(real.shape)
        return codes[..., 0::2] + 16 * codes[..., 1::2], scales
    largest = np.float32(127 if kv_dtype == "int8" else 448)
    scales = (np.abs(real).max(-1, keepdims=True) / largest).clip(1e-6)
    scaled = real * (1 / scales)
    if kv_dtype == "int8":
        scaled = np.sign(scaled) * np.floor(np.abs(scaled) + np.float32(0.5))
    return scaled.astype(ELEMENTS[kv_dtype]), scales


def dequantise(kv_dtype, elements, scales, scale):
    if kv_dtype == "nvfp4":
        codes = np.stack([elements % 16, elements // 16], -1).view(E2M1).astype(np.float64)
        blocks = codes.reshape(*scales.shape, 16) * scales.astype(np.float64)[..., None]
        return blocks.reshape(*elements.shape[:-1], 2 * elements.shape[-1]) * scale
    return elements.astype(np.float64) * (scales if scales.shape[-1] else scale)


def rounded(kv_dtype, tensor):
    """A PyTorch tensor as a cache with a scale of 1 would give it back, in float32."""
    stored = quantise(kv_dtype, tensor.float().cpu().numpy(), np.float32(1))
    return tensor.float().new_tensor(dequantise(kv_dtype, *stored, 1))


class Side:
    """Keys or values: bytes on the host, which begin as NaN, and `views` of such bytes."""

    def __init__(self, form, pages, which):
        self.form, self.scale, dim = form, TENSOR_SCALES[which], form.dims[which]
        elements, scales = quantise(form.kv_dtype, np.ones(dim), self.scale)
        self.shape = pages, form.page_size, form.kv_heads
        self.dtypes, self.sizes = (elements.dtype, scales.dtype), (elements.nbytes, scales.nbytes)
        self.memory = np.full(np.prod(self.shape) * sum(self.sizes) + 16, 255, np.uint8)
        self.elements, self.scales = self.views(self.memory)

    def views(self, memory):
        """Each `[pages, page_size, kv_heads, n]`."""
        (pages, size, heads), (narrow, _), layout = self.shape, self.sizes, self.form.layout
        whole = memory[:-16]
        if layout == "record":  # a head's scale follows its elements
            records = whole.reshape(pages, heads, size, -1).transpose(0, 2, 1, 3)
            parts = records[..., :narrow], records[..., narrow:]
        elif layout == "page":  # a page's scales follow its elements
            rows, cut = whole.reshape(pages, -1), size * heads * narrow
            parts = [x.reshape(pages, size, heads, -1) for x in (rows[:, :cut], rows[:, cut:])]
        else:
            cut, shift = pages * size * heads * narrow, int(layout == "unaligned")
            parts = memory[shift : shift + cut], memory[cut + 16 :]
            parts = [x.reshape(*self.shape, n) for x, n in zip(parts, self.sizes, strict=True)]
        elements = parts[0].view(self.dtypes[0])
        return elements, parts[1].view(self.dtypes[1]) if self.sizes[1] else parts[1]

    def store(self, slots, real):
        self.elements[slots], self.scales[slots] = quantise(self.form.kv_dtype, real, self.scale)

    def load(self, slots):
        return dequantise(self.form.kv_dtype, self.elements[slots], self.scales[slots], self.scale)


class QuantisedProblem:
    """Rows of `(queries, length)` in shuffled pages. Each token has a size of its own."""

    def __init__(self, form, rows, value_size=1.0):
        self.form, (self.counts, self.lengths) = form, np.array(rows, np.int32).T
        self.starts = np.cumsum([0, *self.counts], dtype=np.int32)
        rng, columns = np.random.default_rng(0), -(-self.lengths.max() // form.page_size)
        self.table = rng.permutation(len(rows) * columns).astype(np.int32).reshape(len(rows), -1)
        self.sides = [Side(form, self.table.size, which) for which in (0, 1)]
        self.q = normal(1, (self.starts[-1], form.query_heads, form.dims[0]), form.dtype)
        self.new_slots = self.slots(self.lengths - self.counts, self.lengths)
        old, self.new = self.slots(0 * self.lengths, self.lengths - self.counts), []
        for side, dim, size in zip(self.sides, form.dims, (0.7, value_size), strict=True):
            shape = self.lengths.sum(), form.kv_heads
            sizes = size * np.exp2(rng.uniform(-2, 1, (*shape, 1)))
            tokens = (sizes * rng.standard_normal((*shape, dim))).astype(DTYPES[form.dtype])
            side.store(old, tokens[self.starts[-1] :])
            self.new.append(tokens[: self.starts[-1]])

    def slots(self, begins, ends):
        each = zip(self.table, map(range, begins, ends), strict=True)
        found = [reference.locate(row, tokens, self.form.page_size) for row, tokens in each]
        return tuple(np.concatenate(found, axis=1))

    def upload(self, device):
        """Returns the pages, and the keywords that go with them."""
        self.memory = [put(side.memory, device) for side in self.sides]
        views = [side.views(x) for side, x in zip(self.sides, self.memory, strict=True)]
        keywords = {}
        for name, side, (_, scales) in zip("kv", self.sides, views, strict=True):
            keywords[f"{name}_scale"] = scales[..., 0] if self.form.by_token else float(side.scale)
            if self.form.kv_dtype == "nvfp4":
                keywords[f"{name}_block_scales"] = scales
        return [elements for elements, _ in views], keywords

    def store_new(self):
        for side, tokens in zip(self.sides, self.new, strict=True):
            side.store(self.new_slots, tokens)

    def assert_same_bytes(self):
        for side, memory in zip(self.sides, self.memory, strict=True):
            np.testing.assert_array_equal(host(memory), side.memory)

    def expected(self, window=None, **options):
        """`(out, lse)` of the packed queries, from the host's cache."""
        results = []
        for row, (count, length) in enumerate(zip(self.counts, self.lengths, strict=True)):
            slots = reference.locate(self.table[row], range(length), self.form.page_size)
            q, seen = (
                self.q[self.starts[row] :][:count],
                reference.visibility(count, length, window=window),
            )
            results.append(
                reference.attend(q, *(x.load(slots) for x in self.sides), *seen, **options)
            )
        return tuple(map(np.concatenate, zip(*results, strict=True)))
