"""`stepgraph bench`: its commands, their files, and --compare."""

import json
from pathlib import Path

import pytest

import stepgraph as sg
from stepgraph.tools.bench.results import Measurement, Report, load_report
from stepgraph.tools.bench.suites import decode, sweep
from stepgraph.tools.measure import timing

from support.commands import command, output, refusal

SAMPLE = Path(__file__).parents[2] / "stored" / "bench-v1.json"
HEADS = "--query-heads", 4, "--kv-heads", 2, "--head-dim", 64
TINY = "sweep", "--device", "cpu", *HEADS, "--batch", 1, "--length", "20,40"


def bench(tmp_path, *arguments):
    text = output("bench", *arguments, "--json", tmp_path / "b.json")
    return load_report(tmp_path / "b.json"), text


@pytest.mark.slow
def test_decode_times_every_column_and_records_its_environment(device, tmp_path):
    flags = "--device", device, "--case", "d64-b1-1k", "--no-peers", "--plot", tmp_path / "p.png"
    report, text = bench(tmp_path, "decode", *flags)
    (result,) = report.cases
    ours = "ours", "chained", "append", "wide", "plan", "attention", "attention-append"
    assert set(result.cells) == {"read", *ours}
    assert all(cell.us > 0 for cell in result.cells.values())
    assert 0 < result.cells["ours"].error < 0.01
    assert report.complete
    assert {"device", "driver", "commit", "date"} <= set(report.environment)
    assert report.environment["versions"]["stepgraph"] == sg.__version__
    assert (report.environment["driver"] is None) == (device == "cpu")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert output("bench", "show", tmp_path / "b.json") in text


@pytest.mark.slow
def test_a_sweep_skips_what_is_too_large_and_is_drawn_again_from_its_file(device, tmp_path):
    sizes = "--batch", "3,1", "--length", "300,1k", "--max-mb", 1
    report, text = bench(tmp_path, "sweep", "--device", device, *HEADS, *sizes)
    assert [each.case.runs for each in report.cases] == [((1, 300),), ((1, 1024),), ((3, 300),)]
    assert "1 of 4 pairs are over" in text
    assert "beyond the read" in text
    output("bench", "show", tmp_path / "b.json", "--plot", tmp_path / "p.svg")
    drawn = (tmp_path / "p.svg").read_text()
    assert "plain read" in drawn
    assert "mathdefault" not in drawn


def test_the_default_sweep_spans_the_range_mostly_off_powers_of_two():
    for text, ends in zip(sweep.GPU_SIZES, [(1, 256), (64, 131072)], strict=True):
        sizes = sweep.parse_sizes(text, "")
        assert (sizes[0], sizes[-1]) == ends
        assert sum(size.bit_count() == 1 for size in sizes) <= 3


@pytest.mark.slow
def test_the_users_lengths_in_batches(device, tmp_path):
    (tmp_path / "l.csv").write_text("id;length\n1;700\n2;0\n3;0\n4;0\n5;333\n")
    flags = "--device", device, *HEADS, "--batch", 2, "--no-peers"
    report, _ = bench(tmp_path, "lengths", tmp_path / "l.csv", *flags)
    found = {each.case.name: each.case.lengths for each in report.cases}
    assert found == {"rows 1-2": [700, 0], "rows 5-5": [333]}


@pytest.mark.slow
def test_step(device, tmp_path):
    groups = "--only", "host", "--only", "plan", "--only", "workspace"
    report, _ = bench(tmp_path, "step", "--device", device, *groups)
    assert {each.name.split(":")[0] for each in report.measurements} == set(groups[1::2])
    for each in report.measurements:  # on the CPU, Attention splits no row
        empty = device == "cpu" and each.unit == "MB" and "Attention" in each.name
        assert each.value == 0 if empty else each.value > 0


def test_eager_decode_and_prefill_calls_are_timed(device, torch, tmp_path, monkeypatch):
    outs, call = [], sg.PrefillAttention.__call__

    def noting(*arguments, out, **keywords):
        outs.append(out)
        return call(*arguments, out=out, **keywords)

    monkeypatch.setattr(sg.PrefillAttention, "__call__", noting)
    report, _ = bench(tmp_path, "step", "--device", device, "--only", "eager")
    tokens = 64 if device == "cuda" else 16
    assert [each.name for each in report.measurements] == [
        "eager: a call on PyTorch tensors, out given",
        "eager: a call on PyTorch tensors, out allocated",
        f"eager: a prefill call of {tokens} tokens on PyTorch tensors, out given",
        "eager: an Attention call on PyTorch tensors, out given",
    ]
    assert all(each.value > 0 for each in report.measurements)
    assert isinstance(outs[0], torch.Tensor)
    assert outs[0].shape == (tokens, 32, 128)
    assert outs[0].isfinite().all() and outs[0].any()
    assert outs[0].data_ptr() != outs[1].data_ptr()


@pytest.mark.slow
def test_start_up(tmp_path):
    report, _ = bench(tmp_path, "step", "--device", "cpu", "--only", "start-up")
    assert [each.unit for each in report.measurements] == ["s", "s", "s"]


