"""A run in several lives, which says at every moment what its store must survive with.

Each life is a forked child of a process that has the shim. Between them, they make a store, fill
it until it deletes and drops segments, make checkpoints, die at awkward moments, and resume.
"""

import copy
import json
import os
import signal
import traceback
import zlib
from pathlib import Path

import numpy as np
from disk_shim import Call, Shim, read_journal
from processes import eventually, without_cleanup
from store_reader import read_rows

import shmbuf
from shmbuf import Episodes, Field, Priority, ReplaySpec, WeightsSpec
from shmbuf.budget import disk
from shmbuf.format.store import Place
from shmbuf.persistence.checkpoint.maker import CheckpointMaker
from shmbuf.persistence.store.directory import StoreDirectory, peek
from shmbuf.persistence.store.flushing import Status
from shmbuf.persistence.store.inspection import inspect_store
from shmbuf.support.deadline import Deadline

ENVS, CAPACITY, EPISODE = 2, 48, 7
STEP = {"obs": Field(128, "uint8"), "next_obs": Field(128, "uint8"), "life": Field(dtype="int32")}
SPECS = {
    "steps": ReplaySpec(
        {**STEP, "reward": Field(), "terminated": Field(dtype="bool")},
        CAPACITY,
        writers=2,
        envs_per_writer=ENVS,
        episodes=Episodes(truncated=None, store_once=True),
        priority=Priority(),
    ),
    "frames": ReplaySpec({"obs": Field(16384, "uint8"), "life": Field(dtype="int32")}),
    "policy": WeightsSpec({"w": Field(4)}),
}
LANES = {"steps": 2, "frames": 1}
MAX_DISK = 420 << 10
_NOISE = np.random.default_rng(0).integers(0, 256, 1 << 16, np.uint8)


def observation(key, life, lane, position):
    start = zlib.crc32(f"{life} {lane} {position}".encode()) % (1 << 15)
    return _NOISE[start : start + SPECS[key].fields["obs"].nbytes]


