"""The public interface is what tests/stored/public.txt says, and the manual names all of it.

To write that file again after an addition, in an environment with PyTorch and transformers:
python tests/test_public.py. tests/stored/public-0.1.0.txt is what was released. It is never written
again, and all that it lists must still hold.
"""

import ast
import hashlib
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import pytest
import typer

import stepgraph as sg
from stepgraph.tools.cli.main import app

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "tests/stored/public.txt"
RELEASED = ROOT / "tests/stored/public-0.1.0.txt"
RELEASED_SHA256 = "5673d956a9aa482b003256db68c988050e74017bac42e746ad59b5695e10cf3a"
ADAPTERS = sorted(path.stem for path in ROOT.glob("stepgraph/adapters/[!_]*.py"))
MODULES = ["stepgraph", *(f"stepgraph.adapters.{name}" for name in ADAPTERS)]
COMMAND = "command line"

# docs/public.md gives these exceptions. stepgraph's folders share some members of Array, and the
# rest of PagedCache is transformers' interface, which follows that library's releases.
HIDDEN = {
    "Array": {"allocate", "dense", "library", "of", "owner", "part", "place", "pointer", "writable"}
}
ONLY = {"PagedCache": {"graph", "replaying", "reset"}}
MADE_BY_STEPGRAPH = {
    "Array",
    "Batch",
    "Edge",
    "Follower",
    "Graph",
    "Loop",
    "LoopProfile",
    "Model",
    "Node",
    "Profile",
    "Request",
}
# Plain data that users reach through a profile.
PROFILE_PARTS = {
    "Profile": ("NodeTime", "Part", "PlanShares", "Spread", "TiledKeys"),
    "LoopProfile": ("Loss", "StepNode", "StepTime"),
}


def signature(function):
    """Without annotations, which read differently from one Python or library to the next."""
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    bare = [each for each in bare if each.name != "self"]
    return str(inspect.Signature(bare))


def declared(cls):
    """The names that the class's own source defines, annotates or assigns on `self`."""
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    yield from (node.name for node in tree.body if isinstance(node, ast.FunctionDef))
    yield from inspect.get_annotations(cls)
    yield from (name for name in vars(cls) if not name.startswith("_"))
    for node in ast.walk(tree):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and ast.unparse(node.value) == "self":
            yield node.attr


def is_ours(cls):
    return cls.__module__.startswith("stepgraph.")


def members(cls):
    names = {name for base in filter(is_ours, cls.__mro__) for name in declared(base)}
    names -= {"__init__", "__repr__", "__getstate__", "__reduce__", *HIDDEN.get(cls.__name__, ())}
    names &= ONLY.get(cls.__name__, names)
    return sorted(name for name in names if not name.startswith("_") or name.endswith("__"))


