"""Handing a slot to another process, and what waiting for one costs."""

import contextlib
import gc
import itertools
import time
from functools import partial

import numpy as np
import pytest

import shmbuf
from bench import channels, limits
from bench.lines import Line
from bench.report import quantity
from bench.run import LIMIT, OURS, allocate
from bench.timing import Turn, spin
from bench.workers import Worker

LARGE_WORDS = 8 << 20
LARGE = "large slots"


def asker(out, back):
    """Sends numbers, each after the echo of the last, and notes when each send began."""
    with contextlib.ExitStack() as stack:
        send, receive, clock = out.sender(stack), back.receiver(stack), time.monotonic_ns
        numbers = itertools.count(1)
        gc.disable()

        def ask(count, pause):
            began = []
            for number in itertools.islice(numbers, count):
                if pause:
                    spin(pause)
                began.append(clock())
                send(number)
                assert receive() == number
            return np.array(began)

        yield ask


def echoer(out, back):
    """Sends each number back, and notes when it had it in hand."""
    with contextlib.ExitStack() as stack:
        receive, send, clock = out.receiver(stack), back.sender(stack), time.monotonic_ns
        gc.disable()

        def echo(count):
            arrived = []
            for _ in range(count):
                number = receive()
                arrived.append(clock())
                send(number)
            return np.array(arrived)

        yield echo


def exchange(stack, asks, echoes, count, pause, channel_pair=()):
    asking = stack.enter_context(Worker(asks, *channel_pair, core=0))
    echoing = stack.enter_context(Worker(echoes, *channel_pair, core=1))

    def play():
        echoing.tell(count)
        began = asking.ask(count, pause)
        return (echoing.answer() - began)[1:] / 1e9

    return Turn(play)


# The ring's waiter spins before it sleeps, which only the first of these rewards.
@pytest.mark.parametrize(
    ("pause", "count", "when"),
    [(0, 1500, "back to back"), (300e-6, 250, "to a sleeper")],
    ids=["busy", "asleep"],
)
def test_ring_hand_over(run, race, pause, count, when):
    words = run.fit(channels.ring_specs, LARGE_WORDS, copies=2, step=512)
    with contextlib.ExitStack() as stack:
        pairs = {
            OURS: (channels.Ring(stack), channels.Ring(stack)),
            LARGE: (channels.Ring(stack, words), channels.Ring(stack)),
        }
        pairs |= {kind.name: (kind(stack), kind(stack)) for kind in run.available(channels.PEERS)}
        count = run.scaled(count, least=20)
        turns = {n: exchange(stack, asker, echoer, count, pause, pair) for n, pair in pairs.items()}
        if pause:  # back to back, a waiter that spins needs no wake-up
            bare = limits.FutexPair()
            turns[LIMIT] = exchange(stack, bare.asker, bare.echoer, count, pause)
        times = race.times(turns)
    large = {OURS: times.pop(LARGE)}
    case = f"Ring hand-over {when}, slot of"
    race.record(
        Line.of(f"{case} 8 B", times, faster=1),
        Line.of(
            f"{case} {quantity(8 * words, 'B')}",
            times | large,
            faster=1,
            reduced=words < LARGE_WORDS,
        ),
    )


def test_ring_polls(race, one_core):
    with allocate(channels.ring_specs(1)) as arena, shmbuf.attach(arena.name) as other_peer:
        ring, write = arena.ring(), other_peer.ring().write

        def pair():
            with write(clear=False) as slot:
                slot["words"][-1] = 7
            with ring.read() as slot:
                return slot["words"][-1]

        def pair_and_raise():
            try:
                pair()
                raise shmbuf.Timeout("nothing")
            except shmbuf.Timeout as error:
                return type(error)

        def poll():
            try:
                ring.read(timeout=0)
            except shmbuf.Timeout as error:
                return type(error)

        def turn(call, expected):
            return race.calls(OURS, call, 2000, partial(np.testing.assert_equal, expected))

        assert pair() == 7
        pairs, raising = "a write and a read", "a write, a read and a raise"
        turns = {OURS: turn(poll, shmbuf.Timeout), raising: turn(pair_and_raise, shmbuf.Timeout)}
        times = race.times(turns | {"len": turn(partial(len, ring), 0), pairs: turn(pair, 7)})
    race.record(
        Line.of("An empty ring.read(timeout=0)", {name: times[name] for name in turns}, within=1),
        Line.of("len(ring)", {OURS: times["len"], pairs: times[pairs]}, within=1),
    )


def waiter(channel):
    with contextlib.ExitStack() as stack:
        receive = channel.receiver(stack)

        def wait():
            wall, processor = time.perf_counter(), time.process_time()
            number = receive()
            return number, (time.process_time() - processor) / (time.perf_counter() - wall)

        yield wait


def test_ring_idle_waiter(run, race):
    with contextlib.ExitStack() as stack:
        channel = channels.Ring(stack)
        worker, send = stack.enter_context(Worker(waiter, channel)), channel.sender(stack)
        numbers = itertools.count(1)

        def idle():
            worker.tell()
            time.sleep(max(0.1, 1.2 * run.scale))
            send(number := next(numbers))
            received, share = worker.answer()
            assert received == number
            return share

        shares = race.times({OURS: Turn(idle)}, count=3)
    race.record(Line.of("Ring: an idle waiter's share of a core", shares, unit="%", under=0.01))
