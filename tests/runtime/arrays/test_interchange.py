"""Arrays pass between us and other libraries in place, with their types, strides and lifetimes."""

import gc
import importlib.util
import weakref

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.runtime.arrays.dtypes import BY_NAME

from support.arrays import FP8, assert_same_bits, host, put
from support.bad_input import raises_naming
from support.commands import python

NUMPY_DTYPES = [name for name in BY_NAME if name not in ("bfloat16", FP8, "float8_e5m2")]
TORCH_DTYPES = [
    "bfloat16",
    FP8,
    "float8_e5m2",
    "float16",
    "float32",
    "int32",
    "int64",
    "uint8",
    "bool",
]


class Offered:
    """An array of a library that we know only through DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OfferedUnversioned(Offered):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


class Copying(Offered):
    """Its exports are copies, whatever it is asked."""

    def __dlpack__(self, **keywords):
        return self._array.copy().__dlpack__()


class CopyingHonestly(Offered):
    def __dlpack__(self, copy=None, **keywords):
        if copy is False:
            raise BufferError("it must copy")
        return self._array.copy().__dlpack__(**keywords)


class CopyingOnce(Offered):
    def __dlpack__(self, copy=None, **keywords):
        if copy is False:
            raise BufferError("it must copy")
        return vars(self).setdefault("kept", self._array.copy()).__dlpack__(**keywords)


class CopyingUnversioned(Offered):
    def __dlpack__(self, stream=None):
        return self._array.copy().__dlpack__()


class CopyingUnlessTold(Offered):
    def __dlpack__(self, copy=None, **keywords):
        return (self._array if copy is False else self._array.copy()).__dlpack__(**keywords)


@pytest.mark.parametrize("offer", [Copying, CopyingHonestly, CopyingOnce, CopyingUnversioned])
def test_an_exported_copy_is_read_once_and_never_written(offer):
    q, out = np.ones((2, 1, 4, 8), np.float32)
    pages, step = np.full((1, 16, 1, 8), 3, np.float32), ([[0]], [5])
    assert (sg.decode(q, offer(pages), offer(pages), *step) == 3).all()
    with pytest.raises(ValueError, match="out is exported only as a copy"):
        sg.decode(q, pages, pages, *step, out=offer(out))
    with pytest.raises(ValueError, match="source is exported only as a copy"), sg.record("cpu"):
        sg.asarray(out).copy_from(offer(q))
    with sg.record("cpu") as graph:
        sg.asarray(out).copy_from(sg.named("x", q))
    with pytest.raises(ValueError, match=r"'x'\] is exported only as a copy"):
        graph.replay({"x": offer(q)})
    with pytest.raises(ValueError, match="stop is exported only as a copy"):
        graph.loop(stop=offer(np.zeros(1, np.int32)))


def test_a_producer_that_can_share_is_asked_to():
    out = np.zeros(4, np.float32)
    sg.asarray(CopyingUnlessTold(out)).fill(2)
    assert out.tolist() == [2] * 4


def counting(dtype):
    return np.arange(24).reshape(4, 6).astype(BY_NAME[dtype])


@pytest.mark.parametrize("offer", [Offered, OfferedUnversioned])
@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_numpy_both_ways(dtype, offer):
    values = counting(dtype)[::-1, 1::2]
    array = sg.asarray(offer(values))
    assert_same_bits(array, values)
    back = np.from_dlpack(offer(array))
    assert (back.ctypes.data, back.strides) == (values.ctypes.data, values.strides)
    assert_same_bits(back, values)


@pytest.mark.parametrize("dtype", ["bfloat16", FP8, "float8_e5m2"])
def test_types_that_numpy_lacks_pass_as_ml_dtypes(dtype):
    values = counting(dtype)
    sg.asarray(values)[1].fill(2)
    assert (values[1] == 2).all()
    back = np.asarray(sg.asarray(values))
    assert back.dtype == values.dtype and np.shares_memory(back, values)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", FP8, "int32"])
def test_our_own_capsules_of_few_elements(device, shape, dtype):
    array = sg.empty(shape, dtype, device).fill(2)
    back = sg.asarray(Offered(array))
    assert back.device == array.device
    assert_same_bits(back, np.full(shape, 2, BY_NAME[dtype]))


def test_read_only_survives_both_ways():
    values = counting("int32")
    values.flags.writeable = False
    array = sg.asarray(Offered(values))
    with pytest.raises(ValueError, match="read-only"):
        array.fill(0)
    assert not np.from_dlpack(array).flags.writeable


@pytest.mark.parametrize("keywords", [{"copy": True}, {"dl_device": (2, 7)}], ids=str)
def test_an_export_is_never_a_copy(device, keywords):
    with pytest.raises(BufferError, match="in place"):
        sg.zeros(4, "int32", device).__dlpack__(max_version=(1, 1), **keywords)


@pytest.mark.parametrize(
    "x",
    [
        np.zeros(2, np.complex64),
        Offered(np.zeros(2, np.complex64)),
        np.zeros(2, ">f4"),
        np.zeros(9, np.uint8)[1:].view(np.float32),
        "text",
    ],
    ids=["complex", "complex capsule", "big-endian", "misaligned", "no array"],
)
def test_what_kernels_cannot_read_is_refused(x):
    with raises_naming("x"):
        sg.asarray(x)


@pytest.mark.slow
@pytest.mark.parametrize("offer", [np.asarray, Offered, OfferedUnversioned])
def test_a_view_holds_its_producer_and_then_lets_go(offer):
    values = np.arange(4)
    producer, part = weakref.ref(values), sg.asarray(offer(values))[2:]
    del values
    gc.collect()
    assert producer() is not None and part.numpy().tolist() == [2, 3]
    del part
    assert producer() is None


@pytest.mark.slow
@pytest.mark.parametrize("consume", [np.asarray, np.from_dlpack, lambda x: x.__dlpack__()])
def test_an_export_holds_our_memory_and_then_lets_go(consume):
    array = sg.zeros(4, "int32", "cpu")
    memory, exported = weakref.ref(array.owner), consume(array)
    del array
    gc.collect()
    assert memory() is not None
    del exported
    assert memory() is None


class TestPyTorch:
    @pytest.mark.parametrize("offer", [lambda x: x, Offered], ids=["tensor", "capsule"])
    @pytest.mark.parametrize("dtype", TORCH_DTYPES)
    def test_import(self, torch, device, dtype, offer):
        expected = counting(dtype)
        tensor = put(expected, device, "torch")
        array = sg.asarray(offer(tensor[1:, ::2]))
        assert_same_bits(array, expected[1:, ::2])
        array.fill(0)
        expected[1:, ::2] = 0
        assert_same_bits(tensor, expected)

    @pytest.mark.parametrize("dtype", TORCH_DTYPES)
    def test_export(self, torch, device, dtype):
        array = put(counting(dtype), device)[1:, ::2]
        tensor = torch.from_dlpack(array)
        assert (tensor.data_ptr(), tensor.stride()) == (array.pointer, (6, 2))
        assert (tensor.dtype, tensor.device.type) == (getattr(torch, dtype), device)
        assert_same_bits(tensor, counting(dtype)[1:, ::2])

    def test_a_tensor_holds_our_memory_and_then_lets_go(self, torch, device):
        array = sg.empty(4, "int32", device).fill(7)
        memory, tensor = weakref.ref(array.owner), torch.from_dlpack(array)
        del array
        gc.collect()
        assert memory() is not None and tensor.tolist() == [7] * 4
        del tensor
        assert memory() is None

    def test_a_view_outlives_the_tensors_hold_on_its_storage(self, torch, device):
        tensor = torch.full((1024,), 7.0, device=device, requires_grad=True)
        array = sg.asarray(tensor)
        tensor.data = torch.zeros(1, device=device)
        reusers = [torch.zeros(1024, device=device) for _ in range(8)]
        assert array.pointer not in [each.data_ptr() for each in reusers]
        assert (array.numpy() == 7).all()

    def test_tensors_whose_memory_is_not_their_values_are_refused(self, torch):
        values = torch.ones(2, 2)
        negated = torch.complex(values, values).conj().imag
        for x in (values.to_sparse(), values.to("meta"), values.to(torch.complex64), negated):
            with raises_naming("x"):
                sg.asarray(x)

    @pytest.mark.gpu
    def test_an_export_follows_work_on_any_stream(self, torch):
        array, side = sg.zeros(4, "int32", "cuda").fill(0), torch.cuda.Stream()
        sg.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
        array.fill(5, stream=side)
        assert torch.from_dlpack(array).tolist() == [5] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "int64", "uint8"])
class TestCuPy:
    @pytest.mark.parametrize("offer", [lambda x: x, Offered], ids=["array", "capsule"])
    def test_import(self, cupy, dtype, offer):
        expected = counting(dtype)
        theirs = cupy.asarray(expected)
        array = sg.asarray(offer(theirs[1:, ::2]))
        assert_same_bits(array, expected[1:, ::2])
        array.fill(0)
        expected[1:, ::2] = 0
        assert_same_bits(theirs, expected)

    @pytest.mark.parametrize("function", ["from_dlpack", "asarray"])
    def test_export(self, cupy, dtype, function):
        array = put(counting(dtype), "cuda")[1:]
        memory, pointer = weakref.ref(array.owner), array.pointer
        theirs = getattr(cupy, function)(array)
        del array
        gc.collect()
        assert memory() is not None and theirs.data.ptr == pointer
        assert_same_bits(host(theirs), counting(dtype)[1:])


JAX_BOTH_WAYS = """
import jax, jax.numpy as jnp, numpy as np
import stepgraph as sg

