"""A reservation under a stream of signals, such as a profiler's."""

import mmap
import os

import shmbuf
from shmbuf import _native
from shmbuf.memory import reservation

SPECS = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field(1024, "uint8")}, 8000)}


def test_every_page_is_reserved_where_a_signal_undoes_any_long_call(shm_dir, monkeypatch):
    """As on Linux 6.1. Newer kernels finish the call, so the interruption is played here."""
    fallocate, calls = reservation._fallocate, []

    class Interrupted:
        def __init__(self, mapping: _native.Mapping):
            self.mapping = mapping

        def fallocate(self, start, length):
            calls.append(length)
            assert len(calls) < 100
            if length > 200 * mmap.PAGESIZE or len(calls) % 6 == 0:
                raise InterruptedError
            self.mapping.fallocate(start, length)

    monkeypatch.setenv("SHMBUF_HUGE_PAGES", "0")
    monkeypatch.setattr(
        reservation, "_fallocate", lambda m, *rest: fallocate(Interrupted(m), *rest)
    )
    with shmbuf.allocate("run", SPECS):
        status = os.stat(f"{shm_dir}/shmbuf.run")
    assert calls[0] == status.st_size <= 512 * status.st_blocks
