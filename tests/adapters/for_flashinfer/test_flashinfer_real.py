"""The FlashInfer adapter against the real library, where that is installed, on the same calls."""

import importlib
import importlib.util

import pytest

pytest.importorskip("torch")

from stepgraph.adapters import flashinfer

from support.flashinfer import (
    append_rows,
    assert_agree,
    decode_graph_wrapper,
    page_lists,
    plan_decode,
    plan_mixed,
    plan_prefill,
    prefill_graph_wrapper,
    prefill_wrapper,
    queries,
    ragged_lists,
    sizes,
)
from support.latent import LatentPages, latent_plan
from support.tensors import (
    DIM,
    HEADS,
    KV_HEADS,
    Pages,
    captured,
    random,
    seeded,  # noqa: F401
    torch,
)

ROWS = [(5, 5), (1, 16), (70, 2048), (1, 333)]
LATER = [(1, 2000), (30, 30), (4, 17), (2, 900)]


def assert_libraries_agree(call):
    ours, theirs = (call(each) for each in (flashinfer, importlib.import_module("flashinfer")))
    assert_agree(ours, theirs)


def setting(planned, tokens):
    pages = Pages("cuda", 4, 128)
    dim = 64 if "window_left" in planned else DIM  # what the benchmarks have compiled
    pages.k, pages.v = pages.k[..., :dim], pages.v[..., :dim]
    cache = torch.stack((pages.k, pages.v), 1).to(planned.get("kv_data_type", torch.bfloat16))
    return pages, random("cuda", tokens, HEADS, dim), cache


# Not a skip, which --require-gpu would fail: FlashInfer is no requirement of the GPU tests.
if importlib.util.find_spec("flashinfer"):
    pytestmark = pytest.mark.gpu

    @pytest.mark.parametrize(
        ("planned", "scales"),
        [
            ({}, {}),
            ({"sm_scale": 0.05, "q_len_per_req": 4}, {"q_scale": 2.0, "v_scale": 0.5}),
            ({"kv_data_type": torch.float8_e4m3fn}, {"k_scale": 0.5, "v_scale": 2.0}),
            ({"window_left": 20}, {}),
        ],
        ids=["plain", "draft", "fp8", "window"],
    )
    def test_decode(planned, scales):
        pages, q, cache = setting(planned, 4 * planned.get("q_len_per_req", 1))

        def call(library):
            wrapper = decode_graph_wrapper("cuda", pages, library=library, backend="fa2")
            plan_decode(wrapper, pages, [5, 16, 2048, 333], **planned)
            return wrapper.run(q, cache, return_lse=True, **scales)

        assert_libraries_agree(call)

    def test_forward_after_a_fast_plan():
        pages, q, cache = setting({}, 4)
        lengths = [5, 16, 2048, 333]
        lists = page_lists(pages, lengths)

        def call(library):
            wrapper = decode_graph_wrapper("cuda", pages, library=library, backend="fa2")
            plan_decode(wrapper, pages, lengths, sm_scale=0.5)
            options = {"data_type": q.dtype, "global_override_indptr_cpu": lists[0].cpu()}
            library.fast_decode_plan(wrapper, *lists, *sizes(pages), **options)
            return wrapper.forward_return_lse(q, cache, sm_scale=0.05)

        assert_libraries_agree(call)

    @pytest.mark.parametrize(
        ("planned", "given"),
        [
            ({}, {}),
            ({"causal": True, "sm_scale": 0.05}, {"q_scale": 2.0, "v_scale": 0.5}),
            ({"causal": True}, {"lse_base": "ln", "lse_layout": "HN"}),
            ({"kv_data_type": torch.float8_e4m3fn}, {"k_scale": 0.5, "v_scale": 2.0}),
            ({"causal": True, "window_left": 20}, {}),
            ({"window_left": 20}, {}),
        ],
        ids=["plain", "causal", "lse", "fp8", "window", "open-window"],
    )
    def test_prefill(planned, given):
        pages, q, cache = setting(planned, len(queries("cpu", ROWS)))

        def call(library):
            wrapper = prefill_wrapper("cuda", library=library, backend="fa2")
            plan_prefill(wrapper, pages, ROWS, **planned)
            return wrapper.run_return_lse(q, cache, **given)

        assert_libraries_agree(call)

    def test_a_captured_forward_of_prefill():
        pages, q, cache = setting({}, len(queries("cpu", ROWS)))

        def call(library):
            wrapper = prefill_graph_wrapper("cuda", pages, library=library, backend="fa2")
            plan_prefill(wrapper, pages, ROWS)
            wrapper.forward(q, cache, causal=True)
            graph, result = captured(lambda: wrapper.forward_return_lse(q, cache, causal=True))
            plan_prefill(wrapper, pages, LATER)
            graph.replay()
            return [each[: len(queries("cpu", LATER))].clone() for each in result]

        assert_libraries_agree(call)

    @pytest.mark.parametrize(("causal", "cap"), [(False, 0.0), (True, 0.0), (True, 2.0)])
    def test_batch_attention(causal, cap):
        pages, q, cache = setting({}, len(queries("cpu", ROWS)))

        def call(library):
            wrapper = library.BatchAttention()
            plan_mixed(wrapper, pages, ROWS, causal=causal, logits_soft_cap=cap)
            return wrapper.run(q, cache, k_scale=0.5, v_scale=2.0, logits_soft_cap=cap)

        assert_libraries_agree(call)

    @pytest.mark.parametrize("causal", [False, True])
    def test_latent_heads(causal):
        pages, q = LatentPages("cuda", 4, 32), random("cuda", 77, 16, 576)
        parts = [each.split([512, 64], -1) for each in (q, pages.k[:, :, 0])]

        def call(library):
            workspace = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
            wrapper = library.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
            wrapper.plan(*latent_plan(pages, ROWS, causal))
            return wrapper.run(*parts[0], *parts[1], return_lse=True)

        assert_libraries_agree(call)

    def test_append():
        pages, q, cache = setting({}, len(queries("cpu", ROWS)))
        new, theirs = random("cuda", 2, len(q), KV_HEADS, DIM), cache.clone()
        append_rows(new, cache, ragged_lists(pages, ROWS))
        real = importlib.import_module("flashinfer")
        append_rows(new, theirs, ragged_lists(pages, ROWS), library=real)
        assert torch.equal(cache, theirs)
