"""`stepgraph bench jobs`: its jobs, its figures, and what it asks of vLLM."""

import json
import os
import sys
from unittest import mock

import pytest

from stepgraph.engine.layers.limits import Limits
from stepgraph.tools.bench.results import load_report
from stepgraph.tools.bench.suites import jobs

from support.commands import output, refusal

FAKE_VLLM = """
import json, os, pathlib, types

SamplingParams = dict

class LLM:
    def __init__(self, model, **options):
        config = json.loads(pathlib.Path(model, "config.json").read_text())
        seen = options | config | {"address": os.environ["VLLM_HOST_IP"]}
        pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))

    def generate(self, prompts, params, use_tqdm):
        replies = (types.SimpleNamespace(token_ids=[0] * x["max_tokens"]) for x in params)
        return [types.SimpleNamespace(outputs=[each]) for each in replies]
"""


@pytest.mark.slow
def test_a_run_is_saved_and_shown_again(device, tmp_path):
    file, flags = tmp_path / "jobs.json", ("--device", device, "--no-peers", "--model", "tiny")
    output(
        "bench",
        "jobs",
        "--job",
        "rollouts",
        "--job",
        "one",
        "--max-batch",
        8,
        *flags,
        "--json",
        file,
    )
    report = load_report(file)
    assert (report.kind, report.complete) == ("jobs", True)
    timed = {each.name: each.value for each in report.measurements if each.unit == "ms"}
    assert list(timed) == ["tiny rollouts: stepgraph", "tiny one: stepgraph"]
    assert min(timed.values()) > 0
    assert "0 worse" in output("bench", "show", file, "--compare", file)
    assert "--job must be one of one, eight" in refusal("bench", "jobs", "--job", "two")


@pytest.mark.slow
def test_the_cache_has_the_size_that_is_asked_for(monkeypatch):
    allocate = mock.Mock(wraps=jobs.allocate_kv_cache)
    monkeypatch.setattr(jobs, "allocate_kv_cache", allocate)
    command = "bench", "jobs", "--device", "cpu", "--job", "one", "--max-batch", 1
    output(*command, "--cache-tokens", 100)
    assert allocate.call_args.args[1] == 7
    assert "--cache-tokens must be at least 68, got 0" in refusal(*command, "--cache-tokens", 0)
    assert "--backend needs a GPU and vLLM" in refusal(*command, "--backend")


def test_a_backend_that_vllm_would_not_load_is_refused_before_any_job(monkeypatch):
    command = "bench", "jobs", "--device", "cpu", "--backend"
    monkeypatch.setenv("VLLM_PLUGINS", "other,stepgraph")
    assert "needs a GPU and vLLM" in refusal(*command)
    with mock.patch("importlib.metadata.distributions", return_value=[]):
        assert "needs vLLM to load our plugin" in refusal(*command)
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    assert "needs vLLM to load our plugin" in refusal(*command)


def test_rollouts_share_prompts_with_each_other_and_not_with_the_warm_up():
    job = jobs.make_job("rollouts", 1000, 1)
    warm, timed = ({tuple(each.prompt[:16]) for each in asks} for asks in job)
    assert (len(job.timed), len(timed), warm & timed) == (128, 16, set())


def test_replies_that_end_early_get_no_time():
    with pytest.raises(RuntimeError, match="ended early"):
        jobs.make_job("one", 1000, 64).seconds(lambda asks: [[0] for _ in asks])


def test_a_vllm_of_only_its_kernels_is_left_out(tmp_path, monkeypatch):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert not jobs.has_vllm()
    (tmp_path / "vllm/v1/engine").mkdir(parents=True)
    assert jobs.has_vllm()


@pytest.mark.slow
def test_vllm_gets_the_same_model_and_jobs_and_its_failure_is_told(tmp_path, monkeypatch):
    (executor := tmp_path / "vllm/v1/executor").mkdir(parents=True)
    for kind in "uniproc", "multiproc":
        (executor / f"{kind}_executor.py").touch()
    (tmp_path / "vllm/__init__.py").write_text(FAKE_VLLM)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    given = "tiny", {"one": jobs.make_job("one", 1000, 64)}, Limits(8, 68), 9, {"one": 1.0}
    theirs, share = jobs._compare(*given, backend=False)
    assert (theirs.name, share.unit) == ("tiny one: vLLM", "%")
    assert share.value > 100
    seen = json.loads((tmp_path / "vllm/seen.json").read_text())
    assert (seen["max_num_seqs"], seen["hidden_size"], seen["address"]) == (8, 256, "127.0.0.1")
    assert seen["kv_cache_memory_bytes"] == (9 + 1) * 16 * 2 * 2 * 64 * 2
    assert "attention_backend" not in seen
    *_, ours, share = jobs._compare(*given, backend=True)
    assert (ours.name, ours.peer, share.unit) == ("tiny one: vLLM on our backend", False, "%")
    assert json.loads((tmp_path / "vllm/seen.json").read_text())["attention_backend"] == "CUSTOM"
    (tmp_path / "vllm/__init__.py").write_text("raise ImportError('no kernels')")
    with pytest.raises(RuntimeError, match=r"(?s)vLLM failed: .*no kernels"):
        list(jobs._compare(*given, backend=False))
