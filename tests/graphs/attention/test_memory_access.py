"""What is read and written: unused memory, other rows, views and far pages, on each path."""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import assert_same_bits, assert_same_results, host, put
from support.attention.huge import Arena, huge_cache
from support.attention.paths import (
    DECODE,
    FORWARD,
    KERNELS,
    Runner,
    all_but,
    case,
    cases_for,
    on_cases,
    on_paths,
    problem_for,
)
from support.attention.problems import MIXED, RAGGED, sink_logits
from support.attention.variants import PLAIN, PLAIN_FP8, QUANTISED, STANDARD, UNALIGNED

LARGEST_ENTRY = 2**31 - 1
HIGH_PAGES = [32768, 65536, 131072]


def unused_cases():
    """With what unused slots hold, and the unused table entries of the clean and the dirty run."""
    lengths, rows = [1, 13, 17, 129], [(1, 1), (13, 13), (5, 17), (40, 129)]
    for variant, value in (STANDARD, np.nan), (STANDARD, np.inf), (QUANTISED, np.nan):
        yield case("decode-object", lengths, variant, value, (-1, -1))
    for variant, value in (PLAIN, np.nan), (PLAIN, np.inf), (PLAIN_FP8, np.nan):
        yield case("prefill", rows, variant, value, (-1, LARGEST_ENTRY), spare=2)
    others = all_but("decode-object", "prefill")
    yield from cases_for(others, lengths, PLAIN, np.nan, (0, -1))
    yield from cases_for(others, lengths, PLAIN, np.inf, (0, LARGEST_ENTRY))
    yield from cases_for([x for x in others if x in FORWARD], lengths, PLAIN_FP8, np.nan, (0, -1))


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 20])
@on_cases(*unused_cases(), extra=["value", "entries"])
def test_unused_slots_and_entries_do_not_change_a_bit(device, path, build, value, entries, window):
    problems = clean, dirty = [build(window=window, unused=each) for each in (0, value)]
    for problem, entry in zip(problems, entries, strict=True):
        problem.table[problem.table < 0] = entry
    if dirty.variant.kv_dtype:
        assert (dirty.v_pages[0].view(np.uint8) == 0x7F).all()
    assert_same_results(Runner(path, dirty, device).solve(), Runner(path, clean, device).solve())


@pytest.mark.slow
@on_cases(
    case("decode-object", [300] * 3, STANDARD, 1, ["last value"], np.nan),
    case("prefill", MIXED, PLAIN, 2, ["q", "v_pages"], np.nan),
    *(
        each
        for name in ("q", "k_pages", "v_pages")
        for value in (np.nan, np.inf)
        for each in cases_for(KERNELS, [70, 40, 90], PLAIN, 1, [name], value)
    ),
    extra=["row", "names", "value"],
)
def test_nan_or_infinity_in_one_row_touches_no_other(device, path, build, row, names, value):
    problem = build()
    clean = Runner(path, problem, device).solve()
    tokens, pages = problem.tokens(row), problem.table[row][problem.table[row] >= 0]
    places = {
        "q": (problem.q, tokens),
        "k_pages": (problem.k_pages, pages),
        "v_pages": (problem.v_pages, pages),
        "last value": (problem.v_pages, problem.locate(row, problem.lengths[row] - 1)),
    }
    for array, index in map(places.get, names):
        array[index] = value
    dirty = Runner(path, problem, device).run().results()
    assert not np.isfinite(dirty[0][tokens]).any()
    if np.isnan(value) and {"v_pages", "last value"} & set(names):
        assert np.isnan(dirty[0][tokens]).all()
    for ours, theirs, own in zip(dirty, clean, [tokens] * 3 + [pages] * 2, strict=False):
        assert_same_bits(np.delete(ours, own, 0), np.delete(theirs, own, 0))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["head_major", "joint", "side_by_side"])
@on_cases(case("decode-object", RAGGED, STANDARD), case("prefill", MIXED, new_tokens=True))
def test_views_of_the_cache_give_the_bits_of_dense_pages(device, path, build, layout):
    dense, view = (Runner(path, build(), device, each).solve() for each in ("token_major", layout))
    assert_same_results(view, dense)


