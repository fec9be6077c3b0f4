"""A block table given as CSR lists, and the table that an object holds."""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import host, put
from support.attention.paths import Runner, on_paths
from support.attention.problems import Problem
from support.attention.variants import STANDARD

pytestmark = pytest.mark.slow


def lists_of(problem, dtype=np.int32):
    """They begin with three entries that belong to no row."""
    counts = -(-problem.lengths // problem.variant.page_size)
    rows = [row[:count] for row, count in zip(problem.table, counts, strict=True)]
    return np.cumsum([3, *counts]), np.concatenate([[-7] * 3, *rows]).astype(dtype)


@on_paths("decode-object", "prefill-mixed")
@pytest.mark.parametrize("where", ["host", "stepgraph", "torch"])
def test_lists_and_dense_tables_take_turns(device, path, where, request):
    problem = Problem(
        [300, 70, 17] if "decode" in path else [(6, 300), (1, 70), (17, 17)], STANDARD
    )
    layer, (indptr, indices) = Runner(path, problem, device), lists_of(problem, np.int64)
    if where == "torch":
        indices = request.getfixturevalue("torch").tensor(indices, device=device).int()
    elif where == "stepgraph":
        indices = put(indices.repeat(2), device)[::2]
    for table in [sg.PageLists(indptr, indices), problem.table] * 2:
        layer.attention.update(**layer.step | {"block_table": np.zeros_like(problem.table)})
        layer.attention.update(**layer.step | {"block_table": table})
        layer.poison()
        layer.launch()
        layer.verify()


def test_a_row_longer_than_its_list_takes_no_page_of_the_next(device):
    layer = Problem([40, 70], STANDARD).on(device)
    table = layer.problem.table
    indices = put(np.concatenate([table[0, :2], table[1, :5]]), device)
    layer.attention.update([40, 70], sg.PageLists([0, 2, 7], indices))
    layer.launch()
    layer.verify(failed=[0])


@pytest.mark.parametrize(
    ("indptr", "message"),
    [
        ([0, 3, 2], "indptr must not decrease"),
        ([0, 3, 9], r"indptr\[2\] must be from 0 to 8"),
        ([-1, 3, 8], r"indptr\[0\] must be from 0"),
        ([], "indptr must be on the host, with one more entry"),
        ([0, 1, 2], r"lengths\[0\] must be from 0 to 16"),
    ],
)
def test_bad_offsets_are_named(indptr, message):
    layer = Problem([40, 70], STANDARD).on("cpu")
    with pytest.raises(ValueError, match=message):
        layer.attention.update([40, 70], sg.PageLists(indptr, put(np.arange(8), "cpu")))


def test_a_function_refuses_lists_on_the_device(device):
    layer = Problem([40, 70], STANDARD).on(device)
    indptr, indices = lists_of(layer.problem)
    with pytest.raises(ValueError, match="PageLists on the device is only for an update"):
        layer.decode(block_table=sg.PageLists(indptr, put(indices, device)))


def test_the_held_table_is_the_last_one_and_read_only(device):
    layer = Problem([40, 70], STANDARD).on(device)
    held = layer.attention.block_table
    layer.attention.update([3, 20], [[5], [2, 7]])
    assert (host(held)[0, 0], *host(held)[1, :2]) == (5, 2, 7)
    with pytest.raises(ValueError, match="read-only"):
        held.fill(0)
