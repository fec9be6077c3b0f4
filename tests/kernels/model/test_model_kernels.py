"""The model's kernels against float64, and that each compiles."""

import itertools

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.kernels.model.epilogue import SQUARE_PARTS, Epilogue, EpilogueKind
from stepgraph.kernels.model.gemm import Gemm
from stepgraph.kernels.model.gemv import choose_tiling, gemv_launch, gemv_template
from stepgraph.kernels.model.launch import (
    GATHER,
    SAMPLE,
    embed_launch,
    embed_template,
    epilogue_launch,
    epilogue_template,
    gather_launch,
)
from stepgraph.runtime.arrays.dtypes import BFLOAT16, FLOAT32
from stepgraph.runtime.arrays.libraries import NATIVE
from stepgraph.runtime.cuda.device import ARCHITECTURES
from stepgraph.runtime.queue import Queue
from stepgraph.tools.measure.timing import enqueue

from support.cubins import check_compiles

HEAD_DIM, EPSILON = 24, 1e-3


def expected_rotation(sums, bias, cos_sin, rotated):
    sums = sums + bias
    pairs = (sums[:, :rotated:2] + 1j * sums[:, 1:rotated:2]).reshape(len(sums), -1, HEAD_DIM // 2)
    turned = (pairs * (cos_sin[:, ::2] + 1j * cos_sin[:, 1::2])[:, None]).reshape(len(sums), -1)
    sums[:, :rotated:2], sums[:, 1:rotated:2] = turned.real, turned.imag
    return sums


# Between them: every tile count, one pass and many, and depths that end inside a stage.
@pytest.mark.slow
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("epilogue_kind", "dtype", "rows", "features", "depth"),
    [
        (EpilogueKind.STORE, BFLOAT16, 1, 20001, 328),
        (EpilogueKind.STORE, FLOAT32, 3, 77, 8),
        (EpilogueKind.ROTATE, BFLOAT16, 13, 6144, 520),
        (EpilogueKind.ACTIVATE, BFLOAT16, 32, 40000, 136),
        (EpilogueKind.ADD, BFLOAT16, 32, 576, 4104),
        (EpilogueKind.ADD, FLOAT32, 20, 9000, 200),
    ],
)
def test_gemv(device, epilogue_kind, dtype, rows, features, depth):
    rng = np.random.default_rng(0)

    def normal(*shape, kind=FLOAT32, deviation=1.0):
        host = (deviation * rng.standard_normal(shape, np.float32)).astype(kind)
        return host.astype(np.float64), sg.asarray(host, device)

    w, weights = normal(features, depth, kind=dtype, deviation=depth**-0.5)
    x, inputs = normal(rows, depth, kind=dtype)
    lengths = (np.arange(rows) % 5 != 2).astype(np.int32)
    for row in np.flatnonzero(lengths == 0):
        x[row] = 0
        inputs[row].fill(np.nan)
    parts = rng.random((rows, SQUARE_PARTS), np.float32) * (epilogue_kind is not EpilogueKind.ADD)
    squares, (v, vector) = sg.asarray(parts.copy(), device), normal(features)
    sums = x @ w.T
    normed = sums / np.sqrt(parts.sum(1, keepdims=True) / depth + EPSILON)
    if epilogue_kind is EpilogueKind.STORE:
        expected, others = normed, {}
    elif epilogue_kind is EpilogueKind.ACTIVATE:
        expected, others = normed[:, ::2] / (1 + np.exp(-normed[:, ::2])) * normed[:, 1::2], {}
    elif epilogue_kind is EpilogueKind.ROTATE:
        t, cos_sin = normal(rows, HEAD_DIM)
        others = {"vector": vector, "cos_sin": cos_sin, "rotated": 200 * HEAD_DIM}
        expected = expected_rotation(normed, v, t, others["rotated"])
    else:
        r, residual = normal(rows, features)
        b, bias = normal(features) if rows == 32 else (0, None)
        sums += b
        expected, others = (r + sums) * v, {"vector": vector, "residual": residual, "bias": bias}
    width = expected.shape[1]
    out = sg.empty(
        (rows, width + width % 2), FLOAT32 if epilogue_kind is EpilogueKind.STORE else dtype, device
    )
    out.fill(np.nan)

    epilogue = Epilogue(
        epilogue_kind, out, squares=squares, hidden=depth, epsilon=EPSILON, **others
    )
    enqueue(gemv_launch(weights, inputs, sg.asarray(lengths, device), epilogue, weights))

    rounding = 2**-8 if out.dtype == BFLOAT16 else 0
    found = out.numpy()[:, :width].astype(np.float64)
    np.testing.assert_allclose(found, expected, rtol=rounding + 1e-5, atol=1e-4)
    if epilogue_kind is EpilogueKind.ADD:
        np.testing.assert_allclose(residual.numpy(), r + sums, atol=1e-4)
        np.testing.assert_allclose(squares.numpy().sum(1), ((r + sums) ** 2).sum(1), rtol=1e-5)


