"""FlashAttention-3's interface as vLLM and SGLang call their forks of it."""

import importlib

import pytest

pytest.importorskip("torch")

from stepgraph.adapters import _ops
from stepgraph.adapters import flash_attn_interface as fa3
from stepgraph.tools.bench.peers.jobs import vllm_has

from support.bad_input import raises_naming
from support.flash_attn import (
    assert_results,
    attend_ragged,
    starts,
)
from support.tensors import (
    DIM,
    HEADS,
    KV_HEADS,
    Pages,
    assert_close,
    assert_gradients_close,
    assert_logs_close,
    captured,
    integers,
    random,
    seeded,  # noqa: F401
    slopes,
    torch,
)


class Serving:
    """A step of an engine on shuffled pages. `q` has two spare tokens, as under a graph."""

    def __init__(self, device, queries, lengths=(40, 9, 64, 17)):
        self.queries, self.lengths, self.pages = list(queries), list(lengths), Pages(device, 4)
        self.q = random(device, sum(queries) + 2, HEADS, DIM)
        self.sinks, self.out = random(device, HEADS), torch.full_like(self.q, torch.nan)
        self.starts, self.used = starts(device, queries), integers(device, lengths)
        self.no_new_keys = starts(device, [0] * 4)
        self.ones = torch.ones((), device=device).expand(4, KV_HEADS)

    def vllm(self, library=fa3, **changes):
        keywords = {
            **{"q": self.q, "k": self.pages.k, "v": self.pages.v, "out": self.out},
            **{"cu_seqlens_q": self.starts, "max_seqlen_q": max(self.queries)},
            **{"seqused_k": self.used, "max_seqlen_k": 64, "block_table": self.pages.table},
            **{"softmax_scale": 0.05, "causal": True, "window_size": [19, 0], "softcap": 0},
            **{"q_descale": self.ones, "k_descale": self.ones, "v_descale": self.ones},
            **{"alibi_slopes": None, "scheduler_metadata": None, "fa_version": 3},
            **{"dynamic_causal": None, "mask_mod": None, "aux_tensors": None},
            **{"num_splits": 32, "s_aux": self.sinks, "return_softmax_lse": True},
        }
        return library.flash_attn_varlen_func(**keywords | changes)

    def sglang(self, **changes):
        keywords = {
            **{"q": self.q, "k_cache": self.pages.k, "v_cache": self.pages.v, "out": self.out},
            **{"page_table": self.pages.table, "cache_seqlens": self.used},
            **{"cu_seqlens_q": self.starts, "max_seqlen_q": max(self.queries)},
            **{"cu_seqlens_k_new": self.no_new_keys, "softmax_scale": 0.05},
            **{"causal": True, "window_size": (19, 0), "softcap": 0.0, "num_splits": 0},
            **{"k_descale": None, "v_descale": None, "only_qv": False, "ver": 3},
            **{"sinks": self.sinks, "return_softmax_lse": True},
        }
        return fa3.flash_attn_with_kvcache(**keywords | changes)

    def verify(self, found, **changes):
        count = sum(self.queries)
        meant = {"scale": 0.05, "window": 20, "sinks": self.sinks} | changes
        rows = self.q[:count].split(self.queries), *self.pages.rows(self.lengths)
        assert found[0] is self.out
        assert_results((found[0][:count], found[1][:, :count]), attend_ragged(*rows, **meant))
        assert not found[0][count:].any()


ENGINES = pytest.mark.parametrize("engine", [Serving.vllm, Serving.sglang], ids=["vllm", "sglang"])
STEPS = [1, 1, 1, 1], [1, 0, 1, 0], [4, 0, 2, 4], [1, 12, 30, 0]


@ENGINES
@pytest.mark.parametrize("queries", STEPS, ids=str)
def test_an_engines_step(device, engine, queries):
    step = Serving(device, queries)
    step.verify(engine(step))
    step.verify(engine(step, num_splits=1))
    step.verify(engine(step, causal=False, window_size=None), causal=False, window=None)


def test_vllms_calls_of_version_2(device):
    step, alibi = Serving(device, [1, 1, 1, 1]), slopes(device)
    found = step.vllm(fa_version=2, alibi_slopes=alibi, softcap=2.0, s_aux=None, dropout_p=0.0)
    step.verify(found, slopes=alibi, soft_cap=2.0, sinks=None)


def test_pages_have_gradients(device):
    step = Serving(device, [4, 0, 2, 4])
    leaves = [x.requires_grad_() for x in (step.q, step.pages.k, step.pages.v)]
    out, _ = step.vllm(out=None, s_aux=None, window_size=None)
    rows = step.q[:10].split(step.queries), *step.pages.rows(step.lengths)
    assert_gradients_close(out[:10], attend_ragged(*rows, scale=0.05)[0], leaves)


