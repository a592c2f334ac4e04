import contextlib
import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from processes import wait_out_slow_dumps

import shmbuf
from shmbuf.guard.supervisor import GuardSupervisor
from shmbuf.peers.arena_ref import open_segments

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Hypothesis also draws the constants that it finds in the project's imported modules. A test's
# examples would then depend on which tests had run before it, even with `derandomize`.
providers.is_local_module_file = lambda path: False

wait_out_slow_dumps()

# In every Python that a test starts, OpenBLAS's idle threads would spin for a while.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# A script's background job ignores SIGINT and SIGQUIT, and one under nohup SIGHUP. The tests that
# send them need the usual actions, here and in the processes that they start.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_finish():
    """Spares every later `gc.collect` a walk through all the tests and their modules."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def no_guard_process(monkeypatch):
    """Readers scan for themselves, so a test need not pay for the start of another Python."""
    monkeypatch.setattr(GuardSupervisor, "start", lambda self: None)
    monkeypatch.setattr(GuardSupervisor, "restart_if_dead", lambda self: None)


@pytest.fixture
def no_owner_threads(monkeypatch):
    """For a test that traces memory, which would count what those threads allocate or import."""
    monkeypatch.setattr("shmbuf.arena.maintenance.MaintenanceThread.start", lambda self: None)
    monkeypatch.setattr("shmbuf.arena.memory_monitor.MemoryMonitor.start", lambda self: None)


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
    open_before = len(open_segments())
    yield folder
    if len(open_segments()) > open_before:
        gc.collect()  # or a dropped arena's threads would log and allocate during later tests
    for path in Path(folder).rglob("shmbuf.*"):  # a kept segment would outlive its file
        with contextlib.suppress(shmbuf.ShmbufError, OSError):
            shmbuf.unlink(path.name.removeprefix("shmbuf."), directory=path.parent)
    shutil.rmtree(folder, ignore_errors=True)  # a clean-up process may be removing files too
