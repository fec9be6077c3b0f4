"""The plan that a profile shows of `Attention`, and of all that runs on its kernels."""

import ctypes
import dataclasses
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.decode.cpu import Share
from stepgraph.kernels.mixed.padded import padded_limits
from stepgraph.kernels.mixed.plan import Member, PaddedState, ServingState, Split, mixed_limits
from stepgraph.kernels.prefill.cpu import Span, Totals
from stepgraph.runtime.cuda.device import ARCHITECTURES
from stepgraph.tools.profiling.data import Part, PlanShares, TiledKeys
from stepgraph.tools.profiling.plans import plans_of
from stepgraph.tools.profiling.summary import describe_plan

from support.attention.mixed import mixed_layer, prompt_tree
from support.attention.problems import Problem
from support.attention.variants import PLAIN
from support.followed import SHAPE

pytestmark = pytest.mark.usefixtures("known_limits")
LIMITS = {"max_batch": 4, "max_length": 128, "max_tokens": 128}
H100 = ARCHITECTURES["sm_90a"]


def own_keys(plan):
    """By row, whichever kernel reads them."""
    found = Counter()
    for each in (*(x for group in plan.groups for x in group), *plan.tiled):
        if isinstance(each, Part) or each.rows == 1:
            found[each.row] += each.end - each.begin
    return found


def recorded(attention, device, *tokens):
    q = sg.zeros((*tokens, 32, 128), "bfloat16", device)
    pages, values = (sg.zeros((32, 16, 8, 128), "bfloat16", device) for _ in range(2))
    with sg.record(device) as graph:
        for _ in range(2):
            attention(q, pages, values)
    return graph


def test_a_mixed_step(device, tmp_path):
    attention = sg.Attention(**SHAPE, **LIMITS, device=device)
    graph = recorded(attention, device, 32)
    assert "2 layers, and every row is empty" in str(sg.profile(graph, replays=1))
    attention.update([100, 0, 20, 50], np.arange(32).reshape(4, 8), [0, 1, 1, 21, 25])
    found = sg.profile(graph, replays=1)
    (plan,) = found.plans
    assert (plan.layers, own_keys(plan)) == (2, {0: 100, 2: 20, 3: 50})
    assert plan.tiled[-2:] == (TiledKeys(2, 1, 20, 0, 20, 1), TiledKeys(3, 1, 4, 0, 50, 1))
    assert any(plan.groups) == (device == "cuda")
    assert not any("lengths changed" in note for note in found.notes)
    found.save_json(tmp_path / "p.json")
    assert sg.Profile.load(tmp_path / "p.json").plans == found.plans


def test_a_q_of_four_axes_has_a_plan_of_its_own(device):
    attention = sg.Attention(**SHAPE, **LIMITS, device=device)
    attention.update([9, 30], np.arange(16).reshape(2, 8))
    (plan,) = sg.profile(recorded(attention, device, 2, 4), replays=1).plans
    assert plan.layers == 2
    assert plan.tiled == (TiledKeys(0, 1, 4, 0, 9, 1), TiledKeys(1, 1, 4, 0, 30, 1))


def test_a_step_that_advances_its_lengths_is_noted():
    attention = sg.Attention(**SHAPE, **LIMITS, device="cpu")
    lengths = iter(range(1, 128))
    graph = recorded(attention, "cpu", 1)
    found = sg.profile(graph, before=lambda: attention.update([next(lengths)], [range(8)]))
    assert "lengths changed" in found.notes[0]


@pytest.mark.gpu
def test_shared_prefixes_and_own_keys_make_up_every_row():
    rows, common, prefixes = prompt_tree("cuda", (1, 1, 2, 1))
    layer = mixed_layer(Problem(rows, PLAIN, common=common), "cuda")
    layer.update()
    (plan,) = sg.profile(layer.record(), replays=1).plans
    shared = [each for each in plan.tiled if each.rows > 1]
    assert sorted((x.begin, x.end, x.queries) for x in shared) == prefixes
    keys = sum(own_keys(plan).values()) + sum(x.rows * (x.end - x.begin) for x in shared)
    assert keys == sum(length for queries, length in rows if queries)


