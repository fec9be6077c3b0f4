"""`stepgraph bench serve`: its cases, its figures, and that wrong work gets none."""

import dataclasses
import types

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.runtime.cuda.device import get_device
from stepgraph.tools.bench.peers.runner import find_peers
from stepgraph.tools.bench.peers.serve import SERVING_PEERS
from stepgraph.tools.bench.report.tables import render
from stepgraph.tools.bench.results import CaseResult, Cell, Report, load_report
from stepgraph.tools.bench.suites import decode, serve
from stepgraph.tools.cli.architectures import ARCHITECTURES
from stepgraph.tools.measure import serving
from stepgraph.tools.measure.cases import SERVING, Case
from stepgraph.tools.measure.problem import Problem, layers_for
from stepgraph.tools.measure.serving import ServingProblem

from support.commands import command, output, refusal

STEPS = {case.name: case for case in SERVING}
SMALL = Case("small", ((2, 70), (1, 300)), query_heads=4, kv_heads=2, head_dim=64, queries=(1, 200))


@pytest.mark.slow
def test_a_run_is_checked_saved_and_shown_again(device, tmp_path):
    file, flags = tmp_path / "result.json", ("--device", device, "--no-peers")
    printed = output("bench", "serve", "--case", "mix-tp8", *flags, "--json", file)
    report = load_report(file)
    assert (report.kind, report.complete, report.summary["failed"]) == ("serve", True, [])
    (result,) = report.cases
    assert list(result.cells) == ["floor", "ours", "invariant", "plan"]
    assert all(cell.us > 0 for cell in result.cells.values())
    assert 0 < result.cells["invariant"].error < 0.01
    assert result.case.queries[0] == 1 < max(result.case.queries)
    assert render(report) in printed
    assert "0 worse" in output("bench", "show", file, "--compare", file)
    assert "--plot" in refusal("bench", "show", file, "--plot", tmp_path / "result.svg")


@pytest.mark.parametrize(
    "name", ["mix-fp8", "prompt-d256", "draft4-g8", "prefix-16x8", "mla16-draft4", "sparse64-b8"]
)
@pytest.mark.slow
def test_ours_and_the_peers_that_need_no_compiling_agree_with_the_reference(device, name):
    place = get_device(device)
    peers = [peer for peer in find_peers([], place, SERVING_PEERS) if not peer.variant]
    # FlashMLA gives NaN for the shrunk drafts, whose rows are shorter than a page.
    case = STEPS[name] if (device, name) == ("cuda", "mla16-draft4") else STEPS[name].shrunk()
    (result,) = serve.run_cases([case], place, peers, 300)
    served = [peer.name for peer in peers if peer.serves(result.case)]
    assert list(result.cells) == ["floor", *serve.columns_of(result.case), *served]
    assert {column: cell.failure for column, cell in result.cells.items() if cell.failure} == {}


def test_a_prompt_is_shuffled_in_among_the_decodes():
    case = STEPS["mix-chat"]
    rows = list(zip(case.query_counts, case.lengths, strict=True))
    assert sorted(rows) == [(1, 2000)] * 63 + [(512, 512)]
    assert rows[0] == rows[-1] == (1, 2000)


def test_on_an_h100_the_floor_is_bytes_or_flops_and_l2_is_cold(monkeypatch):
    properties = dataclasses.replace(ARCHITECTURES["sm_90a"], l2_bytes=50 << 20)
    h100 = types.SimpleNamespace(is_gpu=True, properties=properties)
    monkeypatch.setattr(serving, "read_bandwidth", lambda device: 3.12e12)
    floors = {"mix-chat": 169, "mix-fp8": 174, "turns-b8": 374, "prompt-d256": 184}
    floors |= {"prefix-8k-b64": 33, "mla16-b64-4k": 98, "mla128-draft2": 209, "sparse128-b64": 104}
    assert {name: round(serving.floor_us(STEPS[name], h100)) for name in floors} == floors
    for case in SERVING:
        assert layers_for(case, h100) * (case.bytes + case.query_bytes) >= 8 * properties.l2_bytes


@pytest.mark.parametrize("fault", ["idle", "scale", "one layer", "an unsampled token"])
@pytest.mark.slow
def test_a_wrong_result_gets_no_time(fault, monkeypatch):
    problem, real = ServingProblem(SMALL, "cpu"), sg.Attention.__call__
    assert serve.measure(problem).us > 0
    unsampled = min(set(range(202)) - set(problem._tokens.tolist()))

    def faulty(*arguments, out, **keywords):
        if fault != "idle" and (fault != "one layer" or out.pointer != problem.out.pointer):
            real(*arguments, out=out, **keywords, scale=0.11 if fault == "scale" else None)
        if fault == "an unsampled token":
            out[unsampled, 0, :1].fill(np.inf)

    monkeypatch.setattr(sg.Attention, "__call__", faulty)
    assert serve.measure(problem).failure.startswith("wrong")


def test_one_cells_failure_leaves_the_others(monkeypatch, tmp_path):
    real = sg.Attention.__init__

    def faulty(self, *, batch_invariant, **keywords):
        if batch_invariant:
            raise ValueError("no such kernel")
        real(self, **keywords)

    monkeypatch.setattr(sg.Attention, "__init__", faulty)
    file = tmp_path / "result.json"
    ran = command("bench", "serve", "--case", "prompt-[8d]*", "--device", "cpu", "--json", file)
    assert ran.status == 1
    assert "prompt-8k, invariant failed: no such kernel" in ran.out
    assert [bool(x.us("ours") and x.us("plan")) for x in load_report(file).cases] == [True, True]


def test_one_columns_stores_do_not_pass_for_anothers(monkeypatch):
    real = sg.Attention.__call__
    monkeypatch.setattr(sg.Attention, "__call__", lambda *x, out, **_: real(*x, out=out))
    problem = Problem(dataclasses.replace(SMALL, queries=None), "cpu")
    cells = decode.measure_ours(problem, ["append", "attention-append"], problem.expected())
    assert cells["append"].us > 0
    assert cells["attention-append"].failure.startswith("wrong")


def test_the_summary():
    def timed(name, times):
        return CaseResult(STEPS[name], 1, 4, True, {key: Cell(us) for key, us in times.items()})

    results = [
        timed("mix-chat", {"ours": 100, "invariant": 121, "vllm-fa3": 300, "fi-fa3": 200}),
        timed("mix-fp8", {"ours": 100, "invariant": 100, "vllm-fa3": 50}),
        timed("mqa64", {"ours": 100}),
    ]
    assert render(Report("serve", {}, True, results)).splitlines()[-3:] == [
        "best peer / ours: 1.000 (geometric mean, 2 of 3 cases); least 0.500, in mix-fp8",
        "for 16-bit heads: 2.000 (geometric mean, 1 of 2 cases); least 2.000, in mix-chat",
        "invariant / ours: 1.100 (geometric mean, 2 of 3 cases)",
    ]
