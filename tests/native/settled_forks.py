"""A pytest plugin for the sanitized run: a fork waits for the other threads to fall asleep.

GCC 12's AddressSanitizer does not release its allocator's locks in a forked child. A thread takes
them as it exits, which is after `join` has returned, so a fork just then can hang the child.
"""

import contextlib
import os
import threading
import time
from pathlib import Path

# Some tests fork beside a thread that never sleeps.
_MOST_SECONDS = 0.1


def _another_thread_runs():
    for thread in set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}:
        with contextlib.suppress(OSError):
            status = Path(f"/proc/self/task/{thread}/stat").read_text()
            if status.rpartition(")")[2].split()[0] != "S":
                return True
    return False


def _settle():
    end = time.monotonic() + _MOST_SECONDS
    with contextlib.suppress(OSError):  # some tests use up the descriptors
        while _another_thread_runs() and time.monotonic() < end:
            time.sleep(0.001)


os.register_at_fork(before=_settle)
