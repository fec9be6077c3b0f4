"""Copies of arrays, child processes, and threads that share nothing."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import stepgraph as sg

from support.arrays import assert_same_bits, assert_same_results, normal, put
from support.attention.paths import EVERY, Runner, problem_for

# Python warns of any fork once a library has started a thread.
forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda array: pickle.loads(pickle.dumps(array))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_duplicate_of_an_array_has_memory_of_its_own(device, duplicate):
    values = normal(0, (4, 6))
    original = put(values, device)[::2]
    other = duplicate(original)
    original.fill(0)
    assert (type(other), other.device) == (sg.Array, original.device)
    assert_same_bits(other.copy_from(other), values[::2])


def in_child(method, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *arguments).result(timeout=120)


@pytest.mark.slow
def test_arrays_go_to_a_spawned_process_and_come_back(device):
    q, k = (put(normal(heads, (1, 9, heads, 128)), device) for heads in (8, 2))
    expected = sg.dense_attention(q, k, k)
    assert_same_bits(in_child("spawn", sg.dense_attention, q, k, k), expected)


_inherited = {}


def _run_inherited():
    runner = _inherited["runner"]
    runner.resize([70, 3])
    return runner.solve()


@forks
@pytest.mark.parametrize("path", ["decode-loop", "prefill-replay"])
def test_a_forked_child_goes_on_with_the_cpu_and_leaves_its_parent_alone(monkeypatch, path):
    runner = Runner(path, problem_for(path, [70, 70], unused=None, new_tokens=True), "cpu")
    before = runner.solve()
    monkeypatch.setitem(_inherited, "runner", runner)
    theirs = in_child("fork", _run_inherited)
    assert_same_results(runner.verify(), before)
    assert_same_results(_run_inherited(), theirs)


@forks
@pytest.mark.gpu
def test_a_forked_child_is_told_why_it_has_no_gpu_and_its_parent_goes_on():
    runner = Runner("decode-replay", problem_for("decode", [5, 300]), "cuda").run()
    with pytest.raises(sg.CudaError, match="spawn"):
        in_child("fork", sg.zeros, 1)
    runner.poison()
    runner.solve()


@pytest.mark.slow
def test_threads_attend_at_once_by_every_path(device):
    runners = [
        Runner(path, problem_for(path, [5 + seed, 300], seed=seed), device)
        for seed, path in enumerate(EVERY)
    ]
    expected = [runner.run().results() for runner in runners]
    start = threading.Barrier(len(runners), timeout=60)

    def work(runner):
        start.wait()
        for _ in range(2):
            runner.poison()
            runner.run()

    with ThreadPoolExecutor(len(runners)) as threads:
        list(threads.map(work, runners))
    for runner, results in zip(runners, expected, strict=True):
        assert_same_results(runner.results(), results)
