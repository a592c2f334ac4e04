"""What each process of the campaign does in one step, and what it checks.

A step may be killed or interrupted anywhere, so all that a successor needs is in the tally.
"""

import contextlib
import ctypes
import os
import time

import content
import numpy as np
from elastic_kit import UNBOUNDED, let_grow, vise

import shmbuf
from shmbuf.format import words
from shmbuf.spec.specs import is_elastic

ARENA = "soak"
VIOLATIONS = (
    *("torn", "wrong_sequences", "wrong_in_snapshots", "lost", "out_of_order", "out_of_pace"),
    *("bad_values", "undone_updates", "wrong_priorities", "wrong_shares", "errors"),
)
CHECKED = (
    "rows",
    "windows",
    "sequences",
    "rollouts",
    "weights",
    "audited",
    "breaks",
    "snapshots",
    "given_back",
    "updates",
    "priorities",
    "exported",
    "masked",
)
MOST_ADDED = 200
_PACED_BATCH_SIZES = (64, 1024)


def lane_end(replay, lane):
    """Where a dead writer stopped, which no public call tells: its last rows may be invalid."""
    return replay._state().storage.lane(lane).end


class Tally(ctypes.Structure):
    """One role's counts, in memory that outlives its process."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in (*VIOLATIONS, *CHECKED)),
        *((name, ctypes.c_int64) for name in ("calls", "successes", "poisoned", "guard_pid")),
        *((name, ctypes.c_int64) for name in ("attempts", "acknowledged", "in_read", "in_save")),
        *((name, ctypes.c_int64 * 2) for name in ("last_attempt", "last_acknowledged", "excused")),
        ("marks", ctypes.c_int64 * 2048),
        *((name, ctypes.c_int64) for name in ("granted", "order")),  # see aim.py
        ("seconds", ctypes.c_double * 16),
    ]


class Role:
    key = None
    waits_for = ()  # the roles without which it may do no more than time out
    is_slow = False  # so that only some rounds wait for it
    bursts = False  # whether it is sometimes granted several steps at once
    lease = None

    @classmethod
    def partners(cls, combination):
        return cls.waits_for

    def __init__(self, number, stage, random, call):
        """A call that goes through ``call`` is one that faults can be aimed at."""
        self.number, self.stage, self.random, self.call = number, stage, random, call
        self.scratch, self.combination, self.timeout = (
            stage.scratch,
            stage.combination,
            stage.timeout,
        )
        self.tallies, self.tally = stage.tallies, stage.tallies[type(self)][number]
        self.quarantine = stage.combination.guard == "quarantine"
        self.arena = self.join()
        self.prepare()

    def join(self):
        return shmbuf.attach(ARENA, timeout=self.timeout)

    def prepare(self):
        pass

    def count_faults(self, wrong, *arrays):
        bad = self.quarantine and sum(np.count_nonzero(~np.isfinite(array)) for array in arrays)
        self.tally.bad_values += bad
        self.tally.torn += max(0, np.count_nonzero(wrong) - bad)

    def as_forked_child(self):
        """Nothing that a child does with what it inherited may show in the parent."""
        if self.lease is not None:
            self.lease.discard()
        self.arena.stats()
        self.arena.close()


class Owner(Role):
    stepped = False  # whether its watch looks only when told to

    def join(self):
        self.stack = contextlib.ExitStack()
        self.limit = self.stack.enter_context(vise(self.scratch, stepped=self.stepped))
        self.elastic = [key for key, spec in self.stage.specs.items() if is_elastic(spec)]
        mode = self.combination.guard
        return shmbuf.allocate(
            ARENA,
            self.stage.specs,
            guard=mode and shmbuf.Guard(mode=mode, dump_dir=self.scratch, history=4),
            backing=self.combination.backing,
            keep=True,
            if_exists="adopt",
            cushion=0,
        )

    def step(self):
        guards = [peer.pid for peer in self.arena.peers() if peer.guard and peer.alive]
        self.tally.guard_pid = guards[0] if guards else 0
        stats = self.arena.stats()
        self.tally.given_back = sum(stats[key].given_back_bytes for key in self.elastic) >> 20
        self.limit.set(self.random.choice((0, 3 << 19, 5 << 19, UNBOUNDED, UNBOUNDED)))
        for _ in range(6):
            time.sleep(0.005)
            for key in self.elastic:
                let_grow(self.arena.replay(key))


class PlainWriter(Role):
    key, envs, rows = "plain", 1, staticmethod(content.plain_rows)
    audit_every = 64

    def prepare(self):
        self.replay = self.arena.replay(self.key, lane=self.number)
        self.steps, self.unbroken_from, self.unbroken_to = 0, None, None

    def step(self):
        end = lane_end(self.replay, self.number)
        self.tally.lost += max(0, self.tally.acknowledged - end)
        if end != self.unbroken_to:
            self.unbroken_from = end
        if self.steps % self.audit_every == 0:
            self.audit(end)
        count = self.envs * self.random.randint(1, MOST_ADDED // self.envs)
        ids = self.ids(end, end + count)
        tags = content.tags_of(ids)
        self.replay.add(self.rows(ids), valid=~content.INVALID[tags], **self.options(count))
        self.tally.acknowledged = self.unbroken_to = end + count
        self.tally.poisoned += np.count_nonzero(content.POISONED[tags])
        self.steps += 1

    def ids(self, start, stop):
        return content.ids_of(self.number, start, stop)

    def options(self, count):
        return {}

    def audit(self, end):
        """Every row that the last add, finished or not, cannot have displaced is still there."""
        batch = self.replay.get(self.ids(self.kept_from(end), end))
        self.count_faults(content.wrong_plain_rows(batch), batch["obs"])
        due = content.due_plain_rows(self.ids(self.kept_from(end), end))
        self.tally.lost += len(np.setdiff1d(due, batch.ids))
        self.tally.audited += len(due)

    def kept_from(self, end):
        return max(0, end + MOST_ADDED - content.PLAIN_LANE_ROWS)


class WindowsWriter(PlainWriter):
    key, envs, rows = "windows", content.ENVS, staticmethod(content.window_rows)
    audit_every = 16

    def options(self, count):
        return {"priority": np.full(count, self.random.random())} if self.steps % 8 == 7 else {}

    def audit(self, end):
        """Only this writer's own rows: which others can be read depends on where theirs died."""
        batch = self.replay.get(self.due(end))
        self.count_faults(content.wrong_windows(batch), batch["obs"], batch["next_obs"])
        due = self.due(end)
        self.tally.lost += len(np.setdiff1d(due, batch.ids))
        self.tally.audited += len(due)
        self.tally.breaks += np.count_nonzero(content.BREAKS[content.tags_of(due)])

    def kept_from(self, end):
        return end + MOST_ADDED - content.WINDOWS_LANE_ROWS

    def due(self, end):
        start = max(self.unbroken_from, self.kept_from(end)) + content.FRAMES * self.envs
        return content.due_window_rows(self.ids(start, end - self.envs))


