"""`stepgraph profile` and `stepgraph bench profile`, and NVTX ranges."""

import json
import sys

import pytest
from commands import output, python, refusal

import stepgraph as sg
from stepgraph.runtime.compiler import compile_source
from stepgraph.tools.profiling import measure
from stepgraph.tools.profiling.spin import SPIN

SCRIPT = """
import sys
import stepgraph as sg
from sizes import ROWS

shape = dict(query_heads=32, kv_heads=8, head_dim=128, page_size=16, max_batch=1, max_length=64)
q, pages = sg.zeros((1, 32, 128), "bfloat16", "cpu"), sg.zeros((4, 16, 8, 128), "bfloat16", "cpu")
with sg.DecodeAttention(**shape, device="cpu") as attention:
    with sg.record("cpu") as graph, sg.scope(sys.argv[2]):
        attention(q, pages, pages)
    for length in range(10, 15):
        attention.update([length] * ROWS, [[0]])
        try:
            graph.replay()
        except Exception:
            pass
        print("finished step", length)
"""
RECORDS = """
import stepgraph as sg
x = sg.zeros(4, device="cpu")
with sg.record("cpu") as graph:
    x.fill(1)
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(measure, "read_bandwidth", lambda device: 1e11)


def profiled(tmp_path, *arguments):
    text = output("profile", "--replays", 1, "--json", tmp_path / "p.json", *arguments)
    return sg.Profile.load(tmp_path / "p.json"), text


def tokens(plan):
    return sum(part.end - part.begin for group in plan.groups for part in group)


def test_a_shape_gives_all_four_outputs(device, tmp_path):
    files = "--html", tmp_path / "p.html", "--trace", tmp_path / "t.json"
    sizes = "--layers", 2, "--batch", 3, "--length", 70
    found, text = profiled(tmp_path, "--device", device, *sizes, *files)
    assert [node.kernel for node in found.nodes] == ["split", "merge"] * 2
    assert tokens(found.plans[0]) == 210
    assert found.cold == (device == "cuda")
    assert str(found) in text
    assert "2 layers, 3 rows of 70 tokens" in (tmp_path / "p.html").read_text()
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert sum(each["ph"] == "X" for each in events) == 4


def test_a_model_with_two_kinds_of_layer_and_a_file_of_lengths(tmp_path):
    config = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "v_head_dim": 8}
    config |= {"num_hidden_layers": 3, "sliding_window": 32, "sliding_window_pattern": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "lengths.txt").write_text("100\n0\n7\n")
    files = "--config", tmp_path, "--lengths", tmp_path / "lengths.txt"
    found, _ = profiled(tmp_path, "--device", "cpu", *files)
    assert [(plan.layers, tokens(plan)) for plan in found.plans] == [(2, 39), (1, 107)]
    assert found.nodes[0].bytes == 39 * 2 * (16 + 8) * 2 + 2 * 4 * (16 + 8) * 2


def test_a_script_is_stopped_at_the_replay_asked_for(tmp_path):
    (tmp_path / "loop.py").write_text(SCRIPT)
    (tmp_path / "sizes.py").write_text("ROWS = 1")
    before = sg.Graph.replay, list(sys.argv), list(sys.path)
    found, text = profiled(tmp_path, "--at-replay", 3, tmp_path / "loop.py", "--", "--name", "mine")
    assert [node.name for node in found.nodes] == ["mine/split", "mine/merge"]
    assert (found.title, tokens(found.plans[0])) == ("loop.py", 12)
    assert "finished step 11" in text
    assert "finished step 12" not in text
    assert (sg.Graph.replay, sys.argv, sys.path) == before


def test_a_script_may_only_record(tmp_path):
    (tmp_path / "records.py").write_text(RECORDS)
    found, _ = profiled(tmp_path, tmp_path / "records.py")
    assert [node.name for node in found.nodes] == ["copy"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ndef (", "line 2: SyntaxError"),
        ("import json\n\njson.loads('{')", "line 3: JSONDecodeError"),
        ("import no_such_module", "line 1: ModuleNotFoundError"),
        ("\0\x01", "script.py"),
        ("raise SystemExit(3)", "exited with 3"),
        ("", "replayed no graph"),
        (RECORDS + "graph.replay()", "made only 1 replays"),
        (RECORDS + "graph.close()", "it is closed"),
    ],
)
def test_a_damaged_script_is_named(tmp_path, text, message):
    (tmp_path / "script.py").write_text(text)
    error = refusal("profile", "--at-replay", 2, tmp_path / "script.py")
    assert "script.py" in error
    assert message in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "missing.py: No such file"),
        (["config.json"], "Give a model with --config"),
        (["loop.py", "--batch", 2], "brings its own shape"),
        (["loop.py", "--load", "p.json"], "not both"),
        (["--lengths", "a.txt", "--batch", 2], "not both"),
        (["--at-replay", 2], "needs a script"),
        (["--html", "no/such/folder/p.html"], "there is no folder"),
        (["--batch", 0], "--batch"),
        (["--length", 2**40], "max_length must be"),
        (["--kv-heads", 5], "query_heads must be a multiple of kv_heads"),
        (["--device", "tpu"], "device must be"),
    ],
)
def test_bad_flags(arguments, message):
    assert message in refusal("profile", *arguments)


def test_the_benchmark_saves_its_step(tmp_path):
    files = "--save", tmp_path / "step", "--json", tmp_path / "b.json"
    output("bench", "profile", "--device", "cpu", *files)
    figures = json.loads((tmp_path / "b.json").read_text())["measurements"]
    found = {each["name"]: each["value"] for each in figures}
    step = sg.Profile.load(tmp_path / "step" / "profile.json")
    assert found["profiled timeline, by cpu"] == step.timeline_us
    assert found["ordinary edge: spin, by cpu"] >= 20_000


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_spin_compiles_and_waits_where_it_can(architecture):
    ptx = compile_source(SPIN.source(), architecture, "ptx").image.decode()
    assert ("griddepcontrol.wait" in ptx) == (architecture == "sm_90a")


STEP = """
import stepgraph as sg
a = sg.DecodeAttention(
    query_heads=1, kv_heads=1, head_dim=8, page_size=1, max_batch=1, max_length=1, device="cpu"
)
x = sg.zeros((1, 1, 1, 8), "bfloat16", "cpu")
with sg.record("cpu") as graph:
    a(x[0], x, x)
