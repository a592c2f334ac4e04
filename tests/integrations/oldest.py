"""Runs the adapters' tests on the oldest release of each dependency that pyproject.toml admits.

Each set of extras gets a virtual environment under build/oldest. PyPI's torch is a CUDA build, so
each takes about 6 GB. Name sets to run only those; what follows `--` goes to pytest.
"""

import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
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
    "torchrl": ["integrations/test_torchrl.py", "integrations/test_foreign_values.py"],
}
TOOLS = ["pytest", "pytest-timeout", "hypothesis"]


def oldest(requirement):
    if not (bound := re.match(r"([\w.-]+)>=([\d.]+)", requirement)):
        sys.exit(f"{requirement!r} in pyproject.toml has no lower bound; give it one")
    return f"{bound[1]}=={bound[2]}"


def passes(name, pytest_options):
    wanted = [*PROJECT["dependencies"], *(r for extra in SETS[name] for r in EXTRAS[extra])]
    pins = sorted(set(map(oldest, wanted)))
    print(f"== {name}: {' '.join(pins)}", flush=True)
    folder = ROOT / "build" / "oldest" / name
    if not (python := folder / "bin" / "python").exists():
        venv.create(folder, with_pip=True)
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*install, *pins, *TOOLS, f"{ROOT}[{','.join(SETS[name])}]"], check=True)
    tests = [ROOT / "tests" / path for path in TESTS[name]]
    # From the environment's folder, so that the installed shmbuf is the one imported.
    command = [python, "-m", "pytest", "-q", "-rs", *tests, *pytest_options]
    # What later releases of torch do by default. Without it, 2.4 warns in the examples.
    environment = {**os.environ, "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
    return subprocess.run(command, cwd=folder, env=environment).returncode == 0


if __name__ == "__main__":
    split = [*sys.argv, "--"].index("--")
    if unknown := set(names := sys.argv[1:split] or SETS) - SETS.keys():
        sys.exit(f"there is no set {min(unknown)!r}; the sets are {', '.join(SETS)}")
    failed = [name for name in names if not passes(name, sys.argv[split + 1 :])]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
