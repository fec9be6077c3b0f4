"""`sparse_attention`: queries that see listed slots. The others hold NaN."""

import numpy as np
import pytest
from hypothesis import given, note, seed
from hypothesis import strategies as st

import stepgraph as sg

from support.arrays import assert_close, assert_lse_close, assert_same_bits, host, library_of, put
from support.attention import records, reference
from support.attention.problems import Problem, sink_logits
from support.attention.strategies import drawing, scales_for
from support.attention.variants import (
    DS_MLA,
    LATENT,
    LATENT_MANY,
    PLAIN,
    PLAIN_FP8,
    RECORDS,
    Variant,
)
from support.bad_input import cases, placed, raises_naming, zeros

pytestmark = pytest.mark.slow

CAPPED = Variant(6, 2, 72, 40, page_size=5, dtype="float16", soft_cap=True)
VARIANTS = PLAIN, PLAIN_FP8, CAPPED, LATENT, LATENT_MANY, RECORDS


class Lists:
    """Random `slots` of a shape, among the odd ones of a cache. A `gaps` share is negative."""

    def __init__(self, device, shape, variant=PLAIN, gaps=0.2, library="stepgraph", **options):
        self.problem = p = Problem([(shape[0], 900)], variant, unused=None, **options)
        for pages in p.caches.values():
            unused = records.NAN if variant.kv_dtype == DS_MLA else np.nan
            pages.reshape(-1, *pages.shape[2:])[::2] = unused
        self.layer, self.count = p.on(device, library=library), p.k_pages[..., 0, 0].size
        self.rng, self.gaps = np.random.default_rng(options.get("seed", 0)), gaps
        self.draw(shape)

    def draw(self, shape):
        self.slots = 2 * self.rng.integers(self.count // 2, size=shape) + 1
        self.slots[self.rng.random(shape) < self.gaps] *= -1
        return self.slots

    def attend(self, **changes):
        own = {"slots": self.slots, "kv_dtype": self.problem.variant.kv_dtype}
        return sg.sparse_attention(**self.layer.arguments() | own | changes)

    def expected(self, token):
        p, lists = self.problem, np.atleast_2d(self.slots[token])
        heads = np.split(np.arange(p.variant.query_heads), len(lists))
        results = []
        for number, (listed, own) in enumerate(zip(lists, heads, strict=True)):
            k, v = p.read(np.divmod(listed[listed >= 0], p.variant.page_size))
            k, v = (np.split(x, len(lists), axis=1)[number] for x in (k, v))
            options, seen = p.score_options(), np.ones((1, len(k)), bool)
            if options["sinks"] is not None:
                options["sinks"] = options["sinks"][own]
            results.append(reference.attend(p.q[None, token, own], k, v, seen, None, **options))
        return (np.concatenate(each, axis=1)[0] for each in zip(*results, strict=True))

    def verify(self, failed=()):
        out, lse = host(self.layer.out), host(self.layer.lse)
        for token in range(len(self.slots)):
            if token in failed:
                assert np.isnan(out[token]).all()
                assert np.isnan(lse[token]).all()
                continue
            wanted_out, wanted_lse = self.expected(token)
            assert_close(out[token], wanted_out, self.problem.tolerance)
            assert_lse_close(lse[token], wanted_lse, self.problem.tolerance)
        self.layer.assert_cache_as_on_host()
        return out

    def solve(self, **changes):
        self.attend(**changes)
        return self.verify()


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize])]
)
@pytest.mark.parametrize(
    ("variant", "shape"), [(PLAIN, (3, 2, 300)), (PLAIN, (3, 40)), (RECORDS, (3, 300))], ids=str
)
def test_full_short_and_empty_lists(device, variant, shape):
    lists = Lists(device, shape, variant, gaps=0)
    lists.slots[1], lists.slots[2, ..., :-1] = -1, -(2**40)
    out = lists.solve()
    assert not out[1].any()


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_any_lists(device, variant):
    @seed(VARIANTS.index(variant))
    @drawing(8 if device == "cuda" else 3, device)
    @given(st.data())
    def run(data):
        draw, longest = data.draw, 2500 if device == "cuda" else 300
        top = draw(st.sampled_from([longest, 1, 64, 257]) | st.integers(1, longest))
        heads = draw(st.sampled_from([(), (1,), (variant.kv_heads,)]))
        shape = draw(st.sampled_from([2, 1, 5])), *heads, top
        options = draw(scales_for(variant)) | {
            "gaps": draw(st.sampled_from([0.2, 0, 0.97])),
            "scale": draw(st.sampled_from([None, -0.05])),
            "sinks": draw(st.sampled_from([None, sink_logits(variant)])),
            "seed": draw(st.integers(0, 2**16)),
        }
        note(f"Lists({device!r}, {shape}, {variant!r}, **{options})")
        lists = Lists(device, shape, variant, **options)
        lists.solve(slots=put(lists.slots.astype(draw(st.sampled_from(["i4", "i8"]))), device))

    run()


