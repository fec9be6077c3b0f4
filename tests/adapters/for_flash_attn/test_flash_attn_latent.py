"""FlashAttention-3's `qv`, which is how vLLM and SGLang run latent heads on it."""

import importlib

import pytest

pytest.importorskip("torch")

from stepgraph.adapters import _ops
from stepgraph.adapters import flash_attn_interface as fa3
from stepgraph.tools.bench.peers.jobs import vllm_has

from support.bad_input import raises_naming
from support.flash_attn import starts
from support.latent import DIM, HEADS, VALUE_DIM, LatentPages, attend_latent, attend_ragged
from support.tensors import (
    assert_close,
    assert_gradients_close,
    assert_logs_close,
    attend_rows,
    integers,
    random,
    seeded,  # noqa: F401
    torch,
)

pytestmark = pytest.mark.slow

DECODES, MIXED = [(1, 128), (1, 70), (1, 3)], [(1, 128), (20, 70), (3, 3)]


def halves(x):
    return x.split([VALUE_DIM, DIM - VALUE_DIM], -1)


def as_vllm(library, q, pages, rows):
    (q_v, q), (v, k), (queries, lengths) = halves(q), halves(pages.k), zip(*rows, strict=True)
    step = {"cu_seqlens_q": starts(q.device, queries), "seqused_k": integers(q.device, lengths)}
    step |= {"max_seqlen_q": max(queries), "max_seqlen_k": max(lengths), "block_table": pages.table}
    options = {"causal": True, "return_softmax_lse": True, "fa_version": 3}
    return library.flash_attn_varlen_func(q=q, k=k, v=v, q_v=q_v, **step, **options)


@pytest.mark.parametrize("rows", [DECODES, MIXED], ids=["decodes", "mixed"])
def test_vllms_q_v_whose_default_scale_is_that_of_q(device, rows):
    pages, q = LatentPages(device, 3), random(device, sum(n for n, _ in rows), HEADS, DIM) / 3
    out, lse = as_vllm(fa3, q, pages, rows)
    wanted, logs = attend_ragged(q, pages.rows([n for _, n in rows]), rows, scale=64**-0.5)
    assert_close(out, wanted)
    assert_logs_close(lse, logs.T)


@pytest.mark.parametrize("apart", [False, True])
def test_new_tokens_are_stored_and_slices_of_one_cache_are_not_copied(device, apart, monkeypatch):
    pages, q = LatentPages(device, 3), random(device, 3, 2, HEADS, DIM)
    v_cache, k_cache = (x.contiguous() if apart else x for x in halves(pages.k))
    new, cached = random(device, 3, 2, 1, DIM), [126, 63, 0]
    keys = [torch.cat(each) for each in zip(pages.rows(cached), new, strict=True)]
    read, decode = [], _ops.decode
    monkeypatch.setattr(_ops, "decode", lambda *x, **y: read.append(x[1]) or decode(*x, **y))
    (qv, rotary), (v, k) = halves(q), halves(new)
    step = {"cache_seqlens": integers(device, cached), "page_table": pages.table, "causal": True}
    out = fa3.flash_attn_with_kvcache(rotary, k_cache, v_cache, k, v, qv, **step)
    assert_close(out, attend_latent(q, keys)[0])
    assert (read[0].data_ptr() == v_cache.data_ptr()) != apart
    pages.k = torch.cat((v_cache, k_cache), -1)
    assert all(map(torch.equal, pages.rows([n + 2 for n in cached]), keys))


def test_gradients_reach_slices_of_one_array():
    q, k = (random("cpu", 2, 9, heads, 128).requires_grad_() for heads in (4, 2))
    (qv, q_part), (v, k_part) = q.split([96, 32], -1), k.split([96, 32], -1)
    out, (expected, _) = (
        fa3.flash_attn_func(q_part, k_part, v, None, True, qv),
        attend_rows(q, k, v),
    )
    assert_close(out, expected)
    assert_gradients_close(out, expected, (q, k))


def test_qv_cannot_go_with_fp8():
    q = random("cpu", 1, 2, 2, 64).to(torch.float8_e4m3fn)
    with raises_naming("qv"):
        fa3.flash_attn_func(q, q, q, qv=q)


# Not a skip, which --require-gpu would fail: vLLM's fork is no requirement of the GPU tests.
if vllm_has("vllm_flash_attn/_vllm_fa3_C.abi3.so"):

    @pytest.mark.gpu
    @pytest.mark.parametrize("rows", [DECODES, MIXED], ids=["decodes", "mixed"])
    def test_vllms_fork_agrees(rows):
        pages, q = LatentPages("cuda", 3), random("cuda", sum(n for n, _ in rows), HEADS, DIM) / 3
        real = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")
        ours, theirs = (as_vllm(each, q, pages, rows) for each in (fa3, real))
        assert_close(ours[0], theirs[0], 2e-2)
        assert_logs_close(ours[1], theirs[1].cpu(), 2e-2)
