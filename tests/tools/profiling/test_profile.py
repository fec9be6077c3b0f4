"""`stepgraph.profile` on real graphs. `stepgraph bench profile` shows its accuracy."""

import sys

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.runtime.arrays.libraries import NATIVE
from stepgraph.runtime.cuda.device import get_device
from stepgraph.runtime.cuda.driver import check, cu
from stepgraph.runtime.queue import Queue
from stepgraph.tools.measure.spin import spin_launch
from stepgraph.tools.measure.timing import enqueue
from stepgraph.tools.profiling import limits, stage

from support.user_kernels import add, floats, has_programmatic_edges, values

LIMIT = 100.0  # GB/s
TOKEN_BYTES, QUERY_BYTES, STATE_BYTES = 2 * 8 * 128 * 2, 32 * 128 * 2, 32 * 130 * 4


@pytest.fixture(autouse=True)
def known_limit(monkeypatch):
    monkeypatch.setattr(limits, "read_bandwidth", lambda device: LIMIT * 1e9)


ON_GPU = [pytest.param(each, marks=pytest.mark.gpu) for each in ("cupti", "events")]


@pytest.fixture(params=["cpu", *ON_GPU])
def method(request):
    return request.param


@pytest.fixture
def place(method, monkeypatch):
    if method == "cupti":
        pytest.importorskip("cupti")
    elif method == "events":
        monkeypatch.setitem(sys.modules, "cupti", None)
    return "cpu" if method == "cpu" else "cuda"


def spin(device, microseconds, programmatic=False):
    enqueue(spin_launch(get_device(device), microseconds, programmatic=programmatic))


