"""FlashInfer's MLA wrapper, and its function that fills a latent cache."""

import math

import pytest

pytest.importorskip("torch")

import stepgraph as sg
from stepgraph.adapters import flashinfer
from stepgraph.kernels.mixed.plan import MixedLimits

from support.bad_input import raises_naming
from support.latent import DIM, HEADS, SCALE, VALUE_DIM, LatentPages, attend_ragged, latent_plan
from support.tensors import assert_close, assert_logs_close, random, seeded, torch  # noqa: F401

ROWS, LATER = [(1, 128), (5, 70), (3, 3)], [(4, 9), (1, 65), (2, 100)]
SIZES = "num_heads head_dim_ckv head_dim_kpe page_size causal sm_scale q_data_type kv_data_type"


class Step:
    def __init__(self, device, workspace_bytes=128 << 20, **keywords):
        self.pages, self.q = LatentPages(device, 3), random(device, 9, HEADS, DIM)
        self.cache, self.planned = self.pages.k[:, :, 0], latent_plan(self.pages, ROWS)
        self.sizes = dict(zip(SIZES.split(), self.planned[4:], strict=True))
        workspace = torch.zeros(workspace_bytes, dtype=torch.uint8, device=device)
        self.wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace, **keywords)

    def expected(self, rows=ROWS, **options):
        q, keys = self.q[: sum(n for n, _ in rows)], self.pages.rows([n for _, n in rows])
        return attend_ragged(q, keys, rows, scale=SCALE, **options)


def halves(x):
    return x.split([VALUE_DIM, DIM - VALUE_DIM], -1)


@pytest.mark.slow
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("apart", [False, True])
def test_positional_lists_and_split_tensors(device, causal, apart):
    step = Step(device)
    step.wrapper.plan(*latent_plan(step.pages, ROWS, causal))
    parts = [x.contiguous() if apart else x for x in (*halves(step.q), *halves(step.cache))]
    out, lse = step.wrapper.run(*parts, return_lse=True)
    wanted, logs = step.expected(causal=causal)
    assert_close(out, wanted)
    assert_logs_close(lse, logs * math.log2(math.e))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["csr", "dense"])
def test_metadata_and_packed_tensors_with_too_little_workspace(device, form):
    step, sinks = Step(device, 16), random(device, HEADS, dtype=torch.float32) + 4
    starts, *_, lengths = lists = step.planned[:4]
    metadata = getattr(flashinfer.MLAPlanMetadata, form)(
        *(lists if form == "csr" else (starts, step.pages.table, lengths))
    )
    step.wrapper.plan(metadata=metadata, lse_mode="basee", use_sinks=True, **step.sizes)
    logs = {"return_lse": True, "return_lse_base_on_e": True}
    out, lse = step.wrapper.run(query=step.q, kv_cache=step.cache, sinks=sinks, **logs)
    wanted = step.expected(sinks=sinks)
    assert_close(out, wanted[0])
    assert_logs_close(lse, wanted[1])


def test_a_workspace_that_is_given_later_may_also_be_too_small(monkeypatch):
    step, small = Step("cpu", 16), torch.zeros(16, dtype=torch.uint8)
    step.wrapper.reset_workspace_buffer(small, torch.empty(0))
    # The CPU splits no row, and so needs no workspace.
    monkeypatch.setattr(MixedLimits, "workspace_bytes", 1024)
    step.wrapper.plan(*step.planned)
    assert_close(step.wrapper.run(query=step.q, kv_cache=step.cache), step.expected()[0])


@pytest.mark.slow
def test_an_fp8_cache_has_a_scale_for_each_part(device):
    step = Step(device)
    cache = step.cache.to(torch.float8_e4m3fn)
    step.pages.k = torch.cat(
        [x * n for x, n in zip(halves(cache.float()), (0.5, 2), strict=True)], -1
    )[:, :, None]
    step.wrapper.plan(*step.planned[:-1], cache.dtype, scale_mode="kv-per-tensor")
    out = step.wrapper.run(query=step.q, kv_cache=halves(cache), ckv_scale=0.5, kpe_scale=2.0)
    assert_close(out, step.expected()[0])


@pytest.mark.slow
def test_a_graph_follows_later_plans_and_tokens_in_slices_of_one_cache(device):
    sizes = {"qo_indptr": 4, "kv_indptr": 4, "kv_indices": 6, "kv_len_arr": 3}
    buffers = {name: torch.zeros(n, dtype=torch.int32, device=device) for name, n in sizes.items()}
    step = Step(device, use_cuda_graph=True, **buffers)
    step.wrapper.plan(*step.planned)
    out = step.q.new_empty(9, HEADS, VALUE_DIM)
    with sg.record(device) as graph:
        step.wrapper.run(*halves(step.q), *halves(step.cache), out=out)
    starts, indptr, indices, lengths, *others = latent_plan(step.pages, LATER)
    step.wrapper.plan(starts, indptr, indices, lengths, *others)
    new = random(device, 7, DIM)
    places = flashinfer.get_batch_indices_positions(starts, lengths, 7)
    lists = indices, indptr, (lengths - 1) % 64 + 1
    flashinfer.append_paged_mla_kv_cache(*halves(new), *places, *halves(step.cache), *lists)
    stored = zip(step.pages.rows(lengths), LATER, strict=True)
    assert torch.equal(torch.cat([keys[-n:, 0] for keys, (n, _) in stored]), new)
    graph.replay()
    assert_close(out[:7], step.expected(LATER)[0])


@pytest.mark.slow
def test_what_cannot_be_honoured_raises():
    step = Step("cpu")
    lists = dict(
        zip(["qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"], step.planned, strict=False)
    )
    for name, value in {
        "sm_scale": None,
        "kv_len_arr": None,
        "metadata": flashinfer.MLAPlanMetadata.csr(**lists),
        "output_dtype": torch.float8_e4m3fn,
        "output_scale": "per-tensor",
        "scale_mode": "bmm-scalar",
        "skip_softmax": True,
    }.items():
        with raises_naming(name):
            step.wrapper.plan(**lists | step.sizes | {name: value})
    step.wrapper.plan(*step.planned)
    for name, value in {
        "q_nope": step.q,
        "query": step.q.chunk(2, -1),
        "kv_cache": step.pages.k,
        "ckv_scale": 0.5,
        "ckv_scale_arr": step.q,
        "page_table": step.pages.table,
        "sinks": torch.zeros(HEADS),
        "o_scale": 1.0,
    }.items():
        with raises_naming(name):
            step.wrapper.run(**{"query": step.q, "kv_cache": step.cache, name: value})
