"""The rounds of faults on one combination.

Each round strikes a few processes and then waits for all the others to get on with their work,
before anybody is replaced or continued.
"""

import contextlib
import os
import random
import select
import signal
import time
from collections import Counter
from pathlib import Path

import hangs
import roles
import store_checks
import worker
from replay_roles import Writer, lost_blocks

import shmbuf

FAULTS = {
    "kill": signal.SIGKILL,
    "stop": signal.SIGSTOP,
    "interrupt": worker.INTERRUPT,
    "fork": worker.FORK,
    "restart": worker.RESTART,
}


_ORPHAN = roles.Role, "without a parent"
_LAST_OWNER = roles.Owner, "that checks the store"


def name_of(part):
    return f"{part[0].__name__} {part[1]}"


class Campaign:
    """Its processes run flat out, so the scheduler decides where a fault lands."""

    weights = (6, 6, 4, 1, 1)  # of the faults
    slow_share = 1 / 16  # of the rounds, in which the slow roles are waited for

    def __init__(self, seed, directory, stage, patience):
        self.random, self.directory, self.stage = random.Random(seed), directory, stage
        self.tallies = stage.tallies
        self.cast = [
            (kind, n) for kind, tallies in self.tallies.items() for n in range(len(tallies))
        ]
        self.patience = patience
        self.pids = {}
        self.down = {}  # the fault that each is out with
        self.stopped = set()
        self.stopped_guard = None
        self.faults = Counter()
        self.crashes = self.lost_blocks = self.starved = 0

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
                        print(f"{name_of(part)} ended with status {code}")
                        self.crashes += 1
            return True
        return False

    def wait_until_none(self, laggards):
        wait = hangs.Wait(self.patience)
        while late := laggards():
            if wait.has_hung([self.pids[part] for part in late if part in self.pids]):
                raise hangs.Hang(f"{self.describe(late)}\n{wait.report(self.names(), stacks=True)}")
            if wait.has_just_starved():
                print(f"Starved, so the wait goes on: {self.describe(late)}")
                print(wait.report(self.names(), stacks=False))
                self.starved += 1
            self.pause(late)
            self.reap()

    def names(self):
        return {pid: name_of(part) for part, pid in self.pids.items()}

    def describe(self, late):
        down = {name_of(part): fault for part, fault in self.down.items()}
        return f"{', '.join(map(name_of, late))} made no progress, with {down} down"

    def partners(self, kind):
        """Only the owner lifts a halt, and only it writes rows to a store."""
        combination = self.stage.combination
        partners = kind.partners(combination)
        needs_disk = combination.store and (issubclass(kind, Writer) or "Writer" in partners)
        return partners + ("Owner",) * (combination.guard == "halt" or needs_disk)

    def pause(self, late):
        time.sleep(0.004)

    def revive(self):
        self.continue_guard()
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
            name = "calls" if absent.intersection(self.partners(kind)) else "successes"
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
        victims = self.random.randint(1, len(self.cast) * 3 // 4)
        for part in self.random.sample(self.cast, victims):
            (fault,) = self.random.choices(list(FAULTS), self.weights)
            if part in self.pids:
                os.kill(self.pids[part], FAULTS[fault])
                self.faults[part[0].__name__, fault] += 1
                if fault in ("kill", "stop", "restart"):
                    self.down[part] = fault

    def strike_guard(self):
        """A guard that ends is started anew by its owner, from cold, so that is done less often."""
        fault = self.random.choices(("kill", "interrupt", "stop", None), (2, 1, 20, 37))[0]
        pid = self.tallies[roles.Owner][0].guard_pid
        if fault and self.signal_guard(pid, FAULTS[fault]):
            self.faults["the guard's process", fault] += 1
            self.stopped_guard = pid if fault == "stop" else None

    def continue_guard(self):
        if self.stopped_guard:
            self.signal_guard(self.stopped_guard, signal.SIGCONT)
            self.stopped_guard = None

    def signal_guard(self, pid, number):
        """The guard is the owner's child, so its pid may have been reaped and reused."""
        with contextlib.suppress(OSError), open(os.pidfd_open(pid), "rb") as process:
            if os.fsencode(self.directory) in Path(f"/proc/{pid}/cmdline").read_bytes():
                signal.pidfd_send_signal(process.fileno(), number)
                return True
        return False

    def violations(self):
        return self.crashes + self.total(*roles.VIOLATIONS)

    def run(self, faults):
        self.revive()
        self.await_progress()
        while not self.violations() and self.faults.total() < faults:
            if self.stage.combination.guard_process:
                self.strike_guard()
            self.strike()
            self.await_progress()
            self.revive()
            self.linger()
        self.settle()

    def linger(self):
        time.sleep(self.random.random() * 0.03)

    def settle(self):
        self.await_progress()
        owner = roles.Owner, 0
        if self.stage.combination.guard_process:  # which must come back too
            self.wait_until_none(
                lambda: [] if self.violations() or self.tally(owner).guard_pid else [owner]
            )

    def wait_until_all_are_gone(self):
        self.wait_until_none(lambda: list(self.pids) or [_ORPHAN] if self.reap() else [])

    def end(self, fault):
        """Returns the bytes that are left once every process is gone and the name is removed."""
        for part, pid in self.pids.items():
            self.down[part] = fault
            os.kill(pid, FAULTS[fault])
        self.set_going(self.pids)
        self.continue_guard()
        self.wait_until_all_are_gone()
        if self.stage.combination.store:
            self.down[_LAST_OWNER] = "restart"
            self.pids[_LAST_OWNER] = worker.fork(lambda: store_checks.check_store(self.stage))
            self.wait_until_all_are_gone()
        with contextlib.suppress(shmbuf.NotFound), contextlib.ExitStack() as stack:
            stack.callback(shmbuf.unlink, roles.ARENA)
            with shmbuf.attach(roles.ARENA) as arena:
                for key, spec in self.stage.specs.items():
                    if isinstance(spec, shmbuf.ReplaySpec) and not self.stage.combination.store:
                        self.lost_blocks += lost_blocks(arena, key)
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
        waiting = [p for p in late if p in self.pids and p in self.cast and p not in self.stopped]
        if waiting := [p for p in waiting if self.tally(p).calls >= self.tally(p).granted]:
            self.pauses += 1
            needed = {n for kind, _ in waiting for n in self.partners(kind)}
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
        self.continue_guard()
        for part in self.cast:
            if part not in self.down or self.random.random() >= stay_down:
                self.bring_back(part)

    def linger(self):
        pass

    def settle(self):
        self.revive(stay_down=0)
        super().settle()

    def end(self, fault):
        try:
            return super().end(fault)
        finally:
            for bell in (*self.stage.bells.values(), self.stage.idle_bell):
                os.close(bell)