a.update([1], [[0]])
graph.replay()
"""
LISTENING_NVTX = """
import contextlib, sys, types

@contextlib.contextmanager
def annotate(message, domain):
    print(domain, message)
    yield

sys.modules["nvtx"] = types.SimpleNamespace(annotate=annotate)
"""


def test_nvtx_ranges_when_asked_for():
    ran = python(LISTENING_NVTX + STEP, STEPGRAPH_NVTX=1)
    assert ran.out.splitlines() == ["stepgraph attention", "stepgraph update", "stepgraph replay"]


def test_nvtx_without_its_package_warns_and_runs():
    ran = python("import sys; sys.modules['nvtx'] = None" + STEP, STEPGRAPH_NVTX=1)
    assert ran.err.count("there will be no ranges") == 1


def test_by_default_there_are_no_ranges_and_no_tools_are_imported():
    code = """
assert not hasattr(sg.Graph.replay, "__wrapped__")
assert "stepgraph.tools" not in sys.modules
assert callable(sg.profile)
assert not {"typer", "rich", "cupti"} & set(sys.modules)
"""
    assert python(LISTENING_NVTX + STEP + code, STEPGRAPH_NVTX="").out == ""


def test_a_step_runs_with_the_real_nvtx_package():
    pytest.importorskip("nvtx")
    code = STEP + "import sys; print('nvtx' in sys.modules)"
    assert python(code, STEPGRAPH_NVTX=1) == (0, "True\n", "")
