"""FlashInfer's paged prefill wrapper and `BatchAttention`, against the definition."""

import math
import random as draws

import pytest

pytest.importorskip("torch")

import stepgraph as sg
from stepgraph.adapters import flashinfer

from support.bad_input import raises_naming
from support.flashinfer import (
    assert_agree,
    count_made,
    expected,
    graph_buffers,
    plan_mixed,
    plan_prefill,
    prefill_graph_wrapper,
    prefill_wrapper,
    queries,
    ragged_lists,
    recorded,
    sizes,
    verify,
    workspace,
)
from support.tensors import (
    DIM,
    HEADS,
    KV_HEADS,
    Pages,
    assert_close,
    integers,
    peak_bytes,
    seeded,  # noqa: F401
    slopes,
    torch,
)

ROWS = [(20, 20), (1, 45), (0, 7), (4, 33), (0, 0)]  # a prompt, a decode, a draft, two idle rows
LATER = [(1, 64), (2, 2), (9, 17), (0, 0), (3, 50)]


def setting(device):
    pages = Pages(device, len(ROWS))
    return pages, queries(device, ROWS), (pages.k, pages.v)


def ids(options):
    return "-".join(options)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("joint", [False, True])
def test_layouts(device, layout, joint):
    pages, q, cache = setting(device)
    cache = [x if layout == "NHD" else x.transpose(1, 2).contiguous() for x in cache]
    cache = torch.stack(cache, 1) if joint else tuple(cache)
    prefill, mixed = prefill_wrapper(device, layout), flashinfer.BatchAttention(layout, device)
    plan_prefill(prefill, pages, ROWS, causal=True)
    plan_mixed(mixed, pages, ROWS, causal=True)
    for result in prefill.run_return_lse(q, cache), mixed.run(q, cache):
        verify(result, q, pages, ROWS)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {}),
        ({"window_left": 2}, {"window": 3}),
        ({"causal": True, "window_left": 0}, {"window": 1}),
        ({"causal": True, "window_left": 7, "sm_scale": 0.2}, {"window": 8, "scale": 0.2}),
        ({"logits_soft_cap": 1.5}, {"soft_cap": 1.5}),
        ({"causal": True, "pos_encoding_mode": "ALIBI"}, {"slopes": slopes("cpu")}),
    ],
    ids=ids,
)
@pytest.mark.parametrize("call", ["plan", "forward"])
def test_masks_and_scores(device, call, given, meant):
    (pages, q, cache), ours = setting(device), prefill_wrapper(device)
    causal = given.get("causal", False)
    if call == "plan":
        plan_prefill(ours, pages, ROWS, **given)
        result = ours.run(q, cache, return_lse=True)
    else:
        plan_prefill(ours, pages, ROWS, causal=not causal, sm_scale=3.0, window_left=1)
        result = ours.forward_return_lse(q, cache, **given)
        assert torch.equal(ours.forward(q, cache, **given), result[0])
    verify(result, q, pages, ROWS, causal=causal, **meant)
    assert (ours._causal, ours._window_left) == (causal, given.get("window_left", -1))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_scales_sinks_and_given_results(device, stored):
    pages, q, cache = setting(device)
    cache, sinks = tuple(x.to(stored) for x in cache), torch.randn(HEADS, device=device)
    pages.k, pages.v = cache[0].float() * 0.25, cache[1].float() * 4
    out, lse = torch.empty_like(q), torch.empty(q.shape[:2], device=device)
    scales, options = {"k_scale": 0.25, "v_scale": 4.0}, {"causal": True, "kv_data_type": stored}
    prefill, mixed = prefill_wrapper(device), flashinfer.BatchAttention(device=device)
    plan_prefill(prefill, pages, ROWS, **options)
    assert prefill.run(q, cache, out=out, lse=lse, sinks=sinks, q_scale=2.0, **scales) is out
    verify((out, lse), 2 * q, pages, ROWS, sinks=sinks)
    plan_mixed(mixed, pages, ROWS, **options)
    assert mixed.run(q, cache, out, lse, **scales)[0] is out
    verify((out, lse), q, pages, ROWS)


@pytest.mark.parametrize("base", ["log2", "ln"])
@pytest.mark.parametrize("layout", ["NH", "HN"])
def test_the_base_and_layout_of_lse(device, base, layout):
    (pages, q, cache), ours = setting(device), prefill_wrapper(device)
    plan_prefill(ours, pages, ROWS, causal=True)
    out, lse = expected(q, pages, ROWS)
    lse = (lse.T if layout == "HN" else lse) * (math.log(2) if base == "ln" else 1)
    for given in None, torch.empty(lse.shape, device=device):
        result = ours.run_return_lse(q, cache, lse=given, lse_base=base, lse_layout=layout)
        assert_agree(result, (out, lse))
        assert result[1].is_contiguous()


