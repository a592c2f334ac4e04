"""A Python process that imports one version of shmbuf, and runs a test's functions in it.

Functions travel by name, so they must be at a module's top level. Arguments and results are plain
values. An object of shmbuf's stays in its process, and the test gets a `Held` that stands for it.
"""

import contextlib
import gc
import io
import json
import os
import runpy
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NamedTuple
from unittest import mock

import release
from plain_values import plain

import shmbuf


class Raised(Exception):
    """An exception in the other process. Its message starts with that one's class."""


class _Reference(NamedTuple):
    index: int


class Held:
    """An object in another process. Calling one of its methods returns the result as `plain`."""

    def __init__(self, interpreter, index):
        self._interpreter, self._index = interpreter, index

    def __reduce__(self):
        return _Reference, (self._index,)

    def __getattr__(self, method):
        return lambda *args, **kwargs: self.run(_call_method, method, *args, **kwargs)

    def run(self, function, *args, **kwargs):
        return self._interpreter.run(function, self, *args, **kwargs)

    def hold(self, method, *args, **kwargs):
        return self._interpreter.hold(_call_method, self, method, *args, **kwargs)


def _call_method(target, method, /, *args, **kwargs):
    return getattr(target, method)(*args, **kwargs)


def api(name, /, *args, **kwargs):
    """Calls a public function by name, as a pickle of it would name an internal module."""
    return getattr(shmbuf, name)(*args, **kwargs)


class Interpreter:
    def __init__(self, version):
        self.version, self.busy = version, False
        ours, theirs = socket.socketpair()
        with theirs:
            script = (
                f"import sys; sys.path.append({str(release.ROOT / 'tests')!r}); "
                f"import interpreter; interpreter.serve({theirs.fileno()})"
            )
            self.process = subprocess.Popen(
                [sys.executable, "-c", script],
                cwd=os.path.dirname(__file__),
                env=release.environment(version) | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
            )
        self._pipe = Connection(ours.detach())
        folder = release.FOLDER if version == "release" else release.ROOT
        assert self.run(_location) == str(folder / "shmbuf" / "__init__.py")

    def begin(self, function, /, *args, **kwargs):
        """Starts a call, whose result `finish` waits for."""
        self._send(False, function, args, kwargs)

    def _send(self, *request):
        self._pipe.send(request)
        self.busy = True

    def finish(self):
        failure, result = self._pipe.recv()
        self.busy = False
        if failure:
            raise Raised(f"{failure}\nin a process of {self.version}")
        return result

    def run(self, function, /, *args, **kwargs):
        self.begin(function, *args, **kwargs)
        return self.finish()

    def hold(self, function, /, *args, **kwargs):
        self._send(True, function, args, kwargs)
        return Held(self, self.finish())

    def attach(self, name):
        return self.hold(api, "attach", name)

    def report(self, *arguments):
        """What ``shmbuf ARGUMENTS --json`` prints."""
        return json.loads(self.run(_command_output, *map(str, arguments), "--json"))

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()


_held = []


def _location():
    return shmbuf.__file__


def _command_output(*arguments):
    with (
        mock.patch("sys.argv", ["shmbuf", *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            runpy.run_module("shmbuf", run_name="__main__")
        except SystemExit as end:
            assert not end.code, f"shmbuf {' '.join(arguments)} ended with status {end.code}"
    return output.getvalue()


def start_afresh(directory):
    """Closes what the last test left, and uses the next one's directory."""
    while _held:
        if isinstance(held := _held.pop(), shmbuf.Arena):
            held.close()
    gc.collect(0)
    os.environ["SHMBUF_DIR"] = directory


def serve(descriptor):
    pipe = Connection(descriptor)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_answer(*pipe.recv()))


def _answer(holding, function, args, kwargs):
    args = [_held[arg.index] if isinstance(arg, _Reference) else arg for arg in args]
    try:
        result = function(*args, **kwargs)
        if holding:
            _held.append(result)
        return None, len(_held) - 1 if holding else plain(result)
    except Exception as error:
        return f"{type(error).__name__}: {error}\n{traceback.format_exc()}", None
