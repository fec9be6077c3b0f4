"""The timeline's arithmetic, and a profile as a table, JSON, a trace and a report."""

import dataclasses
import itertools
import json
import pickle

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.tools.profiling.result import NodeTime, Part, PlanShares, Spread
from stepgraph.tools.profiling.summary import idle_us, totals
from stepgraph.tools.profiling.timeline import make_timeline, spread

from support.commands import output, refusal
from support.pages import MARKUP, Page

NAN = float("nan")


def timeline_of(*spans, after=None):
    starts, ends = np.array([spans], float).transpose(2, 0, 1)
    chain = [[node - 1] if node else [] for node in range(len(spans))]
    return make_timeline(starts, ends, after or chain)


def test_overlapping_readers_are_not_rated_over_the_same_time():
    split, merge, next_split = (0, 20), (1, 22), (2, 42)
    timeline = timeline_of(split, merge, next_split)
    assert timeline.reading([True, False, True]).tolist() == [[20, 2, 22]]


@pytest.mark.parametrize(
    ("spans", "after", "times", "gaps"),
    [
        pytest.param([(100, 110), (111, 161)], None, [10, 50], [NAN, 1], id="ordinary"),
        pytest.param(
            [(0, 10), (1, 60), (2, 61)], None, [10, 50, 1], [NAN, -9, -58], id="programmatic"
        ),
        pytest.param(
            [(0, 10), (1, 4), (5, 12)], None, [10, 0, 2], [NAN, -9, -5], id="ends-before-the-last"
        ),
        pytest.param(
            [(0, 10), (NAN, NAN), (12, 15)], None, [10, NAN, 3], [NAN, NAN, 2], id="switched-off"
        ),
        pytest.param(
            [(31, 33), (0, 10), (11, 30), (11, 15)],
            [[2, 3], [], [1], [1]],
            [2, 10, 19, 4],
            [1, NAN, 1, 1],
            id="branches-out-of-order",
        ),
    ],
)
def test_a_node_is_not_charged_for_waiting(spans, after, times, gaps):
    timeline = timeline_of(*spans, after=after)
    np.testing.assert_array_equal(timeline.times, [times])
    np.testing.assert_array_equal(timeline.gaps, [gaps])


def test_the_replay_shown_is_the_one_of_median_length():
    starts = np.array([[0.0], [100], [200]])
    timeline = make_timeline(starts, starts + np.array([[9], [2], [5]]), [[]])
    assert timeline.typical == 2
    assert timeline.lengths.tolist() == [9, 2, 5]
    assert spread(range(101)) == Spread(50, 99)


@pytest.fixture
def profile():
    foreign = "void at::native::add<float, 4>(float*)"
    nodes = (
        NodeTime("first", "kernel", "split", 0, 20, 20, 21, None, 40_000_000, 2000, 0.5),
        NodeTime("second", "kernel", "split", 18, 30, 10, 11, -2, 12_000_000, 1000, 0.25),
        NodeTime(MARKUP, "kernel", foreign, 33, 83, 50, 52, 3, None, None, None),
        NodeTime("bell\x1b[2J", "memset", None, 84, 85, 1, 1, 1, None, None, None),
    )
    groups = ((Part(0, 0, 64),), (Part(0, 64, 80), Part(1, 0, 16)), ())
    return sg.Profile(
        title=MARKUP,
        device="cuda:0",
        method="cupti",
        cold=True,
        replays=100,
        host_us=Spread(4, 9),
        device_us=Spread(88, 93),
        timeline_us=85,
        read_gb_per_s=4000,
        nodes=nodes,
        plans=(PlanShares(2, 8, groups),),
        notes=(MARKUP,),
        environment={"device": MARKUP, "versions": {MARKUP: "1"}, "commit": None},
    )


def test_totals(profile):
    assert totals(profile) == [
        ("at::native::add", 1, 50, None, None),
        ("split", 2, 30, 52_000_000, 1625),
        ("memset", 1, 1, None, None),
    ]
    assert idle_us(profile) == 4


def test_table(profile):
    text = str(profile)
    flowed = " ".join(text.split())
    assert "GPU time 88.0 us median, 93.0 us at the 99th percentile" in flowed
    assert "cold: L2 was flushed" in flowed
    assert "13.0 us for the 52.0 MB" in flowed
    assert "96 tokens in 2 rows, of which 1 are split (split-KV); 2 of 3 groups" in flowed
    assert "second split 10.0 11.0 -2.0 12.0 MB 1,000.0 25%" in flowed
    assert flowed.index("50.0 52.0") < flowed.index("first split") < flowed.index("second split")
    assert "[red]" in text
    assert "\x1b" not in text
    assert "warm" in str(dataclasses.replace(profile, cold=False))