class Pooled:
    """The other writer takes this one's rows, so what is due is whatever is above the floor."""

    def kept_from(self, end):
        return self.replay._state().storage.lane(self.number).oldest

    def step(self):
        super().step()
        if self.random.random() < 1 / 64:
            self.unbroken_to = None
            self.replay.release_lane()
            self.replay.break_episodes()  # claims it again, so that the lane's end stays its own


class PoolWriter(Pooled, PlainWriter):
    key = "pool"

    def step(self):
        """The floor may not pass rows that are newer than half the capacity."""
        added, end = self.replay.added, lane_end(self.replay, self.number)
        super().step()
        oldest, block_rows = self.kept_from(end), self.replay._state().storage.geometry.block_rows
        if self.replay.added - added < content.POOL_ROWS // 2:
            self.tally.lost += max(0, oldest - end - block_rows)


class PoolWindowsWriter(Pooled, WindowsWriter):
    key = "pooled_windows"


class ElasticWriter(Pooled, PlainWriter):
    key, rows = "elastic", staticmethod(content.with_ballast(content.plain_rows))


class ElasticWindowsWriter(Pooled, WindowsWriter):
    key, rows = "elastic_windows", staticmethod(content.with_ballast(content.window_rows))


class PacedWriter(PlainWriter):
    key, waits_for = "paced", ("PacedSampler",)

    def options(self, count):
        return {"timeout": self.timeout}

    def step(self):
        """Each writer may pass the tolerance by one call. The later count errs on the safe side."""
        super().step()
        ratio, added = content.PACING.samples_per_insert, self.replay.added
        ahead = ratio * (added - 1) - self.arena.stats()[self.key].read
        slack = ratio * MOST_ADDED * (content.LANES + 1)  # and a starved sampler lets one in
        self.tally.out_of_pace += ahead > content.PACING.tolerance + slack


