"""A disk that fails, fills or stalls gives a clear error, and costs no row that `add` has taken.

The functions that are not tests run in a process that has the shim.
"""

import errno
import itertools
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from crashing_run import keeper_of
from disk_shim import Call, Shim, read_journal, run_with_shim
from power_loss import Disk, ways_to_lose_power, write_image
from processes import eventually, without_cleanup
from store_kit import numbers, opened, rows
from store_reader import read_rows

import shmbuf
from shmbuf import Episodes, Field, ReplaySpec
from shmbuf.format import words
from shmbuf.persistence.store.inspection import inspect_store
from shmbuf.support.deadline import Deadline

FIELDS = {"obs": Field(3), "reward": Field()}
SPECS = {"replay": ReplaySpec(FIELDS, 5000)}
SMALL = {"max_disk": "1MiB"}  # so that its segments are small too


def refusal(replay):
    return replay._state().control[words.DISK_ERROR]


def add_before_failure(shim, replay, batch, *failure, **options):
    """The flusher waits meanwhile, or it could fail in time to have some of the rows refused."""
    shim.stall_only(Call.WRITE, "")
    replay.add(batch, timeout=30)
    shim.fail(*failure, **options)
    shim.stalling = 0


def after_power_loss(shim, root, journal, folder):
    """The store as it is on the disk itself, whatever the page cache says."""
    disk = Disk(root)
    for change in read_journal(journal, shim.journal_bytes()):
        disk.apply(change)
    shutil.rmtree(folder, ignore_errors=True)
    write_image(disk.top.image(ways_to_lose_power(random.Random(0), 0)[0]), folder)
    return Path(folder, "store")


def stored_numbers(store, checkpoint=None):
    return [row["reward"] for _, row in sorted(read_rows(store, "replay", checkpoint).items())]


def fail_each_call_once(folder, stride):
    """The rows span segments, so that the failure meets every kind of call."""
    for count in itertools.count(0, int(stride)):
        shutil.rmtree(root := Path(folder, "disk"), ignore_errors=True)
        root.mkdir()
        (journal := Path(folder, "journal")).unlink(missing_ok=True)
        shim = Shim.watch(root, journal)
        with opened(SPECS, root / "store", **SMALL) as arena:
            (replay := arena.replay()).add(rows(0, 100))
            made = {arena.checkpoint(): 100}
            add_before_failure(
                shim, replay, rows(100, 1400), errno.EIO, *Call, after=count, times=1
            )
            try:
                made[arena.checkpoint()] = 1400
            except OSError as error:
                assert isinstance(error, shmbuf.ShmbufError) and error.errno == errno.EIO
            has_failed = shim.failures < 1
            shim.mend()
            store = after_power_loss(shim, root, journal, Path(folder, "image"))
            assert not inspect_store(str(store)).problems
            assert all(stored_numbers(store, n) == list(range(end)) for n, end in made.items())
            number = arena.checkpoint()
            eventually(lambda replay=replay: not refusal(replay))
            assert numbers(replay) == list(range(1400))
            store = after_power_loss(shim, root, journal, Path(folder, "image"))
            assert not inspect_store(str(store)).problems
            assert stored_numbers(store, number) == list(range(1400))
        os.close(shim.journal)
        if not has_failed:
            print(count)
            return


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_any_call_may_fail_once_and_a_failed_sync_is_never_trusted(shim, tmp_path, stride):
    assert int(run_with_shim(shim, fail_each_call_once, tmp_path, stride)) >= 25