@ENGINES
@pytest.mark.parametrize("queries", STEPS[::2], ids=str)
def test_decodes_are_split_unless_that_is_forbidden(engine, queries, monkeypatch):
    def decode(*arguments, **keywords):
        partitions.append(keywords["partition_tokens"])
        return plain(*arguments, **keywords)

    step, partitions, plain = Serving("cpu", queries), [], _ops.decode
    monkeypatch.setattr(_ops, "decode", decode)
    for num_splits in 0, 1, 4:
        engine(step, num_splits=num_splits)
    assert partitions == [None, 16]


@ENGINES
def test_a_row_beyond_max_seqlen_q_is_not_cut_short(device, engine):
    step = Serving(device, [4, 5, 2, 4])
    if device == "cpu":
        with raises_naming("max_seqlen_q"):
            engine(step, max_seqlen_q=4)
    else:
        bad = engine(step, max_seqlen_q=4)[0].isnan().flatten(1).all(1)
        assert bad.nonzero().flatten().tolist() == [4, 5, 6, 7, 8]


@pytest.mark.slow
@ENGINES
@pytest.mark.parametrize(("first", "then"), [STEPS[:2], (STEPS[3], [30, 1, 0, 5])], ids=str)
def test_a_graph_or_a_compiled_step_follows_its_rows(device, engine, first, then):
    step = Serving(device, first)
    if device == "cuda":
        graph, found = captured(lambda: engine(step))
    step.queries, step.lengths = then, [33, 64, 0, 5]
    step.starts.copy_(starts(device, then))
    step.used.copy_(integers(device, step.lengths))
    if device == "cuda":
        graph.replay()
    else:
        torch.compiler.reset()
        found = torch.compile(engine, fullgraph=True, backend="aot_eager")(step)
    step.verify(found)


def test_scheduler_metadata_fits_an_engines_buffer(device):
    step, buffer = Serving(device, [1, 1, 1, 1]), integers(device, [7] * 17)
    sizes = {"batch_size": 4, "max_seqlen_q": 1, "max_seqlen_k": 64, "headdim": DIM}
    for made in (
        fa3.get_scheduler_metadata(4, 1, 64, HEADS, KV_HEADS, DIM, step.used, torch.bfloat16),
        fa3.get_scheduler_metadata(**sizes, num_heads_q=8, num_heads_kv=2, cache_seqlens=step.used),
        fa3.get_scheduler_metadata(**sizes, num_heads=8, num_heads_k=2, cache_seqlens=step.used),
    ):
        assert (made.dtype, made.device) == (buffer.dtype, buffer.device)
        buffer[: len(made)], buffer[len(made) :] = made, 0
        step.verify(step.vllm(scheduler_metadata=buffer[: len(made)]))


def test_the_versions_that_are_said_to_be_supported_are_taken():
    step = Serving("cpu", [1, 1, 1, 1])
    assert fa3.is_fa3_supported()
    for version in 2, 3:
        assert fa3.is_fa_version_supported(version)
        assert fa3.fa_version_unsupported_reason(version) is None
        step.verify(step.vllm(fa_version=version))
    assert not fa3.is_fa_version_supported(4)
    assert "4" in fa3.fa_version_unsupported_reason(4)


@ENGINES
@pytest.mark.parametrize(
    "change",
    [
        {"qv": torch.zeros(6, HEADS, DIM)},
        {"q_v": torch.zeros(6, HEADS, DIM)},
        {"only_qv": True},
        {"attention_chunk": 63},
        {"attention_chunk": 64, "causal": False, "window_size": None},
        {"sm_margin": 8},
        {"fa_version": 4},
        {"ver": 4},
        {"cp_world_size": 2},
        {"mask_mod": max},
        {"dynamic_causal": torch.ones(4)},
        {"dropout_p": 0.1},
        {"num_splits": -1},
        {"blocktable": None},
        {"sinks": torch.zeros(HEADS), "s_aux": torch.zeros(HEADS)},
        {"s_aux": torch.zeros(3), "sinks": None},
        {"out": torch.zeros(6, HEADS, DIM)},
        {"out": torch.zeros(2, 6, HEADS, DIM, dtype=torch.bfloat16)},
        {"q": torch.zeros(4, 1, HEADS, DIM, dtype=torch.bfloat16)},
        {"cu_seqlens_q": torch.tensor([0, 2, 1, 2, 3])},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_cannot_be_honoured_raises(engine, change):
    step = Serving("cpu", [1, 1, 1, 1])
    with raises_naming(next(iter(change))):
        engine(step, **change)
    assert step.out.isnan().all()


# Not a skip, which --require-gpu would fail: vLLM's fork is no requirement of the GPU tests.
if vllm_has("vllm_flash_attn/_vllm_fa3_C.abi3.so"):

    @pytest.mark.gpu
    @pytest.mark.parametrize("queries", [(1, 1, 1, 1), (30, 1, 4, 17)], ids=["decodes", "mixed"])
    def test_vllms_fork_agrees(queries):
        step, count = Serving("cuda", queries), sum(queries)
        real = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")
        ours, theirs = (step.vllm(each, out=None) for each in (fa3, real))
        assert_close(ours[0][:count], theirs[0][:count], 2e-2)
        assert_logs_close(ours[1][:, :count], theirs[1][:, :count].cpu(), 2e-2)