class PacedSampler(Role):
    """One takes small batches and the other large ones, which the first must not starve."""

    key, waits_for = "paced", ("PacedWriter",)

    def prepare(self):
        self.replay = self.arena.replay(self.key, seed=self.random.getrandbits(32))

    def step(self):
        batch = self.replay.sample(_PACED_BATCH_SIZES[self.number], timeout=self.timeout)
        self.count_faults(content.wrong_plain_rows(batch), batch["obs"])
        self.tally.rows += len(batch.ids)
        sampled = sum(tally.rows for tally in self.tallies[PacedSampler])
        ahead = sampled - content.PACING.samples_per_insert * self.replay.added
        self.tally.out_of_pace += ahead > content.PACING.tolerance + sum(_PACED_BATCH_SIZES)


class Sampler(Role):
    key = "plain"

    def prepare(self):
        self.replay = self.arena.replay(self.key, seed=self.random.getrandbits(32))

    def step(self):
        batch = self.replay.sample(self.random.choice((64, 2048, 8192)), timeout=self.timeout)
        self.count_faults(content.wrong_plain_rows(batch), batch["obs"])
        self.tally.rows += len(batch.ids)


class Learner(Role):
    key = "plain"
    kept = ()

    def prepare(self):
        self.batches = self.arena.batches(
            "batches", timeout=self.timeout, seed=self.random.getrandbits(32)
        )

    def step(self):
        # The ids are a copy, so a step that is refilled while it is kept no longer matches them.
        batch = next(self.batches).whole
        for kept in self.kept:
            self.count_faults(content.wrong_plain_rows(kept), kept["obs"])
        self.kept = [each for each in (*self.kept, batch) if self.random.random() < 0.5]
        self.count_faults(content.wrong_plain_rows(batch), batch["obs"])
        self.tally.rows += len(batch.ids)


class WindowsSampler(Role):
    key = "windows"

    def prepare(self):
        self.replay = self.arena.replay(self.key, seed=self.random.getrandbits(32))

    def step(self):
        batch = self.replay.sample(
            1024, n_step=content.N_STEP, gamma=content.GAMMA, timeout=self.timeout
        )
        wrong = content.wrong_windows(batch) | ~((batch.weights > 0) & (batch.weights <= 1))
        self.count_faults(wrong, batch["obs"], batch["next_obs"])
        self.tally.windows += len(batch.ids)
        self.replay.update_priorities(batch.ids, batch["reward"] % 7)
        batch = self.replay.sample_sequences(
            128, content.LENGTH, burn_in=content.BURN_IN, timeout=self.timeout
        )
        self.count_faults(False, batch["obs"], batch["next_obs"])
        self.tally.wrong_sequences += np.count_nonzero(content.wrong_sequences(batch))
        self.tally.sequences += len(batch.ids)


class PoolSampler(Sampler):
    key = "pool"


class PoolWindowsSampler(WindowsSampler):
    key = "pooled_windows"


class ElasticSampler(Sampler):
    key = "elastic"


class ElasticWindowsSampler(WindowsSampler):
    key = "elastic_windows"


def _is_poisoned(attempt):
    return content.ENDS[content.tags_of(attempt)]


class DroppingWriter(Role):
    key, bursts = "dropping", True

    def prepare(self):
        self.ring = self.arena.ring(self.key)

    def step(self):
        self.call(self.write)

    def write(self):
        tally = self.tally
        tally.attempts += 1
        poisoned = self.quarantine and _is_poisoned(tally.attempts)
        with self.ring.write(timeout=self.timeout) as self.lease:
            slot = self.lease
            slot["writer"][...], slot["attempt"][...] = self.number, tally.attempts
            slot["acknowledged"][...] = tally.acknowledged
            for env in range(len(slot["obs"])):
                slot["obs"][env] = content.tags_of(tally.attempts)
            old_view = slot["obs"][1:] if self.random.random() < 1 / 4 else np.empty(0)
            if not self.stage.aimed and self.random.random() < 1 / 8:
                time.sleep(0.002)  # so that many faults strike a writer that holds a slot
            if poisoned:
                slot["obs"][-1, -1] = np.nan
        tally.acknowledged += not poisoned or self.ring.spec.on_bad == "mask"
        tally.poisoned += poisoned
        old_view[...] = -1  # which no reader may see


class BlockingWriter(DroppingWriter):
    key, waits_for = "blocking", ("BlockingReader",)


