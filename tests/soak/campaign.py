"""Kills, stops, interrupts, forks and restarts the peers of one arena, and counts what breaks.

Each round strikes a few processes and then waits for all the others to get on with their work,
before anybody is replaced or continued. The seed fixes the choices, but not the scheduler's.

The standing cast runs flat out, on a buffer of every kind. With --combine, each few hundred faults
have a random combination of features to themselves, and are aimed at the inside of calls.
"""

import argparse
import contextlib
import ctypes
import functools
import gc
import importlib
import itertools
import logging
import mmap
import os
import pkgutil
import random
import select
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).resolve().parents[1]))

import combined_roles
import content
import roles
import worker
from combination import Combination
from combined_content import Rows

import shmbuf

FAULTS = {
    "kill": signal.SIGKILL,
    "stop": signal.SIGSTOP,
    "interrupt": worker.INTERRUPT,
    "fork": worker.FORK,
    "restart": worker.RESTART,
}
_MOST_VICTIMS = 12
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Hang(Exception):
    pass


class Stage:
    """What the processes of one campaign have in common."""

    def __init__(self, combination, cast, specs, scratch, aimed):
        self.combination, self.specs, self.scratch, self.aimed = combination, specs, scratch, aimed
        self.rows = Rows(combination)
        self.timeout = 0.002 if aimed else 0.05
        self.tallies = {}
        for kind, count in cast.items():
            tallies = roles.Tally * count
            self.tallies[kind] = tallies.from_buffer(mmap.mmap(-1, ctypes.sizeof(tallies)))
        self.bells, self.idle_bell = {}, None