for dtype in (jnp.float32, jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.int32):
    values = np.arange(16).reshape(2, 8).astype(dtype)
    theirs = jax.device_put(values)
    array = sg.asarray(theirs)
    assert array.device.startswith(DEVICE), array
    assert array.pointer == theirs.unsafe_buffer_pointer(), dtype
    assert array.dtype == dtype and array.numpy().tobytes() == values.tobytes(), dtype
    copied = sg.empty((2, 8), array.dtype, DEVICE).copy_from(theirs)
    back = np.asarray(jnp.from_dlpack(copied))
    assert back.dtype == dtype and back.tobytes() == values.tobytes(), dtype

q, pages = (jax.device_put(np.ones(s, jnp.bfloat16)) for s in [(1, 4, 128), (2, 16, 1, 128)])
out = sg.decode(q, pages, pages, [[1, 0]], [20])
print(np.asarray(jnp.from_dlpack(out)).astype(np.float32).mean())
"""


def test_jax_both_ways(device):
    """In a process of its own, since JAX keeps threads and GPU memory for good."""
    if importlib.util.find_spec("jax") is None:
        pytest.skip("JAX is not installed")
    code = f"DEVICE = {device!r}\n{JAX_BOTH_WAYS}"
    platforms = "cuda,cpu" if device == "cuda" else "cpu"
    ran = python(code, JAX_PLATFORMS=platforms, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert float(ran.out) == 1
