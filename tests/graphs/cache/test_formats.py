"""E5M2, scales for each token, and NVFP4: every reader and writer, against their definitions."""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import FP8, assert_close, assert_lse_close, host, put
from support.attention import reference
from support.attention.formats import E4M3, Format, QuantisedProblem

E5M2, TOKENS, NVFP4 = Format("float8_e5m2"), Format(FP8), Format("nvfp4", "page")
RECORDS = Format("int8", "record", page_size=24, dtype="float16")
USUAL = E5M2, TOKENS, RECORDS, NVFP4
ODD = Format("nvfp4", "unaligned", (80, 48), page_size=5), Format("int8", "unaligned", (72, 72), 32)
DECODES = [(1, 1), (1, 16), (1, 17), (1, 300), (1, 45)]
MIXED = [(1, 200), (70, 150), (1, 1), (3, 3)]
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3}


def each(*forms):
    slow = [pytest.param(x, marks=pytest.mark.slow, id=str(x)) for x in forms]
    return pytest.mark.parametrize("form", slow)


def decode(problem, device, *, appends=False, **options):
    """Returns `(out, lse)` on the host, packed."""
    if not appends:
        problem.store_new()
    pages, scales = problem.upload(device)
    rows = len(problem.lengths)
    q, k, v = (put(x.reshape(rows, -1, *x.shape[1:]), device) for x in (problem.q, *problem.new))
    options |= scales | ({"new_k": k, "new_v": v} if appends else {})
    step, kv_dtype = (problem.table, problem.lengths), problem.form.kv_dtype
    out, lse = map(host, sg.decode(q, *pages, *step, kv_dtype=kv_dtype, return_lse=True, **options))
    return out.reshape(-1, *out.shape[2:]), lse.reshape(-1, lse.shape[2])


def prefill(problem, device, **options):
    problem.store_new()
    pages, scales = problem.upload(device)
    step, kv_dtype = (problem.table, problem.lengths, problem.starts), problem.form.kv_dtype
    options |= scales
    return host(sg.prefill(put(problem.q, device), *pages, *step, kv_dtype=kv_dtype, **options))


def append(problem, device):
    pages, scales = problem.upload(device)
    new, (page, offset) = (put(x, device) for x in problem.new), problem.new_slots
    slots = page * problem.form.page_size + offset
    sg.append(*pages, *new, slots, kv_dtype=problem.form.kv_dtype, **scales)


def assert_right(problem, results, **options):
    (out, lse), tolerance = problem.expected(**options), TOLERANCES[problem.form.dtype]
    assert_close(results[0], out, tolerance)
    assert_lse_close(results[1], lse, tolerance)


@each(*USUAL, *ODD)
@pytest.mark.parametrize("window", [None, 21])
def test_decode_attends_to_the_tokens_that_it_stores(device, form, window):
    problem = QuantisedProblem(form, DECODES)
    results = decode(problem, device, appends=True, window=window)
    problem.store_new()
    problem.assert_same_bytes()
    assert_right(problem, results, window=window)


# Many queries make teams of several warps, which share the copies of a tile.
@each(
    Format(FP8, "record", query_heads=16, page_size=8),
    Format("nvfp4", dims=(192, 64), page_size=64, query_heads=16),
)
def test_drafts_under_a_soft_cap(device, form):
    problem = QuantisedProblem(form, [(4, 4), (4, 18), (4, 130)])
    results = decode(problem, device, appends=True, soft_cap=2.0)
    problem.store_new()
    problem.assert_same_bytes()
    assert_right(problem, results, soft_cap=2.0)


@each(*USUAL, ODD[0])
def test_a_replayed_mixed_step(device, form):
    problem = QuantisedProblem(form, MIXED)
    pages, scales = problem.upload(device)
    q, k, v = (put(x, device) for x in (problem.q, *problem.new))
    out = sg.empty((*q.shape[:2], form.dims[1]), form.dtype, device)
    lse = sg.empty(q.shape[:2], "float32", device)
    limits = {"max_batch": 4, "max_length": 256, "max_tokens": 80}
    attention = sg.Attention(**form.keywords(), **limits, device=device)
    with sg.record(device) as graph:
        attention(q, *pages, out=out, lse=lse, new_k=k, new_v=v, **scales)
    attention.update(problem.lengths, problem.table, problem.starts)
    graph.replay()
    attention.check()
    problem.store_new()
    problem.assert_same_bytes()
    assert_right(problem, (host(out), host(lse)))