def fail_for_a_while(folder):
    shim, added = Shim.watch(folder), 0
    causes = {
        (errno.ENOSPC, Call.WRITE): "its disk is full",
        (errno.EDQUOT, Call.WRITE): "quota",
        (errno.EROFS, Call.CREATE): "read-only",
        (errno.EIO, Call.SYNC): "Input/output error",
    }
    with opened(SPECS, store := Path(folder, "store"), **SMALL) as arena:
        replay = arena.replay()
        for (code, call), words_of_it in causes.items():
            add_before_failure(shim, replay, rows(added, added := added + 500), code, call)
            with pytest.raises(shmbuf.ShmbufError, match=words_of_it) as caught:
                keeper_of(arena).flush(Deadline(60))
            assert caught.value.errno == code and str(store) in str(caught.value)
            for refused in (lambda: replay.add(rows(0, 1)), arena.checkpoint):
                with pytest.raises(OSError, match=words_of_it):
                    refused()
            assert numbers(replay) == list(range(added))
            shim.mend()
            arena.checkpoint()
    assert stored_numbers(store) == list(range(added))


def test_add_raises_while_the_disk_fails_and_goes_on_afterwards(shim, tmp_path):
    run_with_shim(shim, fail_for_a_while, tmp_path)


def test_a_checkpoint_raises_when_the_disk_cannot_even_be_read(tmp_path, monkeypatch):
    def unreadable(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with opened(SPECS, tmp_path / "store") as arena:
        arena.checkpoint()
        monkeypatch.setattr("shmbuf.persistence.store.log.Log.decode_head", unreadable)
        shutil.rmtree(tmp_path / "store" / "0")
        with pytest.raises(OSError, match="Input/output error"):
            keeper_of(arena).flush(Deadline(60))
        with pytest.raises(OSError, match="Input/output error"):
            arena.close()


def run_into_a_quota(folder):
    """A quota does not show in the free space."""
    shim = Shim.watch(folder)
    with opened({"replay": ReplaySpec(FIELDS)}, Path(folder, "store"), **SMALL) as arena:
        (replay := arena.replay()).add(rows(0, 5000))
        arena.checkpoint()
        # Others have gone far beyond a quota that is shared.
        add_before_failure(shim, replay, rows(5000, 5100), errno.EDQUOT, Call.WRITE)
        for _ in range(3):
            with pytest.raises(OSError, match="quota"):
                keeper_of(arena).flush(Deadline(60))
        shim.mend()
        arena.checkpoint()
        assert 3900 < len(replay) < 5000  # a segment has about 1,000
        assert numbers(replay) == list(range(5100 - len(replay), 5100))


def test_a_buffer_with_no_capacity_drops_only_what_a_failed_write_needs(shim, tmp_path):
    run_with_shim(shim, run_into_a_quota, tmp_path)


def fail_to_write_the_manifest(folder):
    shim = Shim.watch(folder)
    with opened(SPECS, store := Path(folder, "store"), **SMALL) as arena:
        shim.fail(errno.ENOSPC, Call.WRITE, suffix="manifest.new")
        with pytest.raises(OSError, match="full"):
            arena.checkpoint()
        assert not os.listdir(store / "checkpoints")
        shim.mend()


def test_a_checkpoint_that_found_no_space_takes_none(shim, tmp_path):
    run_with_shim(shim, fail_to_write_the_manifest, tmp_path)


def stall(folder):
    shim, added = Shim.watch(folder), 0
    with opened(SPECS, store := Path(folder, "store"), **SMALL) as arena:
        replay = arena.replay()
        with shim.stall(Call.SYNC, suffix=".rows"):
            with pytest.raises(shmbuf.Timeout, match="disk"):
                while added < 5000:
                    replay.add(rows(added, added + 1), timeout=0.01)
                    added += 1
            with pytest.raises(shmbuf.Timeout):
                arena.checkpoint(timeout=0.01)
            assert len(replay.sample(8, timeout=0).ids) == 8
            waiting = threading.Thread(target=replay.add, args=[rows(added, added + 1)])
            waiting.start()
        waiting.join()
    assert stored_numbers(store) == list(range(added + 1))


def test_a_slow_disk_holds_writers_back_under_their_timeouts(shim, tmp_path):
    run_with_shim(shim, stall, tmp_path)


def evict_a_tail_during_a_checkpoint(folder):
    shim, store = Shim.watch(folder), Path(folder, "store")
    fields = {**FIELDS, "next_obs": Field(3), "done": Field(dtype="bool")}
    episodes = Episodes(terminated="done", truncated=None, store_once=True)
    specs = {"replay": ReplaySpec(fields, 1000, writers=2, episodes=episodes)}

    def steps(first, stop):
        later = rows(first + 1, stop + 1)["obs"]
        return {**rows(first, stop), "next_obs": later, "done": np.zeros(stop - first, bool)}

    with opened(specs, store) as arena, ThreadPoolExecutor(1) as pool:
        idle, busy = (arena.replay(lane=lane) for lane in range(2))
        idle.add(steps(0, 100))
        busy.add(steps(0, 900))
        arena.checkpoint()
        with shim.stall(Call.CREATE, suffix="head.new"):
            number = pool.submit(arena.checkpoint)
            eventually(lambda: shim.stalled)
            busy.add(steps(900, 1100))
            assert idle._storage().lane(0).oldest == 100
        number.result()
    with opened(specs, store, number.result()) as arena:
        assert len(arena.replay()) >= 1000


def test_a_checkpoint_has_the_rows_that_replaced_an_idle_writers(shim, tmp_path):
    run_with_shim(shim, evict_a_tail_during_a_checkpoint, tmp_path)


def most_unsynced_bytes(folder):
    shim = Shim.watch(folder, journal := Path(folder).parent / "journal")
    specs = {"replay": ReplaySpec({"x": Field(1 << 14, "uint8")}, 400)}
    with opened(specs, Path(folder, "store"), max_disk="32MiB") as arena:
        room = arena.replay()._state().layout.cache.unwritten_bytes
        with shim.stall(Call.WRITE, suffix=".rows"):
            arena.replay().add({"x": np.ones((room >> 14, 1 << 14), np.uint8)})
        arena.replay().add({"x": np.ones((300, 1 << 14), np.uint8)})
    unsynced, most = {}, 0
    for change in read_journal(journal):
        if change.call in (Call.WRITE, Call.SYNC):
            so_far = unsynced.get(change.path, 0) + len(change.data)
            unsynced[change.path] = so_far * (change.call == Call.WRITE)
            most = max(most, sum(unsynced.values()))
    assert 0 < most < room, (most, room)


@pytest.mark.exhaustive
def test_the_dirty_page_cache_stays_below_the_room_for_unwritten_rows(shim, tmp_path):
    (tmp_path / "disk").mkdir()
    run_with_shim(shim, most_unsynced_bytes, tmp_path / "disk")


def kill_a_kept_arenas_owner(folder, stride):
    """Its writers' `written` may be ahead of the head, or differ from lane to lane."""
    specs = {"replay": ReplaySpec(FIELDS, 8100, writers=2)}
    options = {"max_disk": "1536KiB", "keep": True, "if_exists": "adopt"}
    for call in itertools.count(int(stride), int(stride)):
        shutil.rmtree(store := Path(folder, "store"), ignore_errors=True)
        if not (child := os.fork()):
            without_cleanup()
            shim, arena = Shim.watch(folder), opened(specs, store, **options)
            shim.kill_at = shim.calls + call
            for start in range(0, 4000, 500):
                for lane in range(2):
                    arena.replay(lane=lane).add(rows(start, start + 500))
            arena.checkpoint()
            os._exit(0)
        was_killed = os.waitpid(child, 0)[1] != 0
        with opened(specs, store, "latest", **options) as arena:
            ends = [lane.end for lane in arena.replay()._state().storage.lanes()]
            for lane, end in enumerate(ends):
                arena.replay(lane=lane).add(rows(end, end + 10))
            number = arena.checkpoint()
        shmbuf.unlink("run")
        assert not inspect_store(str(store)).problems
        assert stored_numbers(store, number) == [n for end in ends for n in range(end + 10)]
        if not was_killed:
            print(call)
            return


@pytest.mark.parametrize("stride", [71, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_kept_arena_is_adopted_wherever_its_owner_was_killed(shim, tmp_path, stride):
    assert int(run_with_shim(shim, kill_a_kept_arenas_owner, tmp_path, stride)) >= 40
