"""What keeps the benchmark from misleading: a cold cache, a checked result, equal conditions."""

import dataclasses
import itertools
import sys
import types

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.runtime.arrays.dtypes import BFLOAT16, FLOAT8
from stepgraph.runtime.cuda.device import get_device
from stepgraph.runtime.jit.compiler import compile_source
from stepgraph.tools.bench.peers.decode import PEERS, Tensors
from stepgraph.tools.bench.peers.runner import find_peers, run_together
from stepgraph.tools.bench.peers.serve import SERVING_PEERS
from stepgraph.tools.bench.results import (
    ATTENTION_COLUMNS,
    CONTIGUOUS_PEERS,
    DECODE_COLUMNS,
    PAGED_PEERS,
    SERVE_PEERS,
)
from stepgraph.tools.bench.suites import decode
from stepgraph.tools.cli.architectures import ARCHITECTURES
from stepgraph.tools.measure import bandwidth
from stepgraph.tools.measure.cases import CASES, FP8, OPTIONS, Case, select
from stepgraph.tools.measure.problem import Arena, Problem, cache_bytes, layers_for
from stepgraph.tools.measure.random_fill import RANDOM_FILL
from stepgraph.tools.measure.reference import reference_template, worst_error
from stepgraph.tools.measure.spin import SPIN

SMALL = Case("small", ((1, 70), (2, 17)), query_heads=8, kv_heads=2, head_dim=64)
H100_L2_BYTES = 50 << 20


def measure(case, device, columns=("ours",), peers=()):
    (result,) = decode.run_cases([case], get_device(device), columns, peers, 300)
    return result


@pytest.mark.parametrize("fault", ["no kernel", "a layer", "a row", "another cache"])
def test_a_graph_that_lacks_work_gets_no_time(device, fault):
    problem = Problem(SMALL, device, layers=2)
    expected, rows = problem.expected(), 2 if fault == "a row" else 3
    with problem.attention() as attention:
        # This leaves the right result in `out`, where it must not pass for the next graph's.
        assert decode.time_graph(problem, problem.record(attention), expected).us > 0
        attention.update(problem.lengths[:rows])
        with sg.record(device) as graph:
            problem.new_k.fill(0)
            for layer in range({"no kernel": 0, "a layer": 1}.get(fault, 2)):
                source = 0 if fault == "another cache" else layer
                pages = problem.k_pages[source], problem.v_pages[source]
                attention(problem.q[:rows], *pages, out=problem.out[layer, :rows])
        cell = decode.time_graph(problem, graph, expected)
    assert cell.us is None
    assert cell.failure.startswith("wrong")


def test_one_wrong_head_is_not_averaged_away():
    expected = np.ones((64, 32, 8), np.float32)
    out = expected.copy()
    out[40, 7] = 1.5
    assert worst_error(out, expected) == 0.5
    assert worst_error(0 * expected, 0 * expected) == np.inf


def test_every_case_reads_an_h100s_l2_eight_times_over():
    properties = dataclasses.replace(ARCHITECTURES["sm_90a"], l2_bytes=H100_L2_BYTES)
    h100 = types.SimpleNamespace(is_gpu=True, properties=properties)
    assert (CASES["b1-512"].bytes, layers_for(CASES["b1-512"], h100)) == (2 << 20, 200)
    for case in CASES.values():
        assert layers_for(case, h100) * case.bytes >= 8 * H100_L2_BYTES


def test_each_layer_has_a_cache_of_its_own_in_shuffled_pages(device):
    problem = Problem(SMALL, device, layers=3)
    assert problem.memory.nbytes == cache_bytes(SMALL, 3)
    caches = [*problem.k_pages.numpy(), *problem.v_pages.numpy()]
    assert not any(np.array_equal(a, b) for a, b in itertools.combinations(caches, 2))
    pages = [*problem.table[0], *problem.table[1:, :2].flat]
    assert sorted(pages) == list(range(9)) != pages
    assert not problem.cold


@pytest.mark.gpu
def test_2_mb_of_cache_is_timed_cold():
    result = measure(CASES["b1-512"], "cuda")
    assert result.cold
    assert result.layers * result.bytes >= 8 * get_device("cuda").properties.l2_bytes
    assert result.us("ours")


