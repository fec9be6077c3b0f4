"""Windows with two sides, in each of FlashAttention's functions."""

import pytest

pytest.importorskip("torch")

from stepgraph.adapters import flash_attn, flash_attn_interface

from support.flash_attn import assert_results, attend_ragged, attend_window, qkv, starts
from support.tensors import (
    DIM,
    KV_HEADS,
    Pages,
    assert_gradients_close,
    captured,
    integers,
    random,
    seeded,  # noqa: F401
    slopes,
    torch,
)

# With 20 queries, 18 is the widest right side that hides a key.
WINDOWS = pytest.mark.parametrize("window", [(4, 4), (0, 1), (-1, 6), (2, 18), (2, 19)], ids=str)


def expected_of(queries, keys, values, window):
    return attend_ragged(queries, keys, values, attend_window, left=window[0], right=window[1])


def flat(found):
    return found[0].flatten(0, 1), found[1].transpose(0, 1).flatten(1)


@WINDOWS
@pytest.mark.parametrize("keys", [35, 20, 9])
@pytest.mark.slow
def test_dense_and_its_gradients(device, window, keys):
    leaves = [x.clone().requires_grad_() for x in qkv(device, (2, 20), (2, keys))]
    found = flat(flash_attn.flash_attn_func(*leaves, window_size=window, return_attn_probs=True))
    expected = expected_of(*leaves, window)
    assert_results(found, expected)
    assert_gradients_close(found[0], expected[0], leaves)


def test_with_alibi(device):
    arrays, alibi = qkv(device, (2, 20), (2, 35)), slopes(device)
    given = {"window_size": (4, 6), "alibi_slopes": alibi, "return_attn_probs": True}
    expected = attend_ragged(*arrays, attend_window, left=4, right=6, slopes=alibi)
    assert_results(flat(flash_attn.flash_attn_func(*arrays, **given)), expected)


@WINDOWS
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.slow
def test_ragged_and_its_gradients(device, window, paged):
    queries, keys = [3, 0, 20, 1, 12], [40, 9, 20, 17, 5]
    q, k, v = (x.clone().requires_grad_() for x in qkv(device, [36], [91]))
    rows, table = (k.split(keys), v.split(keys)), None
    if paged:
        pages = Pages(device, 5)
        k, v, table = pages.k.requires_grad_(), pages.v.requires_grad_(), pages.table
        rows = pages.rows(keys)
    step = starts(device, queries), starts(device, keys), 20, 40
    found = flash_attn.flash_attn_varlen_func(
        q, k, v, *step, window_size=window, return_attn_probs=True, block_table=table
    )
    expected = expected_of(q.split(queries), *rows, window)
    assert_results(found, expected)
    assert_gradients_close(found[0], expected[0], (q, k, v))


@pytest.mark.slow
def test_rows_that_get_calls_of_their_own(device):
    keys, queries = [3, 5] * 60 + [2500] + [4] * 40, [3, 2] * 60 + [30] + [4] * 40
    q, k, v = qkv(device, [sum(queries)], [sum(keys)])
    step = starts(device, queries), starts(device, keys), 30, 2500
    found = flash_attn.flash_attn_varlen_func(
        q, k, v, *step, window_size=(9, 2), return_attn_probs=True
    )
    assert_results(found, expected_of(q.split(queries), k.split(keys), v.split(keys), (9, 2)))


@WINDOWS
@pytest.mark.parametrize("ragged", [False, True])
def test_over_a_cache_that_takes_the_new_tokens(device, window, ragged):
    cached, skipped, queries = [0, 17, 30], [0, 3, 30], [20, 2, 7] if ragged else [20] * 3
    q, k, v = qkv(device, [sum(queries)] if ragged else (3, 20), (3, 20))
    cache = random(device, 2, 3, 64, KV_HEADS, DIM).unbind()
    rows = [
        [torch.cat((x[i, skipped[i] : cached[i]], new[i])) for i in range(3)]
        for x, new in zip(cache, (k, v), strict=True)
    ]
    given = {"cache_seqlens": integers(device, cached), "cache_leftpad": integers(device, skipped)}
    given |= {"window_size": window, "return_softmax_lse": True}
    if ragged:
        given |= {"cu_seqlens_q": starts(device, queries), "max_seqlen_q": 20}
        found = flash_attn_interface.flash_attn_with_kvcache(q, *cache, k, v, **given)
    else:
        found = flat(flash_attn.flash_attn_with_kvcache(q, *cache, k, v, **given))
    assert_results(found, expected_of(q.flatten(0, -3).split(queries), *rows, window))


@pytest.mark.slow
def test_they_compile_whole_or_are_captured(device):
    arrays, ends = qkv(device, [40], [40]), starts(device, [20, 20])

    def call():
        return flash_attn.flash_attn_varlen_func(
            *arrays, ends, ends, 40, 40, window_size=(4, 3), return_attn_probs=True
        )

    if device == "cuda":
        graph, found = captured(call)
    ends.copy_(starts(device, [2, 38]))
    if device == "cuda":
        graph.replay()
    else:
        found = torch.compile(call, fullgraph=True, backend="aot_eager")()
    assert_results(found, expected_of(*(x.split([2, 38]) for x in arrays), (4, 3)))
