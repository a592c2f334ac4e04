"""A store keeps its promises whenever its owner is killed, and whenever the power goes."""

import collections
import itertools
import json
import os
import random
import re
import shutil
from pathlib import Path

import crashing_run
import pytest
from crashing_run import FIRST_PROMISE, LIVES, check_files, check_resume, store_in
from disk_shim import Call, read_journal, run_with_shim
from power_loss import Disk, ways_to_lose_power, write_image

import shmbuf


@pytest.fixture(scope="module")
def recording(shim, tmp_path_factory):
    """The directory of a whole run, and the changes that it made."""
    folder = tmp_path_factory.mktemp("recorded")
    (root := folder / "disk").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHMBUF_DIR", directory := f"/dev/shm/shmbuf-test-{os.urandom(6).hex()}")
        os.mkdir(directory)
        try:
            run_with_shim(shim, crashing_run.record, root, folder / "journal")
        finally:
            shutil.rmtree(directory)
    return root, read_journal(folder / "journal")


def moments(root, changes, skipped=frozenset()):
    """Yields each change's number, the disk after it, and the promise that holds then."""
    disk, promise = Disk(root), FIRST_PROMISE
    for number, change in enumerate(changes):
        if change.call == Call.MARK:
            promise = json.loads(change.data)
        elif number not in skipped:
            disk.apply(change)
        yield number, disk, promise


def check_image(image, promise, folder, *, read=True, resume=()):
    shutil.rmtree(folder, ignore_errors=True)
    write_image(image, folder)
    check_files(store_in(folder), promise, read=read)
    for number in resume:
        check_resume(store_in(folder), promise, number)


def any_resume(chance, promise):
    return chance.choice([None, *map(int, promise["checkpoints"])])


def test_the_model_of_the_disk_has_seen_every_change(recording, tmp_path):
    root, changes = recording
    *_, (_, disk, _) = moments(root, changes)
    write_image(disk.top.image(ways_to_lose_power(random.Random(0), 0)[1]), tmp_path / "model")
    real, model = (
        {path.relative_to(top): path.is_file() and path.read_bytes() for path in top.rglob("*")}
        for top in (root, tmp_path / "model")
    )
    assert real == model
    done = {(x.call, re.sub(r"\d+", "N", Path(x.path).name)) for x in changes}
    assert done >= {
        *((Call.REMOVE, "N.rows"), (Call.REMOVE, "N.head"), (Call.REMOVE, "N.state")),
        *((Call.RENAME, "N.rows"), (Call.TRUNCATE, "N.index")),
    }


@pytest.mark.parametrize(
    "stride", [331, pytest.param(1, marks=[pytest.mark.exhaustive, pytest.mark.timeout(1800)])]
)
def test_the_power_may_go_at_any_moment(recording, tmp_path, stride):
    chance, seen, turns = random.Random(1), set(), itertools.count()
    for number, disk, promise in moments(*recording):
        for way in ways_to_lose_power(chance, at_random=2):
            if next(turns) % stride:
                continue
            image = disk.top.image(way)
            if (key := hash((image, json.dumps(promise)))) not in seen:
                seen.add(key)
                resume = [any_resume(chance, promise)] * (len(seen) % 8 == 0)
                try:
                    check_image(image, promise, tmp_path / "image", resume=resume)
                except Exception as error:
                    error.add_note(f"after change {number}: {recording[1][number][:4]}")
                    raise
    assert len(seen) >= 8
    print(f"checked {len(seen)} different disks")


def sync_sites(changes):
    """Groups the syncs by the place in the code that makes them."""
    sites, last = collections.defaultdict(set), {}
    for number, change in enumerate(changes):
        name, log = (
            re.sub(r"\d+", "N", Path(change.path).name),
            re.sub(r"/[^/]*\.\w+$", "", change.path),
        )
        if change.call == Call.SYNC:
            site = (
                f"the flusher, after {last[log].name}"
                if name == "N" and change.by_flusher
                else "the flusher"
            )
            sites[change.data.decode() or f"{site}: {name}"].add(number)
        elif change.by_flusher:
            last[log] = change.call
    return sites


def fails_without(root, changes, skipped, folder, sound):
    chance = random.Random(2)
    for number, disk, promise in moments(root, changes, skipped):
        if not any(0 <= number - each < 400 // len(skipped) + 20 for each in skipped):
            continue
        for way in ways_to_lose_power(chance, at_random=0):
            image = disk.top.image(way)
            if (key := hash((image, json.dumps(promise)))) not in sound:
                try:
                    check_image(image, promise, folder, read=False)
                except (AssertionError, shmbuf.ShmbufError):
                    return True
                sound.add(key)
    return False


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_the_power_test_fails_without_each_sync(recording, tmp_path):
    sound, sites = set(), sync_sites(recording[1])
    needless = [
        x
        for x, syncs in sites.items()
        if not fails_without(*recording, syncs, tmp_path / "image", sound)
    ]
    assert len(sites) >= 18 and not needless
    print(f"it failed without each of {len(sites)} syncs")


def kill_at_calls(folder, first, stride):
    """Kills each life at every ``stride``-th call, from the state in which that life began."""
    folder, chance, kills = Path(folder), random.Random(3), 0
    (folder / "start" / "disk").mkdir(parents=True)
    for number in range(len(LIVES)):
        for call in itertools.count(int(first), int(stride)):
            shutil.rmtree(trial := folder / "trial", ignore_errors=True)
            shutil.copytree(folder / "start", trial)
            if crashing_run.live(number, trial / "disk", trial / "journal", kill_at=call):
                break
            promise, kills = crashing_run.last_promise(trial / "journal"), kills + 1
            try:
                check_files(store_in(trial / "disk"), promise)
                check_resume(store_in(trial / "disk"), promise, any_resume(chance, promise))
            except Exception as error:
                error.add_note(f"life {number} was killed at its call {call}")
                raise
        shutil.rmtree(folder / "start")
        trial.rename(folder / "start")
    print(kills)


@pytest.mark.parametrize(
    ("first", "stride"),
    [(150, 500), pytest.param(1, 1, marks=[pytest.mark.exhaustive, pytest.mark.timeout(1800)])],
)
def test_the_owner_may_be_killed_at_any_call(shim, tmp_path, first, stride):
    kills = int(run_with_shim(shim, kill_at_calls, tmp_path, first, stride))
    assert kills >= max(1, 500 // stride)
    print(f"killed it {kills} times")
