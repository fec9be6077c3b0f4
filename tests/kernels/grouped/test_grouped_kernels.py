"""Routing, the grouped GEMM and the residual's kernel against float64, and that each compiles."""

import itertools

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import stepgraph as sg
from stepgraph.kernels.grouped.formats import WHOLE, Encoding, Matrix, WeightFormat
from stepgraph.kernels.grouped.launch import Clamp, Product, grouped_template
from stepgraph.kernels.grouped.routing import ROUTE, TILE_WORDS, Routing
from stepgraph.kernels.grouped.tiling import choose_shape, choose_tiling
from stepgraph.kernels.grouped.widen import widen_launch, widen_template
from stepgraph.kernels.model.epilogue import SQUARE_PARTS, Epilogue, EpilogueKind
from stepgraph.kernels.model.launch import residual_launch, residual_template
from stepgraph.runtime.arrays.dtypes import BFLOAT16, FLOAT32
from stepgraph.runtime.cuda.device import ARCHITECTURES
from stepgraph.tools.measure.timing import enqueue

from support.cubins import check_compiles

PLAIN, FP8, MXFP4, INT4 = WeightFormat
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EPSILON = 1e-3


def random_matrix(rng, shape, encoding, dtype, device):
    """Its values in float64, and the matrix. Every finite code occurs."""
    *experts, features, depth = shape
    if encoding.format is PLAIN:
        values = (depth**-0.5 * rng.standard_normal(shape)).astype(dtype)
        return values.astype(np.float64), Matrix(sg.asarray(values, device))
    groups, own = (
        (*experts, features, -(-depth // encoding.group)),
        np.arange(depth) // encoding.group,
    )
    scales = (rng.uniform(0.5, 1, groups) * depth**-0.5 / 4).astype(np.float16).astype(FLOAT32)
    codes = rng.integers(0, 16, shape, np.uint8)
    values = codes[..., ::2] | codes[..., 1::2] << 4
    if encoding.format is FP8:
        values = rng.integers(0, 127, shape, np.uint8) | codes >> 3 << 7
        scales /= 25
        exact = values.view(float8_e4m3fn).astype(np.float64) * scales[..., own]
    elif encoding.format is MXFP4:
        scales = rng.integers(118, 122, groups, np.uint8)
        exact = E2M1[codes] * 2.0 ** (scales[..., own] - 127.0)
    else:
        zero_points = rng.integers(0, 16, groups, np.uint32)
        exact = (codes - zero_points[..., own].astype(np.float64)) * scales[..., own]
        scales = (scales.view(np.uint32) | zero_points).view(FLOAT32)
    padding = [(0, 0)] * (len(shape) - 1) + [(0, -features % 16)]
    scales = np.ascontiguousarray(np.pad(scales.swapaxes(-1, -2), padding))
    return exact, Matrix(sg.asarray(values, device), sg.asarray(scales, device), encoding)


def route(logits, lengths, top_k, tile_rows, device, normalised=True):
    tokens, experts = logits.shape
    kinds = {"choices": "int32", "shares": "float32", "order": "int32"}
    arrays = {name: sg.empty((tokens, top_k), x, device).fill(1 << 20) for name, x in kinds.items()}
    arrays["tiles"] = sg.empty((tokens * top_k, TILE_WORDS), "int32", device).fill(1 << 20)
    routing = Routing(experts, tile_rows, totals=sg.empty(2, "int32", device), **arrays)
    given = (sg.asarray(each, device) for each in (logits, lengths.astype(np.int32)))
    for launch in routing.launches(*given, normalised=normalised):
        enqueue(launch)
    return routing


def assert_close(array, expected):
    rounding = 2**-8 if array.dtype == BFLOAT16 else 0
    np.testing.assert_allclose(array.astype(np.float64), expected, rtol=rounding + 1e-5, atol=1e-4)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "tile_rows", "normalised"),
    [(1, 128, 8, 1, True), (32, 5, 5, 32, False), (70, 256, 32, 8, False), (300, 33, 2, 8, True)],
)
def test_route(device, tokens, experts, top_k, tile_rows, normalised):
    rng = np.random.default_rng(0)
    logits = rng.integers(-20, 20, (tokens, experts)).astype(FLOAT32) / 8  # with ties
    live = np.arange(tokens) % 5 != 2
    logits[~live] = np.nan

    routing = route(logits, live, top_k, tile_rows, device, normalised)

    choices, shares = routing.choices.numpy(), routing.shares.numpy()
    for token in np.flatnonzero(live):
        best = sorted(range(experts), key=(-logits[token]).__getitem__)[:top_k]
        weights = np.exp(logits[token].astype(np.float64))
        assert choices[token].tolist() == best
        total = weights[best].sum() if normalised else weights.sum()
        np.testing.assert_allclose(shares[token], weights[best] / total, rtol=1e-5)
    assert not shares[~live].any()
    order, seen = routing.order.numpy().ravel(), []
    tiles = routing.tiles.numpy()[: routing.max_tiles, :3]
    for expert, first, rows in tiles[tiles[:, 2] > 0]:
        assert rows <= tile_rows
        assert (choices.ravel()[order[first : first + rows]] == expert).all()
        seen += order[first : first + rows].tolist()
    assert sorted(seen) == np.flatnonzero(np.repeat(live, top_k)).tolist()
    counts = np.bincount(choices[live].ravel())
    assert np.count_nonzero(tiles[:, 2]) == np.ceil(counts / tile_rows).sum()
    assert routing.present_totals() == (np.count_nonzero(counts), len(seen))


