"""Step after step through one object or recording, on each way to attend."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import FP8, assert_same_results, host, nans, normal, put
from support.attention.paths import (
    DECODE,
    FORWARD,
    PREFILL,
    RECORDED,
    Runner,
    all_but,
    case,
    cases_for,
    on_cases,
    on_paths,
    problem_for,
    workspace_size,
)
from support.attention.problems import MIXED, RAGGED, sink_logits
from support.attention.variants import (
    DRAFT,
    HALF,
    NARROW,
    PLAIN,
    PLAIN_FP8,
    QUANTISED,
    SINGLE,
    STANDARD,
)

SCALES = {"k_scale": 0.25, "v_scale": 0.5}


@pytest.mark.slow
@on_cases(
    *(case("decode-replay", RAGGED, v) for v in (STANDARD, HALF, SINGLE, QUANTISED, DRAFT)),
    case("prefill-replay", MIXED),
)
def test_a_replay_equals_an_eager_call_bit_for_bit(device, path, build):
    """While they allow no row to be split, a prefill's bits do not depend on its limits."""
    eager = build(new_tokens=True).on(device).solve()
    layer = build(new_tokens=True).on(device)
    if path in PREFILL:
        layer.plan(max_batch=50, max_tokens=999, max_length=999)
    graph = layer.record()
    if path in DECODE:
        layer.update()
    for _ in range(3):
        layer.poison()
        graph.replay()
        assert_same_results([layer.out, layer.lse], eager)
    layer.verify()


@on_cases(
    case("decode-replay", [37, 0, 0, 0], STANDARD, {"max_length": 4096}, new_tokens=True),
    *cases_for(all_but("decode-replay"), [37, 0, 0, 0], STANDARD, {}),
    extra=["limits"],
)
@pytest.mark.slow
def test_padding_rows_keep_nothing(device, path, build, limits):
    problem, scratch = build(), {}
    if path in DECODE:
        scratch["workspace"] = sg.empty(workspace_size(problem, device, **limits), "uint8", device)
    runner = Runner(path, problem, device, **limits, **scratch)
    if path == "decode-replay":
        runner.graph = runner.record()  # before any update
    for first_empty in problem.starts[1], 0:
        for _ in range(2):
            runner.poison()
            for workspace in scratch.values():
                workspace.fill(0xFF)
            out, lse, *_ = runner.solve()
            assert not out[first_empty:].any()
            assert np.isneginf(lse[first_empty:]).all()
        problem.lengths[:] = 0


@pytest.mark.slow
@on_cases(
    case("decode-replay", [20] * 112, STANDARD, [(100, 19), (3, 20)], new_tokens=True),
    *cases_for(
        all_but("decode-replay", among=RECORDED), [2] * 112, NARROW, [(112, 2), (100, 2), (3, 2)]
    ),
    extra=["steps"],
)
def test_nothing_of_a_wider_step_remains(device, path, build, steps):
    runner = Runner(path, build(unused=None), device)
    for batch, length in steps:
        runner.resize([length] * batch)
        out, *_ = runner.solve()
        assert not out[runner.problem.starts[batch] :].any()


@on_cases(case("decode-replay", RAGGED, STANDARD), case("prefill-replay", MIXED))
def test_a_closed_attention_refuses_work(device, path, build):
    runner = Runner(path, build(), device)
    with runner.attention:
        runner.run()
    for work in runner.graph.replay, runner.launch, runner.update, runner.attention.check:
        with pytest.raises(RuntimeError, match="closed"):
            work()


@on_cases(
    *cases_for(["decode-loop"], [5, 70], PLAIN_FP8),
    case("prefill-replay", MIXED, PLAIN_FP8),
    *cases_for(["backward-replay"], [5, 70]),
)
def test_a_replay_reads_its_sinks_and_scales_again(device, path, build):
    scales = {name: np.float32([0.25, 0.5]) for name in SCALES if path in FORWARD}
    problem = build(sinks=sink_logits(PLAIN), **scales)
    limits = {"max_length": int(problem.lengths.max())} if path in PREFILL else {}
    runner = Runner(path, problem, device, **limits).run()
    for name, values in problem.options.items():
        values[:] = values[::-1]
        runner.options[name].copy_from(values)
        runner.solve()


@on_paths("decode-loop", "prefill-object", "prefill-replay")
def test_fp8_scales_apply(device, path):
    problem = problem_for(path, [1, 40], replace(STANDARD, kv_dtype=FP8), new_tokens=True, **SCALES)
    Runner(path, problem, device).solve()


