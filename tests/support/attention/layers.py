"""A problem's arrays on a device, and the calls that take them."""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import host, nans, overwrite, put
from support.attention.caches import Cache
from support.attention.variants import DS_MLA


class Layer:
    """The results start as NaN. `step` holds the indices, at first on the host."""

    def __init__(self, problem, device, layout=None, library="stepgraph", attention=None):
        self.problem, self.device, self.library, self.attention = (
            problem,
            device,
            library,
            attention,
        )
        layout = layout or problem.variant.layouts[0]
        self.cache = Cache(problem.k_pages, problem.v_pages, device, layout, library)
        self.q = put(problem.q, device, library)
        self.d_out = None if problem.padded else put(problem.d_out, device, library)
        self.out = nans(problem.out_shape, problem.q.dtype, device, library)
        self.lse = nans(problem.out_shape[:-1], np.float32, device, library)
        self.options = {
            name: put(value, device, library) if isinstance(value, np.ndarray) else value
            for name, value in problem.options.items()
        }
        self.take_step()

    def take_step(self, dtype=None):
        """The problem's present indices: on the host, or as `dtype` on the device."""
        self.step = self.problem.step()
        if dtype is not None:
            for name, values in self.step.items():
                self.step[name] = put(np.array(values, dtype), self.device, self.library)
        return self

    def arguments(self):
        arrays = {"q": self.q, "k_pages": self.cache.k, "v_pages": self.cache.v}
        return arrays | {"out": self.out, "lse": self.lse} | self.options

    def _function_arguments(self):
        own = {"kv_dtype": DS_MLA} if self.problem.variant.kv_dtype == DS_MLA else {}
        return self.arguments() | self.step | own | {"window": self.problem.window}

    def decode(self, **changes):
        return sg.decode(**self._function_arguments() | changes)

    def prefill(self, **changes):
        return sg.prefill(**self._function_arguments() | {"causal": self.problem.causal} | changes)

    def backward(self, **changes):
        own = {"causal": self.problem.causal, "d_out": self.d_out}
        return sg.prefill_backward(**self._function_arguments() | own | changes)

    def plan(self, **keywords):
        """Make a `PrefillAttention`, and update it with `step`."""
        self.attention = sg.PrefillAttention(**self.problem.constructor(self.device, **keywords))
        self.attention.update(**self.step)
        return self

    def update(self, rows=None, **keywords):
        """Send the problem's step from the host, first changing its rows if some are given."""
        if rows is not None:
            self.problem.set_rows(rows)
        self.attention.update(**self.take_step().step, **keywords)

    def launch(self, **changes):
        return self.attention(**self.arguments() | changes)

    def record(self, **changes):
        with sg.record(self.device) as graph:
            self.launch(**changes)
        return graph

    def poison(self, value=np.nan):
        overwrite(self.out, value)
        overwrite(self.lse, value)

    def assert_cache_as_on_host(self):
        self.cache.assert_holds(self.problem.k_pages, self.problem.v_pages)

    def verify(self, failed=()):
        """Compare results, cache and reported errors with the reference; give `(out, lse)`."""
        self.problem.assert_solved(self.out, self.lse, failed)
        self.assert_cache_as_on_host()
        if self.attention is not None:
            if failed:
                with pytest.raises(sg.StepError) as caught:
                    self.attention.check()
                assert caught.value.rows == sorted(failed)
            self.attention.check()
        return host(self.out), host(self.lse)

    def solve(self):
        """Attend, through the object if there is one, and verify."""
        if self.attention is not None:
            self.update()
            self.launch()
        elif self.problem.padded:
            self.decode()
        else:
            self.prefill()
        return self.verify()
