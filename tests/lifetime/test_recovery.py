"""Replacing an actor, a learner or the guard while the others go on."""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from lifetime_kit import (
    FIELDS,
    PATIENCE,
    SPECS,
    held,
    holding,
    kill,
    killed_after,
    put,
    python,
    rows,
    take,
)
from processes import eventually, running

import shmbuf


def adopt(specs=SPECS, **options):
    return shmbuf.allocate("run", specs, keep=True, if_exists="adopt", **options)


def guard_pids(arena):
    return [peer.pid for peer in arena.peers() if peer.guard and peer.alive]


@pytest.mark.parametrize("lane", [1, None])
def test_a_replacement_actor_takes_over_a_dead_ones_lane(lane):
    with shmbuf.allocate("run", SPECS) as arena:
        arena.replay(lane=0).add(rows(0))
        successor = shmbuf.attach("run").replay(lane=lane)
        with holding(lambda: arena.replay(lane=1).add(rows(1, 2))) as actor:
            os.kill(actor.pid, signal.SIGSTOP)
            with pytest.raises(shmbuf.NoFreeLane):
                successor.add(rows(3))
        successor.add(rows(3))
        assert held(arena.replay()) == [0, 1, 2, 3]


def test_a_learner_that_crashed_comes_back_to_a_full_buffer_and_actors_that_never_stopped():
    def act():
        replay = shmbuf.attach("run").replay()
        for number in itertools.count():
            replay.add(rows(number))
            time.sleep(0.001)

    with holding(adopt) as learner, running(act) as first, running(act) as second:
        with shmbuf.attach("run") as onlooker:
            eventually(lambda: sum(bool(peer.writes) for peer in onlooker.peers()) == 2)
            eventually(lambda: len(onlooker.replay()) >= 64)
            kill(learner)
            time.sleep(0.15)  # the actors look for their owner ten times a second
            added = onlooker.replay().added
            eventually(lambda: onlooker.replay().added > added + 64)
        assert shmbuf.collect_garbage() == []
        with adopt() as arena:
            assert arena.replay().added > added + 64
            eventually(lambda: len(arena.replay()) >= 64)  # a writer can overtake one count
            arena.replay().sample(32, timeout=PATIENCE)
            writers = {peer.pid for peer in arena.peers() if peer.alive and peer.writes}
            assert writers == {first.pid, second.pid}
            assert [peer.pid for peer in arena.peers() if peer.owner] == [os.getpid()]


def test_an_adopting_learner_finds_the_rollouts_weights_and_priorities_of_the_last():
    specs = {**SPECS, "replay": shmbuf.ReplaySpec(FIELDS, 8, priority=shmbuf.Priority(alpha=1))}
    adopt(specs).close()
    actor = shmbuf.attach("run")
    actor.replay().add(rows(0, 1, 2))
    put(actor.ring(), 1)
    put(actor.ring(), 2)

    def learn():
        arena = adopt(specs)
        arena.replay().update_priorities([2], [1e12])
        arena.weights().publish({"x": [9] * 4})
        return arena, arena.ring().read()

    killed_after(learn)
    with adopt(specs) as arena:
        assert set(arena.replay().sample(50, timeout=0).ids) == {2}
        assert arena.weights().publish({"x": [10] * 4}, timeout=0) == 2
        assert take(arena.ring()) == 2


def test_adoption_names_what_differs_and_harms_nothing():
    with adopt() as arena:
        arena.replay().add(rows(1))
    other = {**SPECS, "replay": shmbuf.ReplaySpec(FIELDS, 128, writers=2)}
    with pytest.raises(shmbuf.SchemaError, match="'replay' has capacity = 64, not 128"):
        adopt(other)
    with pytest.raises(shmbuf.NameTaken, match="if_exists='adopt'"):
        shmbuf.allocate("run", SPECS)
    with adopt() as arena:
        assert held(arena.replay()) == [1]
        with pytest.raises(shmbuf.NameTaken, match="live owner"):
            adopt()


