"""Central inference with a trivial env: steps a second, their CPU time, and idle waits."""

import contextlib
import time

import numpy as np
import pytest

import shmbuf
from bench import exchanges
from bench.lines import Line
from bench.run import OURS
from bench.timing import Turn
from bench.workers import Worker

pytestmark = pytest.mark.skipif(
    not hasattr(shmbuf, "ExchangeSpec"), reason="this commit has no exchange"
)
CLIENTS = 8


def start(stack, kind, clients):
    """Returns a function that makes every client take some steps, and gives the CPU time of all."""
    way, cores = kind(stack, clients), (0, 1) if clients == 1 else (None, None)
    workers = [Worker(way.server, core=cores[0])]
    workers += [Worker(way.client, number, core=cores[1]) for number in range(clients)]
    for worker in workers:
        stack.enter_context(worker)

    def play(steps):
        for worker in workers:
            worker.tell(steps)
        return sum(worker.answer() for worker in workers)

    return play


def seconds_of(play, steps):
    started = time.perf_counter()
    play(steps)
    return time.perf_counter() - started


def test_exchange_steps(run, race):
    def rate(play, steps):
        steps = run.scaled(steps, least=10)
        return Turn(lambda: CLIENTS * steps / seconds_of(play, steps))

    bare = exchanges.Futexes, exchanges.TwoRings
    with contextlib.ExitStack() as stack:
        turns = {OURS: rate(start(stack, exchanges.Exchange, CLIENTS), 2000)}
        turns |= {kind.name: rate(start(stack, kind, CLIENTS), 1000) for kind in bare}
        for kind in run.available([exchanges.VectorEnv]):
            turns[kind.name] = rate(kind(stack, CLIENTS).run, 150)
        rates = race.times(turns)
    vector_env = {name: rates.pop(name) for name in [exchanges.VectorEnv.name] if name in rates}
    case = f"Exchange: steps of {CLIENTS} clients"
    race.record(
        Line.of(case, {OURS: rates[OURS], **vector_env}, unit="/s", faster=8),
        Line.of(f"{case}, beside loops written by hand", rates, unit="/s", faster=1),
    )


def test_exchange_round_trip(run, race):
    steps = run.scaled(8000, least=100)

    def turn(play):
        return Turn(lambda: seconds_of(play, steps) / steps)

    with contextlib.ExitStack() as stack:
        kinds = exchanges.Exchange, exchanges.Spinning
        times = race.times({k.name: turn(start(stack, k, 1)) for k in kinds}, run.many_rounds)
    race.record(Line.of("Exchange: a step of one client", times, within=1.3))


def test_exchange_with_ten_times_the_clients(run, race):
    def turn(clients):
        play, steps = start(stack, exchanges.Exchange, clients), run.scaled(24_000 // clients, 10)
        return Turn(lambda: play(steps) / (steps * clients))

    with contextlib.ExitStack() as stack:
        times = race.times({OURS: turn(10 * CLIENTS), f"{CLIENTS} clients": turn(CLIENTS)})
    race.record(Line.of(f"Exchange: CPU of a step, {10 * CLIENTS} clients", times, within=1.5))


def idler(exchange, serves):
    def wait(seconds):
        wall, processor = time.perf_counter(), time.process_time()
        with pytest.raises(shmbuf.Timeout):
            if serves:
                exchange.gather(timeout=seconds)
            exchange.ask({"obs": np.zeros((1, 4), int)}, timeout=seconds)
        return (time.process_time() - processor) / (time.perf_counter() - wall)

    yield wait


def test_exchange_idle_waiters(run, race):
    """Each side waits for a live peer, which is busy elsewhere."""
    with contextlib.ExitStack() as stack:
        arenas = [exchanges.Exchange(stack, CLIENTS).arena for _ in range(2)]
        server, client, *peers = (
            stack.enter_context(Worker(idler, arena.exchange(), serves))
            for arena, serves in zip(arenas * 2, (True, False, False, True), strict=True)
        )
        for worker in (server, client, *peers):
            worker.ask(0)

        def idle():
            for worker in (server, client):
                worker.tell(max(0.1, 0.8 * run.scale))
            return max(server.answer(), client.answer())

        shares = race.times({OURS: Turn(idle)}, count=2)
    case = "Exchange: an idle server's or client's share of a core"
    race.record(Line.of(case, shares, unit="%", under=0.005))
