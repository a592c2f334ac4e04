"""Small warm processes to fork victims from, and the build that has crash points."""

import contextlib
import fcntl
import hashlib
import logging
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from processes import wait_out_slow_dumps

ROOT = Path(__file__).parents[2]
NATIVE = ROOT / "shmbuf" / "_native"


def crash_point_names():
    texts = (path.read_text() for path in NATIVE.rglob("*.[ch]"))
    return sorted({name for text in texts for name in re.findall(r'CRASH_POINT\("(.+?)"\)', text)})


def _built_extension():
    digest = hashlib.sha256((sys.version + np.__version__).encode())
    for path in sorted(NATIVE.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    cache = ROOT / "build" / "crash-points"
    cache.mkdir(parents=True, exist_ok=True)
    built = cache / f"{digest.hexdigest()[:16]}.so"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            command = [
                *("cc", "-std=c11", "-O1", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden"),
                *("-DSHMBUF_CRASH_POINTS", "-D_GNU_SOURCE", "-DPy_LIMITED_API=0x030B0000"),
                *(f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"),
                *NATIVE.rglob("*.c"),
            ]
            subprocess.run([*command, "-lm", "-o", cache / "draft"], check=True)
            (cache / "draft").replace(built)
    return built


def copy_with_crash_points(folder):
    """The Python is copied afresh, and the extension is compiled only when its source changed."""
    left_out = shutil.ignore_patterns("*.so", "*.pyc.*")  # another process may be writing bytecode
    shutil.copytree(ROOT / "shmbuf", folder / "shmbuf", ignore=left_out)
    shutil.copy(_built_extension(), folder / "shmbuf" / "_native" / "_core.abi3.so")


def _warm_up():
    import zipfile  # noqa: F401  (each victim that writes a dump would import it)

    os.setpgrp()
    wait_out_slow_dumps()
    logging.getLogger("shmbuf").setLevel(logging.ERROR)


@contextlib.contextmanager
def warm_process(*first_on_path):
    """Yields a function that calls a function there. A fork of pytest itself costs far more."""
    context = multiprocessing.get_context("spawn")
    settings = {name: value for name, value in os.environ.items() if "SHMBUF_" not in name}
    settings["SHMBUF_BACKING"] = os.environ.get("SHMBUF_TEST_BACKING", "shm")
    with ProcessPoolExecutor(1, context, _warm_up) as pool:
        with (
            mock.patch.object(sys, "path", [*map(str, first_on_path), *sys.path]),
            mock.patch.dict(os.environ, settings, OPENBLAS_NUM_THREADS="1", clear=True),
        ):
            pid = pool.submit(os.getpid).result()
        try:
            yield lambda *call: pool.submit(*call).result()
        finally:
            os.killpg(pid, signal.SIGKILL)  # with its victims, should a test have hung
