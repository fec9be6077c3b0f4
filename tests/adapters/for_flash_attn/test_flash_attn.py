"""FlashAttention's dense and ragged functions, against the definition and version 3."""

import numpy as np
import pytest

pytest.importorskip("torch")

from stepgraph.adapters.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)

from support.bad_input import raises_naming
from support.flash_attn import MASKS, REAL, assert_agree, attend_ragged, qkv, starts
from support.tensors import (
    DIM,
    HEADS,
    Pages,
    assert_close,
    assert_gradients_close,
    assert_logs_close,
    attend,
    attend_rows,
    captured,
    integers,
    peak_bytes,
    random,
    seeded,  # noqa: F401
    slopes,
    torch,
)


@MASKS
def test_dense_masks(device, given, meant):
    arrays = qkv(device, (2, 20), (2, 35))
    out, lse, probabilities = flash_attn_func(*arrays, **given, return_attn_probs=True)
    expected, logs = attend_rows(*arrays, **meant)
    assert_close(out, expected)
    assert_logs_close(lse, logs.transpose(1, 2))
    assert lse.is_contiguous()
    assert not probabilities.numel()


def test_dense_gradients_with_a_cap_slopes_and_an_odd_head_size(device):
    leaves = [x.clone().requires_grad_() for x in qkv(device, (2, 30), (2, 30), dim=125)]
    alibi = slopes(device)
    out = flash_attn_func(*leaves, 0.0, None, True, (-1, -1), 2.0, alibi.expand(2, -1))
    expected, _ = attend_rows(*leaves, soft_cap=2.0, slopes=alibi)
    assert_close(out, expected)
    assert_gradients_close(out, expected, leaves)


@MASKS
@pytest.mark.parametrize("paged", [False, True])
def test_ragged_rows_and_their_gradients(device, given, meant, paged):
    queries, keys = [3, 0, 25, 1], [40, 9, 25, 17]
    q, k, v = (x.clone().requires_grad_() for x in qkv(device, [29], [91]))
    rows, table = (k.split(keys), v.split(keys)), None
    if paged:
        pages = Pages(device, 4)
        k, v, table = pages.k.requires_grad_(), pages.v.requires_grad_(), pages.table
        rows = pages.rows(keys)
    step = starts(device, queries), starts(device, keys), 25, 40
    out, lse, _ = flash_attn_varlen_func(
        q, k, v, *step, **given, return_attn_probs=True, block_table=table
    )
    expected, logs = attend_ragged(q.split(queries), *rows, **meant)
    assert_close(out, expected)
    assert_logs_close(lse, logs)
    # With one key, the other gradients are exactly 0, and a relative error means nothing.
    assert_gradients_close(out, expected, (v,) if meant.get("window") == 1 else (q, k, v))


