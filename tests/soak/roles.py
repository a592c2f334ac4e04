"""What each process of the campaign does in one step, and what it checks.

A step may be killed or interrupted anywhere, so all that a successor needs is in the tally.
"""

import ctypes
import time

import content
import numpy as np

import shmbuf

ARENA = "soak"
TIMEOUT = 0.05
VIOLATIONS = ("torn", "lost", "out_of_order", "bad_values", "errors")
CHECKED = ("rows", "windows", "rollouts", "weights", "audited")
_MOST_ADDED = 200


class Tally(ctypes.Structure):
    """One role's counts, in memory that outlives its process."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in (*VIOLATIONS, *CHECKED)),
        *((name, ctypes.c_int64) for name in ("calls", "successes", "poisoned", "guard_pid")),
        *((name, ctypes.c_int64) for name in ("attempts", "acknowledged", "in_read")),
        *((name, ctypes.c_int64 * 2) for name in ("last_attempt", "last_acknowledged", "excused")),
    ]


class Role:
    key = None
    waits_for = ()  # the roles without which it may do no more than time out
    lease = None

    def __init__(self, number, tallies, random, dump_dir):
        self.number, self.random, self.dump_dir = number, random, dump_dir
        self.tallies, self.tally = tallies, tallies[type(self)][number]
        self.arena = self.join()
        self.prepare()

    def join(self):
        return shmbuf.attach(ARENA, timeout=TIMEOUT)

    def prepare(self):
        pass

    def judge(self, wrong, *arrays):
        if count := np.count_nonzero(wrong):
            bad = sum(np.count_nonzero(~np.isfinite(array)) for array in arrays)
            self.tally.bad_values += bad
            self.tally.torn += max(0, count - bad)

    def as_forked_child(self):
        """Nothing that a child does with what it inherited may show in the parent."""
        if self.lease is not None:
            self.lease.discard()
        self.arena.stats()
        self.arena.close()


class Owner(Role):
    def join(self):
        guard = shmbuf.Guard(mode="quarantine", dump_dir=self.dump_dir, history=4)
        return shmbuf.allocate(ARENA, content.SPECS, guard=guard, keep=True, if_exists="adopt")

    def step(self):
        guards = [peer.pid for peer in self.arena.peers() if peer.guard and peer.alive]
        self.tally.guard_pid = guards[0] if guards else 0
        self.arena.stats()
        time.sleep(0.03)


class PlainWriter(Role):
    key, envs, rows = "plain", 1, staticmethod(content.plain_rows)

    def prepare(self):
        self.replay = self.arena.replay(self.key, lane=self.number)
        self.steps = 0

    def step(self):
        end = self.replay._end().lane(self.number).end
        self.tally.lost += max(0, self.tally.acknowledged - end)
        if self.steps % 64 == 0:
            self.audit(end)
        count = self.envs * self.random.randint(1, _MOST_ADDED // self.envs)
        ids = self.ids(end, end + count)
        tags = content.tags_of(ids)
        self.replay.add(self.rows(ids), valid=~content.INVALID[tags], **self.options(count))
        self.tally.acknowledged = end + count
        self.tally.poisoned += np.count_nonzero(content.POISONED[tags])
        self.steps += 1

    def ids(self, start, stop):
        return np.arange(start, stop) * content.LANES + self.number

    def options(self, count):
        return {}

    def audit(self, end):
        """Every row that the last add, finished or not, cannot have displaced is still there."""
        ids = self.ids(max(0, end + _MOST_ADDED - content.PLAIN_LANE_ROWS), end)
        tags = content.tags_of(ids)
        due = np.count_nonzero(~(content.INVALID[tags] | content.POISONED[tags]))
        batch = self.replay.get(ids)
        self.judge(content.wrong_plain_rows(batch), batch["obs"])
        self.tally.lost += max(0, due - len(batch.ids))
        self.tally.audited += due


class WindowsWriter(PlainWriter):
    key, envs, rows = "windows", content.ENVS, staticmethod(content.window_rows)

    def options(self, count):
        return {"priority": np.full(count, self.random.random())} if self.steps % 8 == 7 else {}

    def audit(self, end):
        """Which stored-once rows can be read depends on where earlier writers died."""


class Sampler(Role):
    def prepare(self):
        self.replay = self.arena.replay("plain", seed=self.random.getrandbits(32))

    def step(self):
        batch = self.replay.sample(self.random.choice((64, 2048, 8192)), timeout=TIMEOUT)
        self.judge(content.wrong_plain_rows(batch), batch["obs"])
        self.tally.rows += len(batch.ids)


class Learner(Role):
    def prepare(self):
        self.batches = self.arena.batches(timeout=TIMEOUT, seed=self.random.getrandbits(32))

    def step(self):
        # The ids are a copy, so a slot that is refilled under its lease no longer matches them.
        batch = next(self.batches).whole
        self.judge(content.wrong_plain_rows(batch), batch["obs"])
        self.tally.rows += len(batch.ids)


class WindowsSampler(Role):
    def prepare(self):
        self.replay = self.arena.replay("windows", seed=self.random.getrandbits(32))

    def step(self):
        batch = self.replay.sample(
            1024, n_step=content.N_STEP, gamma=content.GAMMA, timeout=TIMEOUT
        )
        wrong = content.wrong_windows(batch) | ~((batch.weights > 0) & (batch.weights <= 1))
        self.judge(wrong, batch["obs"], batch["next_obs"])
        self.tally.windows += len(batch.ids)
        self.replay.update_priorities(batch.ids, batch["reward"] % 7)


class DroppingWriter(Role):
    key = "dropping"

    def prepare(self):
        self.ring = self.arena.ring(self.key)

    def step(self):
        tally, poisoned = self.tally, self.random.random() < 1 / 32
        tally.attempts += 1
        with self.ring.write(timeout=TIMEOUT) as self.lease:
            slot = self.lease
            slot["writer"][...], slot["attempt"][...] = self.number, tally.attempts
            slot["acknowledged"][...] = tally.acknowledged
            for part in slot["obs"]:
                part[:] = content.tags_of(tally.attempts)
            if poisoned:
                slot["obs"][-1, -1] = np.nan
        tally.acknowledged += not poisoned
        tally.poisoned += poisoned


class BlockingWriter(DroppingWriter):
    key, waits_for = "blocking", ("BlockingReader",)


class DroppingReader(Role):
    key, waits_for = "dropping", ("DroppingWriter",)

    def prepare(self):
        self.ring = self.arena.ring(self.key)

    def step(self):
        tally = self.tally
        if tally.in_read:  # a reader that dies or is interrupted takes one rollout with it
            tally.excused[:] = [count + 1 for count in tally.excused]
        tally.in_read = 1
        try:
            with self.ring.read(timeout=TIMEOUT) as self.lease:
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
        self.judge((slot["obs"] != content.tags_of(attempt)).any(), slot["obs"])
        tally.rollouts += 1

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


def _weight_arrays():
    return {name: np.zeros(f.shape, f.dtype) for name, f in content.SPECS["policy"].fields.items()}


class Publisher(Role):
    waits_for = ("Publisher",)

    def prepare(self):
        self.weights, self.arrays = self.arena.weights(), _weight_arrays()

    def step(self):
        value = self.random.getrandbits(24)
        for array in self.arrays.values():
            array[:] = value
        if poisoned := self.random.random() < 1 / 32:
            self.arrays["second"][7] = np.nan
            self.tally.poisoned += 1
        try:
            self.tally.acknowledged = self.weights.publish(self.arrays, timeout=TIMEOUT)
            self.tally.bad_values += poisoned
        except shmbuf.BadValue:
            self.tally.errors += not poisoned


class WeightsReader(Role):
    def prepare(self):
        self.weights, self.arrays = self.arena.weights(), _weight_arrays()

    def step(self):
        self.check()  # also after a call that raised
        newest = max(tally.acknowledged for tally in self.tallies[Publisher])
        self.tally.lost += self.weights.read_into(self.arrays, timeout=TIMEOUT) < newest
        self.tally.weights += 1

    def check(self):
        arrays = list(self.arrays.values())
        self.judge(any((array != arrays[0][0]).any() for array in arrays), *arrays)


CAST = {
    Owner: 1,
    PlainWriter: content.LANES,
    Sampler: 2,
    Learner: 1,
    WindowsWriter: content.LANES,
    WindowsSampler: 1,
    BlockingWriter: 2,
    BlockingReader: 1,
    DroppingWriter: 2,
    DroppingReader: 1,
    Publisher: 2,
    WeightsReader: 1,
}
