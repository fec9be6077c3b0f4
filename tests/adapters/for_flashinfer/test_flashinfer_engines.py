"""The rest of FlashInfer's decode wrapper, called as SGLang and vLLM call it."""

import functools
import random as draws

import pytest

pytest.importorskip("torch")

import stepgraph as sg
from stepgraph.adapters import flashinfer

from support.bad_input import raises_naming
from support.flashinfer import (
    count_made,
    decode_graph_wrapper,
    decode_wrapper,
    expected,
    graph_buffers,
    offsets,
    page_lists,
    plan_decode,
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
    random,
    seeded,  # noqa: F401
    slopes,
    torch,
)
from support.torch_cuda import Delay

LENGTHS = [1, 16, 0, 45]
BFLOAT16 = {"q_data_type": torch.bfloat16}


def decodes(lengths):
    return [(1, length) for length in lengths]


def setting(device, columns=4, size=16):
    pages = Pages(device, 4, columns, size)
    return pages, random(device, 4, HEADS, DIM), (pages.k, pages.v)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {}),
        ({"sm_scale": 0.2, "logits_soft_cap": 1.5}, {"scale": 0.2, "soft_cap": 1.5}),
        ({"window_left": 7, "q_scale": 2.0}, {"window": 8, "scale": 2 * DIM**-0.5}),
        ({"pos_encoding_mode": "ALIBI"}, {"slopes": slopes("cpu")}),
    ],
    ids=lambda options: "-".join(options),
)
def test_forward_replaces_the_plans_options_with_its_own(device, given, meant):
    (pages, q, cache), ours = setting(device), decode_wrapper(device)
    planned = {"window_left": 2, "sm_scale": 0.5, "logits_soft_cap": 0.5}
    ours.begin_forward(*page_lists(pages, LENGTHS), *sizes(pages), **BFLOAT16, **planned)
    result = ours.forward_return_lse(q, cache, **given)
    verify(result, q, pages, decodes(LENGTHS), **meant)
    assert torch.equal(ours.forward(q, cache, **given), result[0])
    ours.end_forward()
    assert torch.equal(ours.run(q, cache, q_scale=given.get("q_scale")), result[0])

    plan_decode(ours, pages, LENGTHS, **planned)
    meant = {"window": 3, "scale": 0.5, "soft_cap": 0.5}
    verify(ours.run_return_lse(q, cache), q, pages, decodes(LENGTHS), **meant)


@pytest.mark.parametrize("as_table", [False, True])
def test_another_window_sees_the_lists_as_they_were_planned(device, as_table):
    (pages, q, cache), ours = setting(device), decode_wrapper(device)
    lists, table = page_lists(pages, LENGTHS), pages.table.clone()
    ours.plan(*lists, *sizes(pages), **BFLOAT16, block_tables=table if as_table else None)
    for each in *lists, table:
        each.zero_()
    verify(ours.forward_return_lse(q, cache, window_left=20), q, pages, decodes(LENGTHS), window=21)


@pytest.mark.parametrize("graphs", [False, True])
def test_steps_with_their_offsets_on_the_host(device, graphs):
    """As vLLM plans. All but the first differ from the one before in their lists or one setting."""
    pages, q, cache = setting(device, 20)
    ours = decode_graph_wrapper(device, pages) if graphs else decode_wrapper(device)

    def plan(lengths, scale, spoil=0):
        indptr, indices, last = page_lists(pages, lengths)
        lists = indptr.cpu(), indices, last.cpu() + spoil
        ours.plan(*lists, *sizes(pages), **BFLOAT16, sm_scale=scale)

    steps = LENGTHS, [17, 0, 3, 46], [18, 1, 4, 47], [19, 320, 5, 48], [1, 2, 3, 4], [2, 3, 4, 5]
    for lengths, scale in zip(steps, [0.1] * 5 + [0.2], strict=True):
        plan(lengths, scale)
        with raises_naming("last_page_len"):
            plan(lengths, scale, spoil=16)
        verify(ours.run_return_lse(q, cache), q, pages, decodes(lengths), scale=scale)
        result = ours.forward_return_lse(q, cache, window_left=7)
        verify(result, q, pages, decodes(lengths), window=8)
        if graphs:
            assert torch.equal(
                ours._buffers["paged_kv_indptr_buffer"], page_lists(pages, lengths)[0]
            )