def test_every_contender_is_settled_before_it_is_timed(monkeypatch):
    calls = []
    for module in bandwidth, decode:
        timer = module.time_replays
        monkeypatch.setattr(module, "settle", lambda replay, *_, **rest: calls.append(replay))
        monkeypatch.setattr(
            module, "time_replays", lambda *args, timer=timer: calls.append(args[0]) or timer(*args)
        )
    result = measure(SMALL, "cpu", DECODE_COLUMNS + ATTENTION_COLUMNS)
    assert len(calls) == 2 * len(result.cells) == 16
    assert calls[::2] == calls[1::2]


def test_the_arena_is_allocated_once():
    arena, large = Arena(get_device("cpu")), dataclasses.replace(SMALL, runs=((4, 99),))
    arena.reserve([SMALL, large])
    first, second = (Problem(case, "cpu", arena=arena) for case in (SMALL, large))
    assert first.memory.pointer == second.memory.pointer


CHANGES = [{"kv_dtype": FP8}, {"window": 20}, {"dtype": "float16"}, {"dtype": "float32"}]
VARIANTS = [
    *(dataclasses.replace(SMALL, name=str(*each.values()), **each) for each in CHANGES),
    *(
        dataclasses.replace(each, runs=SMALL.runs)
        for each in OPTIONS
        if each.base.endswith("b32-2k")
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", VARIANTS, ids=lambda case: case.name)
def test_each_option_agrees_with_the_reference(device, case):
    problem = Problem(case, device, layers=2)
    cells = decode.measure_ours(problem, ("ours", "append"), problem.expected())
    assert [cell.failure for cell in cells.values()] == [None, None]


@pytest.mark.parametrize("name", ["sinks", "soft-cap", "alibi"])
def test_the_check_sees_an_option_that_was_ignored(name):
    problem = Problem(CASES[f"b32-2k+{name}"].shrunk(), "cpu")
    expected, problem.options = problem.expected(), {}
    assert decode.measure_ours(problem, ["ours"], expected)["ours"].failure.startswith("wrong")


def test_an_option_case_brings_its_base():
    assert len(select(CASES.values(), [])) == 21 + 22
    assert " ".join(case.name for case in select(CASES.values(), ["*+invariant"])) == (
        "b1-32k b32-2k serving-mix b32-2k+invariant b1-32k+invariant serving-mix+invariant"
    )


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_the_benchmarks_kernels_compile(architecture):
    for template in bandwidth.READ, RANDOM_FILL, SPIN, reference_template(BFLOAT16, FLOAT8):
        assert compile_source(template.source(), architecture).image


@pytest.mark.parametrize("kv_dtype", [None, FP8])
def test_peers_see_the_problems_own_memory(torch, kv_dtype):
    problem = Problem(dataclasses.replace(SMALL, kv_dtype=kv_dtype), "cpu")
    data = Tensors(problem)
    assert data.caches[1][1].data_ptr() == problem.v_pages[1].pointer
    assert np.array_equal(data.caches[1][0].float(), problem.k_pages[1].numpy().astype("float32"))
    starts, pages = data.page_lists()
    assert starts.tolist() == [0, 5, 7, 9]
    assert pages[5:7].tolist() == problem.table[1, :2].tolist()


@pytest.mark.gpu
def test_installed_peers_are_timed_and_checked(torch):
    # FlashInfer takes minutes to compile, so it is left to the benchmark itself.
    peers = [peer for peer in find_peers([], get_device("cuda")) if not peer.variant]
    result = measure(CASES["b8-2k"], "cuda", peers=peers)
    assert PEERS["cudnn"] in peers
    assert [result.cells[peer.name].failure for peer in peers] == [None] * len(peers)


def test_every_peer_has_a_column():
    assert tuple(PEERS) == PAGED_PEERS + CONTIGUOUS_PEERS
    assert tuple(SERVING_PEERS) == SERVE_PEERS


def test_a_peer_that_compiles_too_long_is_stopped():
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert run_together([sleeper], 0) == [False]
    assert run_together([[sys.executable, "-c", ""]], 60) == [True]
