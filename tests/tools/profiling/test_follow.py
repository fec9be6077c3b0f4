"""What `stepgraph.follow` sees of graphs, eager calls, loops and models, and what it leaves."""

import gc
import threading
import weakref

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.graphs.capture.recording import Recording
from stepgraph.runtime.launch import Launch
from stepgraph.tools.profiling.follow import snapshots

from support.checkpoints import save_random
from support.followed import KERNEL_US, PAIR_FLOPS, SHAPE, TOKEN_BYTES, Decoder, spin

pytestmark = pytest.mark.usefixtures("known_limits")
on_cpu = pytest.mark.parametrize("device", ["cpu"])


def sizes(found):
    return [(x.live_rows, x.recorded_rows, x.live_tokens, x.recorded_tokens) for x in found.steps]


def replay_all(decoder, graph, batches):
    for lengths in batches:
        decoder.update(*lengths)
        graph.replay()


def test_each_step_has_the_rows_and_costs_of_its_own_plan(device):
    decoder, batches = Decoder(device), [(5, 9), (6, 10, 3), (0, 11), (16, 16, 16, 16)]
    graph = decoder.record()
    with sg.follow(4) as follower:
        replay_all(decoder, graph, batches)
    found = follower.result
    assert sizes(found) == [(2, 4, 2, 4), (3, 4, 3, 4), (1, 4, 1, 4), (4, 4, 4, 4)]
    for step, lengths in zip(found.steps, batches, strict=True):
        assert step.flops == 2 * sum(lengths) * PAIR_FLOPS
        assert step.bytes == 2 * (sum(lengths) * TOKEN_BYTES + step.live_rows * 2 * 32 * 128 * 2)
        assert step.floor_us == pytest.approx(step.bytes / 1e6, abs=1e-3)
    names = {"plan", "layer0/split", "layer0/merge", "layer1/split", "layer1/merge"}
    assert {node.name for node in found.slowest_nodes} >= names


@pytest.mark.gpu
@pytest.mark.parametrize("node_times", [True, False])
def test_a_gpus_steps_take_at_least_their_spins(node_times):
    pytest.importorskip("cupti")
    decoder = Decoder("cuda", spin_us=500)
    graph = decoder.record()
    with sg.follow(5, node_times=node_times) as follower:
        replay_all(decoder, graph, [(9, 9)] * 6)
    found = follower.result
    assert found.method == ("cupti" if node_times else "events"), found.notes
    assert len(found.steps) == 5
    assert all(step.device_us >= 990 for step in found.steps[1:])
    times = {node.name: node.time_us for node in found.slowest_nodes}
    assert len(times) >= 7
    if node_times:
        assert min(times["layer0/spin"], times["layer1/spin"]) >= 490
        assert None not in times.values()


@on_cpu
def test_times_go_to_the_step_and_the_node_that_took_them(device, clock):
    decoder, extra = Decoder(device, layers=1), iter([0, 0, 700, 0])
    with sg.record(device) as graph:
        decoder.forward()
        sg.call(lambda: clock.spend(next(extra)))
    with sg.follow(4) as follower:
        for host_us in 9000, 20, 30, 40:
            clock.spend(host_us)
            replay_all(decoder, graph, [(9,)])
    found = follower.result
    assert [step.device_us for step in found.steps] == [300, 300, 1000, 300]
    assert [(x.idle_us, x.host_us) for x in found.steps] == [(0, 0), (20, 20), (30, 30), (40, 40)]
    assert found.slowest == 2
    assert [node.time_us for node in found.slowest_nodes] == [*[KERNEL_US] * 3, 700]
    assert (found.nodes[-1].name, found.nodes[-1].time_us) == ("call", 0)


def test_following_changes_no_result_and_leaves_no_hook(device):
    def run():
        decoder, random = Decoder(device, rows=2, length=32), np.random.default_rng(0)
        for array in decoder.q, decoder.pages:
            array.copy_from(random.normal(size=array.shape).astype(array.dtype))
        graph = decoder.record()
        for length in range(14, 19):
            replay_all(decoder, graph, [(length, 3)])
            yield decoder.out.numpy().tobytes()

    methods = Recording.launch, Launch.run, sg.Array.numpy, sg.Loop._start
    with sg.follow(2, skip=1) as follower:
        followed = list(run())
        assert (Recording.launch, Launch.run, sg.Array.numpy, sg.Loop._start) == methods
    assert followed == list(run())
    assert [step.flops for step in follower.result.steps] == [2 * n * PAIR_FLOPS for n in (18, 19)]


