"""Closed pipes, full disks and bad paths: no traceback, and nothing measured is lost."""

import errno
import os
import subprocess
import sys

import pytest

from stepgraph.tools.bench.results import Report, load_report
from stepgraph.tools.measure.environment import child_environment

from support.commands import command, refusal

HEADS = "--query-heads", 2, "--kv-heads", 1, "--head-dim", 8
SWEEP = "bench", "sweep", "--device", "cpu", *HEADS, "--batch", 1, "--length", "20,40"


def run_into(stdout, *arguments):
    words = [sys.executable, "-m", "stepgraph", *map(str, arguments)]
    streams = {"stdout": stdout, "stderr": subprocess.PIPE}
    done = subprocess.run(words, text=True, env=child_environment(), timeout=120, **streams)
    return done.returncode, [line for line in done.stderr.splitlines() if line[0] != "["]


@pytest.mark.slow
def test_a_closed_pipe_is_quiet_and_the_files_are_written(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        files = "--json", tmp_path / "b.json", "--plot", tmp_path / "p.svg"
        status, errors = run_into(pipe, *SWEEP, *files)
    assert (status, [line for line in errors if "Matplotlib" not in line]) == (141, [])
    assert load_report(tmp_path / "b.json").complete
    assert "plain read" in (tmp_path / "p.svg").read_text()


@pytest.mark.slow
def test_standard_output_on_a_full_disk():
    with open("/dev/full", "w") as full:
        status, (error,) = run_into(full, "--version")
    assert status == 2
    assert "No space left on device" in error


def test_results_do_not_replace_the_lengths(tmp_path):
    (path := tmp_path / "lengths.json").write_text("[5]")
    assert "would overwrite" in refusal("bench", "lengths", path, "--json", path)


def test_results_that_cannot_be_saved_are_printed(tmp_path, monkeypatch):
    def full(report, path):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(Report, "save", full)
    ran = command(*SWEEP, "--json", tmp_path / "b.json")
    assert ran.status == 2
    assert "b1-20" in ran.out
    assert "b.json: No space left" in ran.err


@pytest.mark.parametrize("flag", ["--json", "--plot"])
@pytest.mark.slow
def test_a_path_that_cannot_be_written_is_refused_before_the_run(tmp_path, flag):
    (tmp_path / "loop.svg").symlink_to("loop.svg")
    (tmp_path / "folder.svg").mkdir()
    assert "links form a loop" in refusal(*SWEEP, flag, tmp_path / "loop.svg")
    assert "is a folder" in refusal(*SWEEP, flag, tmp_path / "folder.svg")
    assert "cannot write there" in refusal(*SWEEP, flag, "/proc/x.svg")  # not even as root
