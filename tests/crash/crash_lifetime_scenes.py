"""Scenes, as in crash_scenes.py, in which the victim makes, joins, leaves or removes an arena."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
from crash_scenes import FIELDS, numbers_in, rows_of
from crash_victim import Victim, disarm
from processes import eventually

import shmbuf

SPECS = {"replay": shmbuf.ReplaySpec(FIELDS, 32, writers=2)}


def path_of(name):
    return Path(os.environ["SHMBUF_DIR"], f"shmbuf.{name}")


def leave_dead_arena(name):
    """An arena's bytes with no lock on them are just what a killed run leaves."""
    with shmbuf.allocate(name, SPECS):
        content = path_of(name).read_bytes()
    path_of(name).write_bytes(content)


def segments():
    """The ids of the System V segments. Only in an IPC namespace of one's own are they stable."""
    return [line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]


def until_segments_are(expected):
    """A killed process stays attached to its own while somebody reads its files in /proc."""
    eventually(lambda: segments() == expected)


def assert_works(arena):
    replay = arena.replay()
    replay.add(rows_of([77]))
    assert 77 in numbers_in(replay.sample(400, timeout=0))


def assert_name_is_free():
    with shmbuf.allocate("run", SPECS) as arena:
        assert_works(arena)


class Allocating:
    """Over a dead arena of the same name. Others see all of the new one, or nothing."""

    def __init__(self, stack):
        leave_dead_arena("run")

    def act(self, arm):
        arm()
        arena = shmbuf.allocate("run", SPECS)
        disarm()
        with arena, shmbuf.attach("run") as attached:
            assert_works(attached)

    def while_stopped(self):
        with shmbuf.allocate("neighbour", SPECS) as neighbour:  # which also collects
            assert_works(neighbour)
        with contextlib.suppress(shmbuf.NotFound), shmbuf.attach("run") as arena:
            assert_works(arena)

    def afterwards(self, killed):
        with pytest.raises(shmbuf.NotFound):
            shmbuf.attach("run")
        assert_name_is_free()


class AllocatingAnonymously:
    """Whatever a kill leaves, the next allocation frees: a segment too, and under any name."""

    keep = False

    def __init__(self, stack):
        self.before = segments()

    def act(self, arm):
        arm()
        arena = shmbuf.allocate("run", SPECS, backing="anonymous", keep=self.keep)
        disarm()
        with arena, shmbuf.attach("run") as attached:
            assert_works(attached)

    while_stopped = Allocating.while_stopped

    def afterwards(self, killed):
        shmbuf.allocate("next", SPECS).close()
        if self.keep and path_of("run").exists():
            with shmbuf.attach("run") as arena:
                assert_works(arena)
            shmbuf.unlink("run")
        until_segments_are(self.before)


class AllocatingAnonymouslyToKeep(AllocatingAnonymously):
    keep = True


class Replacing:
    """The old kept arena is whole or gone, and its memory with it."""

    def __init__(self, stack):
        self.before = segments()
        with shmbuf.allocate("run", SPECS, backing="anonymous", keep=True) as arena:
            arena.replay().add(rows_of([5]))

    def act(self, arm):
        arm()
        arena = shmbuf.allocate("run", SPECS, backing="shm", if_exists="replace")
        disarm()
        arena.close()

    def while_stopped(self):
        shmbuf.collect_garbage()
        with contextlib.suppress(shmbuf.NotFound), shmbuf.attach("run") as arena:
            assert len(arena.replay()) == (arena.backing == "anonymous")

    def afterwards(self, killed):
        self.while_stopped()
        with contextlib.suppress(shmbuf.NotFound), shmbuf.attach("run"):
            shmbuf.unlink("run")
        until_segments_are(self.before)


class Attaching:
    """The victim joins, takes a lane, and leaves in order."""

    def __init__(self, stack):
        self.arena = stack.enter_context(shmbuf.allocate("run", SPECS))
        assert_works(self.arena)

    def act(self, arm):
        arm()
        with shmbuf.attach("run") as arena:
            arena.replay().add(rows_of([5]))

    def while_stopped(self):
        assert shmbuf.collect_garbage() == []
        with shmbuf.attach("run") as other:
            assert set(numbers_in(other.replay().sample(50, timeout=0))) <= {5, 77}
        assert_works(self.arena)

    def afterwards(self, killed):
        self.while_stopped()
        assert [peer.owner for peer in self.arena.peers() if peer.alive] == [True]
        with shmbuf.attach("run") as successor:
            assert_works(successor)


class Adopting:
    """There is never a second owner, and the actor and its rows are never the worse for it."""

    def __init__(self, stack):
        shmbuf.allocate("run", SPECS, keep=True).close()
        stack.callback(shmbuf.unlink, "run")
        self.actor = stack.enter_context(shmbuf.attach("run"))
        self.actor.replay().add(rows_of([5]))
        self.rival = None

    def adopt(self):
        return shmbuf.allocate("run", SPECS, keep=True, if_exists="adopt")

    def act(self, arm):
        arm()
        with contextlib.suppress(shmbuf.NameTaken):
            arena = self.adopt()
            disarm()
            self.assert_sole_owner(arena)

    def assert_sole_owner(self, arena):
        owners = [peer.pid for peer in arena.peers() if peer.owner]
        assert owners == [os.getpid()]
        assert 5 in numbers_in(arena.replay().sample(200, timeout=0))

    def while_stopped(self):
        assert shmbuf.collect_garbage() == []
        assert_works(self.actor)
        with contextlib.suppress(shmbuf.NameTaken):
            self.rival = self.adopt()

    def afterwards(self, killed):
        assert shmbuf.collect_garbage() == []
        assert_works(self.actor)
        with self.rival or self.adopt() as arena:
            self.assert_sole_owner(arena)


class _Removing:
    """The victim is on its way to remove the name, which a new run may take meanwhile."""

    def __init__(self, stack):
        self.stack, self.successor = stack, None

    def while_stopped(self):
        try:
            self.successor = self.stack.enter_context(shmbuf.allocate("run", SPECS))
        except shmbuf.NameTaken as error:
            assert "live owner" in str(error) or "a stopped process" in str(error)

    def afterwards(self, killed):
        if self.successor:
            with shmbuf.attach("run") as arena:  # it was not removed in its predecessor's place
                assert_works(arena)
        else:
            assert killed or not path_of("run").exists()
            assert_name_is_free()


class OwnerClosing(_Removing):
    def act(self, arm):
        arena = shmbuf.allocate("run", SPECS)
        assert_works(arena)
        arm()
        arena.close()


class LastPeerLeaving(_Removing):
    def act(self, arm):
        owner = Victim(lambda: (shmbuf.allocate("run", SPECS), signal.raise_signal(signal.SIGSTOP)))
        with contextlib.closing(owner):
            owner.wait()
            arena = shmbuf.attach("run")
        arm()
        arena.close()


class Collecting(_Removing):
    def __init__(self, stack):
        super().__init__(stack)
        stack.enter_context(shmbuf.allocate("live", SPECS))
        shmbuf.allocate("kept", SPECS, keep=True).close()
        stack.callback(shmbuf.unlink, "kept")
        leave_dead_arena("run")

    def act(self, arm):
        arm()
        shmbuf.collect_garbage()

    def afterwards(self, killed):
        super().afterwards(killed)
        for name in ("live", "kept"):
            shmbuf.attach(name).close()
