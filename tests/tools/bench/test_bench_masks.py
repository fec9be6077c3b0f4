"""`stepgraph bench masks` at the CPU's size."""

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.runtime.cuda.device import CPU
from stepgraph.tools.bench.results import WrongResult, load_report
from stepgraph.tools.bench.suites import masks

from support.commands import output

pytestmark = pytest.mark.slow


def test_each_group_gives_two_times_and_their_ratio(tmp_path):
    file = tmp_path / "masks.json"
    output("bench", "masks", "--device", "cpu", "--only", "causal", "--json", file)
    built_in, given, ratio = load_report(file).measurements
    assert ratio.value == pytest.approx(given.value / built_in.value, abs=2e-3)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(masks, "_CAPPED", sg.Score("tanhf(s)", cpu=lambda s, *_: np.tanh(s)))
    with pytest.raises(WrongResult, match="differs from the built-in one"):
        list(masks.GROUPS["cap-prefill"](CPU))
