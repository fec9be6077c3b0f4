"""The FlashMLA adapter, against float64 and, where vLLM's build of it is there, the real one."""

import importlib
import math

import pytest

pytest.importorskip("torch")

from stepgraph.adapters import flash_mla
from stepgraph.tools.bench.peers.jobs import vllm_has

from support.bad_input import raises_naming
from support.latent import (
    DIM,
    HEADS,
    VALUE_DIM,
    LatentPages,
    attend_latent,
    gathered,
    records,
    top_slots,
)
from support.tensors import (
    assert_close,
    assert_logs_close,
    captured,
    integers,
    random,
    seeded,  # noqa: F401
    torch,
)

LENGTHS = [70, 0, 2, 128]  # the third row may have fewer keys than queries


def call(q, cache, table=None, lengths=None, library=flash_mla, **options):
    metadata = library.get_mla_metadata(lengths, q.shape[1] * q.shape[2], 1)
    return library.flash_mla_with_kvcache(q, cache, table, lengths, VALUE_DIM, *metadata, **options)


def sparse(q, cache, indices, **options):
    return call(q, cache, is_fp8_kvcache=True, indices=indices, **options)


def assert_results(found, out, lse):
    """`lse` is the reference's: [batch, tokens, heads], and -inf where a query sees nothing."""
    assert_close(found[0], out)
    assert_logs_close(found[1], lse.masked_fill(lse == -math.inf, math.inf).mT)


@pytest.mark.parametrize(
    ("tokens", "causal"),
    [(1, False), *(pytest.param(3, x, marks=pytest.mark.slow) for x in (True, False))],
)
def test_dense(device, tokens, causal):
    pages, q = LatentPages(device, 4), random(device, 4, tokens, HEADS, DIM)
    out = q.new_empty(4, tokens, HEADS, VALUE_DIM)
    step = pages.table, integers(device, LENGTHS)
    found = call(q, pages.k, *step, causal=causal, softmax_scale=0.06, out=out)
    assert found[0] is out
    assert_results(found, *attend_latent(q, pages.rows(LENGTHS), causal=causal, scale=0.06))


@pytest.mark.slow
def test_dense_on_records(device):
    pages, q = LatentPages(device, 4), random(device, 4, 1, HEADS, DIM)
    cache, pages.k = records(pages.k)
    found = call(q, cache, pages.table, integers(device, LENGTHS), is_fp8_kvcache=True)
    pages.table = pages.table.cpu()
    assert_results(found, *attend_latent(q, pages.rows(LENGTHS)))


def attend_listed(q, keys, **options):
    found = attend_latent(q.flatten(0, 1)[:, None], keys, **options)
    return [each[:, 0].unflatten(0, q.shape[:2]) for each in found]


@pytest.mark.slow
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn, torch.int8], ids=str)
def test_sparse(device, stored):
    k, q = LatentPages(device, 2).k, random(device, 3, 2, HEADS, DIM)
    cache, real = (k, k) if stored == torch.bfloat16 else records(k)
    indices = top_slots(k, 3, 2, 64)
    indices[1, 0] = -1
    found = call(q, cache.view(stored), indices=indices, is_fp8_kvcache=stored.itemsize == 1)
    assert_results(found, *attend_listed(q, gathered(real, indices)))


@pytest.mark.slow
def test_sparse_with_sinks_lengths_and_an_extra_cache(device):
    q, sinks = random(device, 3, 2, HEADS, DIM), 3 + random(device, HEADS, dtype=torch.float32)
    sinks[0], sinks[1] = -math.inf, math.inf
    (cache, real), (extra, extra_real) = (records(LatentPages(device, n).k) for n in (2, 1))
    indices, extra_indices = top_slots(cache, 3, 2, 64), top_slots(extra, 3, 2, 64)
    counts, extra_counts = [40, 0, 0], [64, 9, 0]
    more = {"extra_k_cache": extra, "extra_indices_in_kvcache": extra_indices}
    more |= {"topk_length": integers(device, counts), "attn_sink": sinks}
    found = sparse(q, cache, indices, extra_topk_length=integers(device, extra_counts), **more)
    for row in range(3):
        indices[row, :, counts[row] :] = extra_indices[row, :, extra_counts[row] :] = -1
    both = zip(gathered(real, indices), gathered(extra_real, extra_indices), strict=True)
    keys = [torch.cat(each) for each in both]
    assert_results(found, attend_listed(q, keys, sinks=sinks)[0], attend_listed(q, keys)[1])


