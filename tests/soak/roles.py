"""What every role has, and the roles that look after the arena: its owner and its guard.

A step may be killed or interrupted anywhere, so all that a successor needs is in the tally.
"""

import contextlib
import ctypes
import time
from unittest import mock

import numpy as np
from combination import KEY
from elastic_kit import UNBOUNDED, let_grow, look, vise

import shmbuf
from shmbuf.format import words
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.supervisor import GuardSupervisor
from shmbuf.spec.specs import is_elastic

ARENA = "soak"
_CHECKPOINT_SECONDS = 0.5
# The counts in each tally, with their labels in the report.
VIOLATIONS = {
    "torn": "torn",
    "wrong_sequences": "wrong sequences",
    "wrong_chunks": "wrong chunks",
    "wrong_in_snapshots": "wrong or missing in snapshots",
    "wrong_checkpoints": "checkpoints of another time",
    "lost": "acknowledged and lost",
    "undone_updates": "updates undone",
    "wrong_priorities": "wrong priorities",
    "wrong_shares": "wrong shares",
    "wrong_replies": "replies to another request",
    "stale_states": "states not reset",
    "out_of_order": "repeated or out of order",
    "out_of_pace": "out of pace",
    "bad_values": "bad values past quarantine",
    "past_a_halt": "reads past a halt",
    "errors": "crashes and unexpected errors",
}
FIGURES = {
    "rows": "rows checked",
    "windows": "n-step windows checked",
    "chunks": "chunks checked",
    "sequences": "sequences checked",
    "audited": "acknowledged rows looked up",
    "breaks": "  of them before a break",
    "updates": "rows written back",
    "priorities": "priorities checked",
    "exported": "rows exported since a cursor",
    "snapshots": "snapshots restored",
    "rollouts": "rollouts checked",
    "masked": "  of them masked",
    "weights": "sets of weights checked",
    "replies": "replies checked",
    "from_disk": "rows sampled from disk",
    "checkpoints": "checkpoints made",
    "gone_back": "  of them resumed by number",
    "resumed": "rows checked after a resume",
    "given_back": "MiB given back",
    "poisoned": "NaNs injected",
    "halts": "halts lifted",
}


class Tally(ctypes.Structure):
    """One role's counts, in memory that outlives its process."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in (*VIOLATIONS, *FIGURES)),
        *((name, ctypes.c_int64) for name in ("calls", "successes", "guard_pid", "in_lift")),
        *((name, ctypes.c_int64) for name in ("attempts", "acknowledged", "in_read", "in_save")),
        *((name, ctypes.c_int64 * 2) for name in ("last_attempt", "last_acknowledged", "excused")),
        *((name, ctypes.c_int64) for name in ("checkpoint", "added_before", "added_after")),
        ("marks", ctypes.c_int64 * 2048),
        *((name, ctypes.c_int64) for name in ("granted", "order")),  # see aim.py
        ("seconds", ctypes.c_double * 16),
    ]


class Role:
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
        self.quarantine = stage.combination.guard in ("quarantine", "halt")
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

    @contextlib.contextmanager
    def refused_if_halted(self):
        """A read that begins after a halt must raise, unless the halt is lifted meanwhile."""
        owner = self.tallies[Owner][0]
        lifts = owner.attempts
        halted = not owner.in_lift and self.findings()[words.HALTED]
        yield
        self.tally.past_a_halt += bool(halted) and owner.attempts == lifts

    def findings(self):
        return self.arena._ref.session().segment.findings

    def as_forked_child(self):
        """Nothing that a child does with what it inherited may show in the parent."""
        if self.lease is not None:
            self.lease.discard()
        self.arena.stats()
        self.arena.close()


class Owner(Role):
    """Moves the memory limit, makes checkpoints, and lifts each halt as a new owner would."""

    def join(self):
        combination = self.combination
        if not combination.guard_process:
            for name in ("start", "restart_if_dead"):
                mock.patch.object(GuardSupervisor, name, lambda self: None).start()
        self.stack = contextlib.ExitStack()
        self.limit = self.stack.enter_context(vise(self.scratch, stepped=combination.aimed))
        self.elastic = [
            key
            for key, spec in self.stage.specs.items()
            if is_elastic(spec) or (combination.store and isinstance(spec, shmbuf.ReplaySpec))
        ]
        mode = combination.guard
        with self.lifting():
            return shmbuf.allocate(
                ARENA,
                self.stage.specs,
                guard=mode and shmbuf.Guard(mode=mode, dump_dir=self.scratch, history=4),
                backing=combination.backing,
                keep=True,
                if_exists="adopt",
                cushion=0,
                **self.stage.store_options,
            )

    @contextlib.contextmanager
    def lifting(self):
        self.tally.in_lift = 1
        self.tally.attempts += 1
        yield
        self.tally.in_lift = 0

    def step(self):
        guards = [peer.pid for peer in self.arena.peers() if peer.guard and peer.alive]
        self.tally.guard_pid = guards[0] if guards else 0
        stats = self.arena.stats()
        self.tally.given_back = sum(stats[key].given_back_bytes for key in self.elastic) >> 20
        if stats.guard.halted:
            self.tally.errors += self.combination.guard != "halt"
            with self.lifting():
                self.findings()[words.HALTED] = 0
            self.tally.halts += 1
        grown = sum(stats[key].reserved_bytes for key in self.elastic)
        roomy = 1 if self.combination.store else 3
        self.limit.set(self.random.choice((0, grown * 3 // 4, *[UNBOUNDED] * roomy)))
        if not self.combination.aimed:
            time.sleep(0.01)  # while the monitor's own thread looks
        elif self.elastic:
            self.call(look, self.arena)
        for key in self.elastic:
            let_grow(self.arena.replay(key))
        if self.combination.store and self.random.random() < 1 / 8:
            self.checkpoint()

    def checkpoint(self):
        """Notes its number, and between which two counts of added rows it was made."""
        tally, replay = self.tally, self.arena.replay(KEY)
        before = replay.added
        number = self.call(self.arena.checkpoint, timeout=_CHECKPOINT_SECONDS)
        tally.checkpoint = 0  # since a kill may come between the lines below
        tally.added_before, tally.added_after = before, replay.added
        tally.checkpoint = number
        tally.checkpoints += 1


class Guard(Role):
    """Stands in for the guard's process, so that faults can be aimed at its scans."""

    def prepare(self):
        self.session = self.arena._ref.session()
        self.scanner, self.is_guard = Scanner(self.session), False

    def step(self):
        # A forked child holds its dead parent's place until it first runs.
        self.is_guard = self.is_guard or self.session.become_guard()
        if self.is_guard:
            self.call(self.scanner.scan_round)
