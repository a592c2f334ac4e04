"""A client or the server of an exchange, struck at any step of a request or a reply."""

import contextlib

import pytest
from crash_scenes import Scene
from crash_victim import Victim, shared_numbers
from exchange_kit import PATIENCE, ask, in_thread, numbers_in, reply_to, serve, specs
from processes import eventually

import shmbuf


class Asking(Scene):
    """The victim's first request times out, unless it is stopped there. Its second is answered."""

    spec = specs(clients=2, envs=2)["exchange"]

    def __init__(self, stack):
        super().__init__(stack)
        self.server, self.other = self.arena.exchange(), self.arena.exchange(client=1)
        self.rows = []
        self.first_is_over = shared_numbers(1)
        self.other_asks = in_thread(self.ask_as_the_other)  # so that some client is always alive
        self.serving = in_thread(self.keep_serving)
        stack.callback(self.serving.result)
        stack.callback(self.arena.close)

    def ask_as_the_other(self):
        eventually(lambda: self.first_is_over[0])
        ask(self.other, 50, 50)

    def keep_serving(self):
        with contextlib.suppress(shmbuf.Closed):
            eventually(lambda: self.first_is_over[0])
            eventually(lambda: self.arena.stats()["buffer"].client_pids[1])
            while True:
                self.rows += serve(self.server, timeout=None)

    def act(self, arm):
        client = self.arena.exchange(client=0)
        arm()
        with contextlib.suppress(shmbuf.Timeout):
            ask(client, 1, 1, timeout=0)
        self.first_is_over[0] = 1
        ask(client, 2, 2)

    def while_stopped(self):
        self.first_is_over[0] = 1
        self.other_asks.result()
        ask(self.other, 51, 51)
        with pytest.raises(shmbuf.NoFreeLane):
            ask(self.arena.exchange(client=0), 0, 0)

    def afterwards(self, killed):
        self.first_is_over[0] = 1
        self.other_asks.result()
        successor = self.arena.exchange(client=0)
        for number in (3, 4):
            ask(successor, number, number)
        eventually(lambda: (1, 4, False) in self.rows)
        rows = [(number, fresh) for env, number, fresh in self.rows if env == 0]
        assert rows[-2:] == [(3, True), (4, False)] and rows[0][1]


class Serving(Scene):
    """While the victim is stopped, one client dies, and its successor asks something else."""

    spec = specs(clients=2)["exchange"]

    def __init__(self, stack):
        super().__init__(stack)
        self.patient = in_thread(self.ask_until_answered, self.arena.exchange(client=0), 1)
        self.held(1)
        self.doomed = Victim(lambda: ask(self.arena.exchange(client=1), 2))
        stack.callback(lambda: self.successor or self.doomed.close())
        self.held(2)
        self.successor = None

    def held(self, count):
        eventually(lambda: self.arena.stats()["buffer"].held == count)

    def ask_until_answered(self, client, number):
        while True:
            with contextlib.suppress(shmbuf.PeerDied, shmbuf.Closed):
                return ask(client, number)

    def act(self, arm):
        server = self.arena.exchange()
        arm()
        with server.gather(timeout=PATIENCE) as requests:
            assert set(numbers_in(requests)) <= {1, 2, 3}
            requests.reply(reply_to(requests))

    def replace_client(self):
        self.doomed.close()
        self.successor = in_thread(self.ask_until_answered, self.arena.exchange(client=1), 3)
        eventually(lambda: self.arena.stats()["buffer"].written >= 3)

    def while_stopped(self):
        self.replace_client()
        with pytest.raises(shmbuf.Timeout, match="another process"):
            self.arena.exchange().gather(timeout=0)

    def afterwards(self, killed):
        if not self.successor:
            self.replace_client()
        while not (self.patient.done() and self.successor.done()):
            with contextlib.suppress(shmbuf.Timeout):
                assert all(fresh for *_, fresh in serve(self.arena.exchange(), timeout=0.01))
        self.patient.result()
        self.successor.result()
