"""The formats that store scales by slot compile without spills. No GPU is needed."""

import pytest

from stepgraph.kernels.attention.call import variant_of
from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.attention.kv_cache import KvLayout
from stepgraph.kernels.decode.launch import split_template
from stepgraph.kernels.decode.tiling import make_schedule
from stepgraph.kernels.prefill.launch import forward_template
from stepgraph.runtime.cuda.device import ARCHITECTURES

from support.cubins import check_compiles

SHAPE = {"query_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16}
LIMITS = {"max_batch": 256, "max_length": 8192}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kv_dtype", "layout", "architecture"),
    [("nvfp4", KvLayout.CONTIGUOUS, "sm_90a"), ("int8", KvLayout.WORDS, "sm_80")],
)
def test_split(kv_dtype, layout, architecture):
    geometry = make_geometry(**SHAPE, **LIMITS, kv_dtype=kv_dtype)
    schedule = make_schedule(geometry, ARCHITECTURES[architecture])
    check_compiles(split_template(schedule, layout=layout), architecture)


@pytest.mark.slow
def test_prefill_on_sm_90a():
    variant = variant_of(make_geometry(**SHAPE, **LIMITS, kv_dtype="int8"))
    check_compiles(forward_template(variant, ARCHITECTURES["sm_90a"]), "sm_90a")
