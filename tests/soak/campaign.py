"""Kills, stops, interrupts, forks and restarts the peers of one arena, and counts what breaks.

Each round strikes a few processes and then waits for all the others to get on with their work,
before anybody is replaced or continued. The seed fixes the choices, but not the scheduler's.
"""

import argparse
import contextlib
import ctypes
import logging
import mmap
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).resolve().parents[1]))

import content
import roles
import worker

import shmbuf
import shmbuf.budget.native_gauges
import shmbuf.snapshot.loading  # so that no successor spends its time importing

FAULTS = {
    "kill": signal.SIGKILL,
    "stop": signal.SIGSTOP,
    "interrupt": worker.INTERRUPT,
    "fork": worker.FORK,
    "restart": worker.RESTART,
}
_WEIGHTS = (6, 6, 4, 1, 1)
_MOST_VICTIMS = 12
_PR_SET_CHILD_SUBREAPER = 36


class Hang(Exception):
    pass


class Campaign:
    def __init__(self, seed, directory, scratch, keys, patience):
        self.random, self.directory, self.scratch = random.Random(seed), directory, scratch
        self.tallies = {
            kind: (roles.Tally * count).from_buffer(mmap.mmap(-1, count * mmap.PAGESIZE))
            for kind, count in roles.CAST.items()
        }
        kinds = [kind for kind in roles.CAST if kind.key in (None, *keys)]
        self.cast = [(kind, number) for kind in kinds for number in range(roles.CAST[kind])]
        self.patience = patience
        self.pids = {}
        self.down = {}  # the fault that each is out with
        self.stopped_guard = None
        self.faults = Counter()
        self.crashes = self.lost_blocks = 0

    def total(self, *names):
        return sum(getattr(self.tallies[kind][n], name) for kind, n in self.cast for name in names)

    def reap(self):
        """Returns whether any descendant is left: orphans become this process's children."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for part in [part for part, pid in self.pids.items() if pid == ended[0]]:
                    del self.pids[part]
                    code = os.waitstatus_to_exitcode(ended[1])
                    if code != {"kill": -signal.SIGKILL, "restart": 0}.get(self.down.get(part)):
                        print(f"{part[0].__name__} {part[1]} ended with status {code}")
                        self.crashes += 1
            return True
        return False

    def wait_until_none(self, laggards):
        deadline = time.monotonic() + self.patience
        while late := laggards():
            if time.monotonic() > deadline:
                raise Hang(f"{late} made no progress in {self.patience} s, with {self.down} down")
            time.sleep(0.004)
            self.reap()

    def revive(self):
        if self.stopped_guard:
            self.signal_guard(self.stopped_guard, signal.SIGCONT)
            self.stopped_guard = None
        self.wait_until_none(
            lambda: [p for p, fault in self.down.items() if fault != "stop" and p in self.pids]
        )
        for part in self.cast:
            if part not in self.pids:
                seed = self.random.getrandbits(64)
                self.pids[part] = worker.start(*part, self.tallies, seed, self.scratch)
            elif part in self.down:
                os.kill(self.pids[part], signal.SIGCONT)
        self.down = {}

    def await_progress(self):
        """A role whose partner is down must still come back from its calls."""
        absent, marks = {kind.__name__ for kind, _ in self.down}, {}
        for kind, number in set(self.cast) - self.down.keys():
            if kind.is_slow and self.random.random() > 1 / 16:
                continue
            name = "calls" if absent.intersection(kind.waits_for) else "successes"
            tally = self.tallies[kind][number]
            marks[kind, number] = tally, name, getattr(tally, name)
        self.wait_until_none(
            lambda: [
                part
                for part, (tally, name, before) in marks.items()
                if part in self.pids and getattr(tally, name) == before
            ]
        )

    def strike(self):
        victims = self.random.randint(1, min(_MOST_VICTIMS, len(self.cast)))
        for part in self.random.sample(self.cast, victims):
            (fault,) = self.random.choices(list(FAULTS), _WEIGHTS)
            if part in self.pids:
                os.kill(self.pids[part], FAULTS[fault])
                self.faults[part[0].__name__, fault] += 1
                if fault in ("kill", "stop", "restart"):
                    self.down[part] = fault
        # A guard that ends is started anew by its owner, from cold, so that is done less often.
        fault = self.random.choices(("kill", "interrupt", "stop", None), (2, 1, 10, 17))[0]
        pid = self.tallies[roles.Owner][0].guard_pid
        if fault and self.signal_guard(pid, FAULTS[fault]):
            self.faults["Guard", fault] += 1
            self.stopped_guard = pid if fault == "stop" else None

    def signal_guard(self, pid, number):
        """The guard is the owner's child, so its pid may have been reaped and reused."""
        with contextlib.suppress(OSError), open(os.pidfd_open(pid), "rb") as process:
            if os.fsencode(self.directory) in Path(f"/proc/{pid}/cmdline").read_bytes():
                signal.pidfd_send_signal(process.fileno(), number)
                return True
        return False

    def violations(self):
        return self.crashes + self.total(*roles.VIOLATIONS)

    def run(self, faults, rows, seconds):
        started = reported = time.monotonic()
        self.revive()
        self.await_progress()
        while not self.violations() and (
            self.faults.total() < faults
            or self.total("rows", "windows") < rows
            or time.monotonic() - started < seconds
        ):
            self.strike()
            self.await_progress()
            self.revive()
            time.sleep(self.random.random() * 0.03)
            if time.monotonic() - reported > 30:
                reported = time.monotonic()
                print(f"{self.faults.total():,} faults, {self.total('rows', 'windows'):,} rows")
        self.await_progress()
        self.wait_until_none(
            lambda: [] if self.violations() or self.tallies[roles.Owner][0].guard_pid else ["Guard"]
        )

    def end(self, fault):
        """Returns the bytes that are left once every process is gone and the name is removed."""
        for part, pid in self.pids.items():
            self.down[part] = fault
            os.kill(pid, FAULTS[fault])
        if self.stopped_guard:
            self.signal_guard(self.stopped_guard, signal.SIGCONT)
        self.wait_until_none(lambda: ["a descendant"] if self.reap() else [])
        with contextlib.suppress(shmbuf.NotFound):
            with shmbuf.attach(roles.ARENA) as arena:
                self.lost_blocks = sum(roles.lost_blocks(arena, key) for key in content.POOLS)
            shmbuf.unlink(roles.ARENA)
        return sum(max(1, file.stat().st_size) for file in Path(self.directory).iterdir())


