"""A copy of the package under build/, compiled with other flags or with an edit."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def copy_project(name, *extras):
    folder = ROOT / "build" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for entry in ("shmbuf", "setup.py", "pyproject.toml", "README.md", *extras):
        if (ROOT / entry).is_dir():
            skipped = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(ROOT / entry, folder / entry, ignore=skipped)
        elif (ROOT / entry).exists():
            shutil.copy(ROOT / entry, folder)
    return folder


def edited(paths, old, new):
    """The one file among them that has ``old``, and its text with ``new`` in that place."""
    if len(found := [path for path in paths if old in path.read_text()]) != 1:
        sys.exit(
            f"{old!r} is in {len(found)} of the package's files, and must be in one. "
            f"Make the edit in {sys.argv[0]} break the same thing in today's code"
        )
    return found[0], found[0].read_text().replace(old, new)


def compile_extension(folder, flags=""):
    done = subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--inplace", "--force"],
        cwd=folder,
        env={**os.environ, "CFLAGS": flags, "LDFLAGS": flags},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    (folder / "build.log").write_text(done.stdout + done.stderr)


def compile_again(folder, source):
    """Repeats only the commands of `compile_extension` that compiled that file and linked."""
    lines = (folder / "build.log").read_text().splitlines()
    (compiling,) = (line for line in lines if f" -c {source.relative_to(folder)} " in line)
    (linking,) = (line for line in lines if " -shared " in line)
    (extension,) = (folder / "shmbuf").rglob("*.so")
    for command in ([*shlex.split(compiling), "-w"], [*shlex.split(linking), "-o", extension]):
        subprocess.run(command, cwd=folder, check=True)


def environment_for(folder, **variables):
    """Checks that Python then imports the copy, and not the installed package."""
    environment = {**os.environ, "PYTHONPATH": str(folder), **variables}
    command = [sys.executable, "-P", "-c", "import shmbuf._native._core as c; print(c.__file__)"]
    if not (found := subprocess.check_output(command, env=environment, text=True)).startswith(
        str(folder)
    ):
        sys.exit(f"Python imports {found.strip()} in place of the copy in {folder}")
    return environment
