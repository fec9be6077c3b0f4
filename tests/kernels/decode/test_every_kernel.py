"""Every decode kernel and loader, on inputs small enough for compute-sanitizer."""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import FP8, assert_close, host, normal, put
from support.attention import reference
from support.attention.caches import Cache
from support.attention.problems import Problem, random_trees, slopes
from support.attention.variants import Variant

pytestmark = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize])]
)

LENGTHS = (0, 1, 17, 600)
SMALL = Variant(8, 2)


@pytest.mark.parametrize(
    ("variant", "layout", "split"),
    [
        (SMALL, "token_major", {}),
        (SMALL, "head_major", {"batch_invariant": True}),
        (SMALL, "unaligned", {"partition_tokens": 100}),
        (SMALL, "classic", {}),
        (Variant(8, 2, page_size=1), "joint", {}),
        (Variant(8, 2, 72, 40, page_size=5, dtype="float16"), "side_by_side", {}),
        (Variant(8, 2, kv_dtype=FP8), "token_major", {}),
        (Variant(8, 2, kv_dtype=FP8), "classic", {}),
        (Variant(8, 2, 80, page_size=5, kv_dtype=FP8), "classic", {}),
        (Variant(8, 2, dtype="float32"), "token_major", {}),
        (Variant(71, 1, 256), "token_major", {}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_split_and_merge(device, variant, layout, split):
    layer = Problem(LENGTHS, variant, new_tokens=True).on(device, layout, **split)
    layer.update()
    with sg.record(device=device) as graph:
        layer.launch()
        layer.launch()
    graph.replay()
    layer.verify()


def test_a_tree_with_every_score_option(device):
    options = {"soft_cap": 3.0, "alibi_slopes": slopes(8), "sinks": np.ones(8, np.float32)}
    step = {"window": 400, "counts": [4, 4, 2, 3], "tree_mask": random_trees(0, 4, 4)}
    variant = Variant(8, 2, query_tokens=4)
    Problem(LENGTHS, variant, new_tokens=True, **step, **options).on(device).solve()


def test_bad_device_indices_stay_in_range(device):
    problem = Problem([600, 40, 40, 40, 40], SMALL, new_tokens=True)
    layer = problem.on(device)
    lengths, table = problem.lengths.astype(np.int64), problem.table.astype(np.int64)
    lengths[1:3] = -5, 2**31 - 1
    table[0, 20], table[3, 2] = 2**31 - 1, len(problem.k_pages)
    layer.poison(7)
    layer.attention.update(put(lengths, device), put(table, device))
    layer.launch()
    layer.verify(failed=[0, 1, 2, 3])


def test_host_tables_large_small_and_unchanged(device):
    problem = Problem([40, 40], SMALL, unused=None)
    layer = problem.on(device, max_batch=64, max_length=8192)
    layer.attention.update(np.zeros(64, np.int32), np.ones((64, 512), np.int32))
    layer.solve()
    problem.table[1, 2] = 0
    layer.solve()
    problem.lengths[0] = 3
    layer.attention.update(problem.lengths)
    layer.launch()
    layer.verify()


@pytest.mark.parametrize(("dtype", "layout"), [("bfloat16", "token_major"), (FP8, "classic")])
def test_append_and_copy_slots(device, dtype, layout):
    pages, new = normal(0, (2, 16, 2, 128), dtype), normal(1, (3, 2, 128))
    cache = Cache(pages, pages, device, layout)
    slots = put(np.array([31, -1, 32]), device)
    sg.append(cache.k, cache.v, put(new, device), put(new, device), slots)
    sg.copy_slots(cache.k, cache.v, [31, 0], [0, 31])
    pages[1, 15], pages[0, 0] = pages[0, 0].copy(), reference.quantise(new[0], pages.dtype)
    cache.assert_holds(pages, pages)


def test_merge_states_and_apply_sinks(device):
    values = normal(0, (3, 5, 72))
    out, lse = put(values, device), sg.zeros((3, 5), np.float32, device=device)
    merged = sg.merge_states([out] * 3, [lse] * 3)
    out, lse = sg.apply_sinks(*merged, sg.zeros((5,), np.float32, device=device))
    assert_close(host(out), 0.75 * values.astype(np.float64), 1e-2)
    np.testing.assert_allclose(host(lse), np.log(4), atol=1e-5)
