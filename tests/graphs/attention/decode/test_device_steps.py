"""Steps that are all on the device, which `update` checks only when their form changes."""

import numpy as np
import pytest

from stepgraph.graphs.attention.update import Updater
from stepgraph.runtime.cuda.device import get_device

from support.arrays import put
from support.attention.paths import Runner, on_paths, rows_for
from support.attention.problems import Problem
from support.attention.variants import PLAIN
from support.bad_input import raises_naming

pytestmark = [pytest.mark.slow, on_paths("decode-object", "prefill-object", "prefill-mixed")]


@pytest.fixture(params=["stepgraph", "torch"])
def runner(request, path, device):
    """After a step and a call, so that it knows its caller's library."""
    if request.param == "torch":
        request.getfixturevalue("torch")
    runner = Runner(path, Problem(rows_for(path, [90] * 3), PLAIN, unused=None), device)
    runner.solve()
    runner.library = request.param
    send(runner, [5, 70, 33])
    return runner


def step_of(runner, lengths, dtype=np.int32):
    runner.resize(lengths)
    runner.problem.table = np.roll(runner.problem.table, 1, axis=0)
    runner.send_step()
    return {
        name: put(x.astype(dtype), runner.device, runner.library) for name, x in runner.step.items()
    }


def check(runner, step):
    runner.poison()
    runner.attention.update(**step)
    runner.launch()
    runner.verify()


def send(runner, lengths, dtype=np.int32):
    check(runner, step := step_of(runner, lengths, dtype))
    return step


def test_other_arrays_of_the_same_form_are_read_and_not_checked_again(runner, monkeypatch):
    if runner.library == "stepgraph" or runner.device == "cuda":  # else they are on the host
        monkeypatch.setattr(Updater, "update", lambda *_: pytest.fail("it took the general path"))
    kept = []  # so that no address comes twice
    with get_device(runner.device).current():  # as it is in a program that uses the GPU
        for lengths in [90, 0, 1], [17, 17, 80]:
            kept.append(send(runner, lengths))


def test_each_change_of_form_is_noticed(runner):
    send(runner, [90, 3, 40], np.int64)
    send(runner, [8, 88], np.int64)
    step = step_of(runner, [60, 2], np.int64)
    check(
        runner, step | {"lengths": put(np.array([60, 9, 2, 9]), runner.device, runner.library)[::2]}
    )
    step = send(runner, [4, 5, 6])
    del step["block_table"]
    check(runner, step)
    send(runner, [40, 50, 60])


def test_a_step_from_the_host_may_come_between(runner):
    for lengths in [90, 3, 40], [1, 2, 3]:
        runner.resize([7, 7])
        runner.solve()
        send(runner, lengths)


def test_a_bad_array_is_still_named(runner):
    step = step_of(runner, [9, 9, 9])
    for name, values in ("lengths", np.ones(3, np.float32)), ("block_table", np.ones(3, np.int32)):
        with raises_naming(name):
            runner.attention.update(**step | {name: put(values, runner.device, runner.library)})
    check(runner, step)
