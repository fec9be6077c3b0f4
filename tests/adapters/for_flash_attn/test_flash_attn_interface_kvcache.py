"""What FlashAttention-3 adds to `flash_attn_with_kvcache`: ragged tokens, and more with pages."""

import pytest

pytest.importorskip("torch")

from stepgraph.adapters import flash_attn_interface as fa3

from support.bad_input import raises_naming
from support.flash_attn import (
    REAL,
    assert_agree,
    assert_results,
    attend_ragged,
    qkv,
    rotate,
    starts,
)
from support.tensors import (
    DIM,
    KV_HEADS,
    Pages,
    assert_close,
    attend_rows,
    captured,
    integers,
    random,
    seeded,  # noqa: F401
    torch,
)


class Step:
    """Three ragged rows with new tokens, of which two more are spare, on a cache of four rows."""

    def __init__(self, device, queries=(3, 1, 20), new=(5, 0, 20), paged=True, **by_row):
        self.queries, self.counts = list(queries), list(new)
        self.q, *self.new = qkv(device, [sum(queries)], [sum(new) + 2])
        self.by_row = {"cache_seqlens": [0, 17, 30]} | by_row
        self.keywords = {name: integers(device, x) for name, x in self.by_row.items()}
        self.keywords |= {"cu_seqlens_q": starts(device, queries), "max_seqlen_q": max(queries)}
        self.keywords |= {"cu_seqlens_k_new": starts(device, new), "return_softmax_lse": True}
        self.keywords |= {"k": self.new[0], "v": self.new[1]}
        rows = 4 if "cache_batch_idx" in by_row else 3
        if paged:
            pages = Pages(device, rows)
            self.cache, self.table = (pages.k, pages.v), pages.table.cpu().long()
            self.keywords["page_table"] = pages.table
        else:
            self.cache = random(device, 2, rows, 64, KV_HEADS, DIM).unbind()
            self.table = torch.arange(rows)[:, None]
        self.copies = [x.clone() for x in self.cache]

    def call(self, library=fa3, **changes):
        return library.flash_attn_with_kvcache(self.q, *self.cache, **self.keywords | changes)

    def verify(self, found, rounding=0, **meant):
        size, rows = self.cache[0].shape[1], ([], [])
        for row, cached in enumerate(self.by_row["cache_seqlens"]):
            first = self.by_row.get("cache_leftpad", [0] * 3)[row]
            table = self.table[self.by_row.get("cache_batch_idx", range(3))[row]]
            tokens = torch.arange(first, cached + self.counts[row])
            pages, offsets = table[tokens // size], tokens % size
            for copy, new, held in zip(self.copies, self.new, rows, strict=True):
                own = new.split([*self.counts, 2])[row]
                copy[pages[cached - first :], offsets[cached - first :]] = own
                held.append(copy[pages, offsets])
        assert_results(found, attend_ragged(self.q.split(self.queries), *rows, **meant))
        for ours, copy in zip(self.cache, self.copies, strict=True):
            assert torch.allclose(ours, copy, atol=rounding, rtol=0)

    def is_untouched(self):
        return all(map(torch.equal, self.cache, self.copies))


def tables(device, positions=64):
    angles = 6 * torch.rand(positions, 32, dtype=torch.float64)
    given = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    return angles, {name: x.float().to(device) for name, x in given.items()}


CHOSEN, PADDED = {"cache_batch_idx": [3, 0, 2]}, {"cache_leftpad": [0, 16, 7]}


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("queries", [(3, 1, 20), (4, 0, 2), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("by_row", [{}, CHOSEN, PADDED, CHOSEN | PADDED], ids=" ".join)
@pytest.mark.slow
def test_ragged_queries_and_new_tokens(device, paged, queries, by_row):
    step = Step(device, queries, paged=paged, **by_row)
    step.verify(step.call(causal=True))


def test_arguments_by_position(device):
    (q, k, v), pages, cached = qkv(device, (3, 4), (3, 4)), Pages(device, 3), [0, 17, 30]
    held = zip(pages.rows(cached), (k, v), strict=True)
    rows = [[torch.cat(x) for x in zip(*both, strict=True)] for both in held]
    cache = pages.k, pages.v, k, v, None, None, None, integers(device, cached), None, None
    scores = 0.05, True, (7, -1), 0, 2.0, True, None, 3, False, 0, True
    found = fa3.flash_attn_with_kvcache(q, *cache, pages.table, *[None] * 7, *scores)
    out, lse = attend_rows(q, *rows, scale=0.05, window=8, soft_cap=2.0)
    assert len(found) == 4
    assert_results(found, (out, lse.mT))
    assert torch.equal(pages.rows([4, 21, 34])[1][2], rows[1][2])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("by_row", [{}, {"rotary_seqlens": [9, 0, 44]}], ids=" ".join)
def test_rotary_embedding(device, causal, by_row):
    step, (angles, given) = Step(device, **by_row), tables(device)
    found = step.call(**given, causal=causal, rotary_interleaved=causal)
    firsts = step.by_row.get("rotary_seqlens", step.by_row["cache_seqlens"])
    rows = step.q.split(step.queries), step.new[0][:-2].split(step.counts)
    for first, q, k in zip(firsts, *rows, strict=True):
        q[:] = rotate(q, angles[first:][: len(q) if causal else 1], causal)
        k[:] = rotate(k, angles[first:][: len(k)], causal)
    step.verify(found, causal=causal, rounding=2**-6)


@pytest.mark.parametrize(
    ("name", "by_row"),
    [
        ("lengths", {"cache_seqlens": [60, 65, 45]}),
        ("lengths", {"cache_seqlens": [-1, -1, -1]}),
        ("lengths", {"rotary_seqlens": [60, -1, 45]}),
        ("block_table", {"cache_batch_idx": [4, -1, 9]}),
        ("cu_seqlens_k_new", {"cu_seqlens_k_new": [0, 5, 3, 25]}),
        ("cu_seqlens_k_new", {"cu_seqlens_k_new": [0, 5, 5, 28]}),
    ],
    ids=str,
)
def test_bad_rows_store_nothing(device, name, by_row):
    step = Step(device, **by_row)
    given = tables(device)[1] | {key: integers(device, x) for key, x in by_row.items()}
    if device == "cpu":
        with raises_naming(name):
            step.call(**given)
    else:
        assert step.call(**given)[0].isnan().all()
    assert step.is_untouched()


@pytest.mark.parametrize(
    "change",
    [
        {"k": torch.zeros(27, KV_HEADS, DIM)},
        {"v": random("cpu", 26, KV_HEADS, DIM)},
        {"cu_seqlens_k_new": torch.tensor([0, 5, 25])},
        {"cache_seqlens": None},
        {"page_table": torch.tensor([1, 2, 3])},
        {"out": torch.zeros(1)},
        {"sinks": torch.zeros(1)},
        {"rotary_seqlens": torch.tensor([1]), **tables("cpu")[1]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_argument_raises_before_anything_is_stored(change):
    step = Step("cpu")
    with raises_naming(next(iter(change))):
        step.call(**change)
    assert step.is_untouched()


@pytest.mark.slow
def test_it_compiles_whole_or_is_captured(device):
    step = Step(device, **CHOSEN, **PADDED)
    if device == "cuda":
        graph, found = captured(lambda: step.call(causal=True))
    step.queries, step.counts = [20, 2, 2], [20, 4, 1]
    step.keywords["cu_seqlens_q"].copy_(starts(device, step.queries))
    step.keywords["cu_seqlens_k_new"].copy_(starts(device, step.counts))
    if device == "cuda":
        graph.replay()
    else:
        found = torch.compile(step.call, fullgraph=True, backend="aot_eager")(causal=True)
    step.verify(found)


if REAL:

    @pytest.mark.gpu
    @pytest.mark.parametrize("paged", [False, True])
    @pytest.mark.parametrize("by_row", [{}, CHOSEN | PADDED, {"rotary_seqlens": [9, 0, 44]}])
    def test_the_real_function_agrees(paged, by_row):
        steps = []

        def call(library):
            torch.manual_seed(1)
            steps.append(step := Step("cuda", paged=paged, **by_row))
            given = {name: x.bfloat16() for name, x in tables("cuda")[1].items()}
            return step.call(library, causal=True, **given)

        assert_agree(call, fa3)
        for ours, theirs in zip(steps[0].cache, steps[1].cache, strict=True):
            assert_close(ours, theirs)
