"""The program that the manual begins with, killed before each of its own and the store's steps."""

import itertools
import json
import os
import signal

import pytest
from processes import running, without_cleanup
from store_kit import EVERYTHING, die, state_of, step

import shmbuf

STEPS = 3
CHANGING_CALLS = ("mkdir", "rename", "replace", "link", "unlink", "ftruncate", "fsync", "fdatasync")


def train(folder, expected, pause, **options):
    path, draft = folder / "model", folder / "draft"
    saved = json.loads(path.read_text()) if path.exists() else {}
    resume = saved.get("buffer", "latest")
    with shmbuf.allocate(
        "run", EVERYTHING, store=folder / "store", resume=resume, **options
    ) as run:
        if saved:
            assert state_of(run) == expected[saved["step"]]
        elif run.replay().added:  # killed before its first model, with rows that it then keeps
            assert state_of(run)["obs"] == expected[0]["obs"][: run.replay().added]
            return
        for number in range(saved.get("step", -1) + 1, STEPS):
            pause()
            step(run, number)
            pause()
            checkpoint = run.checkpoint()
            assert checkpoint > saved.get("buffer", 0)
            pause()
            draft.write_text(json.dumps({"step": number, "buffer": checkpoint}))
            draft.replace(path)
        assert state_of(run) == expected[-1]


def train_until(count, *arguments, **options):
    """Dies at that pause, or before that call that changes a file."""
    calls = itertools.count()

    def pause():
        if next(calls) == count:
            die()

    def pausing(function):
        return lambda *given, **named: pause() or function(*given, **named)

    without_cleanup()
    for name in CHANGING_CALLS:
        setattr(os, name, pausing(getattr(os, name)))
    train(*arguments, pause, **options)


@pytest.mark.parametrize(
    "stride, options",
    [
        (29, {}),
        pytest.param(1, {}, marks=pytest.mark.exhaustive),
        pytest.param(1, {"keep": True, "if_exists": "adopt"}, marks=pytest.mark.exhaustive),
    ],
)
def test_the_same_lines_resume_the_run_after_any_kills(tmp_path, stride, options):
    with shmbuf.allocate(None, EVERYTHING) as arena:
        expected = [step(arena, number) or state_of(arena) for number in range(STEPS)]

    def was_killed(folder, count):
        with running(lambda: train_until(count, folder, expected, **options)) as process:
            process.join(60)
            assert process.exitcode in (0, -signal.SIGKILL)
            return bool(process.exitcode)

    for count in itertools.count(0, stride):
        (folder := tmp_path / str(count)).mkdir()
        killed = was_killed(folder, count)
        was_killed(folder, count % 23)  # mostly while it resumes
        assert not was_killed(folder, -1)
        if options:
            shmbuf.unlink("run")
        if not killed:
            break
    assert count > 40
