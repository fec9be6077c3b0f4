"""`stepgraph profile --steps` and `--compare`, and a followed loop's outputs."""

import dataclasses
import json
import os
from pathlib import Path

import pytest

import stepgraph as sg
from stepgraph.tools.bench.suites import profiler as suite
from stepgraph.tools.profiling.follow.result import Loss

from support.commands import command, output, places, refusal
from support.pages import MARKUP, Page

pytestmark = pytest.mark.usefixtures("known_limits")
STORED = Path(__file__).parents[2] / "stored"
SCRIPT = """
import os, sys
from support.followed import Decoder

decoder = Decoder("cpu", layers=int(sys.argv[1]))
graph = decoder.record()
for rows in 1, 2, 3, 4:
    decoder.update(*[5] * rows)
    graph.replay()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def profile():
    return sg.LoopProfile.load(STORED / "loop-profile-v1.json")


def live_rows(path="p.json"):
    return [step.live_rows for step in sg.LoopProfile.load(path).steps]


def test_a_script_is_followed_and_runs_to_its_end(monkeypatch):
    monkeypatch.delenv(variable := "VLLM_ENABLE_V1_MULTIPROCESSING", raising=False)
    Path("a.py").write_text(
        SCRIPT + f"print('ended', os.path.exists('p.json'), os.getenv('{variable}'))"
    )
    files = "--json", "p.json", "--html", "p.html", "--trace", "t.json"
    text = output("profile", "--steps", 2, "--skip", 1, *files, "a.py", "--", 1)
    assert live_rows() == [2, 3]
    assert text.startswith(str(sg.LoopProfile.load("p.json")))
    assert text.endswith("ended True 0\n")
    assert variable not in os.environ
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [x["args"]["live_rows"] for x in events if x["ph"] == "X"] == [2, 3]

    text = output("profile", "--steps", 9, "--compare", "p.json", "a.py", "--", 2)
    assert "only 4 of the 9 steps" in text
    assert "layer1/split new" in " ".join(text.split())


@pytest.mark.parametrize(("ending", "status"), [("1 / 0", 2), ("raise KeyboardInterrupt", 130)])
def test_the_steps_before_a_failure_are_kept(ending, status):
    Path("a.py").write_text(SCRIPT + ending)
    ran = command("profile", "--steps", 9, "--json", "p.json", "a.py", "--", 1)
    assert (ran.status, live_rows()) == (status, [1, 2, 3, 4])
    assert ("line 10: ZeroDivisionError" in ran.err) == (status == 2)


def test_a_file_that_cannot_be_written_does_not_stop_the_script():
    Path("a.py").write_text("import os; os.mkdir('p.json')" + SCRIPT + "print('ended')")
    ran = command("profile", "--steps", 1, "--json", "p.json", "a.py", "--", 1)
    assert (ran.status, ran.err) == (2, "stepgraph: p.json: Is a directory\n")
    assert ran.out.endswith("ended\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", 2], "--steps needs a script"),
        (["--steps", 2, "a.py"], "no step ran"),
        (["a.py"], "give --steps"),
        (["--steps", 10_001, "a.py"], "10000"),
        (["--steps", 2, "--warm", "a.py"], "--steps replays nothing"),
        (["--skip", 2, "a.py"], "need --steps"),
        (["--steps", 2, "--compare", "a.py", "a.py"], "a.py, line 1: not valid JSON"),
        (["--compare", "p.json", "--json", "p.json"], "would overwrite the file of --compare"),
    ],
)
def test_bad_flags(arguments, message):
    Path("a.py").write_text("x = 1")
    assert message in refusal("profile", *arguments)


def test_a_loop_profile_of_version_1_opens_and_is_saved_again(profile):
    text = " ".join(output("profile", "--load", STORED / "loop-profile-v1.json").split())
    assert "Live 50% of the recorded rows, and 25% of the tokens" in text
    assert "Floor 30.0 us a step for stepgraph's kernels: 20% of the device's time" in text
    assert "Largest loss Padding. That costs up to 40% of the time. Record less." in text
    assert "layer0/split split 40.0 30.0 MB 4.0 GFLOP compute 50%" in text
    profile.save_json("p.json")
    assert sg.LoopProfile.load("p.json") == profile


@pytest.mark.slow
def test_any_damaged_value_is_named_or_harmless():
    content, refused = json.loads((STORED / "loop-profile-v1.json").read_text()), set()
    for owner, key in list(places(content)):
        for wrong in [], -1, 0:
            right, owner[key] = owner[key], wrong
            Path("p.json").write_text(json.dumps(content))
            owner[key] = right
            try:
                found = sg.LoopProfile.load("p.json")
            except ValueError as error:
                assert "p.json" in str(error)
                refused.add(key)
                continue
            assert str(found)
            found.save_html("p.html")
    assert {"version", "steps", "slowest", "idle_us", "share"} <= refused


def test_compare_names_what_changed_even_since_version_1(profile):
    old = sg.Profile.load(STORED / "profile-v1.json")
    rows = [line.split()[:3] for line in profile.compare(old).splitlines()[-3:]]
    assert rows == [
        ["gemm", "new", "150.0"],
        ["layer0/split", "100%", "slower"],
        ["memset", "gone", "9.0"],
    ]
    assert "50% faster" in old.compare(profile)
    split, gemm = profile.nodes
    nodes = dataclasses.replace(split, bytes=1), dataclasses.replace(gemm, time_us=160)
    text = dataclasses.replace(profile, nodes=nodes).compare(profile)
    assert "fewer bytes" in text
    assert "gemm" not in text
    with pytest.raises(TypeError, match="must be a Profile or a LoopProfile"):
        profile.compare("old.json")


def test_the_report_plots_each_step_and_names_stay_text(profile):
    nodes = (dataclasses.replace(profile.nodes[0], name=MARKUP, kernel=MARKUP, bound=MARKUP),)
    texts = {"title": MARKUP, "notes": (MARKUP,), "losses": (Loss("", 1, 1, MARKUP, "\x1b"),) * 2}
    named = dataclasses.replace(profile, nodes=nodes, slowest_nodes=nodes, **texts)
    named.save_html("p.html", compare=dataclasses.replace(profile, title=MARKUP))
    page = Page(Path("p.html"))
    assert not {"img", "script", "link"} & {tag for tag, _ in page.tags}
    assert sum(MARKUP in text for text in page.texts) == 10
    assert "\x1b" not in str(named)
    titles = [given["title"] for _, given in page.tags if "title" in given]
    assert "step 1, working 200.0 us, idle before it 50.0 us, floor 40.0 us" in titles
    assert "step 0, live 2, padding 14" in titles


def test_a_long_loop_has_a_column_for_several_steps(profile):
    dataclasses.replace(profile, steps=profile.steps * 500).save_html("p.html")
    titles = [given.get("title", "") for _, given in Page(Path("p.html")).tags]
    assert "steps 998 to 999, working 150.0 us, idle before it 25.0 us, floor 30.0 us" in titles


@pytest.mark.slow
def test_the_benchmark_times_each_loop_in_each_way(monkeypatch):
    monkeypatch.setattr(suite, "_LAYERS", 1)
    output("bench", "follow", "--device", "cpu", "--json", "b.json")
    figures = json.loads(Path("b.json").read_text())["measurements"]
    assert [each["unit"] for each in figures] == ["us"] * 3 + ["%"] * 6
