"""How CUPTI's records become the spans of nodes, with a fake CUPTI."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from stepgraph.runtime.cuda.device import CPU
from stepgraph.tools.profiling.activity import Unavailable, tracing

from support.cupti import ANOTHER, Cupti


@pytest.fixture
def cupti(monkeypatch):
    fake = Cupti()
    monkeypatch.setitem(sys.modules, "cupti", SimpleNamespace(cupti=fake))
    return fake


@pytest.mark.parametrize("crowded", [False, True])
def test_records_in_any_order_find_their_nodes(cupti, crowded):
    with tracing(CPU) as tracer:
        for record in (1, 9500, 9900), (0, 0, 1001), (1, 500, 3000), (0, 8000, 9001):
            cupti.ran(*record)
        cupti.ran(0, 4000, 5000, graph=0)  # a plain launch
        if crowded:
            cupti.ran(0, 6000, 7000, graph=ANOTHER)
        starts, ends = tracer.spans(0, [0, 1, 2], replays=2)
    np.testing.assert_array_equal(starts, [[0, 0.5, np.nan], [8, 9.5, np.nan]])
    np.testing.assert_array_equal(ends, [[1.001, 3, np.nan], [9.001, 9.9, np.nan]])
    assert not cupti.enabled
    assert not cupti.subscribers


@pytest.mark.parametrize(("records", "message"), [(0, "none of"), (1, "lost some")])
def test_missing_records_are_not_passed_off_as_times(cupti, records, message):
    with pytest.raises(Unavailable, match=message), tracing(CPU) as tracer:
        for _ in range(records):
            cupti.ran(0, 0, 1000)
        tracer.spans(0, [0], replays=2)
    assert not cupti.subscribers


def test_another_profiler_keeps_cupti(cupti):
    cupti.subscribe("theirs", None)
    with pytest.raises(Unavailable, match="in use"), tracing(CPU):
        pass
    assert cupti.subscribers == ["theirs"]
