"""Installs the wheel, the sdist and the git URL away from the checkout, and runs the demo there."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conda_python import conda_python

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
RELEASE = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]


def run(*command, cwd, **options):
    result = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, **options
    )
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for candidate in (
        shutil.which(f"python{version}"),
        *pyenv.glob(f"versions/{version}.*/bin/python"),
    ):
        exists = candidate and os.path.exists(candidate)
        if (
            exists
            and subprocess.run(
                [candidate, "-c", "import ensurepip"], capture_output=True
            ).returncode
            == 0
        ):
            return candidate
    return conda_python(version)


def oldest_numpy():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return "numpy==" + re.search(r"numpy>=([\d.]+)", " ".join(dependencies))[1]


def check_contents(wheel, sdist):
    """The sdist has every file of the package. The wheel has the extension in place of the C."""
    assert wheel.name.startswith(f"shmbuf-{RELEASE}-cp311-abi3-"), wheel.name
    sources = set(run("git", "ls-files", "shmbuf", cwd=ROOT).splitlines())
    wanted = {name for name in sources if not name.endswith((".c", ".h"))}
    wanted.add("shmbuf/_native/_core.abi3.so")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == wanted, f"the wheel and git differ in {sorted(shipped ^ wanted)}"
    with tarfile.open(sdist) as archive:
        lacking = sources - {name.removeprefix(f"shmbuf-{RELEASE}/") for name in archive.getnames()}
    assert not lacking, f"the sdist lacks {sorted(lacking)}"


def check_install(folder, version, source, *requirements, find=find_python):
    folder.mkdir()
    run(find(version), "-m", "venv", "--without-pip", "venv", cwd=folder)
    python = folder / "venv" / "bin" / "python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        source,
        *requirements,
        cwd=folder,
    )
    # Two demos in one process group would count as one job, and share one declared limit.
    report = run(python.with_name("shmbuf"), "demo", "--json", cwd=folder, process_group=0)
    checks = json.loads(report)["checks"]
    assert checks and all(checks.values()), checks
    assert run(python.with_name("shmbuf"), "--version", cwd=folder).split()[-1] == RELEASE
    probe = "import numpy, shmbuf; print(numpy.__version__, shmbuf.__file__)"
    numpy_version, location = run(python, "-c", probe, cwd=folder).split(maxsplit=1)
    assert location.startswith(str(folder)), location
    return f"the demo runs from the {folder.name} on Python {version} with NumPy {numpy_version}"


def main():
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        scratch = Path(scratch)
        jobs = [pool.submit(check_install, scratch / "git-url", "3.12", f"git+{ROOT.as_uri()}")]
        run(sys.executable, "-m", "build", "--outdir", scratch / "dist", ROOT, cwd=scratch)
        (wheel,), (sdist,) = scratch.glob("dist/*.whl"), scratch.glob("dist/*.tar.gz")
        check_contents(wheel, sdist)
        jobs += [
            pool.submit(check_install, scratch / "sdist", "3.14", sdist),
            pool.submit(check_install, scratch / "wheel", "3.11", wheel, oldest_numpy()),
            pool.submit(check_install, scratch / "same-wheel", "3.15", wheel),
        ]
        for job in jobs:
            print(job.result())


if __name__ == "__main__":
    main()