@each(NVFP4)
def test_sparse_attention(device, form):
    problem = QuantisedProblem(form, [(1, 90)])
    problem.store_new()
    pages, scales = problem.upload(device)
    page, offset = problem.slots([0], [90])
    slots = (page * form.page_size + offset)[None, ::-1].copy()
    q = put(problem.q, device)
    results = sg.sparse_attention(q, *pages, slots, kv_dtype="nvfp4", return_lse=True, **scales)
    assert_right(problem, [*map(host, results)])


@each(*USUAL)
def test_large_scores_do_not_magnify_a_rounding_of_the_keys(device, form):
    for rows, run in (DECODES, lambda *x, **k: decode(*x, **k)[0]), (MIXED, prefill):
        problem = QuantisedProblem(form, rows)
        out = run(problem, device, scale=2.0)  # the scores' deviation is about 15
        assert_close(out, problem.expected(scale=2.0)[0], TOLERANCES[form.dtype])


@each(TOKENS, RECORDS)
@pytest.mark.parametrize("rows", [DECODES, MIXED], ids=["decode", "prefill"])
def test_latent_values_have_the_scales_of_the_keys(device, form, rows):
    problem = QuantisedProblem(form, rows)
    (keys, _), scales = problem.upload(device)
    q, k = put(problem.q, device), put(problem.new[0], device)
    run, step = sg.decode, (problem.table, problem.lengths)
    if rows is MIXED:
        run, step = sg.prefill, (*step, problem.starts)
    options = {"new_k": k, "k_scale": scales["k_scale"], "value_dim": 64, "scale": 1.0}
    out = run(q, keys, None, *step, kv_dtype=form.kv_dtype, **options)
    problem.store_new()
    problem.sides[1] = problem.sides[0]
    assert_close(host(out), problem.expected(scale=1.0)[0][..., :64], TOLERANCES[form.dtype])


@each(TOKENS)
@pytest.mark.parametrize("size", [1e-4, 1e15])
def test_values_far_outside_float16(device, form, size):
    for rows, run in (DECODES, lambda *x: decode(*x)[0]), (MIXED, prefill):
        problem = QuantisedProblem(form, rows, value_size=size)
        assert_close(run(problem, device), problem.expected()[0], 1e-2)


@each(NVFP4)
def test_every_element_times_every_block_scale_is_exact(device, form):
    """A row of one token gives that token's value."""
    problem = QuantisedProblem(form, [(1, 1)] * 16)
    problem.store_new()
    problem.store_new = lambda: None
    values = problem.sides[1]
    values.scale = 0.25
    values.elements[problem.new_slots] = np.tile(np.arange(8) * 0x22 + 0x10, 8)
    scales = np.arange(256, dtype=np.uint8).view(E4M3).reshape(16, 2, 8)
    values.scales[problem.new_slots] = np.where(np.isnan(scales), E4M3.type(1), scales)
    np.testing.assert_array_equal(decode(problem, device)[0].astype(float), problem.expected()[0])


@each(TOKENS, RECORDS, NVFP4)
@pytest.mark.parametrize("which", [0, 1], ids=["keys", "values"])
@pytest.mark.parametrize("scale", [0, np.inf, np.nan])
def test_a_zero_scale_gives_zeros_and_one_not_finite_gives_nan(device, form, which, scale):
    for rows, run in (DECODES[2:], lambda *x: decode(*x)[0]), ([(1, 17), (9, 40)], prefill):
        problem = QuantisedProblem(form, rows)
        slot = reference.locate(problem.table[1], 5, form.page_size)
        problem.sides[which].scales[(*slot, 0)] = 0
        problem.store_new()
        expected = problem.expected()[0]
        problem.sides[which].scales[(*slot, 0)] = np.float32(scale)  # E4M3 makes NaN of infinity
        out, hit = run(problem, device), np.zeros(expected.shape[:2], bool)
        hit[problem.starts[1] : problem.starts[2], :4] = scale != 0
        assert np.isnan(out[hit].astype(float)).all()
        assert_close(out[~hit], expected[~hit], TOLERANCES[form.dtype])


@each(*USUAL, ODD[0])
def test_append_rounds_ties_zeros_and_extremes_as_the_libraries_do(device, form):
    problem = QuantisedProblem(form, MIXED)
    for tokens, side in zip(problem.new, problem.sides, strict=True):
        side.scale = np.float32(0.5)
        tokens[0], tokens[1], tokens[2, :, 0] = 0, 1e-7, -60000
        tokens[3, :, :16] = 6, -0.25, 0.25, 0.75, -1.25, 1.75, 2.5, 3.5, -5, 0, -0.0, 1, 2, 3, 4, 5
        tokens[4, :, :5] = 127, 0.5, -0.5, 2.5, -126.5
    append(problem, device)
    problem.store_new()
    problem.assert_same_bytes()