def describe_class(cls, *, constructor):
    bases = [base.__name__ for base in cls.__mro__[1:-1] if not is_ours(base)][:1]
    yield f"class {cls.__name__}" + "".join(f"({base})" for base in bases)
    if constructor and not issubclass(cls, Exception):
        yield f"    __init__{signature(cls.__init__)}"
    for name in members(cls):
        member = getattr(cls, name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            bound = inspect.isfunction(inspect.getattr_static(cls, name))
            yield f"    {'' if bound else 'static '}{name}{signature(member)}"
        else:
            yield f"    {name}"


def describe_module(name):
    module = importlib.import_module(name)
    for public in sorted(module.__all__):
        value = getattr(module, public)
        if inspect.isclass(value):
            yield from describe_class(value, constructor=public not in MADE_BY_STEPGRAPH)
        else:
            yield public + signature(value)
        for part in PROFILE_PARTS.get(public, ()):
            yield from describe_class(getattr(inspect.getmodule(value), part), constructor=False)


def describe_command(command, name):
    """A flag that takes a value ends in =, and ... marks what may be repeated."""
    yield name
    for each in command.params:
        if each.param_type_name == "argument":
            word = f"<{each.name}>"
        else:
            word = " ".join(each.opts + each.secondary_opts) + ("" if each.is_flag else "=")
        repeats = "..." if each.multiple or each.nargs != 1 else ""
        yield f"    {word}{repeats}{' required' if each.required else ''}"
    for word, child in sorted(getattr(command, "commands", {}).items()):
        yield from describe_command(child, f"{name} {word}")


def describe(part):
    if part == COMMAND:
        return list(describe_command(typer.main.get_command(app), "stepgraph"))
    return list(describe_module(part))


def describe_if_installed(part):
    if "adapters" in part:
        pytest.importorskip("torch")
    if part.endswith("transformers"):
        pytest.importorskip("transformers")
    return describe(part)


def sections(path):
    found = (each.splitlines() for each in path.read_text().split("\n\n"))
    return {title.strip("[]"): lines for title, *lines in found}


def stored(part):
    return sections(STORED)[part]


@pytest.mark.parametrize("part", [*MODULES, COMMAND])
@pytest.mark.slow
def test_the_interface_is_the_stored_one(part):
    assert describe_if_installed(part) == stored(part)


def parameter_facts(owner, text):
    """Each parameter's kind, position and default, and whether a call must give it."""
    found = ast.parse(f"def f{text}: ...").body[0].args
    positional = found.posonlyargs + found.args
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    for index, each in enumerate(positional + found.kwonlyargs):
        name, default = f"{owner}({each.arg})", defaults[index]
        yield f"{name} is required" if default is None else f"{name} = {ast.unparse(default)}"
        if each in positional:
            yield f"{name} is at position {index}"
        if each not in found.posonlyargs:
            yield f"{name} is a keyword"
    if found.vararg:
        yield f"{owner} takes any arguments from position {len(positional)}"
    if found.kwarg:
        yield f"{owner} takes any keywords"


def python_facts(lines):
    for line in lines:
        indent, kind, name, text = re.fullmatch(r"( *)(class |static |)(\w+)(.*)", line).groups()
        if not indent:
            owner = name
        name = f"{owner}.{name}" if indent else name
        if kind == "class ":
            yield from (f"class {name}", f"class {name}{text}")
        elif text:
            yield f"{kind}function {name}"
            yield from parameter_facts(name, text)
        else:
            yield f"attribute {name}"


def command_facts(lines):
    for line in lines:
        if not line.startswith(" "):
            command, position = line, 0
            yield command
            continue
        words, value, repeats, required = re.fullmatch(
            r" +(.*?)(=?)(\.\.\.|)( required|)", line
        ).groups()
        if words.startswith("<"):
            words, position = f"{words}@{position}", position + 1
        for word in words.split():
            yield from (f"{command} {word}{value}", f"{command} {word}{value}{repeats}")
        if required:
            yield f"{command} {words.split()[0]} is required"


def breaks(part, released, now):
    """What held and no longer does, and what a caller of something released must now add."""
    facts = command_facts if part == COMMAND else python_facts
    old, new = set(facts(released)), set(facts(now))
    owners = {fact.rpartition("function ")[2] for fact in old}
    lost = {fact for fact in old - new if not fact.endswith(" is required")}
    demanded = (re.fullmatch(r"(.*)(\(\w+\)| \S+) is required", fact) for fact in new - old)
    return sorted(lost | {each[0] for each in demanded if each and each[1] in owners})


def test_the_released_list_is_untouched():
    assert hashlib.sha256(RELEASED.read_text().encode()).hexdigest() == RELEASED_SHA256


@pytest.mark.parametrize("part", sections(RELEASED))
@pytest.mark.slow
def test_all_that_was_released_still_holds(part):
    assert breaks(part, sections(RELEASED)[part], describe_if_installed(part)) == []


def breaks_after(old, new):
    """Of the released list with its first `old` replaced."""
    for part, lines in sections(RELEASED).items():
        if old in (text := "\n".join(lines) + "\n"):
            return breaks(part, lines, text.replace(old, new, 1).splitlines())
    raise LookupError(old)


@pytest.mark.parametrize(
    ("old", "new", "reported"),
    [
        ("gpu_count()\n", "", "function gpu_count"),
        ("    nbytes\n", "", "attribute Array.nbytes"),
        ("    nbytes\n", "    nbytes()\n", "attribute Array.nbytes"),
        ("CudaError(RuntimeError)", "CudaError(OSError)", "class CudaError(RuntimeError)"),
        (
            "static workspace_size",
            "workspace_size",
            "static function DecodeAttention.workspace_size",
        ),
        ("(outs, lses", "(lses, outs", "merge_states(outs) is at position 0"),
        ("(outs, lses", "(parts, lses", "merge_states(outs) is a keyword"),
        ("view(dtype)", "view(*, dtype)", "Array.view(dtype) is at position 0"),
        ("view(dtype)", "view(dtype, /)", "Array.view(dtype) is a keyword"),
        ("reshape(*shape)", "reshape()", "Array.reshape takes any arguments from position 0"),
        (", **shape)", ")", "DecodeAttention.workspace_size takes any keywords"),
        ("query_tokens=1", "query_tokens=2", "DecodeAttention.__init__(query_tokens) = 1"),
        ("query_tokens=1", "query_tokens", "DecodeAttention.__init__(query_tokens) = 1"),
        ("view(dtype)", "view(dtype, *, order)", "Array.view(order) is required"),
        ("dropout_p=0.0", "dropout_p=0.1", "flash_attn_func(dropout_p) = 0.0"),
        ("    --no-peers\n", "", "stepgraph bench backward --no-peers"),
        (" --no-memory", "", "stepgraph bench backward --no-memory"),
        ("--no-peers", "--no-peers=", "stepgraph bench backward --no-peers"),
        ("--case=...", "--case=", "stepgraph bench backward --case=..."),
        ("--plot=", "--plot= required", "stepgraph bench backward --plot is required"),
        ("    <file>", "    <other>\n    <file>", "stepgraph bench lengths <file>@0"),
        ("stepgraph cache clear\n", "", "stepgraph cache clear"),
    ],
)
def test_a_break_is_caught(old, new, reported):
    assert reported in breaks_after(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("gpu_count()\n", "gpu_count()\nnew(x, *, y)\nclass New\n    __init__(x)\n"),
        ("view(dtype)", "view(dtype, order=None, *, copy=False)\n    new(x)"),
        ("view(dtype)", "view(dtype=None)"),
        ("fill(value, *, stream=None)", "fill(value, stream=None)"),
        ("--plot=", "--plot -p=...\n    --new"),
        ("stepgraph cache clear\n", "stepgraph cache clear\nstepgraph new\n    <x> required\n"),
    ],
)
def test_an_addition_is_no_break(old, new):
    assert breaks_after(old, new) == []


def test_completion_offers_the_public_names_alone():
    assert set(dir(sg)) == {*sg.__all__, "__version__"}


def test_no_public_module_has_gone():
    assert list(sections(STORED)) == [*MODULES, COMMAND]


def words_of(*pages):
    """Those in code, whether fenced or inline."""
    text = "".join(page.read_text() for page in pages)
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))


@pytest.mark.parametrize("module", MODULES)
def test_the_manual_names_every_function_class_and_member(module):
    listed, mentioned = words_of(ROOT / "docs/public.md"), words_of(*ROOT.glob("docs/*.md"))
    lines = [re.match(r"( *)(?:class |static )?(\w+)", line).groups() for line in stored(module)]
    top = {name for indent, name in lines if not indent} - set().union(*PROFILE_PARTS.values())
    assert top - listed == set()
    assert {name for indent, name in lines if indent and name[0] != "_"} - mentioned == set()


if __name__ == "__main__":
    parts = ("\n".join([f"[{part}]", *describe(part)]) for part in [*MODULES, COMMAND])
    STORED.write_text("\n\n".join(parts) + "\n")