@pytest.mark.gpu
def test_more_tokens_than_sms():
    Lists("cuda", (300, 2, 70)).solve()


@pytest.mark.parametrize("top", [40, 600], ids=["whole", "split"])
@pytest.mark.parametrize("past", [0, 2**32 + 1])
def test_a_slot_past_the_cache_gives_its_query_nan(device, top, past):
    lists = Lists(device, (3, 2, top))
    lists.slots[1, 1, 7] = past or lists.count
    lists.layer.poison(7)
    lists.attend(slots=put(lists.slots, device))
    lists.verify(failed=[1])


@pytest.mark.parametrize("top", [40, 600], ids=["whole", "split"])
def test_a_slot_past_the_cache_in_any_heads_list_spoils_all_heads(device, top):
    lists = Lists(device, (3, 2, top))
    lists.slots[0, 0, -1] = lists.slots[2, 1, 0] = lists.count
    lists.layer.poison(7)
    lists.attend(slots=put(lists.slots, device))
    lists.verify(failed=[0, 2])


def test_lists_of_no_slots_and_no_queries(device):
    lists = Lists(device, (2, 0), sinks=sink_logits(PLAIN))
    assert not lists.solve().any()
    q = lists.layer.q[:0]
    assert lists.attend(q=q, slots=np.zeros((0, 9), int), out=None, lse=None).shape == q.shape


def test_strided_slots_and_python_lists(device):
    lists = Lists(device, (3, 2, 50))
    out = lists.solve(slots=put(lists.slots.transpose(2, 0, 1), device).transpose(1, 2, 0))
    lists.layer.poison()
    assert_same_bits(lists.solve(slots=lists.slots.tolist()), out)


def test_a_recording_reads_the_slots_of_each_replay(device):
    lists = Lists(device, (3, 400), LATENT)
    slots = put(lists.slots, device)
    with sg.record(device) as graph:
        lists.attend(slots=sg.named("slots", slots))
    for renamed in False, False, True:
        slots.copy_from(lists.draw(slots.shape))
        lists.layer.poison()
        graph.replay({"slots": put(lists.draw(slots.shape), device)} if renamed else None)
        lists.verify()


def test_results_are_made_in_the_callers_library(device, torch):
    lists = Lists(device, (3, 400), LATENT, library="torch")
    for _ in range(3):
        slots = put(lists.draw((3, 400)), device, "torch")
        made = lists.attend(slots=slots, out=None, lse=None, value_dim=512, return_lse=True)
        assert {*map(library_of, made)} == {"torch"}
        lists.layer.out, lists.layer.lse = made
        lists.verify()


@cases(
    *(
        ("slots", {"slots": zeros(*x, dtype="int32")})
        for x in [(3,), (2, 9), (3, 8, 9), (3, 1, 1, 9), ()]
    ),
    ("slots", {"slots": zeros(3, 9, dtype="float32")}),
    ("slots", {"slots": None}),
    ("slots", {"slots": [[1, 3], [1], [5]]}),
    ("q", {"q": zeros(1, 3, 8, 128)}),
    ("head_dim", {"q": zeros(3, 8, 64)}),
    ("query_heads", {"q": zeros(3, 7, 128)}),
    ("out", {"out": zeros(3, 8, 64)}),
    ("value_dim", {"value_dim": 64}),
    ("k_scale", {"k_scale": 2.0}),
    ("soft_cap", {"soft_cap": 0}),
    ("kv_dtype", {"kv_dtype": "int4"}),
)
def test_a_bad_argument_is_named(device, name, change):
    with raises_naming(name):
        Lists(device, (3, 9)).attend(**placed(change, device))


@pytest.mark.parametrize("shape", [(3, 2**29), (2**19 + 1, 2, 1)], ids=["entries", "lists"])
def test_too_many_slots_are_refused_in_their_own_name(shape):
    q = np.broadcast_to(zeros(8, 128), (shape[0], 8, 128))
    with pytest.raises(ValueError, match="slots must have at most"):
        Lists("cpu", (3, 9)).attend(q=q, slots=np.broadcast_to(1, shape), out=None, lse=None)