class Campaign:
    weights = (6, 6, 4, 1, 1)  # of the faults
    slow_share = 1 / 16  # of the rounds, in which the slow roles are waited for

    def __init__(self, seed, directory, stage, kinds, patience):
        self.random, self.directory, self.stage = random.Random(seed), directory, stage
        self.tallies = stage.tallies
        self.cast = [(kind, number) for kind in kinds for number in range(len(self.tallies[kind]))]
        self.patience = patience
        self.pids = {}
        self.down = {}  # the fault that each is out with
        self.stopped = set()
        self.stopped_guard = None
        self.faults = Counter()
        self.crashes = self.lost_blocks = 0

    def tally(self, part):
        return self.tallies[part[0]][part[1]]

    def total(self, *names):
        return sum(getattr(tally, name) for tally in map(self.tally, self.cast) for name in names)

    def reap(self):
        """Returns whether any descendant is left: orphans become this process's children."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                for part in [part for part, pid in self.pids.items() if pid == ended[0]]:
                    if os.WIFSTOPPED(ended[1]):
                        self.stopped.add(part)
                        continue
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
            self.pause(late)
            self.reap()

    def pause(self, late):
        time.sleep(0.004)

    def revive(self):
        if self.stopped_guard:
            self.signal_guard(self.stopped_guard, signal.SIGCONT)
            self.stopped_guard = None
        self.wait_until_none(
            lambda: [p for p, fault in self.down.items() if fault != "stop" and p in self.pids]
        )
        for part in self.cast:
            self.bring_back(part)

    def bring_back(self, part):
        if part not in self.pids:
            self.pids[part] = worker.start(*part, self.stage, self.random.getrandbits(64))
        elif part in self.down:
            os.kill(self.pids[part], signal.SIGCONT)
        self.down.pop(part, None)
        self.stopped.discard(part)

    def await_progress(self):
        """A role whose partner is down must still come back from its calls."""
        absent, marks = {kind.__name__ for kind, _ in self.down}, {}
        for kind, number in self.cast:
            if (kind, number) in self.down or (
                kind.is_slow and self.random.random() > self.slow_share
            ):
                continue
            partners = kind.partners(self.stage.combination)
            name = "calls" if absent.intersection(partners) else "successes"
            tally = self.tallies[kind][number]
            marks[kind, number] = tally, name, getattr(tally, name)
        self.set_going(marks)
        self.wait_until_none(
            lambda: [
                part
                for part, (tally, name, before) in marks.items()
                if part in self.pids and getattr(tally, name) == before
            ]
        )

    def set_going(self, parts):
        """These processes never rest."""

    def strike(self):
        victims = self.random.randint(1, min(_MOST_VICTIMS, len(self.cast)))
        for part in self.random.sample(self.cast, victims):
            (fault,) = self.random.choices(list(FAULTS), self.weights)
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
            self.linger()
            if time.monotonic() - reported > 30:
                reported = time.monotonic()
                print(f"{self.faults.total():,} faults, {self.total('rows', 'windows'):,} rows")
        self.settle()

    def linger(self):
        time.sleep(self.random.random() * 0.03)

    def settle(self):
        self.await_progress()
        self.wait_until_none(
            lambda: [] if self.violations() or self.tallies[roles.Owner][0].guard_pid else ["Guard"]
        )

    def end(self, fault):
        """Returns the bytes that are left once every process is gone and the name is removed."""
        for part, pid in self.pids.items():
            self.down[part] = fault
            os.kill(pid, FAULTS[fault])
        self.set_going(self.pids)
        if self.stopped_guard:
            self.signal_guard(self.stopped_guard, signal.SIGCONT)
        self.wait_until_none(lambda: ["a descendant"] if self.reap() else [])
        with contextlib.suppress(shmbuf.NotFound), contextlib.ExitStack() as stack:
            stack.callback(shmbuf.unlink, roles.ARENA)
            with shmbuf.attach(roles.ARENA) as arena:
                for key, spec in self.stage.specs.items():
                    if isinstance(spec, shmbuf.ReplaySpec):
                        self.lost_blocks += roles.lost_blocks(arena, key)
        return sum(max(1, file.stat().st_size) for file in Path(self.directory).iterdir())


class AimedCampaign(Campaign):
    """Its processes take only the steps that they are granted, and strike themselves: see aim.py.

    So no processor time goes to those who are not being waited for.
    """

    weights, slow_share = (4, 8, 5, 1, 1), 1 / 48  # a new process costs as much as ten steps

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.stage.bells = {part: os.eventfd(0) for part in self.cast}
        self.stage.idle_bell = os.eventfd(0)
        self.pauses = 0

    def grant(self, part, steps):
        tally = self.tally(part)
        if tally.granted <= tally.calls:
            tally.granted = tally.calls + steps
        os.eventfd_write(self.stage.bells[part], 1)

    def set_going(self, parts):
        """Writers sometimes go on for a lap, while others are stopped inside their calls."""
        self.pauses, steps = 0, self.random.choice((1, 1, 2, 6))
        for part in self.random.sample(list(parts), len(parts)):
            self.grant(part, steps if part[0].bursts else 1)

    def pause(self, late):
        """Whoever is late with no steps left gets another, and so do those that it may need."""
        waiting = [p for p in late if p in self.pids and p not in self.stopped]
        if waiting := [p for p in waiting if self.tally(p).calls >= self.tally(p).granted]:
            self.pauses += 1
            needed = {n for kind, _ in waiting for n in kind.partners(self.stage.combination)}
            for part in self.pids.keys() - self.stopped:
                helps = part[0].__name__ in needed or (self.pauses % 8 == 0 and not part[0].is_slow)
                if part in waiting or (helps and part not in self.down):
                    self.grant(part, 1)
        if select.select([self.stage.idle_bell], [], [], 0.002)[0]:
            os.eventfd_read(self.stage.idle_bell)

    def strike(self):
        up = [part for part in self.cast if part in self.pids and part not in self.down]
        up = [part for part in up if not part[0].is_slow or self.random.random() < 1 / 8]
        victims = self.random.sample(up, self.random.randint(len(up) // 3, len(up) * 3 // 4))
        for part in victims:
            (fault,) = self.random.choices(list(FAULTS), self.weights)
            self.faults[part[0].__name__, fault] += 1
            if fault in ("kill", "stop", "restart"):
                self.down[part] = fault
            if fault == "restart":
                os.kill(self.pids[part], FAULTS[fault])
            else:
                self.tally(part).order = FAULTS[fault]
        others = [part for part in up if not part[0].is_slow and self.random.random() < 1 / 4]
        self.set_going(dict.fromkeys(victims + others))
        self.wait_until_none(
            lambda: [
                part
                for part in victims
                if part in self.pids
                and part not in self.stopped
                and (part in self.down or self.tally(part).order)
            ]
        )

    def revive(self, stay_down=1 / 4):
        for part in self.cast:
            if part not in self.down or self.random.random() >= stay_down:
                self.bring_back(part)

    def linger(self):
        pass

    def settle(self):
        self.revive(stay_down=0)
        self.await_progress()

    def end(self, fault):
        try:
            return super().end(fault)
        finally:
            for bell in (*self.stage.bells.values(), self.stage.idle_bell):
                os.close(bell)


_FIGURES = {
    "rows checked": ("rows", "windows"),
    "  of them n-step windows": ("windows",),
    "sequences checked": ("sequences",),
    "acknowledged rows looked up": ("audited",),
    "  of them before a break": ("breaks",),
    "rows written back": ("updates",),
    "priorities checked": ("priorities",),
    "rows exported since a cursor": ("exported",),
    "snapshots restored": ("snapshots",),
    "rollouts checked": ("rollouts",),
    "  of them masked": ("masked",),
    "sets of weights checked": ("weights",),
    "MiB given back": ("given_back",),
    "NaNs injected": ("poisoned",),
}
_MUST_BE_ZERO = {
    "torn": "torn",
    "wrong sequences": "wrong_sequences",
    "wrong or missing in snapshots": "wrong_in_snapshots",
    "acknowledged and lost": "lost",
    "updates undone": "undone_updates",
    "wrong priorities": "wrong_priorities",
    "wrong shares": "wrong_shares",
    "repeated or out of order": "out_of_order",
    "out of pace": "out_of_pace",
    "bad values past quarantine": "bad_values",
}


class Results:
    """The sums over one or more campaigns."""

    def __init__(self):
        self.faults, self.figures, self.must_be_zero = Counter(), Counter(), Counter()

    def run(self, make_campaign, *targets):
        """Returns whether it passed."""
        hangs, last_fault = 0, "kill"
        with (
            tempfile.TemporaryDirectory(prefix="shmbuf-soak-", dir="/dev/shm") as directory,
            tempfile.TemporaryDirectory(prefix="shmbuf-soak-", dir="/dev/shm") as scratch,
        ):
            os.environ["SHMBUF_DIR"] = directory
            campaign = make_campaign(directory, scratch)
            try:
                campaign.run(*targets)
                last_fault = "restart"
            except Hang as hang:
                print(hang)
                hangs = 1
            finally:
                bytes_left = campaign.end(last_fault)
        wrong = {label: campaign.total(name) for label, name in _MUST_BE_ZERO.items()} | {
            "lost blocks": campaign.lost_blocks,
            "hangs": hangs,
            "crashes and unexpected errors": campaign.crashes + campaign.total("errors"),
            "bytes left": bytes_left,
        }
        for part in campaign.cast:
            for name in roles.VIOLATIONS:
                if count := getattr(campaign.tally(part), name):
                    print(f"{part[0].__name__} {part[1]}: {name} {count:,}")
        self.faults.update(campaign.faults)
        self.figures.update({label: campaign.total(*names) for label, names in _FIGURES.items()})
        self.must_be_zero.update(wrong)
        return not any(wrong.values())

    def report(self):
        print(f"\n{'':24}" + "".join(f"{fault:>11}" for fault in FAULTS))
        for name in sorted({name for name, _ in self.faults}):
            print(f"{name:24}" + "".join(f"{self.faults[name, f]:>11,}" for f in FAULTS))
        for group in ({"faults": self.faults.total(), **self.figures}, self.must_be_zero):
            print("\n" + "\n".join(f"{name:32}{count:>16,}" for name, count in group.items()))


def _standing_cast():
    return roles.CAST | combined_roles.cast_for(Combination())


def run_standing_cast(options, results):
    def make_campaign(directory, scratch):
        combination, cast = Combination(), _standing_cast()
        stage = Stage(combination, cast, content.SPECS | combination.specs(), scratch, False)
        kinds = [kind for kind in cast if kind.key in (None, *options.only)]
        return Campaign(options.seed, directory, stage, kinds, options.patience)

    targets = (0, 0, options.seconds) if options.seconds else (options.faults, options.rows, 0)
    results.run(make_campaign, *targets)


def _aimed_campaign(combination, seed, patience, directory, scratch):
    cast = {combined_roles.SteppedOwner: 1} | combined_roles.cast_for(combination)
    cast |= {combined_roles.Guard: 1} if combination.guard else {}
    stage = Stage(combination, cast, combination.specs(), scratch, True)
    return AimedCampaign(seed, directory, stage, cast, patience)


def run_combinations(options, results):
    """The combinations have consecutive seeds, so that any can be run again as the first."""
    started = reported = time.monotonic()
    for seed in itertools.count(options.seed):
        combination = Combination.drawn(random.Random(seed), dict(options.combine))
        make_campaign = functools.partial(_aimed_campaign, combination, seed, options.patience)
        results.figures["combinations"] += 1
        if not results.run(make_campaign, options.each, 0, 0):
            print(f"This combination failed: --seed {seed} --combine {combination}")
            if not options.keep_going:
                return
        faults, now = results.faults.total(), time.monotonic()
        if now - started >= options.seconds if options.seconds else faults >= options.faults:
            return
        if now - reported > 30:
            reported = now
            print(f"{faults:,} faults in {results.figures['combinations']:,} combinations")


def _warm_up():
    """So that no successor spends its time on imports and page faults."""
    for package in ("arena", "budget", "buffers", "guard", "snapshot"):
        path = importlib.import_module(f"shmbuf.{package}").__path__
        for module in pkgutil.walk_packages(path, f"shmbuf.{package}."):
            importlib.import_module(module.name)
    importlib.import_module("numpy.ma")  # which the set routines ask for
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):  # or each large array has new pages
        ctypes.CDLL(None).mallopt(option, 16 << 20)
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=10_000, help="at least this many")
    parser.add_argument("--seconds", type=float, help="run this long, whatever the targets")
    parser.add_argument("--patience", type=float, default=30, help="seconds that make a hang")
    standing = parser.add_argument_group("the standing cast")
    standing.add_argument("--rows", type=float, default=1e9, help="check at least this many")
    keys = sorted({kind.key for kind in _standing_cast()} - {None})
    standing.add_argument(
        "--only", nargs="+", choices=keys, default=keys, help="these parts' peers"
    )
    combined = parser.add_argument_group("random combinations")
    combined.add_argument(
        "--combine",
        nargs="*",
        type=Combination.parse_pin,
        metavar="FEATURE=VALUE",
        help=f"run these, with any features pinned, as in: {Combination()}",
    )
    combined.add_argument("--each", type=int, default=400, help="the faults of one combination")
    combined.add_argument("--keep-going", action="store_true", help="after one has failed")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("shmbuf").setLevel(logging.ERROR)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _warm_up()
    started, results = time.monotonic(), Results()
    (run_standing_cast if options.combine is None else run_combinations)(options, results)
    results.report()
    failed = any(results.must_be_zero.values())
    seconds = time.monotonic() - started
    print(f"\n{'FAILED' if failed else 'passed'} with seed {options.seed} in {seconds:.0f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
