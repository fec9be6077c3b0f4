"""`stepgraph bench soak` at a small size, and the faults that it must notice."""

import itertools
import mmap

import pytest

import stepgraph as sg
from stepgraph.runtime.cuda.device import get_device
from stepgraph.tools.bench.results import WrongResult, load_report
from stepgraph.tools.bench.suites.servers import MixedServer, Server

from support.attention.mixed import prefixes_of
from support.commands import command, output, refusal


@pytest.mark.slow
def test_rows_join_fork_and_leave_and_memory_is_reported(device, tmp_path):
    file, replays = tmp_path / "soak.json", 60 if device == "cpu" else 4000
    printed = output("bench", "soak", "--device", device, "--replays", replays, "--json", file)
    assert all(word in printed for word in ("joined", "forked", "left", "pages copied"))
    report = load_report(file)
    assert (report.kind, report.complete) == ("soak", True)
    found = {each.name: each.value for each in report.measurements}
    assert 0 < found["soak: worst error of a sample"] < 1
    assert 0 < found["mixed soak: worst error of a sample"] < 1
    assert f"soak: host memory growth over {replays:,} replays" in found
    assert (f"soak: GPU memory growth over {replays:,} replays" in found) == (device == "cuda")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(sg, "copy_slots"), (sg, "append"), (sg.Graph, "replay"), (sg.DecodeAttention, "update")],
    ids=["copy_slots", "append", "replay", "update"],
)
@pytest.mark.slow
def test_one_lost_call_is_noticed(device, monkeypatch, owner, name):
    real, calls = getattr(owner, name), itertools.count()
    monkeypatch.setattr(owner, name, lambda *given: None if next(calls) == 5 else real(*given))
    ran = command("bench", "soak", "--device", device, "--replays", 60)
    assert ran.status == 1
    assert "Wrong result at replay" in ran.out


@pytest.mark.slow
def test_mixed_steps_find_prompts_that_the_pool_has_not_evicted(device):
    server = MixedServer(get_device(device))
    shared = 0
    for _ in range(20):
        server.run(200 if device == "cuda" else 10, 23)
        shared += device == "cuda" and bool(prefixes_of(server._attention))
    assert bool(shared) == (device == "cuda")
    assert min(server.counts[f"prompts {each}"] for each in ("new", "found", "evicted")) > 0


@pytest.mark.slow
def test_a_prefix_cache_that_gives_another_prompts_pages_is_noticed(monkeypatch):
    match, first = sg.PagePool.match, []

    def confused(pool, row, tokens):
        first.append(tokens)
        return match(pool, row, first[0])

    monkeypatch.setattr(sg.PagePool, "match", confused)
    with pytest.raises(WrongResult, match="against float64"):
        MixedServer(get_device("cpu")).run(100, 5)


@pytest.mark.slow
def test_a_leak_is_reported(monkeypatch, tmp_path):
    run, leaked, file = Server.run, [], tmp_path / "soak.json"

    def leaking(*given):
        leaked.append(mmap.mmap(-1, 4_000_000))  # the heap may hold this much free already
        leaked[-1].write(bytes(4_000_000))
        run(*given)

    monkeypatch.setattr(Server, "run", leaking)
    output("bench", "soak", "--device", "cpu", "--replays", 2, "--json", file)
    growth = load_report(file).measurements[1]
    assert growth.value > growth.bar


def test_bad_options():
    assert "--replays" in refusal("bench", "soak", "--replays", 0)
