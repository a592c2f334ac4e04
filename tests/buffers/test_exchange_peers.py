"""Each request gets its own reply, whoever is killed, stopped or interrupted."""

import contextlib
import itertools
import os
import signal
import threading
import time

import psutil
import pytest
from exchange_kit import (
    PATIENCE,
    ask,
    in_thread,
    reply_to,
    request,
    serve,
    specs,
    step,
    until_held,
)
from processes import eventually, finish, run_to_end, running

import shmbuf
from shmbuf.buffers.exchange import state


@pytest.fixture
def arena():
    with shmbuf.allocate("run", specs(clients=3)) as arena:
        yield arena


def stop(process):
    os.kill(process.pid, signal.SIGSTOP)
    until_stopped(process)


def until_stopped(process):
    eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


def kill(process):
    process.kill()
    process.join()


def ask_and_stay(exchange, number):
    ask(exchange, number)
    signal.pause()


def take_and_stop(exchange):
    with exchange.gather() as requests:
        signal.raise_signal(signal.SIGSTOP)
        requests.reply(reply_to(requests))


def ask_many(exchange, first):
    for number in range(first, first + 300):
        ask(exchange, number)


def test_processes_get_their_own_replies_and_the_server_hears_when_they_have_left(arena):
    server, seen = arena.exchange(), {0: [], 1: [], 2: []}
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(running(ask_many, arena.exchange(client=c), 1000 * c, method=how))
            for c, how in enumerate(["fork", "fork", "spawn"])
        ]
        rows = serve(server, at_least=3, wait=PATIENCE)
        with pytest.raises(shmbuf.Closed, match="clients of 'exchange' have all left"):
            while True:
                rows += serve(server)
        for client in clients:
            finish(client)
    for env, number, fresh in rows:
        seen[env].append(number)
        assert fresh == (number % 1000 == 0)
    assert seen == {c: list(range(1000 * c, 1000 * c + 300)) for c in range(3)}


def test_a_dead_servers_requests_go_to_the_one_that_stands_by(arena):
    asked, standby = in_thread(ask, arena.exchange(), 7), arena.exchange()
    with running(take_and_stop, arena.exchange()) as first:
        until_stopped(first)
        with pytest.raises(shmbuf.Timeout, match="another process is its server"):
            standby.gather(timeout=0)
        served = in_thread(serve, standby)
    assert served.result() == [(0, 7, True)]
    asked.result()


def test_the_next_server_takes_over_from_one_that_leaves_and_starts_afresh(arena):
    client = arena.exchange()
    with shmbuf.attach("run") as first:
        assert [step(client, first.exchange(), n)[0][2] for n in range(2)] == [True, False]
    with pytest.raises(shmbuf.Closed, match="servers of 'exchange' have all left"):
        ask(client, 1, timeout=0)
    for _ in range(2):
        with shmbuf.attach("run") as successor:
            with pytest.raises(shmbuf.Timeout, match="no request"):
                successor.exchange().gather(timeout=0)
            assert [step(client, successor.exchange(), n)[0][2] for n in range(2)] == [True, False]


def test_a_client_hears_once_of_the_last_servers_death(arena):
    client = arena.exchange()
    asked = in_thread(ask, client, 1)
    with running(take_and_stop, arena.exchange()) as server:
        until_stopped(server)
    with pytest.raises(shmbuf.PeerDied, match="last of the servers"):
        asked.result()
    with pytest.raises(shmbuf.Timeout, match="has no server"):
        ask(client, 2, timeout=0)
    assert step(client, arena.exchange(), 3) == [(0, 3, True)]


def test_a_server_hears_once_of_the_last_clients_death(arena):
    server = arena.exchange()
    with running(ask_and_stay, arena.exchange(), 1):
        serve(server)
    with pytest.raises(shmbuf.PeerDied, match="last of the clients"):
        server.gather()
    with pytest.raises(shmbuf.Timeout, match="has no client"):
        server.gather(timeout=0)
    assert step(arena.exchange(client=0), server, 2) == [(0, 2, True)]


def test_a_stopped_servers_late_reply_never_reaches_a_successor(arena):
    with (
        running(ask, arena.exchange(client=1), 1) as client,
        running(lambda: (take_and_stop(arena.exchange()), serve(arena.exchange()))) as server,
    ):
        until_stopped(server)
        kill(client)
        asked = in_thread(ask, arena.exchange(client=1), 2)
        eventually(lambda: arena.stats()["exchange"].written == 2)
        os.kill(server.pid, signal.SIGCONT)
        asked.result()
        finish(server)