def test_a_wrong_result_exits_with_1(monkeypatch):
    monkeypatch.setattr(sg.Graph, "replay", lambda graph: None)
    ran = command("bench", *TINY)
    assert ran.status == 1
    assert "b1-20, ours wrong" in ran.out
    assert "[1/2" in ran.err  # progress


@pytest.mark.parametrize(
    ("error", "status"),
    [(sg.CudaError("the GPU is gone"), 2), (KeyboardInterrupt, 130)],
    ids=["error", "ctrl-c"],
)
@pytest.mark.slow
def test_a_run_that_is_cut_off_keeps_its_results(tmp_path, monkeypatch, error, status):
    measure = decode._measure_case

    def failing(case, *rest):
        if case.longest == 40:
            raise error
        return measure(case, *rest)

    monkeypatch.setattr(decode, "_measure_case", failing)
    ran = command("bench", *TINY, "--json", tmp_path / "b.json")
    assert ran.status == status
    assert "b1-20" in ran.out
    assert [each.case.name for each in load_report(tmp_path / "b.json").cases] == ["b1-20"]
    assert "cut off" in output("bench", "show", tmp_path / "b.json")


def changed(tmp_path, column, cell):
    content = json.loads(SAMPLE.read_text())
    content["cases"][0]["cells"][column] |= cell
    (tmp_path / "new.json").write_text(json.dumps(content))
    return tmp_path / "new.json"


@pytest.mark.parametrize(
    ("column", "cell", "flags", "status", "verdict"),
    [
        # It was 100 us, and each side has 0.5 us of noise.
        ("ours", {"us": 103.9}, (), 0, "0 worse, 0 better"),
        ("ours", {"us": 104.1}, (), 1, "1 worse"),
        ("ours", {"us": 104.1, "noise_us": 2}, (), 0, "0 worse"),
        ("ours", {"us": 104.1}, ("--tolerance", 5), 0, "0 worse"),
        ("ours", {"us": 90}, (), 0, "0 worse, 1 better"),
        ("ours", {"us": None, "failure": "wrong"}, (), 1, "1 worse"),
        ("fi-fa2", {"us": 500}, (), 0, "0 worse"),
    ],
)
def test_compare_exits_with_1_beyond_noise(tmp_path, column, cell, flags, status, verdict):
    ran = command("bench", "show", changed(tmp_path, column, cell), "--compare", SAMPLE, *flags)
    assert ran.status == status
    assert verdict in ran.out


@pytest.mark.slow
@pytest.mark.parametrize(("new_us", "status"), [(110, 1), (101, 0)])
def test_compare_after_a_run(tmp_path, monkeypatch, new_us, status):
    monkeypatch.setattr(timing, "summarise", lambda *_: timing.Timing(100, 1))
    bench(tmp_path, *TINY)
    monkeypatch.setattr(timing, "summarise", lambda *_: timing.Timing(new_us, 1))
    assert command("bench", *TINY, "--compare", tmp_path / "b.json").status == status


@pytest.mark.parametrize(("peer", "status"), [(False, 1), (True, 0)])
def test_a_peers_measurement_cannot_regress(tmp_path, peer, status):
    for name, value in ("old", 1), ("new", 2):
        figures = [Measurement("a", 1, "us"), Measurement("b", value, "us", peer=peer)]
        Report("step", {}, True, [], figures).save(tmp_path / name)
    assert (
        command("bench", "show", tmp_path / "new", "--compare", tmp_path / "old").status == status
    )


def test_compare_refuses_other_work(tmp_path):
    (tmp_path / "x.json").write_text(SAMPLE.read_text().replace("2048", "4096").replace("host", ""))
    assert "in common" in refusal("bench", "show", SAMPLE, "--compare", tmp_path / "x.json")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("decode", "--case", "nope"), "matches none of b1-512"),
        (("decode", "--peer", "nope"), "--peer must be one of"),
        (("decode", "--peer", "cudnn"), "only on a GPU"),
        (("decode", "--peer", "cudnn", "--no-peers"), "contradict"),
        (("decode", "--json", "no/such/folder.json"), "no folder"),
        (("decode", "--plot", "p.txt"), "--plot must end in"),
        (("decode", "--compare", SAMPLE), "is from Example GPU"),
        (("decode", "--compare", "absent.json"), "absent.json"),
        (("decode", "--tolerance", -1), "--tolerance"),
        (("sweep", "--batch", "0"), "--batch must be positive"),
        (("sweep", "--length", "4q"), "--length must be positive"),
        (("sweep", "--max-mb", 0), "raise --max-mb"),
        (("sweep", "--query-heads", 30), "query_heads"),
        (("serve", "--case", "nope"), "matches none of mix-chat"),
        (("serve", "--peer", "fi-xqa"), "one of vllm-fa3"),
        (("serve", "--peer-timeout", 0), "--peer-timeout"),
        (("step", "--only", "nope"), "--only must be one of"),
    ],
)
def test_bad_flags_are_refused_before_any_work(arguments, message):
    assert message in refusal("bench", *arguments, "--device", "cpu")