@pytest.mark.sanitize
def test_embed(device):
    rng, width = np.random.default_rng(0), 2600
    table, norm_weight = (
        rng.standard_normal((9, width)).astype(BFLOAT16),
        rng.random(width, np.float32),
    )
    tokens, lengths = np.array([[8, 0, 3], [1, 77, 100_000]], np.int32)
    frequencies = np.geomspace(1, 1e-4, HEAD_DIM // 2, dtype=np.float32)
    out = sg.empty((3, width), BFLOAT16, device).fill(np.nan)
    widths = {"residual": width, "squares": SQUARE_PARTS, "cos_sin": HEAD_DIM}
    others = {name: sg.empty((3, n), FLOAT32, device).fill(np.nan) for name, n in widths.items()}
    epilogue = Epilogue(EpilogueKind.ADD, out, vector=sg.asarray(norm_weight, device), **others)

    inputs = (sg.asarray(each, device) for each in (table, tokens, lengths, frequencies))
    enqueue(embed_launch(*inputs, epilogue))

    chosen = table[tokens].astype(np.float64)
    np.testing.assert_array_equal(epilogue.residual.numpy(), chosen)
    np.testing.assert_allclose(
        out.numpy().astype(np.float64), chosen * norm_weight, rtol=2**-8 + 1e-5
    )
    np.testing.assert_allclose(epilogue.squares.numpy().sum(1), (chosen**2).sum(1), rtol=1e-5)
    angles = ((lengths[:, None] - 1).astype(np.float32) * frequencies).astype(np.float64)
    cos_sin = epilogue.cos_sin.numpy().view(np.complex64)
    np.testing.assert_allclose(cos_sin, np.exp(1j * angles), atol=1e-6)


@pytest.mark.sanitize
def test_finish_norms_and_rotates_each_head(device):
    rng, rows, features, rotated = np.random.default_rng(0), 3, 7 * HEAD_DIM, 5 * HEAD_DIM
    shapes = (rows, features), features, rotated, (rows, HEAD_DIM)
    sums, bias, norm_weight, cos_sin = arrays = [rng.standard_normal(x, np.float32) for x in shapes]
    given = dict(zip(["sums", "vector", "head_norm_weights", "cos_sin"], arrays, strict=True))
    given = {name: sg.asarray(each.copy(), device) for name, each in given.items()}
    out = sg.empty((rows, features), BFLOAT16, device).fill(np.nan)

    first = given.pop("sums")
    enqueue(
        epilogue_launch(
            first, Epilogue(EpilogueKind.ROTATE, out, rotated=rotated, epsilon=EPSILON, **given)
        )
    )

    values = sums.astype(np.float64) + bias
    heads = values[:, :rotated].reshape(rows, -1, HEAD_DIM)
    heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + EPSILON)
    values[:, :rotated] = heads.reshape(rows, -1) * norm_weight
    expected = expected_rotation(values, 0, cos_sin, rotated)
    np.testing.assert_allclose(
        out.numpy().astype(np.float64), expected, rtol=2**-8 + 1e-5, atol=1e-4
    )


# Each row takes several blocks, and ends inside a span.
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("kind", list(EpilogueKind)[1:], ids=lambda kind: kind.name)
def test_finish_after_a_gemm(device, kind, dtype):
    rng, rows, features = np.random.default_rng(0), 2, 181 * HEAD_DIM
    shapes = (rows, features), features, (rows, HEAD_DIM), (rows, SQUARE_PARTS)
    residual, vector, cos_sin, parts = (rng.random(each, np.float32) for each in shapes)
    stored, bias = rng.standard_normal((rows, features)).astype(dtype), vector[::-1]
    sums = stored.astype(np.float64)
    normed = sums / np.sqrt(parts.sum(1, keepdims=True) / 50 + EPSILON)
    if kind is EpilogueKind.ADD:
        sums += bias
        parts[:], expected = 0, (residual + sums) * vector
    elif kind is EpilogueKind.ROTATE:
        expected = expected_rotation(normed, vector, cos_sin, 100 * HEAD_DIM)
    elif kind is EpilogueKind.GELU:
        gate, up = normed[:, ::2], normed[:, 1::2]
        expected = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up
    else:
        expected = normed[:, ::2] / (1 + np.exp(-normed[:, ::2])) * normed[:, 1::2]
    given = {"residual": residual, "vector": vector, "cos_sin": cos_sin, "squares": parts}
    given = {name: sg.asarray(x.copy(), device) for name, x in (given | {"bias": bias}).items()}
    out = sg.empty(expected.shape, dtype, device).fill(np.nan)

    epilogue = Epilogue(kind, out, rotated=100 * HEAD_DIM, hidden=50, epsilon=EPSILON, **given)
    enqueue(epilogue_launch(sg.asarray(stored, device), epilogue))

    rounding = 2**-8 if dtype == BFLOAT16 else 0
    found = out.numpy().astype(np.float64)
    np.testing.assert_allclose(found, expected, rtol=rounding + 1e-5, atol=1e-5)
    if kind is EpilogueKind.ADD:
        np.testing.assert_allclose(epilogue.residual.numpy(), residual + sums, atol=1e-6)
        squares = ((residual + sums) ** 2).sum(1)
        np.testing.assert_allclose(epilogue.squares.numpy().sum(1), squares, rtol=1e-5)


