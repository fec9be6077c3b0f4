"""`tree_mask` on `Attention`: a line of up to 64 columns for each query."""

import numpy as np
import pytest

import stepgraph as sg

from support.attention.mixed import mixed_layer
from support.attention.problems import Problem, packed_trees
from support.attention.variants import PLAIN, SCORED, WIDE
from support.bad_input import cases, placed, raises_naming, zeros

pytestmark = pytest.mark.slow

# Trees that fill the mask, outnumber the row's keys or are split, and a prompt too long for one
ROWS = ((64, 200), (1, 90), (33, 33), (9, 4), (0, 20), (65, 130), (5, 2100), (1, 1), (2, 0))


@pytest.mark.parametrize(
    ("variant", "window"), [(PLAIN, None), (PLAIN, 3), (SCORED, None), (SCORED, 40)], ids=str
)
def test_trees_beside_decodes_and_prompts(device, variant, window):
    mask = packed_trees(0, ROWS, 64, spare=2)
    problem = Problem(ROWS, variant, window=window, spare=2, new_tokens=True, tree_mask=mask)
    mixed_layer(problem, device).solve()


def test_trees_of_wide_heads(device):
    rows = (40, 200), (3, 1100)
    problem = Problem(rows, WIDE, tree_mask=packed_trees(0, rows, 40))
    mixed_layer(problem, device).solve()


@pytest.mark.parametrize("sees", [True, False], ids=["everything", "nothing"])
def test_the_mask_alone_decides_among_the_new_tokens(device, sees):
    mask = np.full((sum(n for n, _ in ROWS), 64), sees)
    mixed_layer(Problem(ROWS, PLAIN, new_tokens=True, tree_mask=mask), device).solve()


def test_a_strided_mask_changes_between_replays(device):
    problem = Problem([(12, 300)] * 3, PLAIN, unused=None, tree_mask=np.zeros((36, 8), bool))
    layer, lines = mixed_layer(problem, device), sg.zeros((8, 36), bool, device)
    graph = layer.record(tree_mask=lines.transpose(1, 0))
    for rows in [(8, 300), (1, 7), (9, 40)], [(3, 3), (7, 299)]:
        mask = packed_trees(len(rows), rows, 8, spare=36 - sum(n for n, _ in rows))
        problem.options["tree_mask"] = mask
        lines.copy_from(mask.T.copy())
        layer.poison()
        layer.update(rows)
        graph.replay()
        layer.verify()


def test_an_even_q_has_a_mask_with_its_axes(device):
    rows = (6, 1200), (6, 33)
    problem = Problem(rows, PLAIN, tree_mask=packed_trees(1, rows, 6))
    layer = mixed_layer(problem, device)
    layer.attention.update(problem.lengths, problem.table)
    arrays = {x: layer.arguments()[x] for x in ("q", "out", "lse", "tree_mask")}
    layer.launch(**{name: x.reshape(2, 6, *x.shape[1:]) for name, x in arrays.items()})
    layer.verify()


@cases(
    *(("tree_mask", {"tree_mask": zeros(*x, dtype=bool)}) for x in [(4, 65), (4, 0), (3, 4), (4,)]),
    ("tree_mask", {"tree_mask": zeros(1, 4, 4, dtype=bool)}),
    ("tree_mask", {"tree_mask": zeros(4, 4, dtype="int32")}),
)
def test_a_bad_mask_is_named(device, name, change):
    layer = mixed_layer(Problem([(4, 20)], PLAIN), device)
    layer.update()
    with raises_naming(name):
        layer.launch(**placed(change, device))