def test_a_long_path_stays_on_one_line(profile):
    place = "/my-engine" * 12 + "/serve.py:37"
    assert place in str(dataclasses.replace(profile, notes=(f"The host waited at {place}.",)))


def test_a_pickle_finds_its_classes_where_they_were_released(profile):
    raw = pickle.dumps(profile, protocol=0).replace(b"profiling.data", b"profiling.result")
    assert b"stepgraph.tools.profiling.result\nProfile" in raw
    assert pickle.loads(raw) == profile


def test_json_keeps_its_names_and_loads_back(profile, tmp_path):
    profile.save_json(tmp_path / "p.json")
    content = json.loads((tmp_path / "p.json").read_text())
    assert " ".join(content) == (
        "format version title device method cold replays host_us device_us timeline_us "
        "read_gb_per_s nodes plans notes environment peak_gflop_per_s"
    )
    assert " ".join(content["nodes"][0]) == (
        "name kind kernel start_us end_us time_us p99_us gap_us bytes gb_per_s bandwidth_share "
        "flops compute_share"
    )
    assert content["plans"][0]["groups"][0] == [{"row": 0, "begin": 0, "end": 64}]
    (tmp_path / "p.json").write_text(json.dumps(content | {"added_later": 1}))
    assert sg.Profile.load(tmp_path / "p.json") == profile
    assert str(profile) in output("profile", "--load", tmp_path / "p.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"time_us": 20', '"time_us": "20"', "profile.nodes[0].time_us is missing or damaged"),
        ('"time_us": 20', '"time_us": NaN', "profile.nodes[0].time_us is missing or damaged"),
        ('"time_us": 20', '"time_us": -20', "damaged: it has a negative time"),
        ('"begin": 64', '"begin": 90', "damaged: it has a negative time, size"),
        ('"host_us"', '"renamed"', "profile.host_us is missing or damaged"),
    ],
)
def test_a_damaged_profile_is_named(profile, tmp_path, old, new, message):
    path = tmp_path / "p.json"
    profile.save_json(path)
    path.write_text(path.read_text().replace(old, new))
    assert message in refusal("profile", "--load", path)


def test_trace_puts_overlapping_nodes_on_tracks_of_their_own(profile, tmp_path):
    profile.save_trace(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    slices = [each for each in events if each["ph"] == "X"]
    assert {(x["name"], x["ts"], x["ts"] + x["dur"]) for x in slices} == {
        (node.name, node.start_us, node.end_us) for node in profile.nodes
    }
    for one, other in itertools.combinations(slices, 2):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"]
    named = {each["tid"] for each in events if each["name"] == "thread_name"}
    assert named == {each["tid"] for each in slices}


def test_report_stands_alone_and_names_stay_text(profile, tmp_path):
    profile.save_html(tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert not {"img", "script", "link"} & {tag for tag, _ in page.tags}
    assert not {"src", "href", "onerror"} & {name for _, given in page.tags for name in given}
    assert page.texts.count(MARKUP) == 5  # title, node, note, and two in the environment
    bars = [given for _, given in page.tags if given.get("class", "").startswith("bar ")]
    (bar,) = (each for each in bars if MARKUP in each["title"])
    assert len(bars) == 4
    assert bar["style"] == f"left:{33 / 85:.4%};width:{50 / 85:.4%}"
    assert sum("row" in given.get("title", "") for _, given in page.tags) == 3


@pytest.mark.parametrize(
    "name", ["", "\ud800", "$title ${x} {0} %s", "a\nb\u202e", "</style>" * 999]
)
def test_any_name_reaches_every_output(profile, tmp_path, name):
    node = dataclasses.replace(profile.nodes[0], name=name, kernel=name, kind=name)
    named = dataclasses.replace(profile, title=name, nodes=(node,), notes=(name,))
    named.save_json(tmp_path / "p.json")
    files = "--html", tmp_path / "r.html", "--trace", tmp_path / "t.json"
    text = output("profile", "--load", tmp_path / "p.json", *files)
    assert text.replace("\n", "").isprintable()
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"][-1]["name"] == name
    assert (tmp_path / "r.html").read_text(encoding="utf-8").count("</style>") == 1


def test_a_profile_of_nothing_has_every_output(profile, tmp_path):
    plans = (PlanShares(1, 8, ((), ())),)
    empty = dataclasses.replace(profile, nodes=(), plans=plans, timeline_us=0, read_gb_per_s=None)
    empty.save_html(tmp_path / "r.html")
    empty.save_trace(tmp_path / "t.json")
    assert "every row is empty" in str(empty)
    assert any("every row is empty" in text for text in Page(tmp_path / "r.html").texts)
    assert len(json.loads((tmp_path / "t.json").read_text())["traceEvents"]) == 1
