"""Every replay call on a mount that filled up after the buffer had given memory back."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

_HERE = Path(__file__).parent
_START = f"""
import sys
sys.path += [{str(_HERE)!r}, {str(_HERE.parent)!r}]
from full_mount_jobs import *
mount(MOUNT_OPTIONS)
"""


def seeds(quick, long):
    longer = pytest.param(range(quick, long), marks=pytest.mark.exhaustive, id="long")
    return pytest.mark.parametrize("seeds", [pytest.param(range(quick), id="quick"), longer])


@seeds(5, 80)
def test_no_call_touches_memory_that_was_given_back(with_own_mounts, seeds):
    with_own_mounts(f"{_START}for seed in {seeds}: call_everything_after_a_shrink(seed)")


@seeds(10, 60)
def test_a_reader_that_was_stopped_in_mid_copy_goes_on(with_own_mounts, seeds):
    """Only some stops lead to a touch of a freed page, so it plays further seeds until one has."""
    touches = "map(resume_a_reader_after_a_shrink, {})".format
    with_own_mounts(f"{_START}assert sum({touches(seeds)}) or any({touches(range(100, 150))})")


_OTHER_SIGBUS = """
import faulthandler, mmap, os, signal, tempfile, numpy as np, shmbuf
spec = shmbuf.ReplaySpec({{"obs": shmbuf.Field()}}, 1000, min_capacity=10)
def read():
    with shmbuf.allocate(None, {{"replay": spec}}, backing="shm") as arena:
        arena.replay().add({{"obs": np.ones(5)}})
        arena.replay().sample(1)
def fault():
    with tempfile.TemporaryFile() as file:
        file.truncate(4096)
        memory = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
        memory[0]
def send():
    os.kill(os.getpid(), signal.SIGBUS)
def handle():
    signal.signal(signal.SIGBUS, lambda number, frame: os.write(2, b"Bus error"))
{}
"""


@pytest.mark.parametrize(
    ("program", "status", "reports"),
    [
        ("read(); fault()", -signal.SIGBUS, 0),
        ("read(); send()", -signal.SIGBUS, 0),
        ("faulthandler.enable(); read(); fault()", -signal.SIGBUS, 1),
        ("read(); faulthandler.enable(); read(); fault()", -signal.SIGBUS, 1),
        ("handle(); read(); send(); read(); send()", 0, 2),
    ],
)
@pytest.mark.exhaustive
def test_any_other_sigbus_goes_where_it_went_before(program, status, reports, tmp_path):
    environment = {name: text for name, text in os.environ.items() if name != "PYTHONFAULTHANDLER"}
    command = [sys.executable, "-c", _OTHER_SIGBUS.format(program)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr.count(b"Bus error")) == (status, reports)
