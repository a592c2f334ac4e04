"""Runs each page's Python examples, in order, as one script."""

import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shmbuf
from shmbuf.testing import pretend_limits

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HEAVY = ("torch", "torchrl", "stable_baselines3", "ray", "cpprb")
# The Green Agent tracker's own record, and what PyTorch's DataLoader calls.
FOR_OTHER_TOOLS = {"GreenMetrics", "pin_memory"}
PUBLIC_MODULES = [
    "shmbuf.testing",
    *(
        f"shmbuf.{path.parent.name}.{path.stem}"
        for folder in ("compat", "integrations")
        for path in sorted(ROOT.glob(f"shmbuf/{folder}/[a-z]*.py"))
    ),
]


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


def output_of(page, folder):
    (folder / "example.py").write_text(script_of(page))
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def shown_in(page, opening):
    return page.read_text().partition(opening)[2].partition("```")[0]


def lines_without_figures(text):
    """Figures depend on the machine, and so does the padding that aligns them."""
    return [" ".join(re.sub(r"\d[\d_,.]*", "N", line).split()) for line in text.splitlines()]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.exhaustive] * bool(heavy_imports(page)))
        for page in PAGES
        if script_of(page) and page != TUTORIAL
    ],
)
def test_the_examples_run(page, tmp_path):
    if missing := [name for name in heavy_imports(page) if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {missing}")
    output_of(page, tmp_path)


def test_the_tutorial_resumes_after_its_kill(tmp_path):
    output = output_of(TUTORIAL, tmp_path)
    assert lines_without_figures(output) == lines_without_figures(shown_in(TUTORIAL, "```text\n"))
    assert int(re.search(r"after step 200, with (\d+) rows", output)[1]) >= 1000


def test_the_readme_quotes_a_real_refusal(shm_dir, monkeypatch):
    monkeypatch.setattr("shmbuf.budget.remedies.DEFAULT_DIRECTORY", shm_dir)
    # The README's program sets no start method, but importing TorchRL in another test does.
    monkeypatch.setattr("multiprocessing.get_start_method", lambda **_: None)
    readme = ROOT / "README.md"
    names = {"shmbuf": shmbuf, "Field": shmbuf.Field, "ReplaySpec": shmbuf.ReplaySpec}
    with (
        pretend_limits(memory_limit="32GiB", shm_size="64m"),
        pytest.raises(shmbuf.BudgetExceeded) as refusal,
    ):
        exec(shown_in(readme, "<!-- not run -->\n```python\n"), names)
    quoted = set(lines_without_figures(shown_in(readme, "```text\n")))
    assert quoted - set(lines_without_figures(str(refusal.value))) == {"..."}


def test_the_first_example_runs_on_a_mount_of_dockers_size(tmp_path, monkeypatch):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "-Urmi", "sh", "-c", mount, "sh"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    monkeypatch.delenv("SHMBUF_DIR")
    (tmp_path / "example.py").write_text(script_of(ROOT / "README.md"))
    command = [*private, sys.executable, "example.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("(256, 17)\n", "")


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), anchor


def public_members(kind):
    """Its own and those that it inherits from shmbuf's other classes, native ones included."""
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "shmbuf"]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    others = [base for base in kind.__mro__ if base not in ours]
    return {n for n in names if n[0] != "_" and not any(hasattr(base, n) for base in others)}


def undocumented(names, pages):
    quoted = re.findall(r"```.*?```|`[^`]+`", "".join(page.read_text() for page in pages), re.S)
    return sorted(set(names) - set(re.findall(r"\w+", " ".join(quoted))))


def test_the_reference_has_every_public_name():
    assert undocumented(shmbuf.__all__, [ROOT / "docs" / "api.md"]) == []


@pytest.mark.parametrize(
    "name", [name for name in shmbuf.__all__ if inspect.isclass(getattr(shmbuf, name))]
)
def test_every_member_of_a_public_class_is_documented(name):
    """Records of figures and the tracker are described beside their use, not in the reference."""
    elsewhere = name.endswith("Stats") or name in ("Peer", "GuardEvent", "StepTracker")
    pages = PAGES if elsewhere else [ROOT / "docs" / "api.md"]
    assert undocumented(public_members(getattr(shmbuf, name)), pages) == []


def test_inherited_and_native_members_count():
    assert {"add", "add_one", "sample"} <= public_members(shmbuf.Replay)
    assert {"discard", "version"} <= public_members(shmbuf.Slot)
    assert "held" in public_members(shmbuf.BufferStats)


@pytest.mark.parametrize(
    "module",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (".integrations." in name))
        for name in PUBLIC_MODULES
    ],
)
def test_the_other_public_modules_are_documented(module):
    module = pytest.importorskip(module, exc_type=ModuleNotFoundError)
    names = set(module.__all__) - FOR_OTHER_TOOLS
    classes = filter(inspect.isclass, (getattr(module, name) for name in names))
    members = {member for kind in classes for member in public_members(kind)} - FOR_OTHER_TOOLS
    if ".compat." not in module.__name__:  # whose members are another tool's, and in its manual
        names |= members
    assert undocumented(names, PAGES) == []
