"""A serving step's data, checked at a sample of its tokens, and its floor."""

import functools
import math

import numpy as np

import stepgraph as sg
from stepgraph.engine.loading.files import is_finite
from stepgraph.kernels.attention.kv_cache import DS_MLA_BLOCK, DS_MLA_NARROW, DS_MLA_TAIL
from stepgraph.runtime.arrays.dtypes import BFLOAT16, FLOAT8, FLOAT32, INT32, HostArray
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.measure.bandwidth import read_bandwidth
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.problem import Arena, Problem
from stepgraph.tools.measure.random_fill import fill_normal
from stepgraph.tools.measure.reference import as_rows, expected_output

_RANDOM_TOKENS = 32
_HOPPER_FLOPS_PER_SM = 700e12 / 132  # about what an H100 sustains in a 16-bit matrix product


def floor_us(case: Case, device: Device) -> float:
    """The time to move the cache, `q` and `out` or, on Hopper, to multiply, whichever is longer."""
    seconds = (
        case.bytes + case.query_bytes * (1 + case.value_dim / case.head_dim)
    ) / read_bandwidth(device)
    if device.is_gpu and device.properties.architecture.startswith("sm_90"):
        rows = zip(case.lengths, case.query_counts, strict=True)
        seen = np.concatenate([tokens - np.arange(new) for tokens, new in rows])
        pairs = int(seen.clip(0, case.top or case.window).sum())
        flops = 2 * case.query_heads * (case.head_dim + case.value_dim) * pairs
        seconds = max(seconds, flops / (_HOPPER_FLOPS_PER_SM * device.properties.multiprocessors))
    return 1e6 * seconds


class ServingProblem(Problem):
    """The sample is each row's first and last query and some at random, in every layer."""

    @functools.cached_property
    def _tokens(self) -> HostArray:
        starts = self.query_starts
        drawn = np.random.default_rng(0).integers(starts[-1], size=_RANDOM_TOKENS)
        return np.unique(np.concatenate([starts[:-1], starts[1:] - 1, drawn]))

    def _sample(self, array: sg.Array) -> sg.Array:
        """Of [layer, token, head, dim]. On the device, since all of `out` takes long to fetch."""
        shape = len(array), len(self._tokens), *array.shape[2:]
        picked = sg.empty(shape, array.dtype, self.device)
        for index, token in enumerate(self._tokens.tolist()):
            picked[:, index].copy_from(array[:, token])
        return picked

    def result(self) -> HostArray:
        """All NaN if any token of the last layer is not finite."""
        picked = self._sample(self.out).numpy()
        return picked if is_finite(self.out[-1].numpy()) else np.full_like(picked, math.nan)

    @functools.cached_property
    def _expected(self) -> HostArray:
        rows = as_rows(self.table, self.lengths, self.query_starts, self._tokens)
        q, (keys, values) = self._sample(self.q[None])[:, :, None], self._token_major
        keywords = {**self.options, "window": self.case.window}
        return expected_output(q, keys, values, *rows, **keywords)

    def expected(self, *, append: bool = False) -> HostArray:
        assert not append
        return self._expected


class SparseProblem(ServingProblem):
    """Each query has `top` of its row's slots, in a cache of "fp8_ds_mla" records."""

    def __init__(
        self, case: Case, device: object, layers: int | None = None, arena: Arena | None = None
    ) -> None:
        super().__init__(case, device, layers, arena)
        self.k_pages = records = self.k_pages.view("uint8")
        # The problem's bfloat16 numbers stay in each record's tail.
        for layer, pages in enumerate(records):
            narrow = sg.empty((*pages.shape[:-1], DS_MLA_NARROW), FLOAT8, self.device)
            pages[..., :DS_MLA_NARROW].copy_from(fill_normal(narrow, 4 + layer).view("uint8"))
        for block, scale in enumerate([0.5, 1.0, 0.75, 1.25]):
            records.view(FLOAT32)[..., DS_MLA_NARROW // 4 + block].fill(scale)
        random, rows = np.random.default_rng(0), np.repeat(np.arange(case.batch), case.query_counts)
        picks = np.stack(
            [random.choice(self.lengths[row], case.top, replace=False) for row in rows]
        )
        columns, offsets = np.divmod(picks, case.page_size)
        self._slots = (self.table[rows[:, None], columns] * case.page_size + offsets).astype(INT32)
        self.slots = sg.asarray(self._slots, self.device)

    def record_sparse(self) -> sg.Graph:
        with sg.record(self.device) as graph:
            for pages, out in zip(self.k_pages, self.out, strict=True):
                sg.sparse_attention(self.q, pages, None, self.slots, kv_dtype="fp8_ds_mla", out=out)
        return graph

    @functools.cached_property
    def _expected(self) -> HostArray:
        """The reference is given each slot as a page, and the cache in float32."""
        q = self._sample(self.q[None])[:, :, None].numpy().astype(FLOAT32)
        slots, places = np.unique(self._slots[self._tokens], return_inverse=True)
        table, results = places.reshape(len(self._tokens), -1), []
        lengths = np.full(len(table), table.shape[1])
        for pages in self.k_pages:
            records = pages.numpy().reshape(-1, 1, 1, pages.shape[-1])[slots]
            narrow, scales, tail = np.split(records, [DS_MLA_NARROW, DS_MLA_TAIL], axis=-1)
            scaled = narrow.view(FLOAT8).astype(FLOAT32) * scales.view(FLOAT32).repeat(
                DS_MLA_BLOCK, -1
            )
            real = np.concatenate([scaled, tail.view(BFLOAT16).astype(FLOAT32)], axis=-1)
            keys = sg.asarray(real[None], self.device)
            values = keys[..., : self.case.value_dim]
            results.append(
                expected_output(sg.asarray(q, self.device), keys, values, table, lengths)
            )
        return np.concatenate(results)


def serving_problem(case: Case, device: object, arena: Arena) -> ServingProblem:
    return (SparseProblem if case.top else ServingProblem)(case, device, arena=arena)
