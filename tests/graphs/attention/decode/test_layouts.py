"""Strided views, vLLM's classic layout, and other libraries' arrays."""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import assert_same_bits, host, library_of, put
from support.attention.caches import LAYOUTS
from support.attention.problems import RAGGED, Problem
from support.attention.variants import HALF, QUANTISED, SINGLE, STANDARD, Variant


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("variant", [STANDARD, QUANTISED], ids=str)
def test_each_layout_is_read_and_written_in_place(device, variant, layout):
    Problem(RAGGED, variant, new_tokens=True).on(device, layout).solve()


@pytest.mark.parametrize("variant", [SINGLE, Variant(8, 2, 80, 48, page_size=5)], ids=str)
def test_the_classic_layout_with_other_sizes(device, variant):
    Problem(RAGGED, variant, window=200, new_tokens=True).on(device, "classic").solve()


def test_keys_and_values_may_have_different_strides(device):
    layer = Problem().on(device)
    layer.update()
    head_major = put(layer.problem.v_pages.transpose(0, 2, 1, 3), device)
    layer.launch(v_pages=head_major.transpose(0, 2, 1, 3))
    layer.verify()


def test_pages_need_not_be_the_outermost_axis(device):
    layer = Problem().on(device)
    layer.update()
    k, v = (
        put(pages.transpose(2, 0, 1, 3), device).transpose(1, 2, 0, 3)
        for pages in (layer.problem.k_pages, layer.problem.v_pages)
    )
    layer.launch(k_pages=k, v_pages=v)
    layer.verify()


@pytest.mark.slow
def test_one_object_serves_caches_of_different_layouts(device):
    attention = sg.DecodeAttention(**Problem().constructor(device))
    for layout in ("token_major", "classic", "unaligned", "token_major"):
        Problem(new_tokens=True).on(device, layout, attention=attention).solve()


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_q_and_new_tokens_sliced_from_a_fused_buffer(device, offset):
    dense, _ = Problem(new_tokens=True).on(device).solve()
    problem = Problem(new_tokens=True)
    fused = np.concatenate([problem.q, problem.options["new_k"], problem.options["new_v"]], axis=1)
    qkv = put(np.concatenate([fused[..., :offset], fused], axis=2), device)[:, :, offset:]
    layer = problem.on(device)
    layer.update()
    layer.launch(q=qkv[:, :32], new_k=qkv[:, 32:40], new_v=qkv[:, 40:])
    out, _ = layer.verify()
    if not offset:  # an unaligned call may take another kernel, which may round differently
        assert_same_bits(out, dense)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_strided_results_leave_their_surroundings_alone(device, offset):
    layer = Problem().on(device)
    rows = len(RAGGED)
    out = put(np.full((2 * rows, 34, 136), 7, layer.problem.q.dtype), device)
    lse = put(np.full((2 * rows, 34), 7, np.float32), device)
    inner = np.s_[1::2, 1:33, offset : offset + 128]
    layer.update()
    layer.launch(out=out[inner], lse=lse[inner[:2]])
    layer.problem.assert_solved(out[inner], lse[inner[:2]])
    for whole, written in ((host(out), inner), (host(lse), inner[:2])):
        whole[written] = 7
        assert (whole == 7).all()


def solve_with_arrays_of(library, device, variant, layout):
    sinks = np.linspace(-1, 3, 32, dtype=np.float32)
    layer = Problem(RAGGED, variant, new_tokens=True, sinks=sinks).on(device, layout, library)
    expected, _ = layer.solve()
    allocated = layer.launch(out=None)
    assert library_of(allocated) == library
    assert_same_bits(allocated, expected)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["token_major", "head_major", "joint"])
@pytest.mark.parametrize("variant", [STANDARD, QUANTISED], ids=str)
def test_numpy_arrays(variant, layout):
    solve_with_arrays_of("numpy", "cpu", variant, layout)


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize(
    ("variant", "layout"),
    [(STANDARD, "head_major"), (HALF, "token_major"), (QUANTISED, "joint")],
    ids=str,
)
@pytest.mark.slow
def test_pytorch_tensors(device, variant, layout):
    solve_with_arrays_of("torch", device, variant, layout)


@pytest.mark.gpu
@pytest.mark.usefixtures("cupy")
def test_cupy_arrays():
    solve_with_arrays_of("cupy", "cuda", HALF, "joint")


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class OnlyCudaArrayInterface:
    def __init__(self, array):
        self.owner = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


def solve_through(protocol, layer):
    layer.update()
    layer.launch(**{name: protocol(array) for name, array in layer.arguments().items()})
    layer.verify()


@pytest.mark.usefixtures("torch")
def test_arrays_that_offer_only_dlpack(device):
    solve_through(OnlyDLPack, Problem(new_tokens=True).on(device, "joint", "torch"))


@pytest.mark.gpu
@pytest.mark.usefixtures("cupy")
def test_arrays_that_offer_only_the_cuda_array_interface():
    layer = Problem(RAGGED, HALF, new_tokens=True).on("cuda", "joint", "cupy")
    solve_through(OnlyCudaArrayInterface, layer)
