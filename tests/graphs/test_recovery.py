"""After a failed allocation, an interrupt or an exception, the process goes on and all is whole."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.kernels.attention.block_table import table_of
from stepgraph.runtime.cuda.driver import check, cu
from stepgraph.runtime.cuda.memory import Buffer
from stepgraph.runtime.jit import disk_cache as cache
from stepgraph.runtime.launch import Launch

from support.arrays import assert_same_bits, put
from support.attention.decoder import Decoder
from support.attention.plans import decode_object, state_on_host
from support.attention.problems import Problem
from support.attention.variants import NARROW, PLAIN
from support.commands import python
from support.interrupts import interrupts
from support.torch_cuda import Delay
from support.user_kernels import floats, values


def assert_unlocked(graph):
    """From another thread, since this one could take its own lock again."""
    lock = graph._recording.lock
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lock.acquire, blocking=False).result()
        other.submit(lock.release).result()


def run_out_of_memory(monkeypatch, build):
    """Has each allocation of `build` in turn ask for more than any device has."""
    allocate = Buffer._allocate
    for failing in itertools.count():
        made = []

        def greedy(buffer, device, size, pinned, made=made, failing=failing):
            made.append(weakref.ref(buffer))
            allocate(buffer, device, *((2**60, False) if len(made) > failing else (size, pinned)))

        with monkeypatch.context() as patch:
            patch.setattr(Buffer, "_allocate", greedy)
            try:
                build()
            except MemoryError as error:
                assert "could not allocate" in str(error)
            else:
                assert 0 < failing == len(made)
                return
        if any(each() for each in made):
            gc.collect()
        assert not any(each() for each in made), "memory of the failed attempt is still held"


def test_out_of_memory_in_making_decode_attention(device, monkeypatch):
    earlier = Problem([40, 3], NARROW, new_tokens=True).on(device)
    graph, keywords = earlier.record(), earlier.problem.constructor(device)
    earlier.update()
    run_out_of_memory(monkeypatch, lambda: sg.DecodeAttention(**keywords))
    graph.replay()
    earlier.verify()
    earlier.problem.on(device).solve()


def test_out_of_memory_in_making_prefill_attention(device, monkeypatch):
    call = Problem([(5, 20)], PLAIN, new_tokens=True).on(device)
    run_out_of_memory(monkeypatch, call.plan)
    call.launch()
    call.verify()


def test_out_of_memory_in_recording_and_making_a_loop(device, monkeypatch):
    total = floats(0, device)

    def build():
        with sg.record(device) as graph:
            total.copy_from(sg.empty(8, device=device).fill(3))
        graph.loop().run(1).wait()

    run_out_of_memory(monkeypatch, build)
    assert values(total) == {3}


POOL_CALLS = {
    "add": lambda pool: pool.add("new", 9),
    "grow": lambda pool: pool.grow("alone"),
    "grow by pages": lambda pool: pool.grow("alone", 9),
    "grow into a shared page": lambda pool: pool.grow("child", 5),
    "fork": lambda pool: pool.fork("parent", "new"),
    "truncate": lambda pool: pool.truncate("parent", 1),
    "release_before": lambda pool: pool.release_before("parent", 13),
    "free": lambda pool: pool.free("parent"),
}


def busy_pool():
    pool = sg.PagePool(16, 4)
    pool.add("parent", 14)
    pool.add("alone", 6)
    pool.fork("parent", "child")
    pool.truncate("child", 7)
    pool.release_before("child", 4)
    return pool


def state_of(pool):
    names = [name for name in ("parent", "alone", "child", "new") if name in pool]
    return names, pool.free_pages, *(each.tolist() for each in pool.tables(names))


@pytest.mark.parametrize("name", POOL_CALLS)
def test_an_interrupted_call_of_the_pool_is_done_wholly_or_not_at_all(name):
    call, done = POOL_CALLS[name], busy_pool()
    call(done)
    for attempt in interrupts():
        pool = busy_pool()
        attempt(partial(call, pool))
        assert state_of(pool) in (state_of(busy_pool()), state_of(done))
        while names := state_of(pool)[0]:
            held = set(pool.tables(names)[1].ravel().tolist()) - {-1}
            pool.add("rest", 4 * pool.free_pages)
            assert sorted([*held, *pool.tables(["rest"])[1][0]]) == list(range(16))
            pool.free("rest")
            pool.free(names[0])
        assert pool.free_pages == 16


TABLE = np.arange(4 * 256, dtype=np.int32).reshape(4, 256)
NEXT_TABLES = {
    "by value": TABLE + (TABLE % 300 == 0),
    "listed": TABLE + (TABLE % 20 == 0),
    "whole": TABLE + 1,
    "narrower": TABLE[:, :-3],
    "int64": TABLE.astype(np.int64) + 2,
    "on the device": TABLE + 3,
}


def assert_holds(attention, table):
    state = state_on_host(attention)
    np.testing.assert_array_equal(table_of(state.plan)[:, : table.shape[1]], table)


@pytest.mark.slow
@pytest.mark.parametrize("name", NEXT_TABLES)
def test_after_an_interrupted_update_the_device_holds_the_next_table(device, name):
    attention, lengths = decode_object(device, 4, 16 * 256), np.zeros(4, np.int32)
    new = NEXT_TABLES[name]
    given = put(new, device) if name == "on the device" else new

    for following in TABLE, new:  # the step is given up, or tried again
        for attempt in interrupts(every=1 if device == "cuda" or name == "listed" else 3):
            for _ in range(2):  # after which only changes are sent
                attention.update(lengths, TABLE)
            attempt(partial(attention.update, lengths, given))
            attention.update(lengths, following)
            assert_holds(attention, following)
    attention.check()


def test_new_tables_step_after_step_and_then_few_changes(device):
    attention, table = decode_object(device, 4, 16 * 256), TABLE.copy()
    ring, sent = attention._updater._ring, []
    for changed in [np.s_[:]] * 4 + [np.s_[1, 7], np.s_[2, 9], np.s_[:, 1:], np.s_[3, 5]]:
        table[changed] += 1
        start = ring.start
        attention.update([1], table)
        sent.append(ring.start > start)
        assert_holds(attention, table)
    assert sent == [True] * 5 + [False, True, False]


def update_until_launched(monkeypatch, layer):
    run = Launch.run

    def run_then_interrupt(*given):
        run(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Launch, "run", run_then_interrupt)
        layer.update()


def test_a_table_whose_update_was_interrupted_must_be_given_again(device, monkeypatch):
    layer = Problem([40, 3], NARROW).on(device)
    layer.update()
    update_until_launched(monkeypatch, layer)
    with pytest.raises(ValueError, match="interrupted"):
        layer.attention.update(layer.problem.lengths)
    layer.solve()


@pytest.mark.gpu
def test_the_table_of_an_interrupted_update_is_kept_until_it_is_read(torch, monkeypatch):
    layer = Problem([64, 64], NARROW).on("cuda", library="torch")
    graph, problem = layer.record(), layer.problem
    other = problem.table[::-1].astype(np.int64)  # of another type, so that each is sent whole
    layer.attention.update(problem.lengths, other)
    graph.replay()
    delay = Delay(torch)
    update_until_launched(monkeypatch, layer)
    graph.replay()
    delay.assert_running()
    layer.attention.update(problem.lengths, other)
    layer.verify()


@pytest.mark.slow
def test_an_interrupted_step_can_be_done_again(device):
    layer = Problem([40, 3], NARROW, new_tokens=True).on(device)
    expected, _ = layer.solve()
    other = sg.zeros(layer.q.shape, layer.q.dtype, device)
    with sg.record(device) as graph:
        layer.launch(q=sg.named("q", other), scale=sg.named("scale", 1.0))

    def step():
        layer.attention.update(layer.problem.lengths, layer.problem.table)
        graph.replay({"q": layer.q, "scale": 128**-0.5})

    for attempt in interrupts(every=1 if device == "cuda" else 3):  # the CPU kernels are slow
        graph.replay({"q": other, "scale": 1.0})
        attempt(step)
        assert_unlocked(graph)
        step()
        assert_same_bits(layer.out, expected)
    layer.verify()


@pytest.mark.gpu
def test_an_interrupt_leaves_a_threads_context_as_it_was():
    """A new thread has none, which stands for another GPU's on a machine with only one."""
    layer = Problem([40, 3], NARROW).on("cuda:0")
    graph = layer.record()
    layer.solve()
    gc.collect()  # another library's finaliser might set a context in the thread

    def work():
        for attempt in interrupts():
            attempt(lambda: (layer.update(), graph.replay()))
            assert int(check(cu.cuCtxGetCurrent())) == 0

    with ThreadPoolExecutor(1) as fresh_thread:
        fresh_thread.submit(work).result()
    layer.verify()


