"""Devices, optional libraries, and what happens to the tests that lack them."""

import os
import re
from dataclasses import replace
from pathlib import Path

# The reference's products are small, and parallel workers would each start a thread per core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest

import stepgraph as sg
from stepgraph.runtime import launch
from stepgraph.runtime.cuda import device as devices
from stepgraph.runtime.jit import template
from stepgraph.runtime.jit.compiler import compile_source

pytest.register_assert_rewrite("support")

# In pytest's cache. It lists what passed, since pytest-xdist reports only one of the files that
# skip at the same line.
PASSED = "stepgraph/passed"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that would skip")
    parser.addoption(
        "--require-torch", action="store_true", help="fail tests that skip for want of PyTorch"
    )
    parser.addoption(
        "--last-skipped", action="store_true", help="run only what the last run did not pass"
    )
    parser.addoption(
        "--pose-as",
        choices=["sm_80", "sm_86", "sm_89"],
        help="run the GPU tests with an older GPU's kernels, grids and edges",
    )
    parser.addoption(
        "--every-kernel", action="store_true", help="fail if some kernel was never launched"
    )


class KernelTally:
    """A plugin that fails the run unless it launched each kernel of kernels/ and runtime/."""

    def __init__(self):
        root = Path(__file__).parents[1]
        files = [*root.glob("kernels/**/*.cu"), *root.glob("runtime/**/*.cu")]
        pattern = r"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)\("
        self.missing = {name for file in files for name in re.findall(pattern, file.read_text())}
        assert len(self.missing) >= len(files)
        run = launch.Launch.run

        def counted(each, stream):
            self.missing.discard(each.template.name)
            run(each, stream)

        launch.Launch.run = counted

    def pytest_sessionfinish(self, session):
        if self.missing:
            print(f"\nno test launched {', '.join(sorted(self.missing))}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pose_as(architecture):
    """A cubin runs only on its own generation, so the driver is given the older one's PTX."""
    real, older = devices.read_properties, devices.ARCHITECTURES[architecture]
    devices.read_properties = lambda handle: replace(older, l2_bytes=real(handle).l2_bytes)
    template.compile_source = lambda source, target: compile_source(source, target, "ptx")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "slow: left out of the subset that runs in under a minute")
    config.addinivalue_line("markers", "sanitize: quick GPU tests to run under compute-sanitizer")
    config.addinivalue_line("markers", "conditional: has a WHILE node, on which racecheck crashes")
    config.addinivalue_line("markers", "alone: other processes on the GPU can change its result")
    if config.getoption("--every-kernel"):
        config.pluginmanager.register(KernelTally())
    if architecture := config.getoption("--pose-as"):
        pose_as(architecture)


def pytest_terminal_summary(terminalreporter, config):
    sees_all = not hasattr(config, "workerinput")  # unlike a worker of pytest-xdist
    if sees_all and hasattr(config, "cache") and not config.getoption("--last-skipped"):
        passed = terminalreporter.stats.get("passed", ())
        config.cache.set(PASSED, sorted({report.nodeid for report in passed}))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Going by what happened, and not by a marker, leaves no way to ask for PyTorch unseen."""
    if config.getoption("--last-skipped"):
        passed = set(config.cache.get(PASSED, ()))
        items[:] = [each for each in items if each.nodeid not in passed]


def forbid_skip_for_torch(config, report):
    skipped = config.getoption("--require-torch") and isinstance(report.longrepr, tuple)
    if skipped and re.search(r"import '(torch|transformers)|PyTorch", report.longrepr[-1]):
        report.outcome = "failed"
        report.longrepr = f"--require-torch allows no such skip. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return forbid_skip_for_torch(collector.config, (yield))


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
    return forbid_skip_for_torch(item.config, report)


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
