"""Devices, optional libraries, and what happens to GPU tests where there is no GPU."""

import os
from dataclasses import replace

# The reference's products are small, and parallel workers would each start a thread per core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest

import stepgraph as sg
from stepgraph.runtime import device as devices
from stepgraph.runtime import launch
from stepgraph.runtime.compiler import compile_source

pytest.register_assert_rewrite("problems")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that would skip")
    parser.addoption(
        "--pose-as",
        choices=["sm_80", "sm_86", "sm_89"],
        help="run the GPU tests with an older GPU's kernels, grids and edges",
    )


def pose_as(architecture):
    """A cubin runs only on its own generation, so the driver is given the older one's PTX."""
    real, older = devices.read_properties, devices.ARCHITECTURES[architecture]
    devices.read_properties = lambda handle: replace(older, l2_bytes=real(handle).l2_bytes)
    launch.compile_source = lambda source, target: compile_source(source, target, "ptx")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "sanitize: quick GPU tests to run under compute-sanitizer")
    if architecture := config.getoption("--pose-as"):
        pose_as(architecture)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and sg.gpu_count() == 0:
        pytest.skip("no GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = item.config.getoption("--require-gpu") and item.get_closest_marker("gpu")
    if required and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"--require-gpu allows no skip of a GPU test. {report.longrepr[-1]}"
    return report


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def torch(request):
    module = pytest.importorskip("torch")
    if request.node.get_closest_marker("gpu") and not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")
