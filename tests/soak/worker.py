"""One process of the campaign: it plays a role, and takes the signals that it is sent."""

import ctypes
import os
import random
import signal
import time
import traceback

import aim
import roles

import shmbuf

INTERRUPT, FORK, RESTART = signal.SIGINT, signal.SIGUSR1, signal.SIGTERM
_HANDLED = {INTERRUPT, FORK, RESTART}
_PR_SET_PDEATHSIG = 1
_GUARD_NICENESS = 10
# What a peer is told when another has just died, left or stopped.
_NEWS = (shmbuf.Timeout, shmbuf.PeerDied, shmbuf.Closed, shmbuf.NotFound)
# A forked child holds its dead parent's locks until it first runs.
# A writer whose buffer may drop no rows has to wait while the limit is squeezed.
_NEWS += (shmbuf.BudgetExceeded,)
_STILL_HELD = ("has a live owner", "a live writer holds", "live clients hold", "another live peer")


def start(kind, number, stage, seed):
    return fork(lambda: Worker(kind, number, stage, random.Random(seed)).run())


def fork(work):
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    if not (pid := os.fork()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setpgrp()  # the kernel hangs up on a group with stopped members once its shell exits
        _exit_after(work)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
    return pid


def _exit_after(work):
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Worker:
    def __init__(self, kind, number, stage, chance):
        self.kind, self.number, self.stage, self.chance = kind, number, stage, chance
        self.tally = stage.tallies[kind][number]
        self.call = aim.Aim(self.tally, chance).call
        self.role = None
        self.in_step = self.leaving = False
        self.deferred = []

    def run(self):
        for number in _HANDLED:
            signal.signal(number, self.on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
        combination = self.stage.combination
        if combination.guard_process and not (combination.aimed or self.kind is roles.Owner):
            os.nice(_GUARD_NICENESS)  # or the guard, which the owner starts, would never run
        while self.await_turn():
            try:
                self.role = self.role or self.call(self.join)
                self.step()
            except KeyboardInterrupt:
                pass
            except shmbuf.ShmbufError as error:
                if not self.is_expected(error):
                    raise
                time.sleep(self.stage.timeout / 10)
            if self.role:
                self.role.lease = None
            self.tally.calls += 1
        if self.role:
            self.role.arena.close()

    def is_expected(self, error):
        texts = _STILL_HELD + ("has halted",) * (self.stage.combination.guard == "halt")
        return isinstance(error, _NEWS) or any(text in str(error) for text in texts)

    def await_turn(self):
        """Returns whether to go on."""
        while (
            self.stage.combination.aimed
            and not self.leaving
            and self.tally.calls >= self.tally.granted
        ):
            os.eventfd_write(self.stage.idle_bell, 1)
            os.read(self.stage.bells[self.kind, self.number], 8)
        return not self.leaving

    def join(self):
        return self.kind(self.number, self.stage, self.chance, self.call)

    def step(self):
        try:
            self.in_step = True
            while self.deferred:
                self.on_signal(self.deferred.pop(), None)
            self.call(self.role.step)
            self.tally.successes += 1
        finally:
            self.in_step = False

    def on_signal(self, number, frame):
        if number == RESTART:
            self.leaving = True
        elif not self.in_step:
            self.deferred.append(number)
        elif number == INTERRUPT:
            self.in_step = False
            raise KeyboardInterrupt
        else:
            self.in_step = False
            if not (child := os.fork()):
                _exit_after(self.role.as_forked_child)
            self.tally.errors += os.waitpid(child, 0)[1] != 0
            self.in_step = True