class DroppingReader(Role):
    key, waits_for, bursts = "dropping", ("DroppingWriter",), True

    def prepare(self):
        self.ring = self.arena.ring(self.key)
        self.kept = []  # views that have outlived their block, each with a copy

    def as_forked_child(self):
        self.check_kept()
        super().as_forked_child()
        self.check_kept()

    def check_kept(self):
        self.tally.torn += sum(view.tobytes() != copy for view, copy in self.kept)

    def step(self):
        self.check_kept()
        self.kept = [each for each in self.kept if self.random.random() < 0.7]
        tally = self.tally
        if tally.in_read:  # a reader that dies or is interrupted takes one rollout with it
            tally.excused[:] = [count + 1 for count in tally.excused]
        tally.in_read = 1
        try:
            with self.call(self.ring.read, timeout=self.timeout) as self.lease:
                self.check(self.lease)
        except shmbuf.ShmbufError:
            tally.in_read = 0
            raise
        tally.in_read = 0

    def check(self, slot):
        tally, writer, attempt = self.tally, int(slot["writer"]), int(slot["attempt"])
        tally.out_of_order += attempt <= tally.last_attempt[writer]
        tally.last_attempt[writer] = attempt
        self.check_none_lost(writer, int(slot["acknowledged"]))
        self.check_values(slot, attempt)
        if self.random.random() < 1 / 2:
            self.kept.append((view := slot["obs"][1:], view.tobytes()))
        tally.rollouts += 1

    def check_values(self, slot, attempt):
        self.count_faults((slot["obs"] != content.tags_of(attempt)).any(), slot["obs"])

    def check_none_lost(self, writer, acknowledged):
        pass


class BlockingReader(DroppingReader):
    key, waits_for = "blocking", ("BlockingWriter",)

    def check_none_lost(self, writer, acknowledged):
        tally = self.tally
        missing = acknowledged - tally.last_acknowledged[writer] - 1
        tally.lost += max(0, missing - tally.excused[writer])
        tally.last_acknowledged[writer] = acknowledged
        tally.excused[writer] = 0


class Masked:
    """A poisoned rollout comes too, with only its last env zeroed."""

    def check_values(self, slot, attempt):
        valid = np.ones(len(slot["obs"]), bool)
        valid[-1] = not (self.quarantine and _is_poisoned(attempt))
        wrong = (slot["obs"] != content.tags_of(attempt) * valid[:, None]).any()
        self.count_faults(wrong or (slot.valid != valid).any(), slot["obs"])
        self.tally.masked += not valid[-1]


class MaskedWriter(BlockingWriter):
    key, waits_for = "masked", ("MaskedReader",)


class MaskedReader(Masked, BlockingReader):
    key, waits_for = "masked", ("MaskedWriter",)


class MaskedDroppingWriter(DroppingWriter):
    key = "masked_dropping"


class MaskedDroppingReader(Masked, DroppingReader):
    key, waits_for = "masked_dropping", ("MaskedDroppingWriter",)


RINGS = {
    reader.key: {writer: 2, reader: 1}
    for writer, reader in (
        (BlockingWriter, BlockingReader),
        (DroppingWriter, DroppingReader),
        (MaskedWriter, MaskedReader),
        (MaskedDroppingWriter, MaskedDroppingReader),
    )
}


def _weight_arrays():
    return {name: np.zeros(f.shape, f.dtype) for name, f in content.SPECS["policy"].fields.items()}


class Publisher(Role):
    key, waits_for = "policy", ("Publisher",)

    def prepare(self):
        self.weights, self.arrays = self.arena.weights(), _weight_arrays()

    def step(self):
        if self.random.random() < 1 / 64:
            # It stands for a slow reader. Without one, no pinned copy would ever be taken.
            self.pin = shmbuf._native.WeightsPin(self.weights._state().native)
            self.pin.move_to_newest()
        value = self.random.getrandbits(24)
        for array in self.arrays.values():
            array[:] = value
        if poisoned := self.quarantine and self.random.random() < 1 / 32:
            self.arrays["second"][7] = np.nan
            self.tally.poisoned += 1
        try:
            self.tally.acknowledged = self.call(
                self.weights.publish, self.arrays, timeout=self.timeout
            )
            self.tally.bad_values += poisoned
        except shmbuf.BadValue:
            self.tally.errors += not poisoned


class WeightsReader(Role):
    key = "policy"

    def prepare(self):
        self.weights, self.arrays = self.arena.weights(), _weight_arrays()

    def step(self):
        self.check()  # also after a call that raised
        newest = max(tally.acknowledged for tally in self.tallies[Publisher])
        self.tally.lost += (
            self.call(self.weights.read_into, self.arrays, timeout=self.timeout) < newest
        )
        self.tally.weights += 1

    def check(self):
        arrays = list(self.arrays.values())
        self.count_faults(any((array != arrays[0][0]).any() for array in arrays), *arrays)


