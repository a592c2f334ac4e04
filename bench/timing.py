"""Contenders take turns, so that a drift in the machine's speed reaches all of them alike."""

import abc
import gc
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bench.lines import Line
from bench.run import OURS, SMALL_PAGES


class Turn(NamedTuple):
    """``play`` does the work and returns its figures. ``check`` follows it, off the clock."""

    play: Callable
    check: Callable = lambda: None


class SelfTimed(abc.ABC):
    """A call that times itself, so that Python's own time is left out."""

    @abc.abstractmethod
    def times(self, count):
        """As `time_calls`."""

    def __call__(self):
        return self.times(1)[1]


def time_calls(call, count):
    """The seconds of each call, with one reading of the clock in each, and the last result."""
    if isinstance(call, SelfTimed):
        return call.times(count)
    clock, result = time.perf_counter_ns, None
    stamps = []
    note = stamps.append
    gc.disable()
    try:
        note(clock())
        for _ in itertools.repeat(None, count):
            result = call()
            note(clock())
    finally:
        gc.enable()
    return np.diff(stamps) / 1e9, result


def timed(call, count, check=lambda result: None):
    """A turn's figure is its fastest call, since it has too few for a median."""

    def play():
        seconds, result = time_calls(call, count)
        check(result)
        return seconds.min()

    return Turn(play)


def time_calls_until(deadline, call, check=lambda result: None, burst=128):
    """The seconds of each call. The last result of each burst is checked between the timings."""
    bursts = []
    while not bursts or time.monotonic() < deadline:
        seconds, result = time_calls(call, burst)
        bursts.append(seconds)
        check(result)
    return np.concatenate(bursts)


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def wait_for(condition, what):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.002)


class Calls:
    """A turn of ``count`` calls, or with ``most_seconds``, of as many as fit in that time."""

    def __init__(self, call, count, check=lambda result: None, most_seconds=None):
        self._call, self._check, self._result = call, check, None
        self._count, self.made = count, 0
        if most_seconds:
            self.made = min(count, 3)
            each = time_calls(call, self.made)[0].min()
            self._count = min(count, max(2, int(most_seconds / each)))

    def play(self):
        seconds, self._result = time_calls(self._call, self._count)
        self.made += self._count
        return seconds

    def check(self):
        result, self._result = self._result, None
        self._check(result)


class Race:
    """One benchmark. pytest-benchmark drives the rounds, and records shmbuf's turn of each."""

    def __init__(self, benchmark, run):
        self._benchmark, self._run = benchmark, run
        self.lines = []

    def calls(self, name, call, count, check=lambda result: None):
        """shmbuf's count is fixed, so that saved runs compare. A slow peer's is cut short."""
        limit = None if name in (OURS, SMALL_PAGES) else self._run.turn_seconds / 2
        return Calls(call, self._run.scaled(count, least=min(count, 4)), check, limit)

    def rounds(self, turns, count=None):
        """What each turn returned in each round, after one round of warming up."""
        results = {name: [] for name in turns}
        ours, *others = turns

        def play(name):
            results[name].append(turns[name].play())

        def play_others():
            for name in others:
                play(name)
                turns[name].check()
            others.reverse()  # so that nobody always inherits the same contender's cache

        if self._benchmark.disabled:
            raise RuntimeError("the suite needs its rounds: leave out --benchmark-disable")
        self._benchmark.pedantic(
            lambda: play(ours),
            setup=play_others,
            teardown=turns[ours].check,
            rounds=count or self._run.rounds,
            warmup_rounds=1,
        )
        return {name: played[1:] for name, played in results.items()}

    def times(self, turns, count=None):
        """The seconds of every call of each contender."""
        return {name: np.hstack(played) for name, played in self.rounds(turns, count).items()}

    def record(self, *lines: Line):
        self.lines += lines
        self._benchmark.extra_info["lines"] = [line.to_dict() for line in self.lines]