def test_what_cannot_be_honoured_raises():
    pages, q = LatentPages("cpu", 2), random("cpu", 2, 1, HEADS, DIM)
    indices, lengths, cache = top_slots(pages.k, 2, 1, 8), integers("cpu", [3, 4]), pages.k
    good = {"q": q, "k_cache": cache, "block_table": pages.table, "cache_seqlens": lengths}
    good |= {"head_dim_v": VALUE_DIM, "tile_scheduler_metadata": flash_mla.get_mla_metadata()[0]}
    extra = {"extra_k_cache": cache, "extra_indices_in_kvcache": indices}
    for name, bad in [
        ("q", {"q": q[0]}),
        ("tile_scheduler_metadata", {"tile_scheduler_metadata": lengths}),
        ("num_splits", {"num_splits": lengths}),
        ("block_table", {"block_table": None}),
        ("out", {"out": torch.empty_like(q)}),
        ("is_fp8_kvcache", {"is_fp8_kvcache": True}),
        ("is_fp8_kvcache", {"k_cache": records(cache)[0]}),
        ("k_cache", {"k_cache": records(cache)[0][..., :584], "is_fp8_kvcache": True}),
        ("attn_sink", {"attn_sink": torch.zeros(1)}),
        ("topk_length", {"topk_length": lengths}),
        ("extra_k_cache", extra),
        ("causal", {"indices": indices, "causal": True}),
        ("indices", {"indices": indices[:, 0]}),
        ("topk_length", {"indices": indices, "topk_length": lengths[:1]}),
        ("extra_topk_length", {"indices": indices, "extra_topk_length": lengths}),
        ("extra_indices_in_kvcache", {"indices": indices, "extra_k_cache": cache}),
    ]:
        with raises_naming(name):
            flash_mla.flash_mla_with_kvcache(**good | bad)


@pytest.mark.gpu
def test_a_capture_follows_lengths_and_indices():
    pages, q = LatentPages("cuda", 4), random("cuda", 4, 1, HEADS, DIM)
    lengths, indices = integers("cuda", [1] * 4), top_slots(pages.k, 4, 1, 64)
    graph, (dense, listed) = captured(
        lambda: (call(q, pages.k, pages.table, lengths), call(q, pages.k, indices=indices))
    )
    lengths.copy_(torch.tensor(LENGTHS))
    indices.copy_(top_slots(pages.k, 4, 1, 64))
    graph.replay()
    assert_results(dense, *attend_latent(q, pages.rows(LENGTHS)))
    assert_results(listed, *attend_listed(q, gathered(pages.k, indices)))


def assert_libraries_agree(run):
    """Each is within 1% of the truth."""
    real = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
    ours, theirs = run(flash_mla), run(real)
    assert_close(ours[0], theirs[0], 2e-2)
    assert_logs_close(ours[1], theirs[1].cpu(), 2e-2)


# Not a skip, which --require-gpu would fail: FlashMLA is no requirement of the GPU tests.
if vllm_has("third_party/flashmla/flash_mla_interface.py"):

    @pytest.mark.gpu
    @pytest.mark.parametrize(("tokens", "causal"), [(1, False), (3, True), (3, False)])
    def test_dense_against_the_real_one(tokens, causal):
        pages, q = LatentPages("cuda", 4, 40), random("cuda", 4, tokens, HEADS, DIM)
        step = q, pages.k, pages.table, integers("cuda", [2500, 0, 2, 128])
        assert_libraries_agree(lambda x: call(*step, x, causal=causal, softmax_scale=0.06))

    @pytest.mark.gpu
    @pytest.mark.parametrize("with_sinks", [False, True])
    def test_sparse_against_the_real_one(with_sinks):
        cache, _ = records(LatentPages("cuda", 4).k)
        q, indices = random("cuda", 3, 2, 64, DIM), top_slots(cache, 3, 2, 256)  # its fewest heads
        indices[1, 0] = -1
        sinks = 5 + random("cuda", 64, dtype=torch.float32) if with_sinks else None
        assert_libraries_agree(lambda x: sparse(q, cache, indices, library=x, attn_sink=sinks))