def test_a_mixed_step_is_rated_by_the_limit_that_binds_each_node(device):
    limits = {"max_batch": 4, "max_length": 128, "max_tokens": 128}
    attention = sg.Attention(**SHAPE, **limits, device=device)
    q, out = (sg.zeros((128, 32, 128), "bfloat16", device) for _ in range(2))
    pages, table = sg.zeros((16, 16, 8, 128), "bfloat16", device), np.arange(16).reshape(2, 8)
    with sg.record(device) as graph:
        attention(q, pages, pages, out=out)
    with sg.follow(2) as follower:
        for lengths, starts in ([120, 7], [0, 120, 121]), ([121, 8], [0, 1, 2]):
            attention.update(lengths, table, starts)
            graph.replay()
    mixed, decode = follower.result.steps
    assert sizes(follower.result) == [(2, 4, 121, 128), (2, 4, 2, 128)]
    assert (mixed.flops, decode.flops) == ((120 * 121 // 2 + 7) * PAIR_FLOPS, 129 * PAIR_FLOPS)
    assert mixed.floor_us > 2 * mixed.bytes / 1e6
    assert mixed.floor_us >= round(120 * 121 // 2 * PAIR_FLOPS / 2e7, 3)
    assert decode.floor_us == pytest.approx(decode.bytes / 1e6, abs=1e-3)

    attention.update([120], table, [0, 120])
    single = sg.profile(graph, replays=1)
    (node,) = (each for each in single.nodes if each.kernel == "prefill")
    assert node.compute_share / node.bandwidth_share == pytest.approx(node.flops / node.bytes / 20)
    assert "% of compute" in str(single)


def test_eager_prefill_of_an_even_q(device):
    limits = {"max_batch": 4, "max_length": 32, "max_tokens": 32}
    attention = sg.PrefillAttention(**SHAPE, **limits, device=device)
    q, pages = (sg.zeros(x, "bfloat16", device) for x in ((3, 4, 32, 128), (3, 16, 8, 128)))
    with sg.follow() as follower:
        for lengths in [4, 4, 4], [0, 8, 0]:
            attention.update(lengths, [[0], [1], [2]])
            attention(q, pages, pages)
            attention(q, pages, pages)
    assert sizes(follower.result) == [(3, 3, 12, 12), (1, 3, 4, 12)]
    assert [step.flops for step in follower.result.steps] == [2 * n * PAIR_FLOPS for n in (30, 26)]
    assert "only 2 of the 100 steps" in follower.result.notes[0]


@pytest.mark.slow
def test_decode_with_many_queries_for_a_kv_head(device):
    attention = sg.DecodeAttention(
        **SHAPE, max_batch=4, max_length=32, query_tokens=16, device=device
    )
    q, pages = (sg.zeros(x, "bfloat16", device) for x in ((3, 16, 32, 128), (3, 16, 8, 128)))
    with sg.follow() as follower:
        for counts in [16, 2, 1], [0, 9, 0]:
            attention.update([16] * 3, [[0], [1], [2]], counts)
            attention(q, pages, pages)
    assert sizes(follower.result) == [(3, 3, 19, 48), (1, 3, 9, 48)]


@pytest.mark.slow
def test_eager_calls_from_the_launch_cache_keep_few_tensors(device, torch):
    decoder, queries = Decoder(device), []
    pages = torch.zeros(decoder.pages.shape, dtype=torch.bfloat16, device=device)
    with sg.follow() as follower:
        for length in 3, 4, 5:
            decoder.update(length)
            for _ in range(2):
                q = torch.zeros(4, 32, 128, dtype=torch.bfloat16, device=device)
                decoder.attention(q, pages, pages)
                queries.append(weakref.ref(q))
        del q
        gc.collect()
        assert sum(each() is not None for each in queries) <= 1
    assert [step.flops for step in follower.result.steps] == [2 * n * PAIR_FLOPS for n in (3, 4, 5)]


def test_a_second_graph_finishes_a_step_and_a_recorded_update_begins_one(device):
    decoder, lengths = Decoder(device, layers=1), sg.zeros(2, "int32", device)
    decoder.update(1)
    with sg.record(device) as forward:
        decoder.attention.update(lengths)
        decoder.forward()
    with sg.record(device) as sampler, sg.scope("sample", optional=True):
        spin(device, 1)
    with sg.follow() as follower:
        for given in [5, 0], [6, 2]:
            lengths.copy_from(given)
            forward.replay()
            sampler.replay({"sample": True})
    assert sizes(follower.result) == [(1, 4, 1, 4), (2, 4, 2, 4)]
    assert "sample/spin" in {node.name for node in follower.result.slowest_nodes}
    with sg.follow() as follower:
        sampler.replay({"sample": False})
        sampler.replay()
    assert (len(follower.result.steps), follower.result.nodes) == (2, ())


@pytest.mark.conditional
def test_a_loop_counts_the_steps_that_it_did(device):
    decoder = Decoder(device, rows=2, length=32, layers=1)
    lengths = sg.asarray([27, 0], device)
    decoder.update(27)
    loop = decoder.record().loop(lengths)
    with sg.follow(20) as follower:
        loop.run(2)
        loop.run(9)  # its pages end after four
    found = follower.result
    assert [step.run for step in found.steps] == [2, 2, 4, 4, 4, 4]
    assert [step.flops // PAIR_FLOPS for step in found.steps] == [28, 28, 32, 32, 32, 32]
    assert set(sizes(found)) == {(1, 2, 1, 2)}
    table = str(found).partition("The longest 6 of 6 steps")[2].partition("\n\n")[0]
    assert [line.split()[0] for line in table.splitlines()[2:]] == ["0-1", "2-5"]


@pytest.mark.slow
@pytest.mark.conditional
def test_a_model_is_followed_and_says_the_same(device, tmp_path):
    pytest.importorskip("transformers")
    with sg.Model.load(save_random("llama", tmp_path), device=device, max_batch=2) as model:

        def generate():
            requests = model.generate([[3, 4, 5, 6], [7, 8]], max_tokens=6, stop_tokens=[])
            return [request.tokens for request in requests]

        with sg.follow(5) as follower:
            followed = generate()
        assert followed == generate()
    steps = follower.result.steps
    assert len(steps) == 5
    assert steps[0].live_tokens > steps[-1].live_tokens == 2
    assert all(step.bytes and step.flops for step in steps)


def test_warm_up_before_the_first_recording_is_left_out(device):
    decoder = Decoder(device, layers=1)
    with sg.follow(2) as follower:
        decoder.update(1)
        decoder.forward()
        replay_all(decoder, decoder.record(), [(2, 2), (3, 3, 3)])
    assert [step.live_rows for step in follower.result.steps] == [2, 3]
    assert "before the first recording" in follower.result.notes[0]


def test_a_full_log_leaves_later_steps_unknown_and_says_so(device, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_CHANGES", 0)
    decoder = Decoder(device, length=2048, layers=1)
    graph = decoder.record()
    with sg.follow() as follower:
        for step in range(20):
            decoder.table = np.roll(decoder.table, 1)
            replay_all(decoder, graph, [(1 + step % 2,) * 4])
    flops = [step.flops for step in follower.result.steps]
    known = flops.index(None)
    assert known > 0
    assert flops[:known] == [4 * (1 + step % 2) * PAIR_FLOPS for step in range(known)]
    assert set(flops[known:]) == {None}
    assert f"{20 - known} steps have no rows or costs" in str(follower.result.notes)


def test_steps_of_another_thread_and_those_before_an_error_are_kept(device):
    decoder = Decoder(device, layers=1)
    graph = decoder.record()
    with pytest.raises(ValueError, match="lengths"), sg.follow() as follower:
        (
            thread := threading.Thread(target=replay_all, args=(decoder, graph, [(1,), (2, 2)]))
        ).start()
        thread.join()
        decoder.update(10**6)
    assert [step.live_rows for step in follower.result.steps] == [1, 2]


def test_a_replay_that_raises_is_no_step():
    divisors = iter([1, 0, 1])
    with sg.record("cpu") as graph:
        sg.call(lambda: 1 / next(divisors))
    with sg.follow() as follower:
        graph.replay()
        with pytest.raises(ZeroDivisionError):
            graph.replay()
        graph.replay()
    assert len(follower.result.steps) == 2


def test_misuse_is_named():
    with pytest.raises(ValueError, match="steps must be from 1 to 10,000"):
        sg.follow(0)
    with pytest.raises(TypeError, match="skip must be an integer"):
        sg.follow(skip=0.5)
    with pytest.raises(ValueError, match="has not been used"):
        _ = sg.follow().result
    with sg.follow() as follower:
        with pytest.raises(RuntimeError, match="already being followed"), sg.follow():
            pass
        with pytest.raises(RuntimeError, match="until the with block has ended"):
            _ = follower.result
    with pytest.raises(ValueError, match="no step ran: no graph was replayed"):
        _ = follower.result
    with pytest.raises(RuntimeError, match="serves one with block"), follower:
        pass
    with sg.record("cpu") as graph, pytest.raises(RuntimeError, match="is recording"), sg.follow():
        pass
    with sg.follow(skip=5) as follower:
        graph.replay()
    with pytest.raises(ValueError, match="after the 5 that were to be skipped"):
        _ = follower.result
