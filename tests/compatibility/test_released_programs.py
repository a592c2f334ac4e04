"""The release's documented examples and trainers run unchanged against main."""

import os
import re
import runpy
import subprocess
import sys

import pytest
import release

PAGES = (
    *("README.md", "docs/adapters.md", "docs/budget.md", "docs/guarantees.md", "docs/guard.md"),
    *(
        "docs/guide.md",
        "docs/migrating.md",
        "docs/monitoring.md",
    ),
    "docs/trainers.md",
)
script_of = runpy.run_path(str(release.ROOT / "tests" / "test_docs.py"))["script_of"]
pytestmark = pytest.mark.timeout(600)


def run_on_main(folder, *arguments):
    command = [sys.executable, *map(str, arguments)]
    environment = release.environment("main")
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_every_page_with_examples_is_listed(released):
    pages = [released / "README.md", *sorted(released.glob("docs/*.md"))]
    assert tuple(str(page.relative_to(released)) for page in pages if script_of(page)) == PAGES


@pytest.mark.parametrize("page", PAGES)
def test_the_documented_examples_run(released, page, tmp_path):
    (tmp_path / "example.py").write_text(script_of(released / page))
    done = run_on_main(tmp_path, "example.py")
    assert done.returncode == 0, done.stderr


_ON_A_CLUSTER = """
import runpy, sys
from unittest import mock
import ray, ray_cluster
with ray_cluster.two_nodes(), mock.patch.object(ray, "init"):
    assert runpy.run_path(sys.argv[1], run_name="__main__")["batch"]["obs"].shape == (256, 17)
"""


def test_the_ray_example_runs(released, tmp_path, monkeypatch):
    """On a cluster in namespaces of its own, which stands in for the example's ``ray.init``."""
    monkeypatch.syspath_prepend(release.ROOT / "tests" / "integrations")
    monkeypatch.setenv("PYTHONPATH", release.environment("main")["PYTHONPATH"])
    import ray_cluster

    if obstacle := ray_cluster.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot isolate Ray: {obstacle}")
    example = re.search(r"```python\n(.*?)```", (released / "docs/ray.md").read_text(), re.S)
    (tmp_path / "example.py").write_text(example[1])
    command = [sys.executable, "-c", _ON_A_CLUSTER, tmp_path / "example.py"]
    done = ray_cluster.isolated(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("trainer", "updates"), [("appo", 20), ("sac", 200)])
def test_the_trainers_train(released, trainer, updates, tmp_path, shm_dir):
    """For a short while: training to the target is the work of the trainers' own tests."""
    options = ("--max-updates", updates, "--evaluate-every", updates // 2)
    done = run_on_main(tmp_path, released / "examples" / f"{trainer}.py", *options)
    assert "Traceback" not in done.stderr and "Warning" not in done.stderr, done.stderr
    assert re.search(r"updates \d+  rows [1-9]\d*  return -?\d", done.stdout), done.stdout
    assert "the target of" in done.stdout.splitlines()[-1]
    assert done.stdout.count("started an actor") == 2, "an actor failed, and was replaced"
    assert os.listdir(shm_dir) == []
