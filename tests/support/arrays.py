"""Arrays of any library: making them, reading them back and comparing them."""

import sys

import ml_dtypes
import numpy as np

import stepgraph as sg

FP8 = "float8_e4m3fn"
DTYPES = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
    FP8: np.dtype(ml_dtypes.float8_e4m3fn),
    "float8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
}


def normal(seed, shape, dtype="bfloat16"):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(DTYPES[dtype])


def put(values, device, library="stepgraph"):
    """A dense copy of a host array on a device, as an array of `library`."""
    values = np.array(values, order="C")
    if library == "numpy":
        return values
    if library == "cupy":
        return sys.modules["cupy"].asarray(values)
    if library == "torch":
        torch = sys.modules["torch"]
        raw = torch.from_numpy(values.view(f"i{values.itemsize}"))
        return raw.view(getattr(torch, values.dtype.name)).to(device)
    return sg.asarray(values, device=device)


def nans(shape, dtype, device, library="stepgraph"):
    return put(np.full(shape, np.nan, dtype), device, library)


def library_of(array):
    return type(array).__module__.partition(".")[0]


def host(array):
    """A NumPy copy of an array of any library."""
    library = library_of(array)
    if library == "torch":
        name = str(array.dtype).removeprefix("torch.")
        raw = array.cpu().contiguous().view(sys.modules["torch"].uint8)
        return raw.numpy().view(DTYPES.get(name, name)).copy()
    if library == "cupy":
        return array.get()
    return array.copy() if library == "numpy" else array.numpy()


def overwrite(array, value):
    library = library_of(array)
    if library == "cupy":
        array.set(np.full(array.shape, value, array.dtype))  # its fill() would compile a kernel
    elif library == "torch":
        array.fill_(value)
    else:
        array.fill(value)


def assert_same_bits(actual, expected):
    actual, expected = (x if isinstance(x, np.ndarray) else host(x) for x in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{actual.itemsize}"
    differing = actual.view(bits) != expected.view(bits)
    if differing.any():
        first = np.argwhere(differing)[0].tolist()
        raise AssertionError(f"{differing.sum()} elements differ, the first at {first}")


def assert_same_results(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours, theirs)


def assert_close(actual, expected, tolerance, axis=-1):
    """Relative error in the 2-norm over `axis`. Where zeros are expected, only zeros will do."""
    assert actual.shape == expected.shape
    error = np.sqrt(np.square(actual.astype(np.float64) - expected).sum(axis))
    size = np.sqrt(np.square(expected).sum(axis))
    wrong = ~(error <= tolerance * size)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} vectors are off by more than {tolerance}; "
            f"at {first} the error is {error[first]:.3g} and the size {size[first]:.3g}"
        )


def assert_lse_close(actual, expected, tolerance):
    """An absolute error in a logarithm is a relative one in the sum; rtol is float32's own."""
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=1e-6, equal_nan=False)
