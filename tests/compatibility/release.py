"""Builds the pinned release under build/, from git history. Run it to print the build's path."""

import fcntl
import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

COMMIT = "7941ced92c7d17c51985bf5f72076ca734d72389"
ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build" / f"release-{COMMIT[:7]}"


class ReleaseUnavailable(Exception):
    pass


def _git(repository, *arguments):
    return subprocess.run(
        ["git", "-C", repository, *arguments],
        env={**os.environ, "GIT_TERMINAL_PROMPT": "0"},
        capture_output=True,
    )


def export(repository, folder, commit=COMMIT):
    """Writes the commit's files to the folder. A shallow clone first fetches it from its origin."""
    if _git(repository, "cat-file", "-e", commit).returncode:
        _git(repository, "fetch", "--no-tags", "origin", commit)
    if (archive := _git(repository, "archive", commit)).returncode:
        raise ReleaseUnavailable(
            f"the release, commit {commit[:7]}, is not in the git history of {repository}, and "
            "could not be fetched from its origin. Run `git fetch --unshallow`, or use a full clone"
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def build():
    """Returns the release's folder, with its extension compiled in place."""
    FOLDER.parent.mkdir(exist_ok=True)
    with open(f"{FOLDER}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers all ask at once
        if not (built := FOLDER / ".built").exists():
            shutil.rmtree(FOLDER, ignore_errors=True)
            export(ROOT, FOLDER)
            command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
            if (done := subprocess.run(command, cwd=FOLDER, capture_output=True)).returncode:
                raise ReleaseUnavailable(f"the release does not build:\n{done.stderr.decode()}")
            built.touch()
    return FOLDER


def environment(version):
    """The environment in which Python imports "release" or "main" as shmbuf."""
    return {**os.environ, "PYTHONPATH": str(build() if version == "release" else ROOT)}


if __name__ == "__main__":
    try:
        print(build())
    except ReleaseUnavailable as error:
        sys.exit(str(error))
