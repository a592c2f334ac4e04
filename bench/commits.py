"""Builds an earlier commit under build/, from git history, so that it can be timed beside main."""

import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

LAST_RELEASE = "5ca3275"
ROOT = Path(__file__).resolve().parents[1]


class CommitUnavailable(Exception):
    pass


def _git(*arguments):
    done = subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)
    if done.returncode:
        raise CommitUnavailable(
            f"`git {' '.join(arguments)}` failed: {done.stderr.decode().strip()}. In a shallow "
            "clone, run `git fetch --unshallow`"
        )
    return done.stdout


def build(commit=LAST_RELEASE):
    """Returns the commit's folder, with its extension compiled in place."""
    name = _git("rev-parse", "--short", "--verify", f"{commit}^{{commit}}").decode().strip()
    folder = ROOT / "build" / f"commit-{name}"
    if not (built := folder / ".built").exists():
        shutil.rmtree(folder, ignore_errors=True)
        with tarfile.open(fileobj=io.BytesIO(_git("archive", name))) as files:
            files.extractall(folder, filter="data")
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        if (done := subprocess.run(command, cwd=folder, capture_output=True)).returncode:
            raise CommitUnavailable(f"commit {name} does not build:\n{done.stderr.decode()}")
        built.touch()
    return folder


def player(folder, name, arguments):
    """`release_cases.player`, with the shmbuf in that folder. The process must have none yet."""
    sys.path.insert(0, str(folder))
    from bench import release_cases

    assert Path(release_cases.shmbuf.__file__).parents[1] == folder
    yield from release_cases.player(name, arguments)