@pytest.mark.slow
def test_an_interrupted_loop_can_be_run_again(device):
    looped, replayed = Decoder(device, [20]), Decoder(device, [20])
    first, loop = put(looped.x.numpy(), device), looped.loop([5])
    replayed.replay([5], 1)
    expected = replayed.x.numpy()

    def run():
        assert (loop.run(1).wait(), loop.reason) == (1, "steps")

    def rewind():
        looped.x.copy_from(first)
        looped.lengths.copy_from([5])

    for attempt in interrupts():
        rewind()
        attempt(run)
        assert_unlocked(looped.graph)
        sg.synchronize(device)
        assert loop.done
        rewind()
        run()
        assert_same_bits(looped.x, expected)
    looped.assert_same(replayed)


SIGINT_IN_A_LOOP = """
import os, signal, threading, time
import stepgraph as sg

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
x = sg.zeros(8, device=os.environ["DEVICE"])
with sg.record(x.device) as graph:
    x.fill(sg.named("value", 1))
loop = graph.loop()

def press():
    while loop.steps < 3:
        time.sleep(0.01)
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(10)
    print("the signal did not end the run", flush=True)
    loop.cancel()

threading.Thread(target=press, daemon=True).start()
try:
    loop.run(2**31 - 1).wait()
except KeyboardInterrupt:
    print("interrupted", loop.wait() >= 3, loop.reason)
print(loop.run(2, {"value": 5}).wait(), loop.reason, x.numpy()[0])
"""