def test_unlinking_a_kept_arena_ends_its_actors(shm_dir):
    adopt().close()
    replay = shmbuf.attach("run").replay()
    replay.add(rows(1))
    shmbuf.unlink("run")
    with pytest.raises(shmbuf.Closed, match="unlinked"):
        eventually(lambda: replay.add(rows(1)))
    assert os.listdir(shm_dir) == []


def test_a_killed_guard_is_restarted_and_nothing_bad_passes_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, Path("/not/a/string")])
    specs = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field()}, 8)}
    with shmbuf.allocate("run", specs, guard=shmbuf.Guard(dump_dir=tmp_path)) as arena:
        (first,) = guard_pids(arena)
        os.kill(first, signal.SIGKILL)
        arena.replay().add({"x": np.array([1, np.nan, 1])})
        assert (arena.replay().sample(100)["x"] == 1).all()
        eventually(lambda: guard_pids(arena) not in ([], [first]))
        eventually(lambda: arena.stats()["replay"].guard_lag == 0)
        assert arena.stats().guard.restarts == 1
        assert [event.step for event in arena.guard_events()] == [1]


def test_an_adopter_shares_a_surviving_guard_and_replaces_it_when_it_dies():
    with holding(lambda: adopt(guard=shmbuf.Guard())):
        actor = shmbuf.attach("run")
        survivor = guard_pids(actor)
    with actor, adopt(guard=shmbuf.Guard(mode="halt")) as arena:
        assert guard_pids(arena) == survivor
        os.kill(survivor[0], signal.SIGKILL)
        eventually(lambda: guard_pids(arena) not in ([], survivor))
        assert arena.stats().guard.mode == "halt"


def test_the_late_guard_of_a_dead_run_leaves_the_next_run_alone():
    with shmbuf.allocate("run", SPECS) as dead:
        uuid = dead._ref.session().segment.header.uuid.hex()
    with shmbuf.allocate("run", SPECS) as arena:
        result = python(f"""
            from shmbuf.cli import main
            sys.argv[1:] = ["guard", "run", "--quiet", "--uuid", {uuid!r}]
            main()
        """)
        assert (result.returncode, result.stderr) == (0, "")
        assert arena.stats().guard.mode is None


def test_a_frozen_program_does_not_start_itself_as_the_guard(monkeypatch, caplog):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with shmbuf.allocate("run", SPECS, guard=shmbuf.Guard()) as arena:
        assert "start `shmbuf guard` yourself" in caplog.text
        assert (arena.stats().guard.mode, guard_pids(arena)) == ("quarantine", [])


def test_a_kept_arena_that_the_run_has_left_behind_is_not_adopted(tmp_path):
    path, kept = tmp_path / "snapshot", {"keep": True, "if_exists": "adopt"}
    with adopt() as first_node:
        first_node.replay().add(rows(1))
        first_node.save(path)
    with shmbuf.restore(None, path) as second_node:
        second_node.replay().add(rows(2))
        second_node.save(path)
    with pytest.raises(shmbuf.NameTaken, match=r"older than.*if_exists='replace'"):
        shmbuf.restore("run", path, **kept)
    with adopt() as arena:
        assert held(arena.replay()) == [1]
    with shmbuf.restore("run", path, keep=True, if_exists="replace") as arena:
        arena.save(path)
        arena.replay().add(rows(3))
    with shmbuf.restore("run", path, **kept) as arena:
        arena.replay().add(rows(4))
        assert held(arena.replay()) == [1, 2, 3, 4]


@pytest.mark.parametrize("bad", [{"reserve": "lots"}, {"over_budget": "no"}, {"processes": 0}])
def test_adoption_refuses_the_options_that_a_first_start_would(bad):
    adopt().close()
    with pytest.raises(shmbuf.SchemaError):
        adopt(**bad)