def test_sglangs_steps(device):
    """Pages of one token, lists written straight into the buffers, and options for each layer."""
    pages, q, _ = setting(device, 45, 1)
    cache, (indptr, indices, last) = (pages.k[:, 0], pages.v[:, 0]), graph_buffers(pages)
    ours = decode_wrapper(device, "NHD", True, False, indptr, indices, last.fill_(1))
    assert ours.is_cuda_graph_enabled
    layer = {"sm_scale": 0.1, "logits_soft_cap": 0.0, "k_scale": None, "v_scale": None}

    def begin(lengths, **extra):
        starts, listed, _ = page_lists(pages, lengths)
        indptr.copy_(starts)
        ours._paged_kv_indices_buf[: len(listed)] = listed
        options = {"data_type": torch.bfloat16, "fixed_split_size": None, **BFLOAT16, **extra}
        ours.begin_forward(indptr, indices, last, *sizes(pages), non_blocking=True, **options)

    begin([1] * 4)
    graph, out = recorded(device, lambda: ours.forward(q, cache, **layer))
    ours.begin_forward = functools.partial(flashinfer.fast_decode_plan, ours)
    for lengths in [45] * 4, LENGTHS:
        pages.table = pages.table.flip(0)
        begin(lengths, global_override_indptr_cpu=offsets("cpu", lengths))
        graph.replay()
        assert_close(out, expected(q, pages, decodes(lengths), scale=0.1)[0])


def test_vllms_steps(device):
    """Offsets and lengths on the host, and a check of each layer against the plan."""
    pages, q, cache = setting(device)
    ours, out = decode_graph_wrapper(device, pages), torch.empty_like(q)
    options = {"sm_scale": 0.1, "window_left": 20, "fixed_split_size": -1, **BFLOAT16}

    def lists(lengths):
        indptr, indices, last = page_lists(pages, lengths)
        return indptr.cpu(), indices, last.cpu(), *sizes(pages)

    ours.plan(*lists([1] * 4), seq_lens=torch.ones(4).int(), o_data_type=q.dtype, **options)
    scales = {"q_scale": 1.0, "k_scale": 1.0, "v_scale": 1.0}
    graph, _ = recorded(device, lambda: ours.run(q, cache, out=out, sinks=None, **scales))
    for lengths in LENGTHS, [64, 33, 0, 0]:
        flashinfer.fast_decode_plan(ours, *lists(lengths), **options)
        assert (ours._window_left, ours._logits_soft_cap, ours._sm_scale) == (20, 0.0, 0.1)
        graph.replay()
        assert_close(out, expected(q, pages, decodes(lengths), scale=0.1, window=21)[0])


@pytest.mark.parametrize("given", [{"window_left": 3}, {"pos_encoding_mode": "ALIBI"}], ids=str)
def test_a_capture_needs_an_earlier_forward_with_options_that_were_not_planned(device, given):
    pages, q, cache = setting(device)
    ours = decode_graph_wrapper(device, pages)
    plan_decode(ours, pages, LENGTHS)
    with raises_naming(next(iter(given))):
        recorded(device, lambda: ours.forward(q, cache, **given))
    eager = ours.forward(q, cache, **given)
    graph, out = recorded(device, lambda: ours.forward(q, cache, **given))
    graph.replay()
    assert torch.equal(out, eager)


def test_a_fast_plan_takes_both_types_from_data_type_and_may_replace_plan(device):
    (pages, q, cache), ours = setting(device), decode_wrapper(device)
    ours.plan = functools.partial(flashinfer.fast_decode_plan, ours)
    ours.plan(*page_lists(pages, LENGTHS), *sizes(pages), data_type="bfloat16")
    verify(ours.run_return_lse(q, cache), q, pages, decodes(LENGTHS))


@pytest.mark.parametrize("host_copy", [[0, 1, 2, 5], [0, 1, 2, 2, 6], [0, 2, 1, 2, 5]])
def test_a_bad_host_copy_of_indptr_raises(host_copy):
    pages, ours = Pages("cpu", 4), decode_wrapper("cpu")
    extra = {"global_override_indptr_cpu": torch.tensor(host_copy)}
    with raises_naming("global_override_indptr_cpu"):
        flashinfer.fast_decode_plan(ours, *page_lists(pages, LENGTHS), *sizes(pages), **extra)


@pytest.mark.gpu
def test_a_fast_plan_does_not_wait():
    pages, q, cache = setting("cuda", 45, 1)
    ours, lists = decode_graph_wrapper("cuda", pages), page_lists(pages, LENGTHS)
    extra = {"global_override_indptr_cpu": lists[0].cpu(), **BFLOAT16}
    plan = functools.partial(flashinfer.fast_decode_plan, ours, *lists, *sizes(pages), **extra)
    plan()
    delay = Delay(torch)
    plan()
    delay.assert_running()
    verify(ours.run_return_lse(q, cache), q, pages, decodes(LENGTHS))


def test_the_graph_wrapper_fills_its_buffers(device):
    pages, q, cache = setting(device)
    buffers = graph_buffers(pages)
    ours = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(device), *buffers)
    plan_decode(ours, pages, LENGTHS)
    for buffer, values in zip(buffers, page_lists(pages, LENGTHS), strict=True):
        assert torch.equal(buffer[: len(values)], values)
    verify(ours.run_return_lse(q, cache), q, pages, decodes(LENGTHS))
    assert ours.is_cuda_graph_enabled


