"""`stepgraph profile` and `stepgraph bench profile`, and NVTX ranges."""

import contextlib
import io
import json
import sys
import threading
from pathlib import Path

import pytest

import stepgraph as sg
from stepgraph.runtime.jit.compiler import compile_source
from stepgraph.tools.cli.main import main
from stepgraph.tools.measure.spin import SPIN
from stepgraph.tools.profiling import limits

from support.commands import command, output, python, refusal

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
FAILS_LATER = """
import stepgraph as sg
calls = []
def step():
    calls.append(1)
    if len(calls) > 2:
        raise {}
with sg.record("cpu") as graph:
    sg.call(step)
for _ in range(2):
    try:
        graph.replay()
    except KeyboardInterrupt:
        pass
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(limits, "read_bandwidth", lambda device: 1e11)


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


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "raise SystemExit(0)",
        "import os; os.chdir('elsewhere'); graph.replay()",
        "import io, sys; sys.stdout = io.StringIO(); graph.replay()",
        "try: graph.replay()\nfinally: 1 / 0",
        "try: graph.replay()\nexcept: raise SystemExit(1)",
        "import threading; t = threading.Thread(target=graph.replay); t.start(); t.join()",
    ],
    ids=["records", "exits", "moves", "redirects", "cleanup fails", "catches all", "thread"],
)
@pytest.mark.slow
def test_the_profile_does_not_depend_on_how_a_script_ends(tmp_path, monkeypatch, ending):
    monkeypatch.chdir(tmp_path)
    Path("elsewhere").mkdir()
    Path("script.py").write_text(RECORDS + ending)
    monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)  # as outside pytest
    ran = command("profile", "--json", "p.json", "script.py")
    found = sg.Profile.load("p.json")
    assert [node.name for node in found.nodes] == ["copy"]
    assert ran == (0, f"{found}\nWrote p.json\n", "")
    assert Path.cwd() == tmp_path


def test_files_are_written_before_the_script_winds_down(tmp_path):
    (tmp_path / "script.py").write_text(
        RECORDS + "try: graph.replay()\nfinally: raise KeyboardInterrupt"
    )
    assert command("profile", "--json", tmp_path / "p.json", tmp_path / "script.py").status == 130
    assert sg.Profile.load(tmp_path / "p.json").title == "script.py"


def test_a_script_cannot_swallow_an_interrupt_of_the_profiler(tmp_path):
    (tmp_path / "script.py").write_text(FAILS_LATER.format("KeyboardInterrupt"))
    assert command("profile", tmp_path / "script.py").status == 130


def test_one_file_that_cannot_be_written_costs_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(RECORDS + "import os; os.mkdir('p.json')")
    ran = command("profile", "--json", "p.json", "--html", "p.html", "script.py")
    assert (ran.status, ran.err) == (2, "stepgraph: p.json: Is a directory\n")
    assert "The slowest 1 of 1 nodes" in ran.out
    assert "script.py" in Path("p.html").read_text()


def test_files_are_written_though_the_table_cannot_be(tmp_path):
    (tmp_path / "\xe9.py").write_text(RECORDS)
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    with contextlib.redirect_stdout(terminal), pytest.raises(SystemExit):
        main(["profile", "--json", str(tmp_path / "p.json"), str(tmp_path / "\xe9.py")])
    assert sg.Profile.load(tmp_path / "p.json").title == "\xe9.py"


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
        ("import asyncio\nraise asyncio.CancelledError", "line 2: CancelledError"),
        (FAILS_LATER.format("IndexError('full')"), "line 7: IndexError: full"),
    ],
)
@pytest.mark.slow
def test_a_damaged_script_is_named(tmp_path, text, message):
    (tmp_path / "script.py").write_text(text)
    error = refusal("profile", "--at-replay", 2, tmp_path / "script.py")
    assert "script.py" in error
    assert message in error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "missing.py: No such file"),
        (["config.json"], "Give a model with --config"),
        (["loop.py", "--batch", 2], "brings its own shape"),
        (["loop.py", "--load", "p.json"], "not both"),
        (["--lengths", "a.txt", "--batch", 2], "not both"),
        (["--at-replay", 2], "needs a script"),
        (["--column", 2], "needs --lengths"),
        (["--load", "p.json", "--warm"], "--load runs nothing"),
        (["--load", "p.json", "--replays", 3], "--load runs nothing"),
        (["--trace", "serve.py"], "--trace takes the name of a file to write"),
        (["--json", "p.json", "--trace", "./p.json"], "would overwrite the file of --json"),
        (["--load", "p.json", "--trace", "p.json"], "would overwrite the file of --load"),
        (["--html", "no/such/folder/p.html"], "there is no folder"),
        (["--batch", 0], "--batch"),
        (["--length", 2**40], "max_length must be"),
        (["--kv-heads", 5], "query_heads must be a multiple of kv_heads"),
        (["--device", "tpu"], "device must be"),
    ],
)
def test_bad_flags(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in refusal("profile", *arguments)


@pytest.mark.slow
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


@pytest.mark.slow
def test_nvtx_ranges_when_asked_for():
    ran = python(LISTENING_NVTX + STEP, STEPGRAPH_NVTX=1)
    assert ran.out.splitlines() == ["stepgraph attention", "stepgraph update", "stepgraph replay"]


@pytest.mark.slow
def test_nvtx_without_its_package_warns_and_runs():
    ran = python("import sys; sys.modules['nvtx'] = None" + STEP, STEPGRAPH_NVTX=1)
    assert ran.err.count("there will be no ranges") == 1


@pytest.mark.slow
def test_by_default_there_are_no_ranges_and_no_tools_are_imported():
    code = """
assert not hasattr(sg.Graph.replay, "__wrapped__")
assert "stepgraph.tools" not in sys.modules
assert callable(sg.profile)
assert not {"typer", "rich", "cupti"} & set(sys.modules)
"""
    assert python(LISTENING_NVTX + STEP + code, STEPGRAPH_NVTX="").out == ""


@pytest.mark.slow
def test_a_step_runs_with_the_real_nvtx_package():
    pytest.importorskip("nvtx")
    code = STEP + "import sys; print('nvtx' in sys.modules)"
    assert python(code, STEPGRAPH_NVTX=1) == (0, "True\n", "")


@pytest.mark.parametrize("name", ["", "config.json"])
def test_no_output_overwrites_the_config(tmp_path, name):
    config = tmp_path / "config.json"
    config.write_text('{"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64}')
    message = refusal("profile", "--config", tmp_path / name, "--json", config)
    assert "would overwrite the file of --config" in message
