"""Every way to attend, for any problem that it can take.

The decode paths take a padded problem, or a packed one whose rows have one query each.
"""

import operator
from functools import partial

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import host, overwrite, put
from support.attention.backward import targets_for, token_major
from support.attention.gradients import Gradients
from support.attention.layers import Layer
from support.attention.problems import Problem
from support.attention.variants import HALF_MQA, PLAIN, Variant

DECODE = ("decode", "decode-object", "decode-replay", "decode-loop")
PREFILL = ("prefill", "prefill-object", "prefill-replay", "prefill-mixed")
BACKWARD = ("backward", "backward-replay")
FORWARD = (*DECODE, *PREFILL)
PAGED = (*FORWARD, *BACKWARD)
EVERY = (*PAGED, "dense", "dense-backward")
RECORDED = ("decode-replay", "decode-loop", "prefill-replay", "prefill-mixed", "backward-replay")
# One path for each set of kernels, for what the way of launching them cannot change.
KERNELS = ("decode", "prefill", "prefill-mixed", "backward")


def all_but(*excluded, among=EVERY):
    return [path for path in among if path not in excluded]


def on_paths(*paths):
    return pytest.mark.parametrize("path", paths)


def half_for(path):
    """The float16 variant that other tests compile for this path."""
    return Variant(8, 2, dtype="float16") if path in DECODE else HALF_MQA


def rows_for(path, lengths, queries=20):
    return [(1 if path in DECODE else min(max(n, 1), queries), n) for n in lengths]


def problem_for(path, lengths, variant=PLAIN, queries=20, **options):
    return Problem(rows_for(path, lengths, queries), variant, **options)


def case(path, rows, variant=PLAIN, *extra, **options):
    """For `on_cases`. `build` makes the problem, and takes more of its keywords."""
    described = [f"{x}={y}" for x, y in options.items() if isinstance(y, int | float)]
    name = "-".join([path, str(variant), *described, *map(str, extra)])
    return pytest.param(path, partial(Problem, rows, variant, **options), *extra, id=name)


def cases_for(paths, lengths, variant=PLAIN, *extra, queries=20, **options):
    """The same lengths on each path, with as many of `queries` as it takes."""
    return [case(x, rows_for(x, lengths, queries), variant, *extra, **options) for x in paths]


def on_cases(*cases, extra=()):
    return pytest.mark.parametrize(("path", "build", *extra), cases)


