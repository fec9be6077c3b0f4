"""`stepgraph demo`."""

import re

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.tools.cli import demo

from support.commands import command, output, python, refusal


@pytest.mark.slow
def test_it_checks_its_result_and_prints_its_figures(device, monkeypatch):
    recordings, record = [], sg.record
    monkeypatch.setattr(sg, "record", lambda place: recordings.append(place) or record(place))
    text = output("demo", "--device", device, *(("--steps", 4) if device == "cpu" else ()))
    for label in "Mixed", "Step time", "Host time", "Bandwidth":
        assert re.search(rf"^{label} +\d", text, re.MULTILINE)
    assert "32 layers" in text
    assert 0 < float(re.search(r"passed: worst error ([\d.]+)%", text)[1]) < 1
    assert len(recordings) == 1


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_runs_on_the_cpu():
    code = "from stepgraph.tools.cli.main import main; main(['demo', '--steps', '1'])"
    text = python(code, CUDA_VISIBLE_DEVICES="").out
    assert "There is no GPU" in text
    assert "CPU, at a small size" in text
    assert "passed" in text


def test_a_replay_that_does_nothing_fails_and_gets_no_figures(device, monkeypatch):
    monkeypatch.setattr(sg.Graph, "replay", lambda graph: None)
    ran = command("demo", "--device", device, "--steps", 1)
    assert ran.status == 1
    assert "FAILED" in ran.out
    assert "Step time" not in ran.out


@pytest.mark.parametrize("size", [demo.CPU_SIZE, demo.GPU_SIZE], ids=["cpu size", "gpu size"])
def test_sequences_join_grow_and_finish_within_the_limits(size):
    requests = demo.Requests(size)
    steps = [requests.advance() for _ in range(size.steps)]
    lengths, counts = np.array([x.lengths for x in steps]), np.diff([x.starts for x in steps])
    assert ((counts == 1).any(1) & (counts > 1).any(1)).any()
    assert (counts <= lengths).all()
    assert counts.sum(1).max() <= size.rows + size.max_chunk
    assert requests.joined > size.rows
    assert requests.finished > 0
    assert (np.diff(lengths, axis=0) == 1).any()
    assert lengths.max() <= size.max_length


@pytest.mark.parametrize(("flag", "value"), [("--steps", 0), ("--device", "tpu")])
def test_bad_flags(flag, value):
    assert flag.lstrip("-") in refusal("demo", flag, value)