@pytest.mark.slow
@on_paths("decode", "decode-loop", "prefill", "prefill-replay", "prefill-mixed", "backward")
def test_a_rows_bits_do_not_depend_on_its_batch(device, path):
    """With `batch_invariant` where a path has it, and else for rows too short to be split."""
    invariant = path in (*DECODE, "prefill-mixed")
    lengths = [5000 if invariant else 1000, *np.random.default_rng(0).integers(0, 5, 256)]
    problem = problem_for(path, lengths, NARROW, unused=None)
    runner = Runner(path, problem, device, **{"batch_invariant": True} if invariant else {})
    own = [problem.tokens(0)] * 3 + [problem.table[0]] * 2
    found = []
    for others in 256, 33, 0, 0:
        runner.resize(lengths[: 1 + others])
        found.append([x[index] for x, index in zip(runner.run().results(), own, strict=False)])
        assert_same_results(found[-1], found[0])
    problem.assert_solved(runner.out, runner.lse)


@on_paths("decode", "decode-loop")
@pytest.mark.parametrize("split", [{}, {"partition_tokens": 100}], ids=str)
def test_a_dirty_workspace_of_the_stated_size_serves_and_a_byte_less_raises(device, path, split):
    problem = problem_for(path, [800] * 3, NARROW, unused=None)
    size, guard = workspace_size(problem, device, **split), 4096
    arena = put(np.full(size + 2 * guard, 0xA5, np.uint8), device)
    workspace = arena[guard:-guard]
    with pytest.raises(ValueError, match=rf"workspace.*({size}|{size:,})"):
        Runner(path, problem, device, workspace=workspace[:-1], **split).run()
    runner = Runner(path, problem, device, workspace=workspace, **split)
    for lengths in [800] * 3, [0, 800, 0], [1, 1, 799]:
        runner.resize(lengths)
        workspace.fill(0xFF)
        runner.solve()
    assert (host(arena)[np.r_[:guard, -guard:0]] == 0xA5).all()


@pytest.mark.slow
@on_paths("decode-loop", "prefill-replay", "backward-replay")
def test_a_graph_outlives_its_temporaries_but_not_its_closing(device, path):
    runner = Runner(path, problem_for(path, [5, 70]), device)
    expected = runner.solve()
    graph, results = runner.graph, [runner.out, runner.lse, *runner.targets.values()]
    loop = graph.loop(put(runner.problem.lengths, device)) if path in DECODE else None
    runner.poison()
    del runner
    gc.collect()
    squatter = Runner(path, problem_for(path, [70, 5], seed=1), device).run()
    again = graph.replay if loop is None else lambda: loop.run(1).wait()
    again()
    assert_same_results(results, expected)
    squatter.verify()
    graph.close()
    with pytest.raises(RuntimeError, match="closed"):
        again()


@on_paths("decode-loop", "backward-replay")
def test_rebinding_misses_no_node(device, path):
    problem = problem_for(path, [1, 0, 17, 600], NARROW)  # in decode, only the last row is merged
    runner = Runner(path, problem, device)
    q, results = runner.q, {"out": runner.out} | runner.targets
    runner.q, runner.out = sg.named("q", q), sg.named("out", runner.out)
    runner.targets = {name: sg.named(name, x) for name, x in runner.targets.items()}
    runner.run()
    for seed in 1, 2:
        old = [x.fill(np.nan) for x in (q, *results.values())]
        problem.q = normal(seed, problem.q.shape)
        q = put(problem.q, device)
        results = {name: nans(x.shape, x.dtype, device) for name, x in results.items()}
        runner.out, runner.targets = results["out"], {n: results[n] for n in runner.targets}
        runner.run({"q": q} | results).verify()
        assert all(np.isnan(host(x)).all() for x in old)


@pytest.mark.slow
@on_paths(*all_but("decode-replay", among=RECORDED))
def test_the_length_at_recording_time_fixes_nothing(device, path):
    problem = problem_for(path, [4112], NARROW, queries=1, unused=None)
    runner = Runner(path, problem, device)
    for length in 1, 129, 4097, 4112, 1:
        problem.lengths[0] = length
        runner.poison()
        runner.solve()
    problem.lengths[0] = 4113  # past both the limit and the table
    runner.run(on_device=True)
    if path == "decode-loop":
        assert runner.steps_done == 0
    else:
        runner.verify(failed=[0])


@on_paths(*RECORDED)
def test_a_live_page_past_the_cache_fails_its_row_alone(device, path):
    problem = problem_for(path, [20, 40, 3], new_tokens=path in FORWARD)
    runner = Runner(path, problem, device)
    problem.table[1, 1] = len(problem.k_pages)
    _, _, *gradients = runner.run(on_device=True).verify(failed=[1])
    if gradients:
        assert np.isnan(gradients[0][problem.tokens(1)]).all()
        assert not any(x[problem.table[1, ::2]].any() for x in gradients[1:])
