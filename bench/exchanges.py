"""Ways for clients to get their actions from one server, with a trivial env and policy.

Each is made before the fork. `client` and `server` are jobs for a `Worker`, whose question is the
number of steps for each client. An observation counts its env's steps, which checks the replies.
"""

import ctypes
import mmap
import platform
import time

import numpy as np

import shmbuf
from bench.run import OURS, allocate

OBS, ACTION = {"obs": shmbuf.Field(4, "int64")}, {"action": shmbuf.Field((), "int64")}


def policy(obs):
    return obs[:, 0] + 1


def timed(run, obs=None):
    """Makes ``run`` a worker's answer, which is the CPU time that it took."""

    def answer(steps):
        before, started = obs is None or obs[0, 0], time.process_time()
        run(steps)
        assert obs is None or obs[0, 0] == before + steps
        return time.process_time() - started

    return answer


class Exchange:
    name = OURS

    def __init__(self, stack, clients):
        spec = shmbuf.ExchangeSpec(OBS, ACTION, clients=clients)
        self.clients, self.arena = clients, stack.enter_context(allocate({"exchange": spec}))

    def client(self, number):
        exchange, obs = self.arena.exchange(client=number), np.zeros((1, 4), np.int64)

        def run(steps):
            for _ in range(steps):
                obs[:, 0] = exchange.ask({"obs": obs})["action"]

        yield timed(run, obs)

    def server(self):
        exchange = self.arena.exchange()

        def run(steps):
            left = steps * self.clients
            while left:
                with exchange.gather() as requests:
                    requests.reply({"action": (action := policy(requests["obs"]))})
                left -= len(action)

        yield timed(run)


class TwoRings:
    """The server goes through the clients in lockstep, since it cannot wait for several rings."""

    name = "two rings for each client"

    def __init__(self, stack, clients):
        specs = {f"obs{n}": shmbuf.RingSpec(OBS, slots=2) for n in range(clients)}
        specs |= {f"action{n}": shmbuf.RingSpec(ACTION, slots=2) for n in range(clients)}
        self.clients, self.arena = clients, stack.enter_context(allocate(specs))

    def _rings(self, number):
        return self.arena.ring(f"obs{number}"), self.arena.ring(f"action{number}")

    def client(self, number):
        (out, back), obs = self._rings(number), np.zeros((1, 4), np.int64)

        def run(steps):
            for _ in range(steps):
                with out.write(clear=False) as slot:
                    slot["obs"][:] = obs
                with back.read() as slot:
                    obs[:, 0] = slot["action"]

        yield timed(run, obs)

    def server(self):
        rings, obs = list(map(self._rings, range(self.clients))), np.zeros((self.clients, 4), int)

        def run(steps):
            for _ in range(steps):
                for number, (ring, _) in enumerate(rings):
                    with ring.read() as slot:
                        obs[number] = slot["obs"]
                for action, (_, ring) in zip(policy(obs), rings, strict=True):
                    with ring.write(clear=False) as slot:
                        slot["action"][...] = action

        yield timed(run)


class _Bare:
    """A cache line for each client's request and one for its reply. Word 0 counts the steps."""

    def __init__(self, stack, clients):
        self.clients, memory = clients, mmap.mmap(-1, 64 * (2 * clients + 1))
        lines = np.frombuffer(memory, np.int64).reshape(-1, 8)
        self.requests, self.replies, self.bell = lines[:clients], lines[clients:-1], lines[-1]


class Spinning(_Bare):
    """For one client. It copies nothing out, and neither side ever sleeps."""

    name = "bare spinning loop"

    def client(self, number):
        obs, asked, answered = (
            np.zeros((1, 4), np.int64),
            self.requests[0].data,
            self.replies[0].data,
        )
        shared_obs, shared_action = self.requests[:, 1:5], self.replies[:, 1]

        def run(steps):
            for step in range(asked[0] + 1, asked[0] + 1 + steps):
                shared_obs[:] = obs
                asked[0] = step
                while answered[0] != step:
                    pass
                obs[:, 0] = shared_action

        yield timed(run, obs)

    def server(self):
        asked, answered = self.requests[0].data, self.replies[0].data
        shared_obs, shared_action = self.requests[:, 1:5], self.replies[:, 1]

        def run(steps):
            for step in range(answered[0] + 1, answered[0] + 1 + steps):
                while asked[0] != step:
                    pass
                shared_action[:] = policy(shared_obs)
                answered[0] = step

        yield timed(run)


_FUTEX, _WAIT, _WAKE = {"x86_64": 202, "aarch64": 98}[platform.machine()], 0, 1
_syscall = ctypes.CDLL(None).syscall
_SLEEP = (ctypes.c_long * 2)(0, 10**7)  # Python has no fence, so a wake-up could be lost


class Futexes(_Bare):
    name = "bare futex loop"

    def client(self, number):
        obs, line, back = np.zeros((1, 4), np.int64), self.requests[number], self.replies[number]
        asked, answered, bell = line.data, back.data, self.bell.data
        shared_obs, shared_action = line[1:5], back[1:2]
        at_bell, at_reply = (ctypes.c_void_p(each.ctypes.data) for each in (self.bell, back))

        def run(steps):
            for step in range(asked[0] + 1, asked[0] + 1 + steps):
                shared_obs[:] = obs
                asked[0], bell[0] = step, 1
                _syscall(_FUTEX, at_bell, _WAKE, 1)
                while answered[0] != step:
                    _syscall(_FUTEX, at_reply, _WAIT, step - 1, _SLEEP)
                obs[:, 0] = shared_action

        yield timed(run, obs)

    def server(self):
        asked, answered, bell = self.requests[:, 0], self.replies[:, 0], self.bell.data
        shared_obs, shared_action = self.requests[:, 1:5], self.replies[:, 1]
        at_bell, *at_reply = (ctypes.c_void_p(x.ctypes.data) for x in (self.bell, *self.replies))

        def run(steps):
            left = steps * self.clients
            while left:
                bell[0] = 0
                if not len(waiting := (asked != answered).nonzero()[0]):
                    _syscall(_FUTEX, at_bell, _WAIT, 0, _SLEEP)
                    continue
                shared_action[waiting] = policy(shared_obs[waiting])
                answered[waiting] += 1
                for number in waiting.tolist():
                    _syscall(_FUTEX, at_reply[number], _WAKE, 1)
                left -= len(waiting)

        yield timed(run)


class VectorEnv:
    """It starts its own workers, and its server is the process that calls `run`."""

    name, module, quick = "Gymnasium's AsyncVectorEnv", "gymnasium", True

    def __init__(self, stack, clients):
        import gymnasium as gym

        class Counting(gym.Env):
            observation_space = gym.spaces.Box(0, 1 << 60, (4,), np.int64)
            action_space = gym.spaces.Discrete(1 << 60)

            def reset(self, **_):
                self.obs = np.zeros(4, np.int64)
                return self.obs, {}

            def step(self, action):
                self.obs[0] = action
                return self.obs, 0.0, False, False, {}

        self._envs = gym.vector.AsyncVectorEnv([Counting] * clients, copy=False, context="fork")
        stack.callback(self._envs.close)
        self._obs = self._envs.reset()[0]

    def run(self, steps):
        expected = self._obs[:, 0] + steps
        for _ in range(steps):
            self._obs = self._envs.step(policy(self._obs))[0]
        assert (self._obs[:, 0] == expected).all()