def test_logits_that_are_not_finite_choose_real_experts_and_spoil_the_shares(device):
    logits = np.array([[np.nan] * 4, [-np.nan] * 4, [-np.inf] * 4, [0, np.inf, 1, 2]], FLOAT32)
    routing = route(logits, np.ones(4), 3, 8, device)
    assert all(len({*each} & {0, 1, 2, 3}) == 3 for each in routing.choices.numpy().tolist())
    assert np.isnan(routing.shares.numpy()).any(1).all()


# Between them: every format, shape and epilogue, rings that wrap, several passes, ragged edges.
@pytest.mark.slow
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("encoding", "dtype", "kind", "rows", "features", "depth"),
    [
        (Encoding(), BFLOAT16, EpilogueKind.STORE, 1, 7, 2312),
        (Encoding(), FLOAT32, EpilogueKind.GELU, 11, 40, 1032),
        (Encoding(INT4, 128), BFLOAT16, EpilogueKind.ADD, 1, 328, 8352),
        (Encoding(INT4, 128), BFLOAT16, EpilogueKind.ROTATE, 1, 19000, 1152),
        (Encoding(FP8, 128), BFLOAT16, EpilogueKind.ACTIVATE, 7, 19000, 160),
        (Encoding(INT4, 32), BFLOAT16, EpilogueKind.ROTATE, 70, 144, 416),
        (Encoding(INT4, 64), FLOAT32, EpilogueKind.STORE, 3, 33, 160),
        (Encoding(FP8, WHOLE), BFLOAT16, EpilogueKind.ADD, 20, 136, 1184),
        (Encoding(FP8, 128), BFLOAT16, EpilogueKind.ACTIVATE, 7, 48, 2592),
        (Encoding(FP8, 128), BFLOAT16, EpilogueKind.GELU, 65, 144, 352),
    ],
    ids=lambda value: value.format.name if isinstance(value, Encoding) else str(value),
)
def test_one_matrix(device, encoding, dtype, kind, rows, features, depth):
    rng = np.random.default_rng(0)
    w, matrix = random_matrix(rng, (features, depth), encoding, dtype, device)
    x = rng.standard_normal((rows, depth)).astype(dtype)
    shapes = (rows, features), features, (rows, 8), (rows, SQUARE_PARTS)
    residual, vector, cos_sin, parts = (rng.random(each, np.float32) for each in shapes)
    sums = x.astype(np.float64) @ w.T
    expected = normed = sums / np.sqrt(parts.sum(1, keepdims=True) / 50 + EPSILON)
    gate, up = normed[:, ::2], normed[:, 1::2]
    if kind is EpilogueKind.ADD:
        sums += cos_sin[0, 0] * vector
        parts[:], expected = 0, (residual + sums) * vector
    elif kind is EpilogueKind.ROTATE:
        expected = normed + vector
        expected.view(complex)[:, :48] *= np.tile(cos_sin.view(np.complex64), 12)
    elif kind is EpilogueKind.ACTIVATE:
        expected = gate / (1 + np.exp(-gate)) * up
    elif kind is EpilogueKind.GELU:
        expected = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up
    given = {"residual": residual, "vector": vector, "cos_sin": cos_sin, "squares": parts}
    given["bias"] = cos_sin[0, 0] * vector
    given = {name: sg.asarray(each.copy(), device) for name, each in given.items()}
    width, stored = expected.shape[1], FLOAT32 if kind is EpilogueKind.STORE else dtype
    out = sg.empty((rows, width + width % 2), stored, device).fill(np.nan)

    epilogue = Epilogue(kind, out, rotated=96, hidden=50, epsilon=EPSILON, **given)
    enqueue(Product(matrix, dtype, rows).launch(sg.asarray(x, device), epilogue))

    assert_close(out.numpy()[:, :width], expected)
    if kind is EpilogueKind.ADD:
        assert_close(epilogue.residual.numpy(), residual + sums)
        assert_close(epilogue.squares.numpy().sum(1), ((residual + sums) ** 2).sum(1))