class Runner(Layer):
    """`place` moves each large array to other memory, and `d_layout` is that of dK and dV.

    `keywords` are for the object, or for `sg.decode`. A recorded path records at its first `run`,
    with the limits that the problem had at first.
    """

    def __init__(
        self, path, problem, device, layout=None, place=None, d_layout="token_major", **keywords
    ):
        super().__init__(problem, device, layout)
        self.path, self.keywords, self.graph, self.d_sinks = path, keywords, None, []
        self.targets = targets_for(self, d_layout) if "backward" in path else {}
        if place is not None:
            self._move(place)
        limits = problem.constructor(device)
        if not problem.padded:
            limits["max_length"] = problem.table.shape[1] * problem.variant.page_size
            if path in DECODE:
                del limits["max_tokens"], limits["causal"]
        if path in DECODE[1:]:
            self.attention = sg.DecodeAttention(**limits | keywords)
        elif path in PREFILL[1:]:
            kind = sg.Attention if path == "prefill-mixed" else sg.PrefillAttention
            self.attention = kind(**limits | keywords)
        self.on_device = {name: put(values, device) for name, values in self.step.items()}

    def _move(self, place):
        for name in "q", "d_out", "out", "lse":
            setattr(self, name, place(getattr(self, name)))
        self.cache.k, self.cache.v = self.cache.buffers = [*map(place, self.cache.buffers)]
        for arrays in self.targets, self.options:
            arrays |= {name: place(x) for name, x in arrays.items() if isinstance(x, sg.Array)}

    def resize(self, lengths):
        self.problem.set_rows(lengths if self.problem.padded else rows_for(self.path, lengths))

    def send_step(self, on_device=False):
        """The arrays on the device keep their size, so a shorter step ends in empty rows."""
        self.take_step()
        if on_device:
            spare = (0, len(self.problem.table) - len(self.problem.lengths))
            for name, array in self.on_device.items():
                if name == "block_table":
                    array.copy_from(self.problem.table)
                else:
                    mode = "edge" if name == "query_starts" else "constant"
                    array.copy_from(np.pad(self.step[name], spare, mode))
            self.step = dict(self.on_device)
        if self.path in DECODE:
            self.step.pop("query_starts", None)

    def run(self, values=None, on_device=False):
        """`values` are for a replay's names. With `on_device`, the host sees no index."""
        self.send_step(on_device or self.path in ("decode-loop", "backward-replay"))
        return self.attend(values)

    def attend(self, values=None):
        if self.path == "decode-loop":  # it must plan for itself
            self.attention.update([], self.step["block_table"])
        elif self.attention is not None:
            self.attention.update(**self.step)
        if self.path not in RECORDED:
            self._enqueue()
            return self
        if self.graph is None:
            with sg.record(self.device) as self.graph:
                self._enqueue()
        if self.path == "decode-loop":
            self.steps_done = self.graph.loop(self.step["lengths"]).run(1, values).wait()
        else:
            self.graph.replay(values)
        return self

    def _enqueue(self):
        if self.attention is not None:
            self.launch()
        elif self.path == "decode":
            self.decode(**self.keywords)
        elif "dense" in self.path:
            self._attend_row_by_row()
        else:
            self.prefill()
            if self.path in BACKWARD:
                gradients = self.backward(**self.targets)
                self.d_sinks = gradients[3:]
                if self.path == "backward":
                    assert all(map(operator.is_, gradients, self.targets.values()))

    def _attend_row_by_row(self):
        """A row's pages are gathered on the host, and their gradients are summed there."""
        p = self.problem
        options = self.options | {"causal": p.causal, "window": p.window}
        sums, d_sinks = [np.zeros(x.shape, np.float32) for x in p.caches.values()], []
        for row, length in enumerate(p.lengths):
            pages, offsets = p.locate(row, range(length))
            slots, tokens = (pages.clip(0, len(p.k_pages) - 1), offsets), np.s_[None, p.tokens(row)]
            k, v, *_ = *(put(x[slots][None], self.device) for x in p.caches.values()), None
            q, results = self.q[tokens], {"out": self.out[tokens], "lse": self.lse[tokens]}
            sg.dense_attention(q, k, v, **results, **options)
            if self.targets:
                results["dq"] = self.targets["dq"][tokens]
                found = sg.dense_attention_backward(
                    self.d_out[tokens], q, k, v, **results, **options
                )
                for total, gradient in zip(sums, found[1:], strict=False):
                    np.add.at(total, slots, host(gradient)[0].astype(np.float32))
                d_sinks += map(host, found[3:])
        if self.targets:
            for name, total in zip(("dk_pages", "dv_pages"), sums, strict=True):
                self.targets[name].copy_from(total.astype(p.q.dtype))
            self.d_sinks = [sum(d_sinks)] if d_sinks else []

    def poison(self):
        for array in self.out, self.lse, *self.targets.values():
            overwrite(array, np.nan)

    def results(self):
        """`out`, `lse` and any gradients, on the host."""
        found = [host(x) for x in (self.out, self.lse, *self.targets.values(), *self.d_sinks)]
        if self.targets:
            found[3:5] = token_major(*found[3:5])
        return found

    def verify(self, failed=()):
        super().verify(failed)
        results = self.results()
        if self.targets and not failed:
            Gradients(self.problem).assert_matches(*results[2:])
        return results

    def solve(self):
        return self.run().verify()


def workspace_size(problem, device, **keywords):
    return Runner("decode-object", problem, device, **keywords).attention.workspace_bytes
