"""How a GPU's events and CUPTI's records become steps, with neither of them real."""

import sys
from types import SimpleNamespace

import pytest

from stepgraph.runtime.cuda.device import CPU
from stepgraph.runtime.launch import Cost
from stepgraph.tools.profiling.follow import clock
from stepgraph.tools.profiling.follow.contents import Ran, _timed
from stepgraph.tools.profiling.follow.journal import Kind, Pause, Piece
from stepgraph.tools.profiling.follow.snapshots import SNAPSHOT, marker_launch
from stepgraph.tools.profiling.follow.times import step_times
from stepgraph.tools.profiling.follow.work import Work

from support.cupti import EPOCH, Cupti


def second_step(enqueued, start, waits=()):
    """The first ran from 0 to 1000, and left the profiler at 10. A launch takes the host 10."""
    first = Piece(Kind.GRAPH, Work(), 0, -10, -10, 0, 10, 0, 1)
    second = Piece(Kind.GRAPH, Work(), 0, enqueued, enqueued, enqueued + 10, enqueued + 10, 2, 3)
    pauses = [Pause("wait", *each) for each in waits]
    earlier, times = step_times([[first], [second]], pauses, [0, 1000, start, start + 500], True)
    assert times.device == 500
    return earlier.device, times.idle, times.host, times.waited


@pytest.mark.parametrize(
    ("enqueued", "start", "waits", "expected"),
    [
        pytest.param(100, 1000, [], (1000, 0, 100, 0), id="ahead"),
        pytest.param(100, 1400, [], (1400, 0, 100, 0), id="behind another library's work"),
        pytest.param(3000, 3000, [], (1000, 2000, 3000, 0), id="late"),
        pytest.param(1320, 1320, [(20, 1020)], (1000, 320, 320, 1000), id="waits"),
        pytest.param(1900, 1900, [(20, 1600)], (1500, 400, 320, 1580), id="waits for that work"),
        pytest.param(3000, 3000, [(2900, 2910)], (1000, 2000, 2990, 10), id="waits for nothing"),
    ],
)
def test_a_gap_is_idle_only_if_nothing_can_have_run(enqueued, start, waits, expected):
    assert second_step(enqueued, start, waits) == expected


@pytest.fixture
def driver(monkeypatch):
    """Its events happen at `gpu`, on a clock of their own."""
    state, times = SimpleNamespace(host=5000.0, gpu=70.0, cupti=Cupti()), []

    def create(flags):
        times.append(None)
        return 0, len(times) - 1

    calls = SimpleNamespace(
        cuEventCreate=create,
        cuEventSynchronize=lambda event: (0,),
        cuEventElapsedTime=lambda first, last: (0, (times[last] - times[first]) / 1e3),
    )
    record = SimpleNamespace(record_event=lambda event, _: times.__setitem__(event, state.gpu))
    fakes = {"cu": calls, "bare": record, "as_argument": int, "now": lambda: state.host}
    fakes |= {"setup_stream": lambda device: 0, "_destroy": list.clear}
    for name, fake in fakes.items():
        monkeypatch.setattr(clock, name, fake)
    monkeypatch.setitem(sys.modules, "cupti", SimpleNamespace(cupti=state.cupti))
    return state


def test_events_are_put_on_the_hosts_clock_without_its_drift(driver):
    timer, marks = clock.GpuClock(CPU, 1, node_times=False), []
    for _ in range(40):  # more than it has made
        driver.gpu += 100_000
        marks.append(timer.mark(0))
    driver.host += 4_000_400
    timer.stop()
    assert [timer.times()[marks[i]] for i in (19, 39)] == pytest.approx(
        [2_005_200, 4_005_400], abs=1
    )
    assert (timer.activities(), timer.method, timer.unavailable) == (None, "events", None)


@pytest.mark.parametrize("lost", [False, True])
def test_records_are_divided_at_the_marks_of_steps(driver, lost):
    timer = clock.GpuClock(CPU, 2, node_times=True)
    for _ in range(2):
        timer.mark_step(0)
        timer.run(marker_launch(CPU), 0)
    ours, split = "_ZN9stepgraph17profiler_snapshotI6ConfigEEvi", "void a::split<Config>(a::B)"
    ran = [(0, "early"), (1, ours), (2, split), (3, ours), (4, None), (5, ours), (7, "gemm")]
    for start, name in reversed(ran + [(8, ours)] * (not lost)):
        span = {"start": EPOCH + 1000 * start, "end": EPOCH + 1000 * start + 500}
        kind = {"kind": 10, "name": name} if name else {"kind": 2}
        driver.cupti.records.append(SimpleNamespace(device_id=0, **kind, **span))
    timer.stop()
    assert not driver.cupti.subscribers
    if lost:
        assert (timer.activities(), timer.unavailable) == (None, "CUPTI lost some of its records")
    else:
        assert timer.activities() == [[(1, 1.5, "split"), (3, 3.5, "memset")], [(2, 2.5, "gemm")]]


def test_another_profiler_keeps_cupti(driver):
    driver.cupti.subscribe("theirs", None)
    timer = clock.GpuClock(CPU, 1, node_times=True)
    timer.stop()
    assert "in use" in timer.unavailable
    assert driver.cupti.subscribers == ["theirs"]


@pytest.mark.parametrize(("repeats", "times"), [(False, [20, 2, 20, 5]), (True, [20, 2, 5])])
def test_activities_find_their_nodes_and_are_not_charged_for_waiting(repeats, times):
    nodes = [Ran("a", "split", True, Cost(1, 1, True)), Ran("b", "merge", True, None)]
    spans = (0, 20, "split"), (1, 22, "merge"), (2, 42, "split"), (45, 50, "gemm")
    found = _timed(nodes, [clock.Activity(*each) for each in spans], repeats)
    assert [node.time_us for node in found] == times
    assert (found[0].name, found[0].busy_us) == ("a", 21 if repeats else 20)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_the_snapshot_kernel_compiles(architecture):
    binary = SNAPSHOT.compile(architecture)
    assert clock._kernel_name(binary.symbol) == SNAPSHOT.name
    assert not binary.spilled_bytes