@pytest.mark.slow
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("encoding", "tokens"),
    [(Encoding(), 5), (Encoding(), 150), *((Encoding(MXFP4, 32), n) for n in (1, 60, 150))],
    ids=lambda value: value.format.name if isinstance(value, Encoding) else None,
)
def test_experts(device, encoding, tokens):
    rng, experts, top_k, hidden, width = np.random.default_rng(0), 5, 2, 1120, 96
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    (w1, gate_up), (w2, down) = (random_matrix(rng, x, encoding, BFLOAT16, device) for x in shapes)
    b1, b2 = (rng.standard_normal(each[:2], np.float32) for each in shapes)
    x, parts = (
        rng.standard_normal((tokens, hidden)).astype(BFLOAT16),
        rng.random((tokens, SQUARE_PARTS), np.float32),
    )
    logits, live = rng.standard_normal((tokens, experts), np.float32), np.arange(tokens) % 5 != 2
    logits[:, 3], x[~live] = -50, np.nan
    first, second = (Product(each, BFLOAT16, tokens, top_k) for each in (gate_up, down))
    gated = sg.empty((tokens * top_k, width), BFLOAT16, device).fill(np.nan)
    sums = sg.empty((tokens * top_k, hidden), FLOAT32, device).fill(np.nan)
    inputs, squares, bias1, bias2 = (sg.asarray(each, device) for each in (x, parts, b1, b2))

    routing = route(logits, live, top_k, first.shape.rows, device)
    swiglu = Epilogue(EpilogueKind.ACTIVATE, gated, squares=squares, hidden=50, epsilon=EPSILON)
    clamped = {"clamp": Clamp(1, 1.7), "follows_routing": True}
    enqueue(first.launch(inputs, swiglu, bias=bias1, routing=routing, **clamped))
    enqueue(second.launch(gated, Epilogue(EpilogueKind.STORE, sums), bias=bias2, routing=routing))

    found, results = gated.numpy(), sums.numpy()
    normed = x.astype(np.float64) / np.sqrt(parts.sum(1, keepdims=True) / 50 + EPSILON)
    chosen = np.where(live[:, None], np.argsort(-logits)[:, :top_k], -1).ravel()
    for expert in range(experts):
        slots = np.flatnonzero(chosen == expert)
        both = normed[slots // top_k] @ w1[expert].T + b1[expert]
        gate, up = np.minimum(both[:, ::2], 1), np.clip(both[:, 1::2], -1, 1)
        assert_close(found[slots], (up + 1) * gate / (1 + np.exp(-1.7 * gate)))
        assert_close(results[slots], found[slots].astype(np.float64) @ w2[expert].T + b2[expert])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("encoding", "dtype"),
    [
        (Encoding(FP8, WHOLE), BFLOAT16),
        (Encoding(FP8, 128), FLOAT32),
        (Encoding(INT4, 32), BFLOAT16),
    ],
    ids=lambda value: value.format.name if isinstance(value, Encoding) else str(value),
)
def test_widen_gives_the_rounded_weights(device, encoding, dtype):
    exact, matrix = random_matrix(np.random.default_rng(0), (21, 5152), encoding, dtype, device)
    out = sg.empty((matrix.features, matrix.depth), dtype, device).fill(np.nan)
    enqueue(widen_launch(matrix, out))
    np.testing.assert_array_equal(out.numpy(), exact.astype(FLOAT32).astype(dtype))