def skewed(device, longest, short_rows):
    """One long row amid rows of two keys, each with one query."""
    keys = [2] * (short_rows // 2) + [longest] + [2] * (short_rows // 2)
    arrays = qkv(device, [len(keys)], [sum(keys)])
    return *arrays, starts(device, [1] * len(keys)), starts(device, keys), 1, longest


@pytest.mark.slow
def test_memory_is_in_step_with_the_keys(device):
    """Not with the rows times the longest row, which is 64 million entries here."""
    arguments = skewed(device, 32_000, 2_000)
    q, k, v = arguments[:3]
    long_row = skewed(device, 32_000, 0)
    with peak_bytes(device) as alone:  # the CPU's kernel makes wider copies of a row
        flash_attn_varlen_func(*long_row, causal=True)
    with peak_bytes(device) as peak:
        out = flash_attn_varlen_func(*arguments, causal=True)
    assert peak.bytes - alone.bytes < k.nbytes + v.nbytes
    for row, keys in (0, slice(2)), (1000, slice(2000, 34_000)), (2000, slice(-2, None)):
        assert_close(out[row : row + 1], attend(q[row : row + 1], k[keys], v[keys])[0])


def test_a_generous_max_seqlen_costs_no_memory():
    with peak_bytes("cpu") as peak:
        flash_attn_varlen_func(*skewed("cpu", 20, 20)[:-1], 1 << 20)
    assert peak.bytes < 1 << 20


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_rows_of_very_different_lengths_and_their_gradients(device, causal):
    keys = [3, 0, 5, 2] * 40 + [2500, 700, 4] + [2, 6] * 20 + [900]
    queries = [2, 1, 0, 2] * 40 + [3, 70, 4] + [1, 2] * 20 + [2]
    q, k, v = (x.clone().requires_grad_() for x in qkv(device, [sum(queries)], [sum(keys)]))
    step = starts(device, queries), starts(device, keys), 70, 2500
    out, lse, _ = flash_attn_varlen_func(q, k, v, *step, causal=causal, return_attn_probs=True)
    expected, logs = attend_ragged(q.split(queries), k.split(keys), v.split(keys), causal=causal)
    assert_close(out, expected)
    assert_logs_close(lse, logs)
    assert_gradients_close(out, expected, (q, k, v))


@pytest.mark.slow
def test_such_rows_compile_whole():
    compiled = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    for sizes in (3000, 200), (2800, 220), (9, 4):  # from the second on, they are symbols
        arguments = skewed("cpu", *sizes)
        assert torch.equal(compiled(*arguments), flash_attn_varlen_func(*arguments))


def test_a_row_beyond_max_seqlen_is_not_cut_short():
    with raises_naming("lengths"):
        flash_attn_varlen_func(*skewed("cpu", 3000, 200)[:-1], 2999)


@pytest.mark.gpu
def test_a_capture_follows_the_long_row_to_another_place():
    arguments = skewed("cuda", 3000, 200)
    graph, out = captured(lambda: flash_attn_varlen_func(*arguments, causal=True))
    arguments[4].copy_(starts("cuda", [1500] + [2] * 199 + [1502]))
    graph.replay()
    assert_close(out, flash_attn_varlen_func(*arguments, causal=True))
    assert_close(out[:1], attend(arguments[0][:1], *(x[:1500] for x in arguments[1:3]))[0])


@pytest.mark.parametrize("kind", ["tensors", "one tensor", "numpy"])
def test_numbers_may_be_tensors_or_numpy_scalars(device, kind):
    def held(value):
        return np.array(value)[()] if kind == "numpy" else torch.tensor(value, device=device)

    plain = {"softmax_scale": 0.125, "causal": True, "softcap": 0.0}
    given = {name: held(value) for name, value in plain.items()}
    given["window_size"] = (held(7), held(0)) if kind == "tensors" else held([7, 0])
    q, k, v = qkv(device, (2, 20), (2, 35))
    expected, _ = attend_rows(q, k, v, scale=0.125, window=8)
    assert_close(flash_attn_func(q, k, v, held(0.0), **given), expected)
    step = starts(device, [20, 20]), starts(device, [35, 35]), held(20), held(35)
    out = flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *step, **given)
    assert_close(out, expected.flatten(0, 1))
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=held(35), num_splits=held(1), **given)
    assert_close(out, expected)


def slopes_by_row(device, rows):
    return slopes(device) * torch.linspace(0.1, 1, rows, device=device)[:, None]


def attend_with_slopes(queries, keys, values, alibi):
    rows = zip(queries, keys, values, alibi, strict=True)
    return torch.cat([attend(*row, soft_cap=2.0, slopes=own)[0] for *row, own in rows])


@pytest.mark.parametrize("tokens", [1, 20])
def test_slopes_by_row(device, tokens):
    (q, k, v), alibi = qkv(device, (2, tokens), (2, 32)), slopes_by_row(device, 2)
    options = {"causal": True, "softcap": 2.0, "alibi_slopes": alibi}
    expected = attend_with_slopes(q, k, v, alibi)
    assert_close(flash_attn_func(q, k, v, **options).flatten(0, 1), expected)
    assert_close(flash_attn_with_kvcache(q, k, v, **options).flatten(0, 1), expected)
    step = starts(device, [tokens] * 2), starts(device, [32, 32]), tokens, 32
    out = flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *step, **options)
    assert_close(out, expected)
    pages, table = [x.view(4, 16, *x.shape[2:]) for x in (k, v)], integers(device, [[0, 1], [2, 3]])
    out = flash_attn_varlen_func(q.flatten(0, 1), *pages, *step, block_table=table, **options)
    assert_close(out, expected)


@pytest.mark.slow
def test_rows_that_get_calls_of_their_own_keep_their_slopes(device):
    keys, queries = [3, 5] * 60 + [2500] + [4] * 40, [3, 2] * 60 + [30] + [4] * 40
    (q, k, v), alibi = qkv(device, [sum(queries)], [sum(keys)]), slopes_by_row(device, len(keys))
    step = starts(device, queries), starts(device, keys), 30, 2500
    out = flash_attn_varlen_func(q, k, v, *step, causal=True, softcap=2.0, alibi_slopes=alibi)
    assert_close(out, attend_with_slopes(q.split(queries), k.split(keys), v.split(keys), alibi))


