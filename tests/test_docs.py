"""Runs each page's Python examples, in order, as one script."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shmbuf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HEAVY = ("torch", "torchrl", "stable_baselines3", "ray", "cpprb")


def script_of(page):
    blocks = re.findall(
        r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", page.read_text(), re.S | re.M
    )
    return "\n".join(blocks)


def heavy_imports(page):
    return [
        name
        for name in HEAVY
        if re.search(rf"^\s*(import|from) .*\b{name}\b", script_of(page), re.M)
    ]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.exhaustive] * bool(heavy_imports(page)))
        for page in PAGES
        if script_of(page)
    ],
)
def test_the_examples_run(page, tmp_path):
    if missing := [name for name in heavy_imports(page) if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {missing}")
    (tmp_path / "example.py").write_text(script_of(page))
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), anchor


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    names = list(shmbuf.__all__)
    for handle in (
        shmbuf.Arena,
        shmbuf.Replay,
        shmbuf.Ring,
        shmbuf.Batches,
        shmbuf.Weights,
        shmbuf.Plan,
    ):
        names += [name for name in vars(handle) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`[^`]*\b{name}\b", reference)] == []
