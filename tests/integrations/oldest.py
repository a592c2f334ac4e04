"""Runs the adapters' tests on the oldest release of each dependency that pyproject.toml admits.

The wheel is built with the oldest build requirements. Each set of extras gets a virtual environment
under build/oldest. PyPI's torch is a CUDA build, so each takes about 6 GB. Name sets to run only
those; what follows `--` goes to pytest.
"""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
# TorchRL needs a later torch than the other extras admit, so it is tested apart.
SETS = {"most": [name for name in EXTRAS if name != "torchrl"], "torchrl": ["torchrl", "gymnasium"]}
TESTS = {
    # The last two reach the dependencies of the core and of `plot`.
    "most": [
        "integrations",
        "compat",
        "budget/test_plan_command.py",
        "guard/test_inspect_command.py",
    ],
    "torchrl": [
        *sorted(ROOT.glob("tests/integrations/test_torchrl*.py")),
        "integrations/test_foreign_values.py",
    ],
}
PYTEST = next(r for r in PYPROJECT["dependency-groups"]["test"] if r.startswith("pytest>="))
TOOLS = ["pytest-timeout", "hypothesis", "ale-py", "omegaconf", "ml-collections"]
# What RLlib imports. Its own extra would pin another Gymnasium. Later pyarrows need NumPy 2.
RLLIB = ["dm-tree", "lz4", "ormsgpack", "pyarrow==23.*", "pydantic", "tensorboardX"]


def oldest(requirement):
    if not (bound := re.match(r"([\w.-]+)>=([\d.]+)", requirement)):
        sys.exit(f"{requirement!r} in pyproject.toml has no lower bound; give it one")
    return f"{bound[1]}=={bound[2]}"


def install(python, *arguments):
    subprocess.run([python, "-m", "pip", "install", "-q", *arguments], check=True)


def environment(name, bounded, *others):
    """The Python of a virtual environment with the ``bounded`` requirements at their oldest."""
    pins, folder = sorted(set(map(oldest, bounded))), ROOT / "build" / "oldest" / name
    print(f"== {name}: {' '.join(pins)}", flush=True)
    if not (python := folder / "bin" / "python").exists():
        venv.create(folder, with_pip=True)
    install(python, *pins, *others)
    return python


def built_wheel(folder):
    python = environment("build", PYPROJECT["build-system"]["requires"], "build")
    command = [python, "-m", "build", "--quiet", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, cwd=folder, check=True)
    return next(Path(folder).glob("*.whl"))


def passes(name, wheel, pytest_options):
    extras = (requirement for extra in SETS[name] for requirement in EXTRAS[extra])
    bounded = [*PYPROJECT["project"]["dependencies"], *extras, PYTEST]
    python = environment(name, bounded, *TOOLS, *(RLLIB if "ray" in SETS[name] else ()))
    install(python, "--force-reinstall", "--no-deps", wheel)
    tests = [ROOT / "tests" / path for path in TESTS[name]]
    command = [python, "-m", "pytest", "-q", "-rsf", *tests, *pytest_options]
    # What later releases of torch do by default. Without it, 2.4 warns in the examples.
    variables = {**os.environ, "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
    # From the environment's folder, so that the installed shmbuf is the one imported.
    return subprocess.run(command, cwd=python.parents[1], env=variables).returncode == 0


if __name__ == "__main__":
    split = [*sys.argv, "--"].index("--")
    if unknown := set(names := sys.argv[1:split] or SETS) - SETS.keys():
        sys.exit(f"there is no set {min(unknown)!r}; the sets are {', '.join(SETS)}")
    with tempfile.TemporaryDirectory() as scratch:
        wheel = built_wheel(scratch)
        failed = [name for name in names if not passes(name, wheel, sys.argv[split + 1 :])]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