@pytest.mark.sanitize
@pytest.mark.parametrize(("terms", "features"), [(1, 2600), (3, 136), (11, 4400)])
def test_residual(device, terms, features):
    rng, rows = np.random.default_rng(0), 2
    shapes = (rows, terms, features), (rows, terms), (rows, features), (3, features)
    sums, shares, residual, (vector, bias, norm) = (rng.random(x, np.float32) for x in shapes)
    if terms > 1:
        shares[1, 1] = 0
        added, others = np.einsum("rt,rtf->rf", shares, sums, dtype=np.float64), {"shares": shares}
        sums[1, 1] = np.nan
    else:
        added, others = sums[:, 0].astype(np.float64), {"norm_weight": norm}
        added *= norm / np.sqrt((added**2).mean(1, keepdims=True) + EPSILON)
    added += bias
    out = sg.empty((rows, features), BFLOAT16, device)
    given = residual, np.ones((rows, SQUARE_PARTS), FLOAT32), vector
    arrays = (sg.asarray(each.copy(), device) for each in given)
    add = Epilogue(EpilogueKind.ADD, out, *arrays, epsilon=EPSILON, bias=sg.asarray(bias, device))

    others = {name: sg.asarray(each, device) for name, each in others.items()}
    enqueue(residual_launch(sg.asarray(sums.reshape(-1, features), device), add, **others))

    assert_close(out.numpy(), (residual + added) * vector)
    assert_close(add.residual.numpy(), residual + added)
    assert_close(add.squares.numpy().sum(1), ((residual + added) ** 2).sum(1))


def template_for(architecture, encoding, rows, dtype=BFLOAT16, blocks=1):
    shape, properties = choose_shape(rows, 1, dtype, invariant=False), ARCHITECTURES[architecture]
    tiling = choose_tiling(shape, encoding, dtype, blocks, properties, invariant=False)
    return grouped_template(dtype, encoding.format, tiling)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "template"),
    [
        ("sm_90a", template_for("sm_90a", Encoding(INT4, 128), 1)),
        ("sm_80", template_for("sm_80", Encoding(MXFP4, 32), 64)),
        ("sm_120", template_for("sm_120", Encoding(FP8), 32)),
        ("sm_89", ROUTE),
        ("sm_80", widen_template(BFLOAT16, INT4)),
        ("sm_90a", residual_template(BFLOAT16)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_compiles(architecture, template):
    check_compiles(template, architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_ring_fits_an_sm(architecture):
    encodings = Encoding(), Encoding(FP8, 32), Encoding(MXFP4, 32), Encoding(INT4, 32)
    for case in itertools.product(encodings, (1, 8, 32, 64), (BFLOAT16, FLOAT32), (1, 999)):
        template = template_for(architecture, *case)
        assert template.shared_bytes + 1024 <= ARCHITECTURES[architecture].shared_bytes
        assert template.config["kStages"] >= 2
