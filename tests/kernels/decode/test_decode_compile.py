"""The decode and cache kernels compile for every supported architecture. No GPU is needed."""

import pytest

from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.attention.kv_cache import KvLayout
from stepgraph.kernels.attention.merge_states import MERGE_STATES
from stepgraph.kernels.attention.score import ScoreVariant
from stepgraph.kernels.decode.launch import merge_template, split_template
from stepgraph.kernels.decode.plan import PLAN
from stepgraph.kernels.decode.tiling import make_schedule
from stepgraph.kernels.ops.launch import CHUNK, slots_template
from stepgraph.runtime.arrays.copy import copy_template
from stepgraph.runtime.arrays.dtypes import BFLOAT16, FLOAT8, FLOAT32
from stepgraph.runtime.cuda.device import ARCHITECTURES
from stepgraph.runtime.jit.compiler import compile_source

from support.cubins import check_compiles

FP8 = {"kv_dtype": "float8_e4m3fn"}
EVERY_OPTION = {"score": ScoreVariant(soft_cap=True, alibi=True), "tree": True}

# Between them these reach every loader, tile layout, MMA and team size.
SPLITS = {
    "bf16": ({}, KvLayout.CONTIGUOUS, {}),
    "fp16-64": ({"dtype": "float16", "head_dim": 64, "query_heads": 64}, KvLayout.CONTIGUOUS, {}),
    "256": ({"head_dim": 256, "page_size": 1}, KvLayout.CONTIGUOUS, {}),
    "long": ({"max_length": 1 << 20, "max_batch": 1}, KvLayout.CONTIGUOUS, {}),
    "fp8": (FP8, KvLayout.CONTIGUOUS, {}),
    "classic": ({"page_size": 8, "query_tokens": 4}, KvLayout.CLASSIC, {}),
    "classic-16": ({}, KvLayout.CLASSIC, {}),
    "classic-fp8": ({**FP8, "dtype": "float16"}, KvLayout.CLASSIC, {}),
    "unaligned-fp8": ({**FP8, "head_dim": 72, "value_dim": 40}, KvLayout.STRIDED, {}),
    "tree": (
        {"query_heads": 71, "kv_heads": 1, "query_tokens": 16},
        KvLayout.CONTIGUOUS,
        EVERY_OPTION,
    ),
    "float32": ({"dtype": "float32", "head_dim": 256}, KvLayout.CONTIGUOUS, {}),
}
OTHERS = {
    "plan": PLAN,
    "merge-bf16": merge_template(BFLOAT16),
    "merge-many": merge_template(FLOAT32, 1 << 20),
    "merge-float32": merge_template(FLOAT32),
    "append-fp8": slots_template(BFLOAT16, FLOAT8, False),
    "gather": slots_template(CHUNK, CHUNK, True),
    "states": MERGE_STATES,
    "copy": copy_template(16),
}


def schedule_for(architecture, **changes):
    shape = {"query_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16}
    geometry = make_geometry(**shape | {"max_batch": 256, "max_length": 131072} | changes)
    return make_schedule(geometry, ARCHITECTURES[architecture])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90a", "sm_120"])
class TestArchitecture:
    @pytest.mark.parametrize("name", SPLITS)
    def test_split(self, name, architecture):
        changes, layout, options = SPLITS[name]
        template = split_template(schedule_for(architecture, **changes), layout=layout, **options)
        check_compiles(template, architecture)

    @pytest.mark.parametrize("name", OTHERS)
    def test_other(self, name, architecture):
        check_compiles(OTHERS[name], architecture)


@pytest.mark.parametrize(
    ("architecture", "has_edges"),
    [
        pytest.param("sm_80", False, marks=pytest.mark.slow),
        ("sm_90a", True),
        pytest.param("sm_120", True, marks=pytest.mark.slow),
    ],
)
def test_split_uses_tensor_cores_and_asynchronous_copies(architecture, has_edges):
    source = split_template(schedule_for(architecture)).source()
    ptx = compile_source(source, architecture, "ptx").image.decode()
    assert "mma.sync.aligned.m16n8k16" in ptx
    assert "cp.async.cg" in ptx
    assert ("griddepcontrol.wait" in ptx) == has_edges
