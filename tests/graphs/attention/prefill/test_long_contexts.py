"""Few queries on a long context, whose keys a GPU splits among its SMs."""

import pytest

import stepgraph as sg

from support.attention.mixed import kinds_of_work
from support.attention.paths import Runner, on_paths
from support.attention.problems import Problem, sink_logits
from support.attention.variants import PLAIN, PLAIN_FP8, SCORED

pytestmark = pytest.mark.slow

ROWS = (20, 3000), (1, 2100), (0, 20), (3, 40)


@on_paths("prefill", "prefill-object", "prefill-replay", "dense")
@pytest.mark.parametrize(("window", "causal"), [(None, True), (1500, False)])
def test_a_turn_on_a_long_context(device, path, window, causal):
    rows = ROWS[:2] if path == "dense" else ROWS
    options = {"new_tokens": path != "dense", "sinks": sink_logits(PLAIN)}
    runner = Runner(path, Problem(rows, PLAIN, window=window, causal=causal, **options), device)
    runner.solve()
    if device == "cuda" and runner.attention is not None:
        assert kinds_of_work(runner.attention) >= {"tile parts", "streamed parts"}


@pytest.mark.parametrize("variant", [PLAIN_FP8, SCORED], ids=str)
def test_other_variants(device, variant):
    Problem(ROWS, variant, new_tokens=True).on(device).solve()


@pytest.mark.parametrize("call", ["object", "prefill", "dense"])
@pytest.mark.parametrize("queries", [1, 5])
def test_an_even_q_is_split_and_merged(device, call, queries):
    problem = Problem([(queries, 3008)] * 2, PLAIN)
    layer = problem.on(device).take_step("int32")
    arrays = {x: getattr(layer, x) for x in ("q", "out", "lse")}
    even = {name: x.reshape(2, queries, *x.shape[1:]) for name, x in arrays.items()}
    del layer.step["query_starts"]
    if call == "object":
        layer.plan()
    k, v = (
        sg.asarray(x[problem.table].reshape(2, 3008, 2, 128), device)
        for x in problem.caches.values()
    )
    with sg.record(device) as graph:
        if call == "dense":
            sg.dense_attention(k=k, v=v, **even)
        else:
            (layer.launch if call == "object" else layer.prefill)(**even)
    graph.replay()
    layer.verify()
    assert (graph.nodes[-1].name == "merge") == (device == "cuda")


def test_a_bad_row_that_is_split_gets_nan(device):
    problem = Problem(ROWS, PLAIN, new_tokens=True)
    runner = Runner("prefill-replay", problem, device)
    problem.table[0, 100] = len(problem.k_pages)
    runner.run(on_device=True).verify(failed=[0])
