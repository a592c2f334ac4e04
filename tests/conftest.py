import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import shmbuf

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def shm_dir(monkeypatch):
    """A folder of its own on the real /dev/shm for each test, and for the processes it starts.

    Every allocation collects the dead arenas beside it, so tests must not share one.
    """
    folder = tempfile.mkdtemp(prefix="shmbuf-test-", dir="/dev/shm")
    for name in [name for name in os.environ if name.startswith(("SHMBUF_", "SLURM_MEM_"))]:
        if not name.startswith("SHMBUF_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SHMBUF_DIR", folder)
    if backing := os.environ.get("SHMBUF_TEST_BACKING"):
        monkeypatch.setenv("SHMBUF_BACKING", backing)
    yield folder
    for path in Path(folder).rglob("shmbuf.*"):  # a kept segment would outlive its file
        with contextlib.suppress(shmbuf.ShmbufError, OSError):
            shmbuf.unlink(path.name.removeprefix("shmbuf."), directory=path.parent)
    shutil.rmtree(folder)