def test_what_a_wrapper_says_of_itself():
    ours = decode_wrapper("cpu", use_tensor_cores=True)
    found = ours.is_cuda_graph_enabled, ours.use_tensor_cores, ours.resolved_backend, ours.device
    assert found == (False, True, "stepgraph", torch.device("cpu"))
    ours.prewarm_paged_kv_stride_variant()
    with raises_naming("variant"):
        ours.prewarm_paged_kv_stride_variant("equal")
    with pytest.raises(RuntimeError, match="plan"):
        ours.forward(*setting("cpu")[1:])


@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_plan_may_declare_sinks(has_sinks):
    (pages, q, cache), ours = setting("cpu"), decode_wrapper("cpu", batch_invariant=True)
    plan_decode(ours, pages, LENGTHS, has_sinks=has_sinks, v_sf_swizzled=False)
    wrong, right = [torch.randn(HEADS), None][:: -1 if has_sinks else 1]
    verify(ours.run_return_lse(q, cache, sinks=right), q, pages, decodes(LENGTHS), sinks=right)
    with raises_naming("has_sinks"):
        ours.run(q, cache, sinks=wrong)


def test_a_workspace_of_the_size_asked_for_is_enough(device):
    (pages, q, cache), ours = setting(device), decode_wrapper(device)
    arguments, options = (*page_lists(pages, LENGTHS), *sizes(pages)), {"fixed_split_size": 1}
    size, int_size = ours.workspace_size(*arguments, **BFLOAT16, **options)
    with pytest.raises(RuntimeError, match="plan"):
        ours.run(q, cache)
    ours.reset_workspace_buffer(workspace(device)[: size - 1], torch.empty(int_size))
    with raises_naming("workspace"):
        plan_decode(ours, pages, LENGTHS, **options)
    ours.reset_workspace_buffer(workspace(device)[:size], torch.empty(int_size))
    for lengths in LENGTHS, [20]:
        pages.table = pages.table[: len(lengths)]
        plan_decode(ours, pages, lengths, **options)
        verify(
            ours.run_return_lse(q[: len(lengths)], cache),
            q[: len(lengths)],
            pages,
            decodes(lengths),
        )


def test_plans_that_each_fit_the_workspace_do_so_in_any_order():
    ours, options = decode_wrapper("cpu"), {"fixed_split_size": 1}
    steps = [(Pages("cpu", 16, 2), [20] * 16), (Pages("cpu", 1, 32), [500])]
    size = max(
        ours.workspace_size(*page_lists(*step), *sizes(step[0]), **BFLOAT16, **options)[0]
        for step in steps
    )
    ours.reset_workspace_buffer(workspace("cpu")[:size], torch.empty(0))
    for pages, lengths in steps:
        plan_decode(ours, pages, lengths, **options)
        q = random("cpu", len(lengths), HEADS, DIM)
        verify(ours.run_return_lse(q, (pages.k, pages.v)), q, pages, decodes(lengths))


def test_the_same_plan_may_follow_a_new_workspace():
    (pages, q, cache), ours = setting("cpu"), decode_wrapper("cpu")
    for _ in range(2):
        ours.reset_workspace_buffer(workspace("cpu"), torch.empty(0))
        plan_decode(ours, pages, LENGTHS)
        verify(ours.run_return_lse(q, cache), q, pages, decodes(LENGTHS))


def test_a_workspace_that_a_graph_may_use_cannot_be_replaced():
    pages = Pages("cpu", 4)
    ours = decode_graph_wrapper("cpu", pages)
    ours.reset_workspace_buffer(workspace("cpu"), torch.empty(0))
    plan_decode(ours, pages, LENGTHS)
    with raises_naming("float_workspace_buffer"):
        ours.reset_workspace_buffer(workspace("cpu"), torch.empty(0))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint32], ids=str)
def test_lists_may_have_any_type_stride_and_first_offset(device, dtype):
    (pages, q, cache), ours = setting(device), decode_wrapper(device)
    indptr, indices, last = page_lists(pages, LENGTHS)
    lists = indptr + 2, torch.cat((indices[:2], indices)), last
    lists = (each.repeat_interleave(2).to(dtype)[::2] for each in lists)
    ours.plan(*lists, *sizes(pages), **BFLOAT16)
    verify(ours.run_return_lse(q, cache), q, pages, decodes(LENGTHS))


@pytest.mark.slow
def test_wide_and_long_plans_in_turn_keep_their_objects(monkeypatch):
    made, ours = count_made(monkeypatch, sg.DecodeAttention), decode_wrapper("cpu")
    generator, indices = draws.Random(0), torch.arange(40_000).int()
    for _ in range(60):
        batch = generator.choice([1, 2, 3, 5, 20, 40, 60])
        lengths = [generator.randint(1, len(indices) // batch) for _ in range(batch)]
        ours.plan(
            offsets("cpu", lengths), indices, torch.ones(batch).int(), HEADS, KV_HEADS, DIM, 1
        )
    assert 1 < len(made) <= 8