@each(TOKENS, RECORDS, NVFP4)
def test_a_nan_that_is_written_is_not_lost(device, form):
    problem = QuantisedProblem(form, [(1, 5)])
    problem.new[0][0, 1, 3] = np.nan
    out, _ = decode(problem, device, appends=True)
    assert np.isnan(out.astype(float)).all(-1).tolist() == [[False] * 4 + [True] * 4]


@each(*USUAL)
@pytest.mark.parametrize("layers", ["one", "listed", "stacked"])
def test_copy_slots_moves_the_scales_too(device, form, layers):
    problem = QuantisedProblem(form, MIXED)
    pages, scales = problem.upload(device)
    wrap = {"one": lambda x: x, "listed": lambda x: [x, x], "stacked": lambda x: x[None]}[layers]
    arrays = {name: wrap(x) for name, x in scales.items() if isinstance(x, sg.Array)}
    page, offset = problem.slots([0] * 4, [40, 30, 0, 0])
    source = page * form.page_size + offset
    sg.copy_slots(*map(wrap, pages), source, np.roll(source, 1), **arrays)
    for side in problem.sides:
        for array in side.elements, side.scales:
            array[np.roll(page, 1), np.roll(offset, 1)] = array[page, offset]
    problem.assert_same_bytes()


def _without(name):
    return lambda scales: {key: x for key, x in scales.items() if key != name}


def _changed(name, change):
    return lambda scales: scales | {name: change(scales)}


@pytest.mark.parametrize(
    ("form", "edit", "message"),
    [
        (RECORDS, lambda _: {}, "for an int8 cache, k_scale must be float32 of shape"),
        (TOKENS, _without("v_scale"), "scales for each token, v_scale must be"),
        (TOKENS, _changed("k_scale", lambda x: x["k_scale"][:, :8]), "k_scale must have shape"),
        (TOKENS, _changed("v_scale", lambda x: x["k_scale"]), "v_scale must share no memory"),
        (TOKENS, _changed("v_block_scales", lambda x: x["k_scale"]), "v_block_scales is for"),
        (NVFP4, _without("k_block_scales"), "k_block_scales must be float8_e4m3fn of shape"),
        (NVFP4, _changed("k_block_scales", lambda x: x["k_block_scales"][..., ::-1]), "adjacent"),
        (NVFP4, _changed("v_scale", lambda _: 0.0), "v_scale must be"),
        (E5M2, _changed("k_scale", lambda _: np.ones((1, 16, 2), "f4")), "k_scale must have shape"),
    ],
)
def test_bad_scales_are_refused_before_any_write(form, edit, message):
    problem = QuantisedProblem(form, [(1, 2)])
    pages, scales = problem.upload("cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        sg.append(*pages, *problem.new, [1], kv_dtype=form.kv_dtype, **edit(scales))
    problem.assert_same_bytes()


def test_pytorchs_operators_refuse_scales_that_they_would_write(torch):
    from stepgraph.adapters import pytorch as ops

    pages, scales = torch.zeros(2, 1, 4, 1, 16, dtype=torch.int8), torch.zeros(2, 1, 4, 1)
    new, slots = torch.ones(2, 1, 1, 16).bfloat16(), torch.tensor([0])
    with pytest.raises(ValueError, match="scale for each token"):
        ops.append(*pages, *new, slots, k_scale=scales[0], v_scale=scales[1])


def test_what_would_lose_the_scales_or_has_no_blocks_is_refused():
    pages, scales = QuantisedProblem(RECORDS, [(1, 2)]).upload("cpu")
    with pytest.raises(TypeError, match="for an int8 cache, k_scale must be"):
        sg.copy_slots(*pages, [0], [1])
    with pytest.raises(ValueError, match="k_scale must have 2 layers, as k_pages has, got 1"):
        sg.copy_slots(*([x, x] for x in pages), [0], [1], **{n: [x] for n, x in scales.items()})
    with pytest.raises(ValueError, match="multiples of 16, got 72 and 72"):
        sg.DecodeAttention(
            **Format("nvfp4", dims=(72, 72)).keywords(), max_batch=1, max_length=1, device="cpu"
        )
