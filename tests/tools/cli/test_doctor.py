"""`stepgraph doctor` and `stepgraph cache`."""

import os

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.runtime.cuda import release
from stepgraph.runtime.cuda.device import ARCHITECTURES
from stepgraph.runtime.jit import compiler
from stepgraph.runtime.jit import disk_cache as cache
from stepgraph.runtime.launch import Launch
from stepgraph.tools.cli import cache as cache_commands
from stepgraph.tools.cli import doctor
from stepgraph.tools.cli.inspection import PageLayout
from stepgraph.tools.shape import Shape

from support.commands import command, output, refusal

KEY = "split-sm_90a-" + "0" * 32
OTHER_KEY = "merge-sm_80-" + "1" * 32


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPGRAPH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The sources that reach NVRTC, which is left out for speed."""
    sources = []

    def run(source, architecture, kind):
        sources.append(source)
        return compiler.Binary(b"image", "symbol", "")

    monkeypatch.setattr(compiler, "_run_nvrtc", run)
    return sources


@pytest.fixture
def no_gpu(monkeypatch, folder, compiled):
    monkeypatch.setattr(sg, "gpu_count", lambda: 0)
    reason = "the NVIDIA driver reports CUDA_ERROR_NO_DEVICE"
    monkeypatch.setattr(doctor, "missing_gpu_reason", lambda: reason)


def lines(text, start):
    return [line for line in text.splitlines() if line.startswith(start)]


@pytest.mark.slow
def test_a_sound_machine_passes(device):
    text = output("doctor", *(["--require-gpu"] if device == "cuda" else []))
    assert "gives the right result" in lines(text, f"ok    {device}")[0]
    assert lines(text, "ok    NVRTC") and lines(text, "ok    headers")


@pytest.mark.usefixtures("no_gpu")
class TestFaults:
    def test_no_gpu_fails_only_if_one_is_required(self, monkeypatch):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert "CUDA_VISIBLE_DEVICES is ''" in lines(output("doctor"), "note  driver")[0]
        assert command("doctor", "--require-gpu").status == 1

    def test_a_broken_driver(self, monkeypatch):
        reason = "the NVIDIA driver reports CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
        monkeypatch.setattr(doctor, "missing_gpu_reason", lambda: reason)
        ran = command("doctor")
        assert ran.status == 1
        assert "Remedy: The driver's library and kernel module differ" in ran.out

    def test_an_old_driver(self, monkeypatch):
        monkeypatch.setattr(doctor, "missing_gpu_reason", lambda: None)
        monkeypatch.setattr(doctor, "driver_version", lambda: (release.MAJOR - 1, 4))
        ran = command("doctor")
        assert f"CUDA {release.MAJOR - 1}.4" in lines(ran.out, "FAIL  NVRTC")[0]
        assert "Remedy: Update the NVIDIA driver" in ran.out

    def test_missing_headers(self, monkeypatch):
        monkeypatch.setattr("stepgraph.runtime.jit.toolchain._cutlass_folder", lambda: None)
        monkeypatch.setattr(doctor, "toolchain", doctor.toolchain.__wrapped__)
        ran = command("doctor")
        assert "cutlass/version.h" in lines(ran.out, "FAIL  headers")[0]
        assert "Remedy: pip install nvidia-cutlass" in ran.out

    def test_headers_that_do_not_compile(self, monkeypatch):
        def fail(*_):
            raise sg.CompileError("split did not compile:\nutility(3): error: no such type\n")

        monkeypatch.setattr(compiler, "_run_nvrtc", fail)
        ran = command("doctor")
        assert "error: no such type" in lines(ran.out, "FAIL  compiling")[0]
        assert {12: "stepgraph[cu12]", 13: "nvidia-cuda-cccl"}[release.MAJOR] in ran.out

    def test_a_step_that_does_nothing(self, monkeypatch):
        monkeypatch.setattr(sg.Graph, "replay", lambda graph: None)
        assert "wrong result" in lines(command("doctor").out, "FAIL  cpu")[0]

    def test_a_damaged_cache(self, folder):
        cache.write(KEY, b"image")
        (folder / f"{KEY}.kernel").write_bytes(b"cut")
        assert "1 kernels are damaged" in output("doctor")

    def test_a_cache_that_cannot_be_written(self, folder):
        folder.write_text("a file")
        assert "cannot write" in lines(output("doctor"), "note  cache")[0]
        assert "set STEPGRAPH_CACHE" in refusal("cache", "fill", "--arch", "sm_90")


def test_list_marks_what_is_damaged(folder):
    assert output("cache", "list").startswith("0 kernels")
    for key in (KEY, OTHER_KEY):
        cache.write(key, b"image")
    (folder / f"{KEY}.kernel").write_bytes(b"")
    text = output("cache", "list")
    assert lines(text, "split")[0].endswith("damaged")
    assert lines(text, "merge")[0].endswith("ok")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flipped", "huge", "folder", "loop"])
def test_the_commands_get_past_a_damaged_entry(folder, compiled, kind):
    expected, count = output("inspect", "--arch", "sm_90"), len(compiled)
    entry = cache.entries()[0]
    raw = entry.read_bytes()
    entry.unlink()
    if kind == "folder":
        entry.mkdir()
    elif kind == "loop":
        entry.symlink_to(entry.name)
    else:
        entry.write_bytes(raw[:-1] + b"?")
        os.truncate(entry, 1 << 40 if kind == "huge" else len(raw))  # sparse
    assert output("cache", "list").count(" ok\n") == count - 1
    assert output("inspect", "--arch", "sm_90") == expected
    assert len(compiled) == count + 1
    output("cache", "clear")


def test_clear_leaves_other_files_alone(folder):
    cache.write(KEY, b"image")
    for name in ("a" * 32 + ".partial", "mine.kernel", "mine.partial"):
        (folder / name).write_text("")
    assert "Removed 1 kernels" in output("cache", "clear")
    assert {path.name for path in folder.iterdir()} == {"mine.kernel", "mine.partial"}


@pytest.mark.slow
def test_fill_compiles_once_for_each_architecture(folder, compiled):
    output("cache", "fill", "--arch", "sm_80", "--arch", "sm_90")
    assert {path.stem.split("-")[1] for path in cache.entries()} == {"sm_80", "sm_90a"}
    assert len(compiled) == len(cache.entries())
    compiled.clear()
    assert "0 of them new" in output("cache", "fill", "--arch", "sm_90")
    assert not compiled


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float8_e4m3fn"])
def test_fill_covers_every_kernel_of_a_decode_loop(device, kv_dtype, monkeypatch):
    used, run = set(), Launch.run

    def noting(launch, stream):
        used.add(launch.template)
        run(launch, stream)

    monkeypatch.setattr(Launch, "run", noting)
    shape = Shape(kv_dtype=kv_dtype)
    attention = sg.DecodeAttention(**shape.keywords(), max_batch=2, max_length=64, device=device)
    q, new = (sg.zeros((2, heads, 128), "bfloat16", device) for heads in (32, 8))
    keys, values = (sg.zeros((4, 16, 8, 128), kv_dtype, device) for _ in range(2))
    attention.update([20, 3], np.array([[0, 1], [2, 3]]))
    lse = sg.empty((2, 32), "float32", device)
    out = attention(q, keys, values, new_k=new, new_v=new, lse=lse)
    sg.append(keys, values, new, new, [0, 1])
    sg.copy_slots(keys, values, [0], [1])
    sg.merge_states([out, out], [lse, lse])
    properties = q.place.properties if device == "cuda" else ARCHITECTURES["sm_90a"]
    assert len(used) >= 6
    assert used <= set(cache_commands._templates(shape, properties, PageLayout.ROWS, tree=False))
