"""Builds disk_shim.c, and drives it from inside a process that has it preloaded."""

import contextlib
import ctypes
import enum
import json
import os
import signal
import struct
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Call(enum.IntEnum):
    MARK, CREATE, WRITE, TRUNCATE, SYNC, RENAME, REMOVE, MKDIR = range(8)


class Change(NamedTuple):
    call: Call
    by_flusher: bool
    number: int  # an offset, a size, or 1 for a sync that failed
    path: str
    data: bytes  # what was written, a new name, a mark's JSON, or who made a sync


class Shim(ctypes.Structure):
    _fields_ = (
        ("root", ctypes.c_char * 1024),
        ("suffix", ctypes.c_char * 32),
        *(
            (name, ctypes.c_int32)
            for name in (
                *("journal", "calls", "kill_at", "failing", "error", "spared", "failures"),
                *("stalling", "stalled", "skips_syncs"),
            )
        ),
    )

    @classmethod
    def watch(cls, root, journal=None):
        shim = cls.in_dll(ctypes.CDLL(None), "shim")
        shim.root, shim.calls, shim.skips_syncs = os.fsencode(root), 0, 1
        if journal:
            shim.journal = os.open(journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        return shim

    def mark(self, **facts):
        ctypes.CDLL(None).shim_mark(json.dumps(facts).encode())

    def exit(self):
        """As `os._exit`, which could keep another thread's last change out of the journal."""
        ctypes.CDLL(None).shim_exit()

    def journal_bytes(self):
        """How much of the journal can be read while other threads go on writing it."""
        return ctypes.CDLL(None).shim_journal_bytes()

    def label_syncs(self):
        """Makes the journal say from which lines of shmbuf each of Python's syncs comes."""
        label, sync = ctypes.CDLL(None).shim_label, os.fsync

        def labelled(descriptor):
            frames = traceback.StackSummary.extract(
                traceback.walk_stack(sys._getframe(1)), limit=5, lookup_lines=False
            )
            ours = [f"{x.name}:{x.lineno}" for x in frames if "/persistence/store/" in x.filename]
            label(" in ".join(ours[:3]).encode())
            sync(descriptor)

        os.fsync = os.fdatasync = labelled

    def fail(self, error, *calls, suffix="", after=0, times=1 << 30):
        self.suffix, self.error, self.spared, self.failures = suffix.encode(), error, after, times
        self.failing = sum(1 << call for call in calls)

    def mend(self):
        self.failing = self.stalling = self.stalled = 0

    def stall_only(self, call, suffix):
        ctypes.CDLL(None).shim_stall(1 << call, suffix.encode())

    @contextlib.contextmanager
    def stall(self, call, suffix):
        self.stall_only(call, suffix)
        try:
            yield
        finally:
            self.mend()


def read_journal(path, size=None):
    data, at, changes = Path(path).read_bytes()[:size], 0, []
    while at < len(data):
        call, by_flusher, number, path_bytes, count = struct.unpack_from("<5Q", data, at)
        name, at = data[at + 40 : at + 40 + path_bytes], at + 40 + path_bytes + count
        path = os.path.normpath(os.fsdecode(name))
        changes.append(Change(Call(call), bool(by_flusher), number, path, data[at - count : at]))
    return changes


def build(folder):
    library = Path(folder) / "disk_shim.so"
    command = ["cc", "-shared", "-fPIC", "-O1", "-w", "-pthread", HERE / "disk_shim.c"]
    subprocess.run([*command, "-o", library], check=True)
    return library


def run_with_shim(library, function, *arguments):
    """Calls a module's function in a new process that has the shim, with arguments as strings."""
    code = f"import sys, {function.__module__} as m; m.{function.__name__}(*sys.argv[1:])"
    preloaded = " ".join(filter(None, [os.environ.get("LD_PRELOAD"), str(library)]))
    paths = os.pathsep.join([str(HERE), str(HERE.parent), *filter(None, sys.path)])
    environment = {**os.environ, "LD_PRELOAD": preloaded, "PYTHONPATH": paths}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True, "process_group": 0}
    with subprocess.Popen(command, **options) as process:
        try:
            output = process.stdout.read()
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # with the children that it has forked
            raise
    assert process.returncode == 0
    return output