class Saver(Role):
    """Saves the live arena, and restores what is at the path, whether or not a save was struck."""

    key, is_slow = "snapshot", True

    def prepare(self):
        self.path = os.path.join(self.scratch, "snapshot")

    def step(self):
        if self.tally.in_save and os.path.exists(self.path):
            self.check({})
        at_least = {key: self.arena.replay(key).added for key in self.keys(shmbuf.ReplaySpec)}
        at_least |= {key: self.arena.weights(key).version for key in self.keys(shmbuf.WeightsSpec)}
        self.tally.in_save = 1
        self.call(self.arena.save, self.path, timeout=self.timeout)
        self.tally.in_save = 0
        self.check(at_least)

    def keys(self, kind):
        return [key for key, spec in self.stage.specs.items() if isinstance(spec, kind)]

    def check(self, at_least):
        with shmbuf.restore(None, self.path, directory=self.scratch, guard=False) as restored:
            wrong = self.wrong_rows(restored) + self.wrong_slots(restored)
            for key, least in at_least.items():
                found = (
                    restored.weights().version if key == "policy" else restored.replay(key).added
                )
                if found < least:
                    print(f"The snapshot of {key!r} has come to {found}, and not to {least}")
                    wrong += 1
        self.tally.wrong_in_snapshots += wrong
        self.tally.snapshots += 1

    def wrong_rows(self, restored):
        wrong = sum(
            content.wrong_windows(batch).sum()
            for key in ("windows", "pooled_windows", "elastic_windows")
            for batch in restored.replay(key).export()
        )
        for key in ("plain", "paced", "pool", "elastic"):
            lanes = list(restored.replay(key).export())
            wrong += len(restored.replay(key)) != sum(len(lane.ids) for lane in lanes)
            for lane in lanes:
                span = np.arange(lane.ids[0], lane.ids[-1] + 1, content.LANES)
                gaps = np.count_nonzero(~content.INVALID[content.tags_of(span)]) - len(lane.ids)
                wrong += gaps + content.wrong_plain_rows(lane).sum()
        return wrong

    def wrong_slots(self, restored):
        wrong = 0
        for ring in map(restored.ring, self.keys(shmbuf.RingSpec)):
            while len(ring):
                with ring.read(timeout=0) as slot:  # its last value may be the injected NaN
                    wrong += (slot["obs"].ravel()[:-1] != content.tags_of(slot["attempt"])).any()
        for weights in map(restored.weights, self.keys(shmbuf.WeightsSpec)):
            if weights.version:
                wrong += len(np.unique(list(weights.read(timeout=0)[1].values()))) != 1
        return wrong


def lost_blocks(arena, key):
    """With every other peer gone, one writer must be able to take every block."""
    replay = arena.replay(key, lane=0)
    if not replay.spec.pooled or replay.spec.pacing or replay.spec.max_bytes:
        return 0
    let_grow(replay)
    storage = replay._state().storage
    count = 2 * storage.geometry.rows
    replay.add(
        {name: np.zeros((count, *f.shape), f.dtype) for name, f in replay.spec.fields.items()}
    )
    owners = storage.region("blocks", "uint64")[words.UNIT_OWNER :: words.BLOCK_BYTES // 8]
    first = lane_end(replay, 0) - count
    return int(
        np.count_nonzero(owners < words.OWNER_PRESENT | first << words.OWNER_LANE_BITS)
        + np.count_nonzero(owners % (1 << words.OWNER_LANE_BITS))
    )


CAST = {
    Owner: 1,
    PlainWriter: content.LANES,
    Sampler: 2,
    Learner: 1,
    WindowsWriter: content.LANES,
    WindowsSampler: 1,
    PoolWriter: content.LANES,
    PoolSampler: 1,
    PoolWindowsWriter: content.LANES,
    PoolWindowsSampler: 1,
    ElasticWriter: content.LANES,
    ElasticSampler: 1,
    ElasticWindowsWriter: content.LANES,
    ElasticWindowsSampler: 1,
    PacedWriter: content.LANES,
    PacedSampler: len(_PACED_BATCH_SIZES),
    **RINGS["blocking"],
    **RINGS["dropping"],
    Publisher: 2,
    WeightsReader: 1,
}