def h100_state(kind, limits):
    """In the host's memory, for a test to write as the plan kernel would."""
    return kind(limits, sg.zeros(limits.size, "uint8", "cpu"), True)


def section(state, name, struct):
    memory = state.sections[name]
    return (struct * (memory.size // ctypes.sizeof(struct))).from_address(memory.pointer)


def launch_of(state, kernel, queries):
    return SimpleNamespace(reads_plan=state, queries=queries, template=SimpleNamespace(name=kernel))


def stream(state, row, begin, end):
    first = section(state, "shares", Share)[0].first
    first.row, first.begin, first.end = row, begin, end


def test_a_gpus_plan_with_every_kind_of_work():
    geometry = make_geometry(**SHAPE, max_batch=8, max_length=8192, share_prefixes=True)
    state = h100_state(ServingState, mixed_limits(geometry, 512, H100))
    spans = Span(0, 1, 1100), Span(1, 2, 1200), Span(3, 8, 8000), Span(11, 300, 300), Span(311)
    section(state, "spans", Span)[:5] = spans
    section(state, "splits", Split)[:3] = (
        Split(0, 0, 0, 1024, 2, 3, 0),
        Split(2, 1, 1024, 1200, 1, 2, -1),
        Split(3, 2, 0, 8000, 9, 8, -1),
    )
    section(state, "members", Member)[:3] = Member(0, 0), Member(1, 1), Member(1, 2)
    section(state, "totals", Totals)[0].splits = 3
    stream(state, 0, 1024, 1100)
    (plan,) = plans_of([launch_of(state, "prefill", (512,)), None])
    assert plan.groups[:2] == ((Part(0, 1024, 1100),), ())
    assert plan.tiled == (
        TiledKeys(0, 2, 3, 0, 1024, 2),
        TiledKeys(1, 1, 2, 1024, 1200, 1),
        TiledKeys(2, 1, 8, 0, 8000, 9),
        TiledKeys(3, 1, 300, 0, 300, 1),
    )
    assert describe_plan(plan).split("; ")[-2:] == [
        "the prefill kernel has 310 queries on 8,476 keys in 3 rows, of which 1 are split",
        "1,024 keys in 1 shared prefixes are read once, in place of 2,048",
    ]


def test_a_gpus_decode_has_the_plan_of_the_kernel_that_serves_its_layout():
    geometry = make_geometry(**SHAPE, max_batch=2, max_length=64, query_tokens=16)
    state = h100_state(PaddedState, padded_limits(geometry, H100))
    section(state, "spans", Span)[0] = Span(0, 16, 40)
    stream(SimpleNamespace(sections={"shares": state.sections["second"]}), 0, 0, 40)
    launches = [launch_of(state, kernel, (2, 16)) for kernel in ("prefill", "split", "split")]
    tiled, streamed = plans_of(launches)
    assert tiled == PlanShares(1, 0, (), (TiledKeys(0, 1, 16, 0, 40, 1),))
    assert (streamed.layers, streamed.groups[0], streamed.tiled) == (2, (Part(0, 0, 40),), ())


def test_the_report_lists_the_most_work_of_a_large_step(tmp_path):
    attention = sg.Attention(**SHAPE, **LIMITS, device="cpu")
    found = sg.profile(recorded(attention, "cpu", 1), replays=1)
    tiled = (*(TiledKeys(row, 1, 2, 0, row + 2, 1) for row in range(999)),)
    plan = PlanShares(1, 0, (), (*tiled, TiledKeys(7, 40, 40, 0, 512, 3)))
    dataclasses.replace(found, plans=(plan,)).save_html(tmp_path / "r.html")
    text = (tmp_path / "r.html").read_text()
    assert "These are 16 of 1,000." in text
    assert text.index("7, shared by 40 rows") < text.index("0 to 1,000") < text.index("0 to 986")
    assert "0 to 985" not in text