def row(key, life, lane, position):
    values = {"obs": observation(key, life, lane, position), "life": life}
    if key == "steps":
        values["next_obs"] = observation(key, life, lane, position + ENVS)
        values |= {"reward": position, "terminated": position // ENVS % EPISODE == EPISODE - 1}
    return values


def keeper_of(arena):
    return arena._ref.session().part(CheckpointMaker, None)._keeper


def lanes_of(arena, key):
    return arena.replay(key)._state().storage.lanes()


class Life:
    """A *history* has, for each buffer and lane, the life that added each row.

    The promise has the history of each checkpoint that must be there. For the latest state it has
    a list of choices, each a history and the rows of it that must have survived.
    """

    def __init__(self, number, store, shim, promise, resume):
        self._number, self._shim, self._promise = number, shim, promise
        if isinstance(resume, int):
            kept = {n: each for n, each in promise["checkpoints"].items() if int(n) <= resume}
            history = kept[str(resume)]
            self._promise_that(
                checkpoints=kept, latest=[*promise["latest"], (history, _ends(history))]
            )
        self.arena = shmbuf.allocate(None, SPECS, store=store, resume=resume, max_disk=MAX_DISK)
        self._history = {
            key: [
                lives[: lane.end]
                for lives, lane in zip(lanes, lanes_of(self.arena, key), strict=True)
            ]
            for key, lanes in promise["latest"][-1][0].items()
        }
        self._least = _ends(self._history)
        self._promise_that()

    def _promise_that(self, **changes):
        if "latest" not in changes:
            changes["latest"] = [(self._history, self._least)]
        self._promise |= copy.deepcopy(changes)
        self._shim.mark(**self._promise)

    def add(self, steps=6, frames=1):
        for key, count in (("steps", steps * ENVS), ("frames", frames)):
            for lane, lives in enumerate(self._history[key] if count else ()):
                rows = [row(key, self._number, lane, len(lives) + n) for n in range(count)]
                lives += [self._number] * count
                self._promise_that()
                batch = {name: np.array([each[name] for each in rows]) for name in rows[0]}
                self.arena.replay(key, lane=lane).add(batch)
        return self

    def flush(self):
        keeper_of(self.arena).flush(Deadline(60))
        self._least = _ends(self._history)
        self._promise_that()
        return self

    def checkpoint(self):
        kept = dict(list(self._promise["checkpoints"].items())[-1:])
        self.arena.weights().publish({"w": np.full(4, len(self._history["frames"][0]))})
        self._promise_that(checkpoints=kept, count=min(2, len(self._promise["checkpoints"])))
        number = self.arena.checkpoint()
        self._least = _ends(self._history)
        self._promise["floors"][str(number)] = [x.oldest for x in lanes_of(self.arena, "steps")]
        self._promise_that(checkpoints=kept | {str(number): self._history}, count=0)
        return self

    def close(self):
        self.arena.close()
        self._least = _ends(self._history)
        self._promise_that()

    def _run_up_to(self, call, suffix):
        """Lets the flusher of "steps" go on, and stops it before that call."""
        self._shim.stall_only(call, suffix)
        keeper_of(self.arena)._logs[0].flusher.request()
        eventually(lambda: self._shim.stalled)

    def die_with_rows_beyond_the_head(self):
        log = keeper_of(self.flush().arena)._logs[0]
        while Place(*Status(*log.flusher.status()).place).rows_bytes >= log.plan.segment_bytes:
            self.add(1, 0).flush()  # so that the next rows share a segment with durable ones
        self._run_up_to(Call.RENAME, "/0/head.new")
        self.add(1, 0)._run_up_to(Call.SYNC, ".index")
        self._shim.exit()

    def die_before_the_head_is_durable(self):
        self._run_up_to(Call.RENAME, "/0/head.new")
        self._run_up_to(Call.SYNC, "/store/0")
        self._shim.exit()


def _ends(history):
    return {key: [len(lives) for lives in lanes] for key, lanes in history.items()}


def _first(life):
    life.add().flush().add().checkpoint().add(12, 2).flush().add(3, 2).checkpoint()
    life.add(9, 3).die_with_rows_beyond_the_head()


def _second(life):
    life.add().checkpoint().add(12, 0).flush().add(12, 0).die_before_the_head_is_durable()


LIVES = [
    ("latest", _first),
    ("latest", lambda life: life.add(2, 0).flush()),
    ("latest", _second),
    ("latest", lambda life: life.add(2, 1).checkpoint().add().close()),
    (3, lambda life: life.add(12, 2).flush().add(2, 1).checkpoint().close()),
]
_WITH_TINY_SEGMENTS = 1  # so it closes the segment whose torn tail it has cut off
_NOTHING = {key: [[] for _ in range(count)] for key, count in LANES.items()}
FIRST_PROMISE = {
    "checkpoints": {},
    "floors": {},
    "count": 0,
    "latest": [(_NOTHING, _ends(_NOTHING))],
}


def last_promise(journal):
    changes = read_journal(journal) if Path(journal).exists() else []
    marks = [change.data for change in changes if change.call == Call.MARK]
    return json.loads(marks[-1]) if marks else copy.deepcopy(FIRST_PROMISE)


def store_in(root):
    return Path(root, "runs", "store")


def live(number, root, journal, kill_at=0):
    """Runs one life. Returns False if it was killed, which it is at its ``kill_at``-th call."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0 or (kill_at and status == -signal.SIGKILL), status
        return status == 0
    try:
        without_cleanup()
        promise, shim = last_promise(journal), Shim.watch(root, journal)
        shim.kill_at = kill_at
        shim.label_syncs()
        if number == _WITH_TINY_SEGMENTS:
            disk._SEGMENTS = 1 << 20
        if not number:  # as when a first `allocate` fails
            directory = StoreDirectory.own(str(store_in(root)), "failed")
            directory.create(SPECS, None)
            directory.discard()
        resume, script = LIVES[number]
        script(Life(number, store_in(root), shim, promise, resume))
        shim.exit()
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def record(root, journal):
    for number in range(len(LIVES)):
        live(number, root, journal)


def _check_lanes(key, spans, history, least, exactly):
    for (floor, end), lives, fewest in zip(spans, history[key], least[key], strict=True):
        assert fewest <= end <= len(lives), f"{key} ends at {end}, and was promised {fewest}"
        assert floor <= end and (end == len(lives) or not exactly)


def _check_rows(key, spans, rows, history):
    places = {(lane, at) for lane, span in enumerate(spans) for at in range(*span)}
    assert rows.keys() == places, f"{key} has a gap"
    for (lane, position), values in rows.items():
        expected = row(key, history[key][lane][position], lane, position)
        assert all(np.array_equal(values[name], value) for name, value in expected.items())


def _check_state(promise, number, spans, read):
    """``read`` gives a buffer's rows by lane and position, unless it is None."""
    choices = promise["latest"]
    if number is not None:
        history = promise["checkpoints"][str(number)]
        choices = [(history, _ends(history))]
        assert [floor for floor, _ in spans["steps"]] == promise["floors"][str(number)]
    failure = None
    for history, least in choices:
        try:
            for key in LANES:
                _check_lanes(key, spans[key], history, least, exactly=number is not None)
                if read:
                    _check_rows(key, spans[key], read(key), history)
            return
        except AssertionError as error:
            failure = error
    raise failure


def check_files(store, promise, *, read=True):
    """Asserts that the store keeps the promise, by `inspect` and by the independent reader."""
    if not ((manifest := peek(str(store))) and manifest.whole):
        _check_state(promise, None, {key: [(0, 0)] * n for key, n in LANES.items()}, None)
        return
    found = inspect_store(str(store))
    assert not found.problems, found.problems
    assert set(promise["checkpoints"]) <= set(map(str, manifest.numbers)), "a checkpoint is gone"
    assert len(manifest.numbers) >= promise["count"], "a checkpoint went before the next had come"
    for state in found.states:
        if state.number is None or str(state.number) in promise["checkpoints"]:
            spans = {k: [(x.floor, x.end) for x in cut.head.lanes] for k, cut in state.cuts.items()}
            reader = read and (lambda key, number=state.number: read_rows(store, key, number))
            _check_state(promise, state.number, spans, reader)


def exported(arena, key):
    rows = {}
    for chunk in arena.replay(key).export():
        for number, row_id in enumerate(chunk.ids.tolist()):
            position, lane = divmod(row_id, LANES[key])
            rows[lane, position] = {name: values[number] for name, values in chunk.items()}
    return rows


def check_resume(store, promise, number):
    """Asserts that a run can go on from that checkpoint or, for None, from the latest state."""
    options = {"store": store, "resume": number or "latest", "max_disk": MAX_DISK}
    with shmbuf.allocate(None, SPECS, **options) as arena:
        spans = {key: [(x.oldest, x.end) for x in lanes_of(arena, key)] for key in LANES}
        for lane in range(LANES["steps"]):  # its newest step can be read once another follows
            step = [row("steps", 9, lane, env) for env in range(ENVS)]
            arena.replay("steps", lane=lane).add({n: [each[n] for each in step] for n in step[0]})
        now = {key: lanes_of(arena, key) for key in LANES}
        for key, lanes in spans.items():
            kept = [(min(x.oldest, end), end) for x, (_, end) in zip(now[key], lanes, strict=True)]
            rows = {at: x for at, x in exported(arena, key).items() if x["life"] != 9}
            lanes[:], now[key] = kept, rows
        if number:
            frames = len(promise["checkpoints"][str(number)]["frames"][0])
            assert arena.weights().read()[1]["w"].tolist() == [frames] * 4
            history = promise["checkpoints"][str(number)]
            assert {key: [end for _, end in lanes] for key, lanes in spans.items()} == _ends(
                history
            )
            promise = {"latest": [(history, _ends(history))]}
        _check_state(promise, None, spans, now.get)
    assert not inspect_store(str(store)).problems
