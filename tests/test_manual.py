"""The manual's examples run, its commands parse, its links lead somewhere, and its figures hold.

A page's first example is its set-up, and each later section runs after that alone. A `diff` runs
as it is after the change. A `cuda` block is saved under the name in its first line. The comment
after a `print` is what it prints.
"""

import ast
import re
import shlex
from pathlib import Path

import pytest
import typer

from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.decode.tiling import make_schedule
from stepgraph.runtime.cuda.device import ARCHITECTURES
from stepgraph.tools.cli.main import app

from support.checkpoints import SMOLLM, save_random, save_tokenizer

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = typer.main.get_command(app)
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    return [body for language, body in FENCED.findall(page.read_text()) if language in languages]


def prose(text):
    return FENCED.sub("", text)


def anchors(text):
    titles = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def programs(page):
    """The code of each section that has any, after the page's set-up."""
    text, found = page.read_text(), {}
    for block in FENCED.finditer(text):
        language, code = block.groups()
        if language == "diff":
            code = "".join(f"{line[1:]}\n" for line in code.splitlines() if line[:1] != "-")
        if language in ("python", "diff"):
            start = [examples[0] for examples in found.values()][:1]
            found.setdefault(anchors(text[: block.start()])[-1], start).append(code)
    return {section: "".join(examples) for section, examples in found.items()}


EXAMPLES = [
    pytest.param(code, page, device, marks=marks, id=f"{page.stem}-{section}-{device}")
    for page in PAGES
    for section, code in programs(page).items()
    for device, marks in (("cpu", ()), ("cuda", pytest.mark.gpu))
    if device == "cuda" or "torch.cuda" not in code
]


@pytest.fixture
def one_rank(torch, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(("code", "page", "device"), EXAMPLES)
@pytest.mark.slow
def test_an_example_prints_what_it_says(code, page, device, request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if device == "cpu":
        monkeypatch.setattr("stepgraph.gpu_count", lambda: 0)
    if "import torch" in code:
        request.getfixturevalue("torch")
    if "from transformers" in code:
        pytest.importorskip("transformers")
    if "adapters.distributed" in code:
        request.getfixturevalue("one_rank")
    if SMOLLM in code:  # a folder of that name is taken before any download
        Path(SMOLLM).mkdir(parents=True)
        save_tokenizer(save_random("llama", Path(SMOLLM)))
    for source in blocks(page, "cuda"):
        Path(re.match(r"// (\w+\.cu)", source)[1]).write_text(source)

    names = {}
    request.addfinalizer(names.clear)  # frees its graphs now, and not during a later test
    exec(compile(code, page.name, "exec"), names)
    assert names["device"] == device
    if promised := re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE):
        assert capsys.readouterr().out.splitlines() == promised


@every_page
def test_no_example_escapes_under_another_label(page):
    labels = {language for language, _ in FENCED.findall(page.read_text())}
    assert labels <= {"python", "diff", "cuda", "sh", "dockerfile", "text", "json"}


def parse(line, *, whole):
    """Raises if the command would. If not `whole`, it may lack required arguments."""
    command, words = COMMAND, shlex.split(line, comments=True)[1:]
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    if whole:
        command.make_context(line, words)
    else:
        command.make_parser(typer.Context(command)).parse_args(words)


@every_page
def test_command_lines_parse(page):
    scripts = "".join(blocks(page, "sh", "dockerfile")).replace("\\\n", "")
    for line in re.findall(r"(?:^|RUN |bin/)(stepgraph [^&|;\n]*)", scripts, re.MULTILINE):
        parse(line, whole=True)
    for line in re.findall(r"`(stepgraph\s[^`]*)`", prose(page.read_text())):
        parse(line, whole=False)


@pytest.mark.parametrize("line", ["stepgraph dmeo", "stepgraph bench decode --cases b1-4k"])
@pytest.mark.parametrize("whole", [False, True])
def test_a_wrong_command_line_would_be_noticed(line, whole):
    with pytest.raises(Exception, match=r"dmeo|--cases"):
        parse(line, whole=whole)


@every_page
def test_links_and_source_paths_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target.read_text())
    folders = "runtime|kernels|graphs|tools|tests|stepgraph"
    paths = re.findall(rf"`((?:{folders})/[\w/]+\.\w+)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


def test_the_workspace_examples():
    text = (ROOT / "docs/decode.md").read_text()
    rows = re.findall(r"^\| `(.*)` \| ([\d,]+) \| ([\d,]+) \|$", text, re.MULTILINE)
    assert rows
    shape = {"query_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16}
    for written, *sizes in rows:
        pairs = (each.split("=") for each in written.split(", "))
        keywords = shape | {name: ast.literal_eval(value) for name, value in pairs}
        for size, (batch, length) in zip(sizes, [(64, 32768), (256, 131072)], strict=True):
            geometry = make_geometry(**keywords, max_batch=batch, max_length=length)
            schedule = make_schedule(geometry, ARCHITECTURES["sm_90a"])
            assert size == f"{schedule.workspace_bytes:,}", written
            assert f"`G` is {schedule.workers}," in text