def report(campaign, must_be_zero):
    print(f"\n{'':24}" + "".join(f"{fault:>11}" for fault in FAULTS))
    for name in [kind.__name__ for kind in roles.CAST] + ["Guard"]:
        print(f"{name:24}" + "".join(f"{campaign.faults[name, f]:>11,}" for f in FAULTS))
    figures = {
        "faults": campaign.faults.total(),
        "rows checked": campaign.total("rows", "windows"),
        "  of them n-step windows": campaign.total("windows"),
        "sequences checked": campaign.total("sequences"),
        "acknowledged rows looked up": campaign.total("audited"),
        "  of them before a break": campaign.total("breaks"),
        "snapshots restored": campaign.total("snapshots"),
        "rollouts checked": campaign.total("rollouts"),
        "sets of weights checked": campaign.total("weights"),
        "MiB given back": campaign.total("given_back"),
        "NaNs injected": campaign.total("poisoned"),
    }
    for group in (figures, must_be_zero):
        print("\n" + "\n".join(f"{name:32}{count:>16,}" for name, count in group.items()))
    for kind, number in campaign.cast:
        for name in roles.VIOLATIONS:
            if count := getattr(campaign.tallies[kind][number], name):
                print(f"{kind.__name__} {number}: {name} {count:,}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=10_000, help="at least this many")
    parser.add_argument("--rows", type=float, default=1e9, help="check at least this many")
    parser.add_argument("--seconds", type=float, help="run this long, whatever the targets")
    keys = sorted({kind.key for kind in roles.CAST} - {None})
    parser.add_argument("--only", nargs="+", choices=keys, default=keys, help="these parts' peers")
    parser.add_argument("--patience", type=float, default=30, help="seconds that make a hang")
    options = parser.parse_args()
    targets = (0, 0, options.seconds) if options.seconds else (options.faults, options.rows, 0)
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("shmbuf").setLevel(logging.ERROR)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    started, hangs, last_fault = time.monotonic(), 0, "kill"
    with (
        tempfile.TemporaryDirectory(prefix="shmbuf-soak-", dir="/dev/shm") as directory,
        tempfile.TemporaryDirectory(prefix="shmbuf-soak-", dir="/dev/shm") as scratch,
    ):
        os.environ["SHMBUF_DIR"] = directory
        campaign = Campaign(options.seed, directory, scratch, options.only, options.patience)
        try:
            campaign.run(*targets)
            last_fault = "restart"
        except Hang as hang:
            print(hang)
            hangs = 1
        finally:
            bytes_left = campaign.end(last_fault)
    must_be_zero = {
        "torn": campaign.total("torn"),
        "wrong sequences": campaign.total("wrong_sequences"),
        "wrong or missing in snapshots": campaign.total("wrong_in_snapshots"),
        "acknowledged and lost": campaign.total("lost"),
        "lost blocks": campaign.lost_blocks,
        "repeated or out of order": campaign.total("out_of_order"),
        "out of pace": campaign.total("out_of_pace"),
        "bad values past quarantine": campaign.total("bad_values"),
        "hangs": hangs,
        "crashes and unexpected errors": campaign.crashes + campaign.total("errors"),
        "bytes left": bytes_left,
    }
    report(campaign, must_be_zero)
    failed = any(must_be_zero.values())
    seconds = time.monotonic() - started
    print(f"\n{'FAILED' if failed else 'passed'} with seed {options.seed} in {seconds:.0f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