@pytest.mark.slow
def test_ctrl_c_ends_a_long_loop(device):
    printed = python(SIGINT_IN_A_LOOP, DEVICE=device).out
    assert printed == "interrupted True cancelled\n2 steps 5.0\n"


SIGINT_WHILE_ANOTHER_THREAD_LOOPS = """
import os, signal, threading, time
import stepgraph as sg

signal.signal(signal.SIGINT, signal.default_int_handler)
with sg.record("cpu") as graph:
    sg.call(time.sleep, 0.001)
loop = graph.loop()
threading.Thread(target=loop.run, args=[10_000]).start()
while not loop.steps:
    time.sleep(0.001)
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    loop.wait()
except KeyboardInterrupt:
    print(loop.wait() < 10_000, loop.reason)
"""


@pytest.mark.slow
def test_ctrl_c_in_wait_cancels_another_threads_run_on_the_cpu():
    assert python(SIGINT_WHILE_ANOTHER_THREAD_LOOPS).out == "True cancelled\n"


@pytest.mark.slow
def test_an_exception_anywhere_in_a_recorded_step_changes_nothing(device):
    layer = Problem([40, 3], NARROW, new_tokens=True).on(device)
    step = [put(each, device) for each in (layer.problem.lengths, layer.problem.table)]
    earlier = layer.record()

    def record(attempt):
        with sg.record(device) as graph, sg.scope("layer"):
            attempt(lambda: (layer.attention.update(*step), layer.launch()))
            raise ZeroDivisionError(graph)

    for attempt in interrupts(every=11):
        with pytest.raises(ZeroDivisionError) as caught:
            record(attempt)
        assert_unlocked(failed := caught.value.args[0])
        with pytest.raises(RuntimeError, match="recording it failed"):
            failed.replay()
    layer.assert_cache_as_on_host()
    layer.update()
    earlier.replay()
    layer.verify()
    layer.poison()
    layer.record().replay()
    layer.verify()


def test_an_interrupted_write_leaves_the_compile_cache_whole(monkeypatch, tmp_path):
    monkeypatch.setenv("STEPGRAPH_CACHE", str(tmp_path))
    key = "split-sm_90a-" + "0" * 32
    for attempt in interrupts():
        cache.write(key, b"old")
        attempt(partial(cache.write, key, b"new"))
        assert cache.read(key) in (b"old", b"new")
        assert cache.clear() == 1
        assert not list(tmp_path.iterdir())
