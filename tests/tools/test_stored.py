"""Files of every format version must keep opening. Never rewrite those in stored/: add to them."""

import json
import re
from pathlib import Path

import pytest

import stepgraph as sg
from stepgraph.tools.bench.report.summary import summarise_report
from stepgraph.tools.bench.report.tables import render
from stepgraph.tools.bench.results import Cell, load_report
from stepgraph.tools.profiling.result import Part

from support.commands import output, places, refusal

BENCH = Path(__file__).parents[1] / "stored" / "bench-v1.json"
PROFILE = BENCH.with_name("profile-v1.json")
OPENERS = {BENCH: ("bench", "show"), PROFILE: ("profile", "--load")}
RESULTS = sorted(Path(__file__).parents[2].glob("docs/results/*.json"))
GOAL = re.compile(r"\b(bars?|aims?|targets?|met|missed)\b|1\.03 x", re.IGNORECASE)
each_sample = pytest.mark.parametrize("sample", OPENERS, ids=lambda path: path.stem)


@pytest.mark.slow
def test_a_benchmark_of_version_1_opens(tmp_path):
    plain, option = load_report(BENCH).cases
    assert (plain.case.runs, plain.cells["ours"]) == (((32, 2048),), Cell(100, 0.5, 0.002))
    assert (option.case.page_size, option.case.base) == (1, "b32-2k")
    text = " ".join(output("bench", "show", BENCH, "--plot", tmp_path / "p.svg").split())
    assert "Example GPU, driver 580.0, commit 0123456789ab" in text
    assert "best paged peer / ours: 1.200 (geometric mean, 1 of 1 cases)" in text
    assert "1.250" in text
    assert "b32-2k, fi-xqa failed: no kernel" in text
    assert text.endswith("host time 10.00 1.00 us")
    assert "best paged peer" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.stem)
def test_a_published_result_is_saved_again_with_every_key_and_value(path, tmp_path):
    report = load_report(path)
    if report.cases:
        report.summary = summarise_report(report)
    report.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(path.read_text())


@pytest.mark.parametrize("path", [BENCH, *RESULTS], ids=lambda path: path.stem)
@pytest.mark.slow
def test_no_goal_of_ours_is_printed(path):
    assert not GOAL.search(output("bench", "show", path, "--compare", path))


def test_a_profile_of_version_1_opens(tmp_path):
    found = sg.Profile.load(PROFILE)
    assert [(x.name, x.time_us) for x in found.nodes] == [("layer0/split", 20), ("memset", 9)]
    assert found.plans[0].groups[1] == (Part(0, 64, 80), Part(1, 0, 16))
    output("profile", "--load", PROFILE, "--html", tmp_path / "p.html")
    assert "cuda:0: Example GPU, driver 580.0" in (tmp_path / "p.html").read_text()


@each_sample
def test_fields_from_a_later_release_are_left_out(sample, tmp_path):
    text = sample.read_text().replace('"name":', '"added": [1], "name":')
    (tmp_path / "x.json").write_text(text.replace('"us":', '"added": 2, "us":'))
    assert output(*OPENERS[sample], tmp_path / "x.json") == output(*OPENERS[sample], sample)


@each_sample
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda raw: raw.replace(b'"version": 1', b'"version": 2'),
            "version 2, but this stepgraph reads version 1: upgrade stepgraph",
        ),
        (lambda raw: raw.replace(b'"version": 1,', b""), "version is missing or damaged"),
        (lambda raw: raw.replace(b'"environment"', b'"x"'), "environment is missing or damaged"),
        (lambda raw: raw.replace(b'"stepgraph-', b'"other-'), "is not a stepgraph"),
        (lambda raw: raw[:30], "line 2: not valid JSON"),
        (lambda raw: b"", "line 1: not valid JSON"),
        (lambda raw: b"\x89PNG\xff", "not utf-8 text"),
        (lambda raw: b"[" * 100_000, "nested too deeply"),
    ],
)
@pytest.mark.slow
def test_a_damaged_or_newer_file_is_named(sample, tmp_path, damage, message):
    (path := tmp_path / "x.json").write_bytes(damage(sample.read_bytes()))
    assert message in (error := refusal(*OPENERS[sample], path))
    assert str(path) in error


def test_one_format_is_not_taken_for_the_other():
    assert "not a stepgraph bench file" in refusal("bench", "show", PROFILE)
    assert "not a stepgraph profile file" in refusal("profile", "--load", BENCH)


@each_sample
@pytest.mark.slow
def test_any_value_of_the_wrong_kind_is_named_or_harmless(sample, tmp_path):
    load, show = (load_report, render) if sample == BENCH else (sg.Profile.load, str)
    content, path, refused = json.loads(sample.read_text()), tmp_path / "x.json", set()
    for owner, key in list(places(content)):
        right, owner[key] = owner[key], []
        path.write_text(json.dumps(content))
        try:
            show(load(path))
        except ValueError as error:
            assert str(path) in str(error)
            refused.add(key)
        owner[key] = right
    assert {"version", "name", "bytes"} <= refused