class Step:
    def __init__(self, device, **options):
        shape = {"query_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16}
        self.attention = sg.DecodeAttention(
            **shape, max_batch=3, max_length=512, device=device, **options
        )
        self.q, self.out = (sg.zeros((3, 32, 128), "bfloat16", device) for _ in range(2))
        self.pages = sg.zeros((96, 16, 8, 128), "bfloat16", device)
        self.values = sg.zeros(self.pages.shape, "bfloat16", device)
        self.table = np.arange(96).reshape(3, 32)

    def attend(self):
        self.attention(self.q, self.pages, self.values, out=self.out)


@pytest.mark.parametrize("programmatic", [False, True])
def test_each_node_gets_its_own_time(method, place, programmatic):
    planted = [3000, 0, 1000, 2000]
    with sg.record(place) as graph:
        for microseconds in planted:
            spin(place, microseconds, programmatic)
    found = sg.profile(graph, replays=1)
    assert found.method == method, found.notes
    assert any("timed with events" in note for note in found.notes) == (method == "events")
    assert [node.name for node in found.nodes] == [node.name for node in graph.nodes]
    # Others on the device can only make a node longer.
    assert all(x.time_us >= 0.9 * least for x, least in zip(found.nodes, planted, strict=True))
    assert sum(node.time_us for node in found.nodes) <= found.timeline_us + 0.01
    assert found.timeline_us == found.nodes[-1].end_us
    assert found.device_us.median >= 0.9 * sum(planted)
    gap = found.nodes[1].gap_us
    if method == "events":
        assert gap is None
    else:
        assert (gap < 0) == (programmatic and has_programmatic_edges(place))


@pytest.mark.parametrize(("window", "visible"), [(None, [500, 0, 20]), (100, [100, 0, 20])])
def test_bytes_and_shares_follow_the_plan_on_the_device(method, place, window, visible):
    step = Step(place, window=window)
    with sg.record(place) as graph:
        step.attend()
        step.attend()
    step.attention.update([500, 0, 20], step.table)
    found = sg.profile(graph, replays=2)
    assert (found.method, found.cold) == (method, place == "cuda")
    (plan,) = found.plans
    parts = [part for group in plan.groups for part in group]
    assert plan.layers == 2
    assert (plan.blocks_per_group, len(plan.groups), 1) == graph.nodes[0].grid
    assert [sum(x.end - x.begin for x in parts if x.row == row) for row in range(3)] == visible
    cut = [count for row in (0, 2) if (count := sum(x.row == row for x in parts)) > 1]
    partials = sum(cut) * STATE_BYTES
    split = sum(visible) * TOKEN_BYTES + (4 - len(cut)) * QUERY_BYTES + partials
    assert [node.bytes for node in found.nodes] == [split, partials + len(cut) * QUERY_BYTES] * 2
    first = found.nodes[0]
    assert first.gb_per_s == pytest.approx(split / first.time_us / 1e3)
    assert first.bandwidth_share == pytest.approx(first.gb_per_s / LIMIT)


def test_bytes_of_the_small_kernels(device):
    step, x = Step(device), floats(0, device, 64)
    lengths, table = sg.asarray(np.int32([40, 0, 1]), device), sg.asarray(step.table, device)
    new, slots = sg.zeros((2, 8, 128), "bfloat16", device), sg.asarray([0, 1], device)
    lse = sg.zeros((3, 32), "float32", device)
    with sg.record(device) as graph:
        step.attention.update(lengths, table)
        x.fill(1)
        x[:8].copy_from(x[32:40])
        sg.append(step.pages[:48], step.pages[48:], new, new, slots)
        sg.merge_states([step.q, step.q], [lse, lse])
        add(x, x)
        step.attend()
    found = sg.profile(graph, replays=1, cold=False)
    assert not found.cold
    assert {node.name: node.bytes for node in found.nodes[:-2]} == {
        "plan": 3 * 4 + 96 * (8 + 4) + (3 + 1) * 4,
        "copy": 64 * 4,
        "copy#2": 2 * 8 * 4,
        "move_slots": 2 * 2 * TOKEN_BYTES,
        "merge_states": 3 * 3 * (QUERY_BYTES + 32 * 4),
        "axpy": None,
    }


def test_named_values_switches_and_branches_are_as_last_replayed(method, place):
    recorded, rebound, skipped, side, one = (floats(x, place) for x in (0, 0, 0, 0, 1))
    with sg.record(place) as graph:
        add(sg.named("target", recorded), one)
        side.fill(5, stream=graph.fork())
        with sg.scope("extra", optional=True):
            add(skipped, one)
        add(one, skipped)
    graph.replay({"target": rebound, "extra": False})
    found = sg.profile(graph, replays=2)
    assert found.method == method, found.notes
    assert {node.name for node in found.nodes} == {"axpy", "copy", "axpy#2"}
    assert values(recorded) == values(skipped) == {0}
    (total,) = values(rebound)
    assert f"replayed the graph {total - 1:.0f} times" in found.notes[-1]
    assert "1 nodes are switched off, and are left out." in found.notes
    graph.replay()
    assert values(rebound) == {total + 1}


def test_preserve_restores_small_arrays_before_each_replay_and_all_at_the_end(place, monkeypatch):
    monkeypatch.setattr(stage, "EVERY_REPLAY_BYTES", 32)
    small, large = floats(3, place), floats(4, place, 16)
    unlisted, one = floats(0, place), floats(1, place)
    with sg.record(place) as graph:
        for each in (small, large, unlisted):
            add(each[:8], one)
    seen = []
    sg.profile(
        graph,
        replays=2,
        preserve=[small, large[::2], large],
        before=lambda: seen.append((values(small), values(large[1:2]))),
    )
    assert seen == [({3}, {4 + count}) for count in range(len(seen))]
    assert (values(small), values(large), values(unlisted)) == ({3}, {4}, {len(seen)})


def test_lengths_that_move_between_replays_are_pointed_out():
    step, lengths = Step("cpu"), np.array([1, 2, 3])
    with sg.record("cpu") as graph:
        step.attend()

    def advance():
        lengths[:] += 1
        step.attention.update(lengths, step.table)

    assert "lengths changed" in sg.profile(graph, replays=1, before=advance).notes[0]
    held = sg.profile(graph, replays=1, before=advance, preserve=[lengths])
    assert not any("lengths changed" in note for note in held.notes)


def test_arrays_are_restored_after_an_interrupt(device):
    x, one, calls = floats(3, device, 1 << 19), floats(1, device), iter([1, 1, 0])
    with sg.record(device) as graph:
        add(x[:8], one)
    with pytest.raises(ZeroDivisionError):
        sg.profile(graph, preserve=[x], before=lambda: 1 / next(calls))
    assert values(x) == {3}


def test_before_counts_as_host_time(device):
    with sg.record(device) as graph:
        spin(device, 0)
    found = sg.profile(graph, replays=1, before=lambda: spin("cpu", 3000))
    assert found.host_us.median >= 3000


def test_a_full_device_is_profiled_without_its_read_limit(monkeypatch):
    def fail(device):
        raise MemoryError("could not allocate")

    monkeypatch.setattr(limits, "read_bandwidth", fail)
    with sg.record("cpu") as graph:
        floats(0, "cpu").fill(1)
    found = sg.profile(graph)
    assert found.read_gb_per_s is found.nodes[0].bandwidth_share is None
    assert "was not measured" in str(found)


def test_python_functions_are_nodes_on_the_cpu():
    calls = []
    with sg.record("cpu") as graph:
        sg.call(calls.append, 1)
    (node,) = sg.profile(graph).nodes
    assert (node.kind, node.kernel, node.bytes) == ("call", None, None)
    assert calls


@pytest.mark.parametrize("method", ON_GPU)
def test_other_libraries_nodes(method, place, torch):
    x, y = torch.ones(64, 64, device="cuda"), torch.ones(64, 64, device="cuda")
    torch.sin(x @ x, out=y)  # cuBLAS cannot start inside a capture
    with sg.record() as graph:
        with sg.scope("torch"):
            torch.sin(x @ x, out=y)
        with Queue(get_device("cuda"), None, NATIVE) as queue:
            check(cu.cuMemcpyDtoDAsync(x.data_ptr(), y.data_ptr(), x.nbytes, queue.stream))
            check(cu.cuMemsetD8Async(y.data_ptr(), 0, y.nbytes, queue.stream))
        spin("cuda", 2000)
    found = sg.profile(graph, replays=2, preserve=[x, y])
    assert found.method == method, found.notes
    assert [node.name for node in found.nodes] == [node.name for node in graph.nodes], found.notes
    assert [node.kind for node in found.nodes[-3:]] == ["memcpy", "memset", "kernel"]
    assert all(node.time_us > 0 and node.bytes is None for node in found.nodes)
    assert found.nodes[-1].time_us >= 1800
    assert x.eq(1).all()


@pytest.mark.gpu
def test_cupti_is_left_to_a_tool_that_has_it():
    cupti = pytest.importorskip("cupti.cupti")
    with sg.record() as graph:
        spin("cuda", 0)
    subscriber = cupti.subscribe(print, None)
    try:
        found = sg.profile(graph, replays=1)
    finally:
        cupti.unsubscribe(subscriber)
    assert found.method == "events"
    assert "CUPTI is in use" in found.notes[0]
    assert sg.profile(graph, replays=1).method == "cupti"


def test_refusals(device):
    x = floats(0, device)
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    with sg.record(device) as graph:
        x.fill(1)
        with pytest.raises(RuntimeError, match="still being recorded"):
            sg.profile(graph)
    for keywords, error, message in [
        ({"replays": 0}, ValueError, "replays must be at least 1"),
        ({"replays": 1.5}, TypeError, "replays must be an integer"),
        ({"before": 3}, TypeError, "before must be callable"),
        ({"preserve": x}, TypeError, "preserve must be a list of arrays"),
        ({"preserve": [x, 3]}, TypeError, r"preserve\[1\] must be an array"),
        ({"preserve": [frozen]}, ValueError, r"preserve\[0\] is read-only"),
    ]:
        with pytest.raises(error, match=message):
            sg.profile(graph, **keywords)
    with sg.record(device) as empty, pytest.raises(RuntimeError, match="into a recording"):
        sg.profile(graph)
    with pytest.raises(ValueError, match="nothing to profile"):
        sg.profile(empty)
    with pytest.raises(TypeError, match="graph must be a Graph"):
        sg.profile(x)
    assert values(x) == {0}
    graph.close()
    with pytest.raises(RuntimeError, match="cannot be profiled: it is closed"):
        sg.profile(graph)
