"""A kept arena and its store: adopting, replacing, and the time in which it has no owner."""

import shutil
from unittest import mock

import pytest
from store_kit import (
    EVERYTHING,
    PLAIN,
    die,
    files_of,
    numbers,
    opened,
    owned_elsewhere,
    rows,
    run_until_killed,
    state_of,
    step,
)

import shmbuf
from shmbuf import NameTaken
from shmbuf.persistence.store.directory import StoreDirectory
from shmbuf.persistence.store.keeper import Keeper

KEPT = {"keep": True, "if_exists": "adopt"}


@pytest.fixture
def store(tmp_path):
    """Rows 0 to 9 are in checkpoint 1, up to 19 in the store, and up to 29 in the kept arena."""
    with opened(PLAIN, tmp_path / "store", "latest", **KEPT) as arena:
        arena.replay().add(rows(0, 10))
        arena.checkpoint()
        arena.replay().add(rows(10, 20))
    with shmbuf.attach("run") as actor:
        actor.replay().add(rows(20, 30))
    return tmp_path / "store"


@pytest.mark.parametrize("backing", ["shm", "anonymous"])
def test_what_peers_did_without_an_owner_reaches_the_store(tmp_path, backing):
    with owned_elsewhere("run", EVERYTHING, store=tmp_path, backing=backing, **KEPT) as both:
        owner, actor = both
        step(actor, 0)
        first, at_first, cursor = actor.checkpoint(), state_of(actor), actor.replay().cursor()
        step(actor, 1)
        owner.kill()
        step(actor, 2)
        with pytest.raises(shmbuf.PeerDied, match="no owner to write its store"):
            actor.checkpoint()
        with opened(EVERYTHING, tmp_path, "latest", **KEPT) as learner:
            assert len(numbers(learner.replay(), learner.replay().export(since=cursor))) == 80
            second, at_second = actor.checkpoint(), state_of(actor)
    shmbuf.unlink("run")
    for number, expected in [(second, at_second), (first, at_first)]:
        with opened(EVERYTHING, tmp_path, number) as arena:
            assert state_of(arena) == expected


def test_changes_that_a_dead_owner_had_begun_to_save_are_in_the_next_checkpoint(tmp_path):
    def crash():
        arena = opened(EVERYTHING, tmp_path, **KEPT)
        step(arena, 0)
        arena.checkpoint()
        step(arena, 1)
        with mock.patch.object(Keeper, "commit", lambda *_: die()):
            arena.checkpoint()

    run_until_killed(crash)
    with opened(EVERYTHING, tmp_path, "latest", **KEPT) as arena:
        number, expected = arena.checkpoint(), state_of(arena)
    assert number == 2  # so the dead owner's request was not served in between
    with opened(EVERYTHING, tmp_path, number, **KEPT) as arena:
        assert state_of(arena) == expected


def test_with_a_number_it_is_replaced_unless_it_has_peers(store):
    before = files_of(store)
    with shmbuf.attach("run"), pytest.raises(NameTaken, match="processes are attached"):
        opened(PLAIN, store, 1, **KEPT)
    with pytest.raises(shmbuf.NotFound, match="no checkpoint 2"):
        opened(PLAIN, store, 2, **KEPT)
    with shmbuf.attach("run") as arena:
        assert len(arena.replay()) == 30 and files_of(store) == before
    with opened(PLAIN, store, 1, if_exists="adopt") as arena:
        assert numbers(arena.replay()) == [*range(10)]
    with shmbuf.attach("run") as arena:  # it is still kept
        assert len(arena.replay()) == 10


def test_adopting_needs_the_same_store_and_the_latest(store, tmp_path):
    shutil.copytree(store, tmp_path / "copy")
    for options, message in [
        ({"store": store}, 'resume="latest" to adopt'),
        ({}, "has the store.*pass that as store="),
        ({"store": tmp_path / "new", "resume": "latest"}, "has another store"),
        ({"store": tmp_path / "copy", "resume": "latest"}, "at its old path"),
    ]:
        with pytest.raises(NameTaken, match=message):
            shmbuf.allocate("run", PLAIN, **KEPT, **options)
    with pytest.raises(NameTaken, match="is a kept arena"):
        opened(PLAIN, store, "latest", keep=True)
    with opened(PLAIN, store, "latest", **KEPT) as arena:
        assert numbers(arena.replay()) == [*range(30)]
    assert not (tmp_path / "new").exists()


def test_a_kept_arena_without_a_store_gets_none(tmp_path):
    shmbuf.allocate("run", PLAIN, keep=True).close()
    with pytest.raises(NameTaken, match="has no store"):
        opened(PLAIN, tmp_path, "latest", **KEPT)


def test_one_that_is_older_than_its_store_is_replaced(store):
    with shmbuf.allocate("on-another-node", PLAIN, store=store, resume="latest") as arena:
        arena.replay().add(rows(100, 110))
    with shmbuf.attach("run"), pytest.raises(NameTaken, match="processes are attached"):
        opened(PLAIN, store, "latest", **KEPT)
    with opened(PLAIN, store, "latest", **KEPT) as arena:
        assert numbers(arena.replay()) == [*range(20), *range(100, 110)]


def test_one_whose_owner_died_before_going_back_is_never_adopted(store):
    def crash():
        with mock.patch.object(StoreDirectory, "go_back", lambda *_: die()):
            opened(PLAIN, store, 1, **KEPT)

    run_until_killed(crash)
    shmbuf.allocate("on-another-node", PLAIN, store=store, resume="latest").close()
    with opened(PLAIN, store, "latest", **KEPT) as arena:
        assert numbers(arena.replay()) == [*range(20)]


def test_one_whose_store_could_not_go_back_is_not_kept(store):
    with (
        mock.patch.object(StoreDirectory, "go_back", side_effect=OSError),
        pytest.raises(OSError),
    ):
        opened(PLAIN, store, 1, **KEPT)
    with opened(PLAIN, store, "latest") as arena:
        assert numbers(arena.replay()) == [*range(20)]
