"""The kernels of latent, wide and sparse heads compile with NVRTC. No GPU is needed."""

import itertools
from dataclasses import replace

import pytest

from stepgraph.kernels.attention.call import variant_of
from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.decode.launch import split_template
from stepgraph.kernels.decode.tiling import make_schedule
from stepgraph.kernels.prefill.launch import forward_template
from stepgraph.kernels.prefill.tiling import forward_tiling, held_queries
from stepgraph.kernels.sparse.launch import SPARSE_PLAN
from stepgraph.runtime.cuda.device import ARCHITECTURES

from support.attention.variants import LATENT, RECORDS, WIDE, Variant
from support.cubins import check_compiles

pytestmark = pytest.mark.slow


def geometry_of(variant, max_length=8192):
    return make_geometry(**variant.keywords(), max_batch=64, max_length=max_length)


@pytest.mark.parametrize(
    ("architecture", "variant", "kernel"),
    [
        ("sm_90a", LATENT, "split"),
        ("sm_90a", LATENT, "prefill"),
        ("sm_90a", LATENT, "long split"),
        ("sm_90a", replace(LATENT, query_heads=1), "split"),
        ("sm_90a", WIDE, "split"),
        ("sm_90a", WIDE, "long split"),
        ("sm_90a", WIDE, "prefill"),
        ("sm_90a", RECORDS, "sparse"),
        ("sm_80", LATENT, "prefill"),
    ],
    ids=str,
)
def test_attention(architecture, variant, kernel):
    geometry = geometry_of(variant, 1 << 18 if kernel == "long split" else 8192)
    properties = ARCHITECTURES[architecture]
    if kernel.endswith("split"):
        template = split_template(make_schedule(geometry, properties))
    else:
        heads = variant_of(geometry, listed=kernel == "sparse", ranges=kernel == "prefill")
        template = forward_template(heads, properties)
    binary = template.compile(architecture)
    assert "warning" not in binary.log
    assert "Performance Loss" not in binary.log
    assert template.shared_bytes + binary.static_shared_bytes <= properties.shared_bytes
    assert architecture != "sm_90a" or binary.spilled_bytes == 0


def test_the_plan_of_sparse_attention():
    check_compiles(SPARSE_PLAN, "sm_90a")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_wide_heads_fit_the_plans_tiles_or_are_refused_for_their_size(architecture):
    properties, refusals = ARCHITECTURES[architecture], []
    sizes = itertools.product(range(64, 577, 64), range(64, 513, 64), ["bfloat16", "float32"])
    for (head_dim, value_dim, dtype), latent in itertools.product(sizes, [False, True]):
        if latent and value_dim > head_dim:
            continue
        heads = variant_of(geometry_of(Variant(16, 1, head_dim, value_dim, dtype=dtype)))
        try:
            tiling = forward_tiling(heads._replace(latent=latent), properties)
        except ValueError as error:
            refusals.append(str(error))
            continue
        assert tiling.shared_bytes <= properties.shared_bytes
        assert tiling.held == held_queries(heads, properties)
    assert all("do not fit in the shared memory" in each for each in refusals)
    if properties.shared_bytes > 160 << 10:
        assert all(each.startswith("float32") for each in refusals)
