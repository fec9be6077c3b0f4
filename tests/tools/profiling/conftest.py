"""Known limits in place of measured ones, and a clock that a test sets."""

import pytest

from stepgraph.tools.profiling import limits

from support.followed import Time


@pytest.fixture
def known_limits(monkeypatch):
    """1,000 GB/s and 20,000 GFLOP/s."""
    monkeypatch.setattr(limits, "read_bandwidth", lambda device: 1e12)
    monkeypatch.setattr(limits, "peak_flops", lambda device: 2e13)


@pytest.fixture
def clock(device, monkeypatch):
    return Time(device, monkeypatch)
