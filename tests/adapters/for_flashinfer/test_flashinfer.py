"""FlashInfer's decode wrapper, against the definition."""

import math

import pytest

pytest.importorskip("torch")

from stepgraph.adapters._flashinfer.arguments import alibi_slopes

from support.bad_input import raises_naming
from support.flashinfer import decode_graph_wrapper as graph_wrapper
from support.flashinfer import decode_wrapper as wrapper
from support.flashinfer import page_lists
from support.flashinfer import plan_decode as plan
from support.tensors import (
    DIM,
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    Pages,
    assert_close,
    assert_logs_close,
    attend_rows,
    captured,
    integers,
    peak_bytes,
    random,
    seeded,  # noqa: F401
    slopes,
    torch,
)

LENGTHS = [1, 16, 0, 45]


def verify(result, q, pages, lengths, **options):
    by_row = q.unflatten(0, (len(lengths), -1))
    out, lse = attend_rows(by_row, *pages.rows(lengths), **options)
    assert_close(result[0], out.flatten(0, 1))
    assert_logs_close(result[1], lse.flatten(0, 1) / math.log(2))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("joint", [False, True])
def test_layouts(device, layout, joint):
    pages, q, ours = Pages(device, 4), random(device, 4, HEADS, DIM), wrapper(device, layout)
    cache = [x if layout == "NHD" else x.transpose(1, 2).contiguous() for x in (pages.k, pages.v)]
    cache = torch.stack(cache, 1) if joint else tuple(cache)
    plan(ours, pages, LENGTHS)
    result = ours.run(q, cache, return_lse=True)
    verify(result, q, pages, LENGTHS)
    assert torch.equal(ours.run(q, cache), result[0])


def test_pages_of_one_token_may_lack_that_axis(device):
    pages, q, ours = Pages(device, 4, 45, 1), random(device, 4, HEADS, DIM), wrapper(device)
    plan(ours, pages, LENGTHS)
    verify(ours.run(q, torch.cat((pages.k, pages.v), 1), return_lse=True), q, pages, LENGTHS)


@pytest.mark.parametrize(
    ("planned", "meant"),
    [
        ({"window_left": 7, "sm_scale": 0.2}, {"window": 8, "scale": 0.2}),
        ({"logits_soft_cap": 1.5}, {"soft_cap": 1.5}),
        ({"pos_encoding_mode": "ALIBI"}, {"slopes": slopes("cpu")}),
        ({"q_len_per_req": 4}, {}),
        ({"fixed_split_size": 1, "logits_soft_cap": -1.0}, {}),
        ({"disable_split_kv": True, "logits_soft_cap": 0.0}, {}),
    ],
    ids=lambda options: "-".join(options),
)
def test_options_of_the_plan(device, planned, meant):
    pages, ours, lengths = Pages(device, 3), wrapper(device), [4, 64, 23]
    q = random(device, 3 * planned.get("q_len_per_req", 1), HEADS, DIM)
    plan(ours, pages, lengths, **planned)
    verify(ours.run(q, (pages.k, pages.v), return_lse=True), q, pages, lengths, **meant)


def test_slopes_for_a_head_count_that_is_no_power_of_two():
    exponents = -alibi_slopes(6, torch.device("cpu")).log2()
    assert exponents.tolist() == [2, 4, 6, 8, 1, 3]


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_scales_sinks_and_given_results(device, stored):
    pages, q, ours = Pages(device, 4), random(device, 4, HEADS, DIM), wrapper(device)
    cache, sinks = (pages.k.to(stored), pages.v.to(stored)), torch.randn(HEADS, device=device)
    pages.k, pages.v = cache[0].float() * 0.25, cache[1].float() * 4
    out, lse = torch.empty_like(q), torch.empty(4, HEADS, device=device)
    plan(ours, pages, LENGTHS, kv_data_type=stored)
    scales = {"q_scale": 2.0, "k_scale": 0.25, "v_scale": 4.0}
    assert ours.run(q, cache, out=out, lse=lse, sinks=sinks, **scales) is out
    verify((out, lse), 2 * q, pages, LENGTHS, sinks=sinks)


def test_batches_and_lengths_may_grow_and_indices_be_on_the_host(device):
    ours = wrapper(device)
    for lengths in [3], [0, 0], [16, 200, 1], [5, 6]:
        pages, q = Pages(device, len(lengths), 13), random(device, len(lengths), HEADS, DIM)
        pages.table = pages.table.cpu()
        plan(ours, pages, lengths)
        verify(ours.run(q, (pages.k, pages.v), return_lse=True), q, pages, lengths)


def plan_tokens(planned, lengths):
    """Plans rows that lie end to end in pages of one token."""
    indptr = torch.tensor([0, *lengths]).cumsum(0).int()
    lists = indptr, torch.arange(sum(lengths)).int(), torch.ones(len(lengths)).int()
    planned.plan(*lists, HEADS, KV_HEADS, DIM, 1, q_data_type=torch.bfloat16)


@pytest.mark.parametrize("max_length", [None, 1 << 17])
@pytest.mark.parametrize("order", [1, -1], ids=["wide-long", "long-wide"])
def test_a_plan_takes_no_more_memory_for_the_plans_before_it(order, max_length):
    first, second = [[10] * 300, [70_000]][::order]
    new, used = (wrapper("cpu", max_length=max_length) for _ in range(2))
    plan_tokens(used, first)
    with peak_bytes("cpu") as on_new:
        plan_tokens(new, second)
    with peak_bytes("cpu") as on_used:
        plan_tokens(used, second)
    assert on_used.bytes < on_new.bytes + (1 << 20) < 48 << 20