def test_values_may_be_narrower_than_keys(device):
    pages, q, _ = setting(device)
    pages.v = pages.v[..., :64]
    prefill, mixed = prefill_wrapper(device), flashinfer.BatchAttention(device=device)
    plan_prefill(prefill, pages, ROWS, head_dim_vo=64)
    plan_mixed(mixed, pages, ROWS)
    for result in prefill.run_return_lse(q, (pages.k, pages.v)), mixed.run(q, (pages.k, pages.v)):
        verify(result, q, pages, ROWS, causal=False)


def test_vllms_plan(device):
    """Offsets on the host that begin within `indices`, and lengths given outright."""
    (pages, q, cache), ours = setting(device), prefill_wrapper(device)
    starts, indptr, indices, last = ragged_lists(pages, ROWS)
    lists = starts.cpu(), indptr.cpu() + 3, torch.cat((indices[:3], indices)), last.cpu()
    lengths = integers("cpu", [length for _, length in ROWS])
    options = {"causal": True, "fixed_split_size": -1, "o_data_type": q.dtype, "seq_lens": lengths}
    restated = {"seq_lens_q": starts.diff(), "max_token_per_sequence": 20, "max_sequence_kv": 45}
    for extra in {}, restated | {"block_tables": pages.table}:
        ours.plan(*lists, *sizes(pages), q_data_type=q.dtype, **options, **extra)
        verify(ours.run_return_lse(q, cache), q, pages, ROWS)


@pytest.mark.parametrize("option", [{"fixed_split_size": 4}, {"disable_split_kv": True}], ids=ids)
def test_the_options_for_batch_invariance_keep_a_rows_bits(device, option, monkeypatch):
    made, ours, pages = (
        count_made(monkeypatch, sg.Attention),
        prefill_wrapper(device),
        Pages(device, 3, 128),
    )
    rows, cache = [(1, 2000), (30, 100), (1, 1500)], (pages.k, pages.v)
    q = queries(device, rows)
    plan_prefill(ours, pages, rows, causal=True, **option)
    together = ours.run(q, cache)
    plan_prefill(ours, pages, [rows[0], (0, 0), (0, 0)], causal=True, **option)
    assert torch.equal(ours.run(q[:1], cache), together[:1])
    assert [each["batch_invariant"] for each in made] == [True]


def test_the_soft_cap_of_batch_attention(device):
    (pages, q, cache), ours = setting(device), flashinfer.BatchAttention(device=device)
    plan_mixed(ours, pages, ROWS, sm_scale=0.3, logits_soft_cap=1.0)
    for given, cap in (2.0, 2.0), (0.0, 1.0):
        result = ours.run(q, cache, logits_soft_cap=given)
        verify(result, q, pages, ROWS, causal=False, scale=0.3, soft_cap=cap)


def test_batch_attention_may_list_more_pages_than_a_row_fills(device):
    (pages, q, cache), ours = setting(device), flashinfer.BatchAttention(device=device)
    starts, indptr, indices, _ = ragged_lists(pages, [(count, 64) for count, _ in ROWS])
    lengths = integers(device, [length for _, length in ROWS])
    ours.plan(starts, indptr, indices, lengths, HEADS, KV_HEADS, DIM, DIM, 16, True)
    verify(ours.run(q, cache), q, pages, ROWS)
    with raises_naming("kv_len_arr"):
        ours.plan(starts, indptr, indices, lengths + 20, HEADS, KV_HEADS, DIM, DIM, 16)


def test_steps_with_no_rows_queries_or_keys(device):
    (pages, q, cache), ours = setting(device), prefill_wrapper(device)
    zero, nothing = integers(device, [0]), integers(device, [])
    ours.plan(zero, zero, nothing, nothing, *sizes(pages), q_data_type=q.dtype)
    assert ours.run(q[:0], cache).shape == (0, HEADS, DIM)
    for rows in [(0, 5)] * 5, [(5, 0)] * 5:
        plan_prefill(ours, pages, rows)
        some = queries(device, rows)
        verify(ours.run_return_lse(some, cache), some, pages, rows, causal=False)


def assert_follows(graph, out, plan, q, pages, **options):
    """Tokens past those of a plan get 0."""
    for rows in LATER, ROWS:
        pages.table = pages.table.flip(0)
        plan(rows)
        graph.replay()
        used = sum(count for count, _ in rows)
        assert_close(out[:used], expected(q[:used], pages, rows, **options)[0])
        assert not out[used:].any()


def test_a_captured_run_follows_later_plans(device):
    pages, q, cache = setting(device)
    ours = prefill_graph_wrapper(device, pages)
    plan_prefill(ours, pages, [(5, 5)] * 5, causal=True)
    graph, out = recorded(device, lambda: ours.run(q, cache))
    assert_follows(graph, out, lambda rows: plan_prefill(ours, pages, rows, causal=True), q, pages)