@pytest.mark.parametrize("strike", [kill, stop])
def test_gather_does_not_wait_for_a_dead_or_stopped_client(arena, strike, monkeypatch):
    monkeypatch.setattr(state, "_SUSPECT_SECONDS", 0.15)
    server, other = arena.exchange(), arena.exchange(client=1)
    with running(ask_and_stay, arena.exchange(client=0), 1) as client:
        serve(server)
        strike(client)
        asked = [in_thread(ask, handle, 2) for handle in (other, arena.exchange(client=2))]
        until_held(arena, 2)
        assert len(serve(server, at_least=3, wait=1e9, timeout=None)) == 2
        for each in asked:
            each.result()


def test_stats_tell_a_hung_client_from_one_that_waits(arena):
    with running(ask_and_stay, arena.exchange(client=2), 1) as hung:
        serve(arena.exchange())
        eventually(lambda: arena.stats()["exchange"].read == 1)
        waiting = in_thread(ask, arena.exchange(client=0), 2)
        until_held(arena, 1)
        posted = time.monotonic()

        def has_been_heard_again():
            stats = arena.stats()["exchange"]
            return stats.silent_seconds[0] < time.monotonic() - posted - 0.05 and stats

        stats = eventually(has_been_heard_again)
        assert stats.client_pids == (os.getpid(), None, hung.pid)
        assert stats.silent_seconds[1] is None
        assert stats.silent_seconds[0] < stats.silent_seconds[2] == stats.longest_silence
        assert arena.stats(flat=True)["exchange/longest_silence"] >= stats.longest_silence
        serve(arena.exchange())
        waiting.result()


def test_a_forked_child_has_none_of_its_parents_requests_places_or_turn(arena):
    client, server = arena.exchange(), arena.exchange()
    asked = in_thread(ask, client, 1)

    def child():
        with requests, pytest.raises(shmbuf.Closed):
            requests.reply(reply_to(request(99)))
        with pytest.raises(shmbuf.Timeout, match="another process is its server"):
            server.gather(timeout=0)
        ask(client, 2)

    with server.gather() as requests, running(child) as process:
        assert serve(server) == [(1, 2, True)]
        finish(process)
        requests.reply(reply_to(requests))
    asked.result()


@contextlib.contextmanager
def signalled(handler, when):
    """Runs the handler in this thread, as a signal's, once the condition holds."""
    before, here = signal.signal(signal.SIGUSR1, handler), threading.get_ident()
    sent = in_thread(lambda: (eventually(when), signal.pthread_kill(here, signal.SIGUSR1)))
    try:
        yield
    finally:
        sent.result()
        signal.signal(signal.SIGUSR1, before)


def test_ctrl_c_ends_both_waits_and_withdraws_the_request(arena):
    client, server = arena.exchange(), arena.exchange()
    with (
        signalled(signal.default_int_handler, lambda: arena.stats()["exchange"].readers_waited),
        pytest.raises(KeyboardInterrupt),
    ):
        server.gather()
    step(client, server, 1)
    with (
        signalled(signal.default_int_handler, lambda: arena.stats()["exchange"].held),
        pytest.raises(KeyboardInterrupt),
    ):
        client.ask(request(2))
    assert arena.stats()["exchange"].held == 0
    assert step(client, server, 3) == [(0, 3, True)]


def test_a_signal_handler_that_asks_as_the_same_client_gets_an_error(arena):
    client = arena.exchange()
    with (
        signalled(lambda *_: ask(client, 2), lambda: arena.stats()["exchange"].held),
        pytest.raises(shmbuf.ShmbufError, match="signal handler"),
    ):
        client.ask(request(1))


def test_busy_peers_notice_that_the_owner_has_died():
    def own():
        with shmbuf.allocate("run", specs()):
            signal.pause()

    with running(own) as owner, shmbuf.attach("run", timeout=PATIENCE) as arena:
        client, server = arena.exchange(), arena.exchange()
        served = in_thread(lambda: [serve(server) for _ in itertools.count()])
        ask(client, 1)
        kill(owner)
        for call in (lambda: [ask(client, 1) for _ in itertools.count()], served.result):
            with pytest.raises(shmbuf.PeerDied, match="owner"):
                call()


def test_a_kept_arenas_clients_go_on_with_the_owner_that_adopts_it():
    def adopt(described):
        return shmbuf.allocate("run", described, keep=True, if_exists="adopt")

    def own():
        with adopt(specs()) as arena:
            serve(arena.exchange())

    adopt(specs()).close()
    with shmbuf.attach("run") as arena:
        client = arena.exchange()
        asked = in_thread(ask, client, 1)
        run_to_end(own)
        asked.result()
        with pytest.raises(shmbuf.SchemaError, match="clients = 2, not 3"):
            adopt(specs(clients=3))
        with adopt(specs()) as owner:
            with pytest.raises(shmbuf.Timeout):
                owner.exchange().gather(timeout=0)
            assert step(client, owner.exchange(), 2) == [(0, 2, True)]
