"""A kill, a stop or Ctrl-C at each step of making or removing a System V segment leaks none.

`make test-every-step` strikes every step, which takes minutes. Otherwise it is every few.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_SWEEP = """
import os, signal, sys
import crash_lifetime_scenes as scenes
from crash_victim import at_line, sweep
scene, number, stride = getattr(scenes, sys.argv[1]), signal.Signals[sys.argv[2]], int(sys.argv[3])
print(sweep(scene, at_line, number, os.environ["SHMBUF_DIR"], range(1, 10_000, stride)))
"""
_INTERRUPT = """
import contextlib, gc, itertools, os, sys
import shmbuf
from crash_lifetime_scenes import SPECS, segments
from test_interrupts import interrupt
sys.unraisablehook = lambda unraisable: None
def act(_):
    shmbuf.allocate("run", SPECS, backing="anonymous", keep=sys.argv[1] == "kept").close()
gc.freeze()
for step in itertools.count(1, int(sys.argv[2])):
    struck = interrupt(step, act, None)
    with contextlib.suppress(shmbuf.NotFound), shmbuf.attach("run"):
        shmbuf.unlink("run")
    assert (segments(), os.listdir(os.environ["SHMBUF_DIR"])) == ([], []), step
    if not struck:
        break
print(step // int(sys.argv[2]))
"""

_SCENES = ["AllocatingAnonymouslyToKeep", "AllocatingAnonymously", "Replacing"]
_STRIDE = 1 if os.environ.get("SHMBUF_TEST_EVERY_STEP") else 11


def strikes_in_own_namespace(source, *arguments):
    command = ["unshare", "--map-root-user", "--ipc"]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces, to count segments")
    here = Path(__file__).parent
    paths = [str(here), str(here.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [*command, sys.executable, "-c", source, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("scene", "signal", "stride"),
    [
        (_SCENES[0], "SIGKILL", 29),
        *(
            pytest.param(scene, signal, _STRIDE, marks=pytest.mark.exhaustive)
            for scene in _SCENES
            for signal in ("SIGKILL", "SIGSTOP")
        ),
    ],
)
def test_the_next_allocation_leaves_no_segment(scene, signal, stride, record_property):
    record_property("strikes", strikes := strikes_in_own_namespace(_SWEEP, scene, signal, stride))
    assert strikes >= 300 // stride


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["unkept", "kept"])
def test_ctrl_c_leaves_no_segment(kind, record_property):
    record_property("strikes", strikes := strikes_in_own_namespace(_INTERRUPT, kind, _STRIDE))
    assert strikes >= 300 // _STRIDE