def test_captured_forwards_keep_their_own_masks_and_follow_later_plans(device):
    """SGLang gives `causal` only to `forward`, and warms up before it captures."""
    pages, q, cache = setting(device)
    ours, masks = prefill_graph_wrapper(device, pages), ({"causal": True}, {"window_left": 3})
    plan_prefill(ours, pages, [(5, 5)] * 5)

    def layers():
        return [ours.forward(q, cache, **mask) for mask in masks]

    with raises_naming("causal"):
        recorded(device, layers)
    layers()
    graph, outs = recorded(device, layers)
    for out, meant in zip(outs, ({}, {"causal": False, "window": 4}), strict=True):
        assert_follows(graph, out, lambda rows: plan_prefill(ours, pages, rows), q, pages, **meant)


@pytest.mark.parametrize(
    "limits", [{}, {"max_batch": 5, "max_length": 64, "max_tokens": 25}], ids=ids
)
def test_a_captured_batch_attention_follows_later_plans(device, limits):
    (pages, q, cache), ours = setting(device), flashinfer.BatchAttention("NHD", device, **limits)
    plan_mixed(ours, pages, [(5, 5 if limits else 40)] * 5, causal=True)
    graph, (out, _) = recorded(device, lambda: ours.run(q, cache))
    with raises_naming("max_length"):
        plan_mixed(ours, Pages(device, 1, 5), [(1, 65)], causal=True)
    with raises_naming("causal"):
        plan_mixed(ours, pages, ROWS)
    assert_follows(graph, out, lambda rows: plan_mixed(ours, pages, rows, causal=True), q, pages)


def test_a_wrapper_for_graphs_refuses_what_a_graph_would_miss():
    pages, q, cache = setting("cpu")
    buffers = [integers("cpu", [0] * 6), *graph_buffers(pages)]
    ours = prefill_wrapper("cpu", "NHD", True, *buffers, max_total_num_rows=25, max_length=64)
    for rows in LATER, ROWS:
        plan_prefill(ours, pages, rows)
    for buffer, values in zip(buffers, ragged_lists(pages, ROWS), strict=True):
        assert torch.equal(buffer[: len(values)], values)
    with raises_naming("qo_indptr"):
        plan_prefill(ours, pages, [(6, 6)] * 5)
    with raises_naming("causal"):
        plan_prefill(ours, pages, ROWS, causal=True)
    with raises_naming("paged_kv_indptr"):
        plan_prefill(ours, Pages("cpu", 2), [(1, 1)] * 2)
    verify(ours.run_return_lse(q, cache), q, pages, ROWS, causal=False)
    with raises_naming("max_length"):
        plan_prefill(ours, Pages("cpu", 5, 5), [(1, 65), *[(0, 0)] * 4])


def test_a_workspace_of_the_size_asked_for_is_enough(device):
    pages, rows, ours = Pages(device, 2, 128), [(1, 2048), (9, 1100)], prefill_wrapper(device)
    q = queries(device, rows)
    size, _ = ours.workspace_size(*ragged_lists(pages, rows), *sizes(pages), q_data_type=q.dtype)
    ours.reset_workspace_buffer(workspace(device)[:size], torch.empty(0))
    plan_prefill(ours, pages, rows)
    verify(ours.run_return_lse(q, (pages.k, pages.v)), q, pages, rows, causal=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["prefill", "mixed"])
def test_a_stream_of_plans_makes_few_objects(kind, monkeypatch):
    made, generator, pages = (
        count_made(monkeypatch, sg.Attention),
        draws.Random(0),
        Pages("cpu", 64),
    )
    ours = prefill_wrapper("cpu") if kind == "prefill" else flashinfer.BatchAttention("NHD", "cpu")
    table, plan = pages.table, plan_prefill if kind == "prefill" else plan_mixed
    for step in range(100):
        pages.table = table[: generator.randint(1, 64)]
        rows = [(generator.randint(0, 9), generator.randint(9, 64)) for _ in pages.table]
        plan(ours, pages, rows, causal=step % 2 == 0)
    assert 2 <= len(made) <= 8


@pytest.mark.slow
def test_rows_of_very_different_lengths(device):
    ours, pages = prefill_wrapper(device), Pages(device, 1, 3000, 1)
    skewed = [(2, 4), (0, 5), (1, 3)] * 20 + [(3, 3000), (0, 0), (5, 900)] + [(1, 6)] * 60
    for rows in skewed, ROWS, skewed[::-1]:
        q, cache = queries(device, rows), (pages.k, pages.v)
        pages.table = torch.randint(3000, (len(rows), 3000), dtype=torch.int32).to(device)
        plan_prefill(ours, pages, rows)
        verify(ours.forward_return_lse(q, cache, causal=True), q, pages, rows)


