"""A forked process that is killed or stopped at a chosen step, and the loop over all the steps."""

import contextlib
import mmap
import os
import signal
import sys
import traceback
from pathlib import Path

import numpy as np
from processes import without_cleanup

import shmbuf
from shmbuf.memory import collection as collect
from shmbuf.memory import names
from shmbuf.memory import reservation as reserve

PACKAGE = os.path.dirname(shmbuf.__file__) + os.sep
# These compute and read, and change nothing that another process can see. A death inside them is
# a death at the line that called them.
_PURE = (
    *("spec/", "budget/", "format/layout", "format/rows", "format/description", "buffers/values"),
    *("support/text", "support/progress", "support/arguments", "support/sizes", "buffers/checks"),
    "format/replay_needs",
)
_PURE = tuple(PACKAGE + part for part in _PURE)


def in_protocol(frame):
    path = frame.f_code.co_filename
    return path.startswith(PACKAGE) and not path.startswith(_PURE)


def place_of(frame):
    return f"{frame.f_code.co_filename.removeprefix(PACKAGE)}:{frame.f_lineno}"


def shared_numbers(count):
    """Zeroed, and shared with the processes forked from now on."""
    return np.frombuffer(mmap.mmap(-1, 8 * count), np.int64)


def at_crash_point(name, number, step, tell):
    """Needs the build that has them."""
    tell(name)
    os.environ["SHMBUF_CRASH_AT"] = f"{name} {int(number)} {step}"


def at_line(number, step, tell):
    """Counts the lines that the main thread runs."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        if event == "call" and not in_protocol(frame):
            return None
        if event == "line" and (lines := lines + 1) == step:
            tell(place_of(frame))
            signal.raise_signal(number)
        return trace

    sys.settrace(trace)


def disarm():
    sys.settrace(None)


class Victim:
    """Runs ``act`` in a child, up to its end, its death or its stop."""

    def __init__(self, act):
        self._pid = os.fork()
        if self._pid == 0:
            try:
                without_cleanup()
                act()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def wait(self):
        """The signal that struck, or None if the child came to its end."""
        status = os.waitpid(self._pid, os.WUNTRACED)[1]
        if os.WIFSTOPPED(status):
            return os.WSTOPSIG(status)
        self._pid = None
        if os.WIFSIGNALED(status):
            return os.WTERMSIG(status)
        assert os.WEXITSTATUS(status) == 0, "the victim's own checks failed; see its stderr"
        return None

    def resume(self):
        os.kill(self._pid, signal.SIGCONT)
        assert self.wait() is None

    def close(self):
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def die_after(act):
    """Runs ``act`` in a child, which is killed while it holds what ``act`` returned."""
    victim = Victim(lambda: (act(), signal.raise_signal(signal.SIGKILL)))
    with contextlib.closing(victim):
        assert victim.wait() == signal.SIGKILL


def _trial(scene_type, arm, number, step):
    """Returns whether the signal struck."""
    place = mmap.mmap(-1, 200)
    with contextlib.ExitStack() as stack:
        scene = scene_type(stack)
        victim = Victim(
            lambda: scene.act(lambda: arm(number, step, lambda text: place.write(text.encode())))
        )
        stack.callback(victim.close)
        try:
            struck = victim.wait()
            assert struck in (number, None), f"the victim died of signal {struck}"
            if struck == signal.SIGSTOP:
                scene.while_stopped()
                victim.resume()
            scene.afterwards(killed=struck == signal.SIGKILL)
        except Exception as error:
            where = place.read().rstrip(b"\0").decode()
            raise AssertionError(
                f"{scene_type.__name__}, {number.name} at step {step} ({where}): {error!r}"
            ) from error
    left = os.listdir(os.environ["SHMBUF_DIR"])
    assert not left, f"{scene_type.__name__}, {number.name} at step {step} left {left}"
    return struck is not None


def sweep(scene_type, arm, number, directory, steps=range(1, 10_000)):
    """Strikes at each step in turn, until the victim gets through. Returns how many struck."""
    # A stopped holder of these locks costs the others a bounded wait, which need not be sat out.
    reserve._TURN_SECONDS = names._NAME_LOCK_SECONDS = collect._ORPHANS_SECONDS = 0.002
    os.environ["SHMBUF_DIR"] = directory
    for strikes, step in enumerate(steps):
        if not _trial(scene_type, arm, number, step):
            return strikes
    raise AssertionError("the victim never came to its end")


def package_in_use():
    return Path(PACKAGE)
