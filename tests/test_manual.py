"""The manual's links lead somewhere, and its computed figures are what the code computes."""

import ast
import re
from pathlib import Path

import pytest

from stepgraph.kernels.geometry import make_geometry
from stepgraph.kernels.schedule import make_schedule
from stepgraph.runtime.device import ARCHITECTURES

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    paths = re.findall(r"`((?:runtime|kernels|graphs|tools|tests)/[\w/]+\.\w+)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_prefill_example_prints_what_it_says(device, monkeypatch, capsys):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/prefill.md").read_text(), re.DOTALL)[
        0
    ]
    if device == "cpu":
        monkeypatch.setattr("stepgraph.gpu_count", lambda: 0)
    exec(example, {})
    assert example.endswith(f": {capsys.readouterr().out}")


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
            assert f"`G` is {schedule.groups}," in text