@pytest.mark.slow
def test_a_plans_memory_is_in_step_with_its_keys():
    """One block table for these rows would have 64 million entries."""
    lengths, ours = integers("cpu", [32_000] + [2] * 2_000), flashinfer.BatchAttention("NHD", "cpu")
    indptr = torch.cat((lengths[:1] * 0, lengths.cumsum(0)))
    lists = torch.arange(2002), indptr, torch.arange(36_000), lengths
    with peak_bytes("cpu") as peak:
        ours.plan(*lists, HEADS, KV_HEADS, DIM, DIM, 1)
    assert peak.bytes < 100 << 20
    with raises_naming("max_batch"), sg.record("cpu"):
        ours.run(torch.empty(2001, HEADS, DIM), None)


ONE = torch.ones(1)


@pytest.mark.parametrize(
    "options",
    [
        {"custom_mask_buf": ONE},
        {"mask_indptr_buf": ONE},
        {"jit_args": []},
        {"variant_owns_mask": True},
        {"max_total_num_rows": 8},
        {"use_cuda_graph": True},
        {"backend": "specialized"},
        {"kv_layout": "NDH"},
    ],
    ids=ids,
)
def test_a_wrapper_that_cannot_be_honoured_raises(options):
    with raises_naming(next(iter(options))):
        prefill_wrapper("cpu", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"custom_mask": ONE},
        {"packed_custom_mask": ONE},
        {"prefix_len_ptr": ONE},
        {"token_pos_in_items_ptr": ONE},
        {"token_pos_in_items_len": 3},
        {"max_item_len_ptr": ONE},
        {"use_token_head_sf": True},
        {"v_sf_swizzled": True},
        {"pos_encoding_mode": "ROPE_LLAMA"},
        {"o_data_type": "float32"},
        {"kv_data_type": torch.uint8},
        {"seq_lens": torch.tensor([20, 45, -1, 33, 0])},
        {"seq_lens_q": torch.tensor([19, 1, 0, 4, 0])},
        {"max_token_per_sequence": 19},
        {"max_sequence_kv": 44},
        {"block_tables": torch.arange(5)},
    ],
    ids=ids,
)
def test_a_plan_that_cannot_be_honoured_raises(options):
    with raises_naming(next(iter(options))):
        plan_prefill(prefill_wrapper("cpu"), Pages("cpu", 5), ROWS, **options)


@pytest.mark.parametrize("starts", [[1, 2, 3], [0, 3, 2], [0, -1, 2], [0, 2], [0.0, 1.0, 2.0]])
def test_bad_query_offsets_raise(starts):
    pages = Pages("cpu", 2)
    lists = ragged_lists(pages, [(1, 5), (1, 5)])[1:]
    with raises_naming("qo_indptr"):
        prefill_wrapper("cpu").plan(torch.tensor(starts), *lists, *sizes(pages))


@pytest.mark.parametrize(
    "options",
    [
        {"window_left": 3},
        {"kv_cache_sf": ONE},
        {"skip_softmax_threshold_scale_factor": 1.0},
        {"use_fp16_softmax": True},
        {"uses_spcompress": True},
        {"lse_base": "log10"},
        {"lse_layout": "TH"},
        {"lse": torch.empty(25, HEADS), "lse_layout": "HN"},
        {"out": torch.empty(24, HEADS, DIM)},
        {"q": torch.ones(26, HEADS, DIM)},
        {"paged_kv_cache": (ONE, ONE)},
    ],
    ids=ids,
)
def test_a_run_that_cannot_be_honoured_raises(options):
    (pages, q, cache), ours = setting("cpu"), prefill_wrapper("cpu")
    plan_prefill(ours, pages, ROWS)
    with raises_naming(next(iter(options))):
        ours.run(**{"q": q, "paged_kv_cache": cache} | options)


def test_alibi_is_refused_where_flashinfers_distances_would_differ():
    (pages, q, cache), ours = setting("cpu"), prefill_wrapper("cpu")
    plan_prefill(ours, pages, ROWS, pos_encoding_mode="ALIBI")
    with raises_naming("pos_encoding_mode"):
        ours.run(q, cache)


def test_what_batch_attention_cannot_honour_raises():
    (pages, q, cache), ours = setting("cpu"), flashinfer.BatchAttention(device="cpu")
    with raises_naming("use_profiler"):
        plan_mixed(ours, pages, ROWS, use_profiler=True)
    with pytest.raises(RuntimeError, match="plan"):
        ours.run(q, cache)
    plan_mixed(ours, pages, ROWS)
    for name in "profiler_buffer", "kv_cache_sf":
        with raises_naming(name):
            ours.run(q, cache, **{name: ONE})
    with raises_naming("max_tokens"):
        flashinfer.BatchAttention(device="cpu", max_batch=4)
