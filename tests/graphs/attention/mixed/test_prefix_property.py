"""Seeded random trees of prefixes against the reference, with unused memory full of NaN."""

import numpy as np
import pytest

from support.arrays import assert_same_results
from support.attention.mixed import mixed_layer, prefixes_of
from support.attention.problems import Problem, packed_trees, sink_logits
from support.attention.variants import HALF_MQA, LATENT, PLAIN, PLAIN_FP8, SCORED

pytestmark = pytest.mark.slow

# Each with whether it is batch-invariant, and whether it has draft trees.
CASES = [(PLAIN, False, False), (PLAIN, True, False), (PLAIN, False, True), (SCORED, False, True)]
CASES += [(PLAIN_FP8, False, False), (HALF_MQA, True, False), (LATENT, False, False)]


def forks(rng, rows, begin, unit):
    """`(rows, 0, end)` for a node and all below it. An end is seldom that of a page."""
    end = begin + int(rng.integers(unit // 8, unit))
    yield rows, 0, end
    branch = rng.integers(rng.integers(1, 5), size=len(rows))
    for each in range(3):
        if len(below := rows[branch == each]) > 1 and end < 3 * unit:
            yield from forks(rng, below, end, unit)


def random_problem(seed, device, variant, trees):
    rng = np.random.default_rng(seed)
    count, unit = (int(rng.integers(70, 90)), 1200) if device == "cuda" else (8, 80)
    unit *= 3 if variant.kv_heads * variant.head_dim < 128 else 1  # or sharing would not pay
    rows, stores = rng.permutation(count), bool(rng.integers(2))
    apart = count // 8
    common = [*forks(rng, rows[2 * apart :], 2 * unit, unit), *forks(rng, rows[:apart], 0, unit)]
    # These rows have later pages in common, but not their first.
    common.append((rows[apart : 2 * apart], 256, 256 + unit))
    old = np.zeros(count, int)
    for members, _, end in common:
        old[members] = end
    # Unless it would write there, a row may end inside the pages that it shares.
    old = (old + rng.integers(0 if stores else -unit // 4, unit // 4, count)).clip(0)
    queries = rng.choice([1, 2, 5, 0, 33], count, p=[0.68, 0.15, 0.1, 0.04, 0.03])
    step = [*zip(queries.tolist(), (old + queries).tolist(), strict=True)]
    options = {
        "window": rng.choice([None, None, 3 * unit]),
        "sinks": [None, sink_logits(variant)][rng.integers(2)],
        "spare": 5,
    }
    if not variant.latent:
        options["page_size"] = 16 if seed % 3 else 24
    if trees:
        options["tree_mask"] = packed_trees(seed, step, 5, spare=5)
    return Problem(step, variant, common=common, new_tokens=stores, seed=seed, **options)


@pytest.mark.parametrize(("variant", "invariant", "trees"), CASES, ids=str)
def test_any_tree_of_prefixes(device, variant, invariant, trees):
    first, prefixes = 10 * CASES.index((variant, invariant, trees)), []
    for seed in range(first, first + (4 if device == "cuda" else 2)):
        problem = random_problem(seed, device, variant, trees)
        layer = mixed_layer(problem, device, batch_invariant=invariant)
        results = layer.solve()
        if invariant:
            apart = mixed_layer(problem, device, batch_invariant=True, share_prefixes=False)
            assert_same_results(apart.solve(), results)
        if device == "cuda":
            prefixes += prefixes_of(layer.attention)
    assert device == "cpu" or prefixes