def test_a_plans_memory_is_in_step_with_its_keys():
    """One block table for these rows would have 64 million entries, and take 2 GB to send."""
    ours = wrapper("cpu")
    with peak_bytes("cpu") as peak:
        plan_tokens(ours, [32_000] + [2] * 2_000)
    assert peak.bytes < 100 << 20


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 4])
def test_rows_of_very_different_lengths(device, tokens):
    ours, pages = wrapper(device), Pages(device, 1, 3000, 1)
    skewed = [4, 5] * 30 + [3000, 0, 900] + [6] * 60
    for lengths in skewed, [4, 16, 45], skewed[::-1]:
        q = random(device, len(lengths) * tokens, HEADS, DIM)
        pages.table = torch.randint(3000, (len(lengths), 3000), dtype=torch.int32).to(device)
        plan(ours, pages, lengths, q_len_per_req=tokens)
        verify(ours.run(q, (pages.k, pages.v), return_lse=True), q, pages, lengths)


def test_numbers_may_be_tensors(device):
    pages, q, ours = Pages(device, 4), random(device, 4, HEADS, DIM), wrapper(device)
    numbers = HEADS, KV_HEADS, DIM, PAGE_SIZE, 7, 0.0, 0.25, 0.5
    *sizes, window, cap, scale, half = (torch.tensor(each, device=device) for each in numbers)
    options = {"window_left": window, "logits_soft_cap": cap, "sm_scale": scale}
    ours.plan(*page_lists(pages, LENGTHS), *sizes, q_data_type=torch.bfloat16, **options)
    result = ours.run(q, (pages.k, pages.v), return_lse=True, q_scale=half, window_left=window)
    verify(result, q, pages, LENGTHS, window=8, scale=0.125)


def test_a_table_and_lengths_replace_the_lists(device):
    pages, q, ours = Pages(device, 4), random(device, 4, HEADS, DIM), wrapper(device)
    plan(ours, pages, [1] * 4, block_tables=pages.table, seq_lens=integers(device, LENGTHS))
    verify(ours.run(q, (pages.k, pages.v), return_lse=True), q, pages, LENGTHS)


@pytest.mark.gpu
def test_a_captured_run_follows_later_plans():
    pages, q = Pages("cuda", 4, 64), random("cuda", 4, HEADS, DIM)
    ours = graph_wrapper("cuda", pages)
    plan(ours, pages, [1] * 4)
    graph, result = captured(lambda: ours.run(q, (pages.k, pages.v), return_lse=True))
    for lengths in LENGTHS, [1024, 0, 700, 1]:
        pages.table = pages.table.flip(0)
        plan(ours, pages, lengths)
        graph.replay()
        verify(result, q, pages, lengths)


def test_a_wrapper_for_graphs_refuses_what_a_graph_would_miss():
    pages = Pages("cpu", 4)
    ours = graph_wrapper("cpu", pages, max_length=50)
    plan(ours, pages, LENGTHS)
    with raises_naming("window"):
        plan(ours, pages, LENGTHS, window_left=3)
    with raises_naming("max_length"):
        plan(ours, pages, [51, 1, 1, 1])
    with pytest.raises(RuntimeError, match="plan"):
        ours.run(random("cpu", 4, HEADS, DIM), (pages.k, pages.v))
    with raises_naming("last_page_len"):
        plan(ours, Pages("cpu", 2), [1, 1])


@pytest.mark.parametrize(
    "options",
    [
        {"pos_encoding_mode": "ROPE_LLAMA"},
        {"logits_soft_cap": 3.0, "pos_encoding_mode": "ALIBI"},
        {"window_right": 2},
        {"is_causal": False, "q_len_per_req": 2},
        {"o_data_type": "float32"},
        {"kv_data_type": torch.int8},
        {"seq_lens": torch.tensor([17, 16, 0, 45])},
        {"use_token_head_sf": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_plan_that_cannot_be_honoured_raises(options):
    with raises_naming(next(iter(options))):
        plan(wrapper("cpu"), Pages("cpu", 4), LENGTHS, **options)


@pytest.mark.parametrize(
    ("name", "indptr", "last"),
    [("indptr", [0, 3, 2], [1, 1]), ("indptr", [0, 2, 5], [1, 1]), ("last_page_len", [0, 4], [17])],
)
def test_bad_page_lists_raise(name, indptr, last):
    lists = (integers("cpu", each) for each in (indptr, [0, 1, 2, 3], last))
    with raises_naming(name):
        wrapper("cpu").plan(*lists, HEADS, KV_HEADS, DIM, PAGE_SIZE)


def test_fractional_lengths_are_not_rounded():
    lists = integers("cpu", [0, 1]), integers("cpu", [0]), torch.tensor([1.5])
    with raises_naming("last_page_len"):
        wrapper("cpu").plan(*lists, HEADS, KV_HEADS, DIM, PAGE_SIZE)


@pytest.mark.parametrize(
    "options",
    [{"window_left": 3}, {"kv_cache_sf": torch.ones(1)}, {"q": torch.ones(3, HEADS, DIM)}],
    ids=lambda options: next(iter(options)),
)
def test_a_run_that_cannot_be_honoured_raises(options):
    pages, ours = Pages("cpu", 4), wrapper("cpu")
    plan(ours, pages, LENGTHS)
    arguments = {"q": random("cpu", 4, HEADS, DIM), "paged_kv_cache": (pages.k, pages.v)}
    with raises_naming(next(iter(options))):
        ours.run(**arguments | options)
