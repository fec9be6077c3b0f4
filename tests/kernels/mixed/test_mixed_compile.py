"""A mixed step's kernels compile with NVRTC. No GPU is needed."""

import pytest

from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.mixed.launch import mixed_templates
from stepgraph.kernels.mixed.plan import mixed_limits
from stepgraph.runtime.cuda.device import ARCHITECTURES

from support.attention.variants import STANDARD


def limits_on(architecture, **keywords):
    geometry = make_geometry(**STANDARD.keywords(), max_batch=256, max_length=131072, **keywords)
    return mixed_limits(geometry, 8192, ARCHITECTURES[architecture])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "invariant"), [("sm_80", False), ("sm_90a", False), ("sm_90a", True)]
)
def test_every_kernel(architecture, invariant):
    limits = limits_on(architecture, batch_invariant=invariant)
    for template in mixed_templates(limits, ARCHITECTURES[architecture]):
        binary = template.compile(architecture)
        assert "warning" not in binary.log
        assert "Performance Loss" not in binary.log
        assert architecture != "sm_90a" or binary.spilled_bytes == 0


def test_the_workspace_follows_the_gpu_and_not_the_limits():
    assert limits_on("sm_90a", share_prefixes=True).workspace_bytes < 40 << 20
    assert limits_on("sm_90a", batch_invariant=True).workspace_bytes < 64 << 20
