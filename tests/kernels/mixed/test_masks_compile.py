"""The kernels compile with `key_ranges`, slopes by row and a `Score`. No GPU is needed."""

import pytest

from stepgraph.kernels.attention.call import variant_of
from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.attention.score import ScoreVariant
from stepgraph.kernels.backward.launch import backward_templates
from stepgraph.kernels.decode.launch import split_template
from stepgraph.kernels.decode.tiling import make_schedule
from stepgraph.kernels.prefill.launch import forward_template
from stepgraph.kernels.ranges.launch import SNAPSHOT_RANGES
from stepgraph.runtime.cuda.device import ARCHITECTURES

from support.attention.masks import BENT
from support.attention.variants import SINGLE_SCORED


@pytest.mark.slow
def test_every_kernel_with_every_option():
    geometry = make_geometry(**SINGLE_SCORED.keywords(), max_batch=4, max_length=256)
    properties, score = ARCHITECTURES["sm_80"], ScoreVariant(True, True, True, BENT)
    variant = variant_of(geometry, score=score, ranges=True)
    for template in (
        SNAPSHOT_RANGES,
        split_template(make_schedule(geometry, properties), score=score),
        forward_template(variant._replace(tree=True), properties, invariant=True),
        *backward_templates(variant, properties)[1:-1],
    ):
        assert "warning" not in template.compile("sm_80").log