@on_paths(*all_but("decode-object"))
def test_slices_of_one_buffer_give_the_bits_of_dense_copies(device, path):
    dense, sliced = (
        Runner(path, problem_for(path, [1, 40], new_tokens=path in FORWARD), device, layout)
        for layout in ("token_major", "joint")
    )
    q, options = sliced.problem.q, sliced.problem.options
    new = [options.get(name, np.full_like(q[:, :2], np.nan)) for name in ("new_k", "new_v")]
    qkv = put(np.concatenate([q, *new], axis=1), device)
    sliced.q = qkv[:, :8]
    if path in FORWARD:
        sliced.options |= {"new_k": qkv[:, 8:10], "new_v": qkv[:, 10:]}
    assert_same_results(sliced.solve(), dense.run().results())


def joint_pages(problem, pages):
    return np.stack([problem.k_pages, problem.v_pages], axis=1)[pages]


@on_cases(
    case("decode-object", [40], STANDARD),
    case("prefill", [(30, 40)], STANDARD),
    *cases_for(all_but("decode-object", "prefill", among=FORWARD), [40], STANDARD),
)
def test_pages_beyond_32_bit_offsets(device, path, build, tmp_path):
    problem = build(new_tokens=True)
    low = problem.table[0].copy()
    before, far = joint_pages(problem, low), Runner(path, problem, device)
    expected = Runner(path, problem, device).solve()
    joint = huge_cache(before, device, tmp_path)
    for page, contents in zip(HIGH_PAGES, before, strict=True):
        joint[page].copy_from(contents)
    k, v = joint[:, 0], joint[:, 1]
    far.cache.k, far.cache.v, problem.table[0] = k, v, HIGH_PAGES
    assert_same_results(far.run().results(), expected)
    stored = joint_pages(problem, low)
    assert_same_bits(np.stack([host(joint[page]) for page in HIGH_PAGES]), stored)

    if problem.padded:  # the cache's own writers, with its one new token
        last = 131073 * 16
        sg.copy_slots(k, v, 65536 * 16 + np.arange(16), last + np.arange(16))
        sg.append(k, v, far.options["new_k"], far.options["new_v"], [last + 3])
        stored[1, :, 3] = stored[2, :, 7]  # token 39
        assert_same_bits(joint[131073], stored[1])


@on_paths(*KERNELS)
def test_offsets_past_32_bits_in_every_array(device, path, tmp_path):
    def problem():
        return problem_for(path, [40, 1, 20], new_tokens=path != "backward")

    far = Runner(path, problem(), device, place=Arena(device, tmp_path))
    assert_same_results(far.solve(), Runner(path, problem(), device).run().results())


@on_paths(*KERNELS, "dense-backward")
@pytest.mark.parametrize("last", [False, True], ids=["outer axes", "all axes"])
@pytest.mark.slow
def test_negative_strides(device, path, last):
    def reverse(array):
        index = (slice(None, None, -1),) * (array.ndim - (array.ndim > 2 and not last))
        return sg.empty(array.shape, array.dtype, device)[index].copy_from(array)

    variant = UNALIGNED if last and path not in DECODE else PLAIN
    options = {"sinks": sink_logits(variant), "new_tokens": "backward" not in path}
    problem = problem_for(path, [1, 0, 17, 300], variant, **options)
    Runner(path, problem, device, "token_major", reverse).solve()


@on_paths(*KERNELS)
def test_one_query_and_one_page_broadcast_to_all(device, path):
    def broadcast(array):
        repeated = sg.Array.of(array)
        repeated.strides = (0, *array.strides[1:])
        return repeated

    problem = problem_for(path, [1, 0, 17, 300], unused=None)
    for array in problem.q, problem.k_pages, problem.v_pages:
        array[:] = array[0]
    runner = Runner(path, problem, device)
    runner.q, runner.cache.k, runner.cache.v = map(broadcast, (runner.q, *runner.cache.buffers))
    runner.solve()