@pytest.mark.sanitize
def test_gather(device):
    rng, chosen = np.random.default_rng(0), np.array([4, 0, 4], np.int32)
    attended, residual = rng.random((5, 24)).astype(BFLOAT16), rng.random((5, 1032), np.float32)
    given = {"chosen": chosen, "all_attended": attended, "all_residual": residual}
    given |= {"attended": 0 * attended[:3], "residual": 0 * residual[:3]}
    given["squares"] = np.ones((3, SQUARE_PARTS), np.float32)
    arrays = {name: sg.asarray(each, device) for name, each in given.items()}
    enqueue(gather_launch(**arrays))
    np.testing.assert_array_equal(arrays["attended"].numpy(), attended[chosen])
    np.testing.assert_array_equal(arrays["residual"].numpy(), residual[chosen])
    assert not arrays["squares"].numpy().any()


@pytest.mark.slow
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(BFLOAT16, BFLOAT16), (BFLOAT16, FLOAT32), (FLOAT32, FLOAT32)], ids=str
)
def test_gemm_and_its_bits_at_any_number_of_rows(device, dtype, out_dtype, invariant):
    """On a GPU it is deep enough for split-K, and has enough rows for the largest tiles."""
    most, features, depth = (4096, 2048, 8192) if device == "cuda" else (200, 304, 520)
    rng, found = np.random.default_rng(0), []
    x = rng.standard_normal((most, depth), np.float32).astype(dtype)
    w = (depth**-0.5 * rng.standard_normal((features, depth), np.float32)).astype(dtype)
    expected, weights = x[:8].astype(np.float64) @ w.astype(np.float64).T, sg.asarray(w, device)
    gemm = Gemm(weights.place, invariant=invariant)
    for rows in 8, 32, 160, most:
        inputs = sg.asarray(x[:rows][::-1].copy(), device)
        out = sg.empty((rows, features + 8), out_dtype, device).fill(7)
        with Queue(weights.place, None, NATIVE) as queue:
            gemm.enqueue(queue, inputs, weights, out[:, :features])
        found.append(out.numpy()[:-9:-1].astype(np.float64))
        rounding = 2**-8 if out_dtype == BFLOAT16 else 0
        np.testing.assert_allclose(found[-1][:, :features], expected, rtol=rounding, atol=2e-4)
        assert (found[-1][:, features:] == 7).all()
        if invariant:
            np.testing.assert_array_equal(found[-1], found[0])


def gemv_for(architecture, dtype, epilogue_kind, rows, features):
    tiling = choose_tiling(rows, features, epilogue_kind, ARCHITECTURES[architecture])
    return gemv_template(dtype, epilogue_kind, tiling)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "template"),
    [
        ("sm_90a", gemv_for("sm_90a", BFLOAT16, EpilogueKind.ROTATE, 32, 6144)),
        ("sm_80", gemv_for("sm_80", BFLOAT16, EpilogueKind.ACTIVATE, 32, 28672)),
        ("sm_89", gemv_for("sm_89", BFLOAT16, EpilogueKind.ADD, 32, 2048)),
        ("sm_120", gemv_for("sm_120", FLOAT32, EpilogueKind.STORE, 1, 128256)),
        ("sm_90a", SAMPLE),
        ("sm_80", embed_template(BFLOAT16)),
        ("sm_120", epilogue_template(BFLOAT16, FLOAT32, EpilogueKind.ROTATE)),
        ("sm_90a", epilogue_template(BFLOAT16, BFLOAT16, EpilogueKind.ADD)),
        ("sm_89", epilogue_template(FLOAT32, FLOAT32, EpilogueKind.ACTIVATE)),
        ("sm_80", GATHER),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_compiles(architecture, template):
    check_compiles(template, architecture)


@pytest.mark.parametrize("properties", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_exactly_one_gemv_block_fits_an_sm(properties):
    for rows, features, epilogue_kind in itertools.product(
        range(1, 33), (576, 4096, 6144, 28672), EpilogueKind
    ):
        tiling = choose_tiling(rows, features, epilogue_kind, properties)
        ring = gemv_template(BFLOAT16, epilogue_kind, tiling).shared_bytes
        assert properties.shared_bytes // 2 < ring <= properties.shared_bytes - 4 * rows
        assert tiling.stages >= 2