@pytest.mark.slow
def test_slopes_by_row_compile_whole_or_are_captured(device):
    arrays, alibi = qkv(device, (2, 20), (2, 35)), slopes_by_row(device, 2)

    def call():
        return flash_attn_func(*arrays, causal=True, softcap=2.0, alibi_slopes=alibi)

    def replay():
        graph.replay()
        return out

    if device == "cuda":
        graph, out = captured(call)
    run = replay if device == "cuda" else torch.compile(call, fullgraph=True, backend="aot_eager")
    alibi[1, 3] = 1
    assert_close(run().flatten(0, 1), attend_with_slopes(*arrays, alibi))


@pytest.mark.gpu
def test_a_capture_refuses_a_number_on_the_gpu_and_goes_on():
    arrays, window = qkv("cuda", (2, 20), (2, 35)), torch.tensor([7, 0])
    on_gpu = window.cuda()

    def call():
        with raises_naming("window_size"):
            flash_attn_func(*arrays, window_size=on_gpu)
        return flash_attn_func(*arrays, window_size=window)

    graph, out = captured(call)
    graph.replay()
    assert_close(out, attend_rows(*arrays, window=8)[0])


@pytest.mark.gpu
def test_unpaged_gradients_are_deterministic():
    leaves = [x.clone().requires_grad_() for x in qkv("cuda", [3000], [3000])]
    ends = starts("cuda", [1000, 2000])
    for out in (
        flash_attn_func(*(x[None] for x in leaves), causal=True, deterministic=True),
        flash_attn_varlen_func(*leaves, ends, ends, 2000, 2000, causal=True, deterministic=True),
    ):
        first, *others = (torch.autograd.grad(out, leaves, out, True) for _ in range(4))
        assert all(all(map(torch.equal, first, other)) for other in others)


def test_gradients_of_pages_are_not_promised_to_be():
    pages, ends = Pages("cpu", 1), starts("cpu", [3])
    arguments = random("cpu", 3, HEADS, DIM), pages.k.requires_grad_(), pages.v, ends, ends, 3, 3
    with raises_naming("deterministic"):
        flash_attn_varlen_func(*arguments, deterministic=True, block_table=pages.table)


@pytest.mark.gpu
def test_a_graph_of_ragged_rows_follows_their_starts():
    arrays, ends = qkv("cuda", [60], [60]), starts("cuda", [20, 20, 20])
    graph, out = captured(lambda: flash_attn_varlen_func(*arrays, ends, ends, 60, 60, causal=True))
    for counts in [1, 0, 59], [33, 20, 7]:
        ends.copy_(starts("cpu", counts))
        graph.replay()
        rows = zip(*(x.split(counts) for x in arrays), strict=True)
        assert_close(out, torch.cat([attend(*row)[0] for row in rows]))


@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0.1},
        {"window_size": (4, 0, 0)},
        {"softcap": torch.ones(2)},
        {"alibi_slopes": torch.rand(3, HEADS)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_dense_call_that_cannot_be_honoured_raises(options):
    q, k, v = qkv("cpu", (2, 20), (2, 20))
    with raises_naming(next(iter(options))):
        flash_attn_func(q, k, v, **options)


def test_padding_does_not_hide_head_sizes_that_differ():
    q, (_, k, v) = random("cpu", 2, 5, HEADS, 59), qkv("cpu", (2, 5), (2, 5), dim=61)
    with raises_naming("k"):
        flash_attn_func(q, k, v)
    ends = starts("cpu", [5])
    with raises_naming("k"):
        flash_attn_varlen_func(q[0], k[0], v[0], ends, ends, 5, 5)
    with raises_naming("k_cache"):
        flash_attn_with_kvcache(q, k, v)


if REAL:

    @pytest.mark.gpu
    @pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "softcap": 2.0}])
    def test_the_real_functions_agree(options):
        options = options | {"softmax_scale": 0.07, "return_attn_probs": True}
        dense = qkv("cuda", (2, 200), (2, 333))
        assert_agree(lambda library: library.flash_attn_func(*dense, **options))
        step = starts("cuda", [3, 250, 1]), starts("cuda", [400, 250, 17]), 250, 400
        ragged = *qkv("cuda", [254], [667]), *step
        assert_agree(lambda library: library.flash_attn_varlen_func(*ragged, **options))
