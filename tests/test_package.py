"""The package as a whole: what importing does, which way imports go, and the wheel."""

import ast
import configparser
import graphlib
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.commands import python

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ("runtime", "kernels", "graphs", "tools")
FOLDERS = (*LAYERS, "stepgraph")
# Each may import those before it.
ORDER = ("runtime", "kernels", "graphs", "engine", "public names", "adapters", "tools")

WATCHED_IMPORT = """
import sys
from cuda.bindings import driver, nvrtc

touched = []
for module, prefix in ((driver, "cu"), (nvrtc, "nvrtc")):
    for name, value in list(vars(module).items()):
        if name.startswith(prefix) and callable(value) and not isinstance(value, type):
            setattr(module, name, lambda *_, name=name: touched.append(name))
driver.cuInit(0)  # shows that the watch works

import stepgraph

unwanted = "torch", "cupy", "jax", "cutlass_library", "typer", "matplotlib", "stepgraph.tools"
touched += [name for name in unwanted if name in sys.modules]
touched += {line.split()[-1] for line in open("/proc/self/maps") if "/libcuda.so" in line}
print(touched)
"""


def files_of(folder):
    """The files of a top-level folder. The links in stepgraph/ are not followed."""
    for parent, _, names in os.walk(ROOT / folder):
        if "__pycache__" not in parent:
            yield from (Path(parent, name) for name in names if not name.startswith("."))


def imports_of(source):
    """At any depth, so inside functions too, and through `import_module`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield ast.unparse(node.args[0]).removeprefix("f").strip("'")


def wrong_imports(source, layer):
    """Those that lead up from `layer`, and those of ours that are not written in full."""
    for name in imports_of(source):
        top, below, *_ = *name.split("."), None
        if top == "stepgraph":
            if ORDER.index(below if below in ORDER else "public names") > ORDER.index(layer):
                yield name
        elif top in ("", *LAYERS):
            yield name


def run(folder, *arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_importing_touches_no_gpu_and_loads_no_large_library(device):
    """With `device`, so that it also runs where there is a driver to load."""
    assert python(WATCHED_IMPORT).out == "['cuInit']\n"


@pytest.mark.parametrize("folder", [*LAYERS, "stepgraph/engine", "stepgraph/adapters"])
@pytest.mark.slow
def test_imports_go_one_way(folder):
    sources = {path: path.read_text() for path in files_of(folder) if path.suffix == ".py"}
    assert sources
    wrong = {path: [*wrong_imports(text, Path(folder).name)] for path, text in sources.items()}
    assert {path: names for path, names in wrong.items() if names} == {}


@pytest.mark.parametrize(
    ("layer", "statement"),
    [
        ("runtime", "from stepgraph.kernels.decode.plan import PLAN"),
        ("kernels", "from stepgraph import graphs"),
        ("graphs", "import stepgraph as sg"),
        ("graphs", "from stepgraph.adapters import vllm"),
        ("adapters", "importlib.import_module(f'stepgraph.tools.{name}')"),
        ("tools", "from runtime import array"),
        ("runtime", "from ..graphs import graph"),
    ],
)
def test_a_wrong_import_in_a_function_would_be_noticed(layer, statement):
    assert [*wrong_imports(f"def function():\n    {statement}", layer)]


def import_cycle(sources, exempt=()):
    """Modules that import each other in a ring, given each one's source by its name."""

    def module_of(name):
        while name and name not in sources:
            name = name.rpartition(".")[0]
        return name

    imports = {name: set(map(module_of, imports_of(text))) for name, text in sources.items()}
    for importer, imported in exempt:
        imports[importer].remove(imported)
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


@pytest.mark.slow
def test_there_is_no_import_cycle():
    sources = {}
    for path in (path for folder in FOLDERS for path in files_of(folder) if path.suffix == ".py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        sources[name if name.startswith("stepgraph") else f"stepgraph.{name}"] = path.read_text()
    assert {"stepgraph", "stepgraph.runtime.launch"} < sources.keys()
    # The profiler's names are fetched on first use, from a client of the public names.
    modules = "", ".profiler", ".result", ".follow.follower", ".follow.result"
    lazy = [("stepgraph", f"stepgraph.tools.profiling{each}") for each in modules]
    assert import_cycle(sources, exempt=lazy) == []


@pytest.mark.parametrize(
    "statement", ["import p.a", "from p import a", "from p.a import name", "import_module('p.a')"]
)
def test_a_cycle_through_a_function_would_be_noticed(statement):
    sources = {"p": "", "p.a": "import p.b", "p.b": "from p.c import name", "p.c": "import os"}
    assert import_cycle(sources) == []
    sources["p.c"] = f"def function():\n    {statement}"
    assert set(import_cycle(sources)) == {"p.a", "p.b", "p.c"}


def imported_tests(source):
    return [name for name in imports_of(source) if re.search(r"(^|\.)(test_|conftest)", name)]


@pytest.mark.slow
def test_no_test_is_imported():
    """What tests share belongs in support/."""
    sources = {path: path.read_text() for path in files_of("tests") if path.suffix == ".py"}
    assert len(sources) > 50
    assert [path for path, text in sources.items() if imported_tests(text)] == []


@pytest.mark.parametrize(
    "statement", ["from test_a import b", "import tests.runtime.test_a", "from . import test_a"]
)
def test_an_imported_test_would_be_noticed(statement):
    assert imported_tests(f"def function():\n    {statement}")


def test_the_checkout_does_not_shadow_another_package_called_kernels(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("print('theirs')")
    assert run(ROOT, "-c", "import kernels", PYTHONPATH=str(tmp_path)) == "theirs\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked. It is built offline, and from a copy since building leaves files."""
    pytest.importorskip("setuptools", minversion="70.1")  # the first to need no `wheel`
    source, unpacked = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(source, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')")
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(unpacked)
    return unpacked


@pytest.mark.slow
def test_the_wheel_holds_every_file_under_one_name(site):
    expected = {path.relative_to(ROOT) for path in files_of("stepgraph")}
    expected |= {"stepgraph" / path.relative_to(ROOT) for x in LAYERS for path in files_of(x)}
    expected.remove(Path("stepgraph/adapters/_vllm_plugin/__init__.py"))
    expected.add(Path("_stepgraph_vllm/__init__.py"))
    held = {path.relative_to(site) for path in site.rglob("*") if path.is_file()}
    assert {path for path in held if not path.parts[0].endswith(".dist-info")} == expected


@pytest.mark.slow
def test_the_demo_runs_from_the_wheel(site, tmp_path, device):
    scripts = configparser.ConfigParser()
    scripts.read(site.glob("*.dist-info/entry_points.txt"))
    module, function = scripts["console_scripts"]["stepgraph"].split(":")
    code = f"""
import sys, {module}
try:
    {module}.{function}()
finally:
    ours = [module for name, module in sys.modules.items() if name.startswith("stepgraph")]
    files = [module.__file__ for module in ours if getattr(module, "__file__", None)]
    assert all(file.startswith({str(site)!r}) for file in files), files
"""
    demo = "demo", "--device", device, "--steps", "3"
    # The caller's path may hold dependencies. The wheel comes first, as `code` checks.
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    printed = run(tmp_path, "-B", "-c", code, *demo, PYTHONPATH=path)
    assert re.search(r"^Check +passed", printed, re.MULTILINE)
