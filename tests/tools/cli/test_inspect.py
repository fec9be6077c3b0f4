"""`stepgraph inspect`, and the occupancy that it works out with no GPU."""

import itertools
import re
from pathlib import Path

import pytest
from cuda.bindings import nvrtc

from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.attention.kv_cache import KvLayout
from stepgraph.kernels.decode.tiling import make_schedule
from stepgraph.runtime.cuda.device import ARCHITECTURES, get_device
from stepgraph.runtime.cuda.driver import check, cu
from stepgraph.runtime.jit.compiler import compile_source
from stepgraph.runtime.jit.template import load_function
from stepgraph.tools.cli.architectures import find_architectures, occupancy
from stepgraph.tools.cli.inspection import PageLayout, compile_all, step_launches
from stepgraph.tools.shape import Shape

from support.commands import command, output, refusal

H100 = ARCHITECTURES["sm_90a"]


def split_of(shape, layout=PageLayout.ROWS, tree=False):
    launches = step_launches(shape, H100, layout, tree)
    return next(each for each in launches if each.template.name == "split")


@pytest.mark.slow
def test_reports_what_the_compiler_did_and_writes_ptx(tmp_path):
    text = output("inspect", "--arch", "sm_90", "--ptx", tmp_path / "ptx")
    rows = {words[1]: words for line in text.splitlines() if "sm_90a" in (words := line.split())}
    assert set(rows) == {"plan", "split", "merge"}
    split = split_of(Shape())
    binary = compile_source(split.template.source(), "sm_90a")
    shared = split.template.shared_bytes + binary.static_shared_bytes
    wanted = split.threads, binary.registers, binary.spilled_bytes, binary.stack_bytes, shared
    assert rows["split"][2:7] == [str(each) for each in wanted]
    ptx = (tmp_path / "ptx" / "split.sm_90a.ptx").read_text()
    assert ".target sm_90a" in ptx
    assert "\0" not in ptx


def test_the_options_choose_the_kernel():
    shape = Shape(head_dim=64, kv_dtype="float8_e4m3fn", query_tokens=4, soft_cap=30, alibi=True)
    config = split_of(shape, PageLayout.CLASSIC, tree=True).template.config
    assert (config["kHeadDim"], config["kLayout"]) == (64, KvLayout.CLASSIC)
    assert config["kSoftCap"] and config["kAlibi"] and config["kTree"]
    assert split_of(Shape(), PageLayout.UNALIGNED).template.config["kLayout"] == KvLayout.STRIDED


def test_architectures_by_any_spelling():
    assert find_architectures(["sm_90", "SM_90a", "9.0,90"]) == [H100]
    assert find_architectures(["all"]) == list(ARCHITECTURES.values())
    assert [each.architecture for each in find_architectures(["sm121"])] == ["sm_121"]


def test_the_manual_lists_the_architectures_that_are_taken():
    manual = (Path(__file__).parents[3] / "docs/profiling.md").read_text()
    promised = re.findall(r"sm_\d+", re.search("`--arch` takes(.*?)or `all`", manual, re.DOTALL)[1])
    assert promised == re.findall(r"sm_\d+", refusal("inspect", "--arch", "8"))
    assert len(find_architectures(promised)) == len(promised)


@pytest.mark.slow
def test_an_architecture_that_only_a_later_nvrtc_knows():
    ran = command("inspect", "--arch", "sm_107", "--head-dim", 8)
    if 107 in nvrtc.nvrtcGetSupportedArchs()[1]:
        assert (ran.status, ran.out.count("sm_107")) == (0, 3)
    else:
        assert ran.status and "sm_107" in ran.err


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90a"])  # by their shared memory
def test_every_decode_shape_fits_but_the_widest_float32_drafts(architecture):
    properties, sizes = ARCHITECTURES[architecture], range(8, 257, 8)
    types = ("float32", None), ("bfloat16", None), ("float16", "float8_e4m3fn")
    for (dtype, kv_dtype), *dims, heads in itertools.product(types, sizes, sizes, (1, 71)):
        narrowed = architecture == "sm_89" and dtype == "float32" and min(dims) > 192
        shape = Shape(heads, 1, *dims, 16, dtype, kv_dtype, query_tokens=9 if narrowed else 16)
        geometry = make_geometry(**shape.keywords(), max_batch=1, max_length=16)
        assert make_schedule(geometry, properties).tiling.shared_bytes <= properties.shared_bytes


@pytest.mark.slow
def test_the_widest_float32_draft_compiles_and_one_token_more_is_refused():
    flags = "inspect", "--arch", "sm_89", "--dtype", "float32", "--head-dim", 256, "--query-tokens"
    (split,) = (line.split() for line in output(*flags, 9).splitlines() if " split " in line)
    assert int(split[6]) <= ARCHITECTURES["sm_89"].shared_bytes
    for tokens in 10, 16:
        assert "use fewer query_tokens" in refusal(*flags, tokens)


@pytest.mark.parametrize(
    ("architecture", "threads", "registers", "shared", "wanted"),
    [
        ("sm_90a", 256, 24, 0, (8, 1.0, "warps")),
        ("sm_90a", 256, 33, 0, (6, 0.75, "registers")),  # 33 takes 40
        ("sm_90a", 32, 16, 0, (32, 0.5, "blocks")),
        ("sm_90a", 128, 32, 113 << 10, (2, 0.125, "shared memory")),
        ("sm_90a", 128, 32, (113 << 10) + 1, (1, 0.0625, "shared memory")),
        ("sm_89", 256, 40, 0, (6, 1.0, "warps, registers")),
    ],
)
def test_occupancy(architecture, threads, registers, shared, wanted):
    assert occupancy(ARCHITECTURES[architecture], threads, registers, shared) == wanted


@pytest.mark.gpu
def test_occupancy_is_the_drivers(pytestconfig):
    if pytestconfig.getoption("--pose-as"):
        pytest.skip("the driver knows only the real GPU's occupancy")
    device = get_device("cuda")
    launches = step_launches(Shape(), device.properties, PageLayout.ROWS, tree=False)
    binaries = compile_all([each.template for each in launches], device.properties)
    for launch, binary in zip(launches, binaries, strict=True):
        dynamic = launch.template.shared_bytes
        function = load_function(binary, device, dynamic)
        with device.current():
            query = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
            wanted = check(query(function, launch.threads, dynamic))
        shared = dynamic + binary.static_shared_bytes
        found = occupancy(device.properties, launch.threads, binary.registers, shared)
        assert found.blocks == wanted, launch.template.name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arch", "sm_75"], "--arch must be all or one of sm_80"),
        (["--head-dim", "100"], "head_dim must be a multiple of 8"),
        (["--kv-heads", "0"], "kv_heads must be from 1"),
        (["--page-size", "0"], "page_size must be from 1"),
        (["--dtype", "int4"], "dtype must be bfloat16, float16 or float32, got"),
        (["--soft-cap", "-1"], "soft_cap must be positive"),
        (["--layout", "diagonal"], "--layout"),
    ],
)
def test_bad_flags(flags, message):
    assert message in refusal("inspect", *flags)
