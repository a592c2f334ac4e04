"""The cases that both this checkout and the last release play, each in a process of its own.

A case sets up, yields the call to time, and checks that call's last result.
"""

import contextlib
import itertools
import tempfile
import tracemalloc

import numpy as np

import shmbuf
from bench.timing import time_calls
from shmbuf import BatchSpec, Episodes, Field, ReplaySpec, RingSpec, WeightsSpec

# The envs, the observation, the capacity and the rows of a sample.
ROWS = {
    "small": (1, Field(17), 1 << 19, 256),
    "G1": (2048, Field(199), 1 << 17, 8192),
    "frames": (8, Field((84, 84), "uint8"), 1 << 14, 32),
}
_CYCLE = 16  # steps, after which the observations start again


def _steps(size):
    """A cycle of steps that join up, in which one env's episode ends."""
    envs, field, _, _ = ROWS[size]
    random = np.random.default_rng(0)
    obs = random.integers(0, 255, (_CYCLE, envs, *field.shape)).astype(field.dtype)
    for step in range(_CYCLE):
        ends = (np.arange(envs) == 0) & (step == 0)
        rows = {"obs": obs[step], "next_obs": obs[(step + 1) % _CYCLE].copy()}
        rows |= {"action": np.ones((envs, 6), "f4"), "reward": np.ones(envs, "f4")}
        yield rows | {"terminated": ends, "truncated": np.zeros(envs, bool)}


@contextlib.contextmanager
def _filled(size, episodic, writers=1, **more):
    envs, _, capacity, _ = ROWS[size]
    steps = list(_steps(size))
    fields = shmbuf.fields_like(steps[0], batched=True)
    episodes = Episodes() if episodic else None
    spec = ReplaySpec(fields, capacity, envs_per_writer=envs, writers=writers, episodes=episodes)
    cycles = max(1, 256 // (envs * _CYCLE))
    many = {name: np.concatenate([step[name] for step in steps] * cycles) for name in fields}
    with shmbuf.allocate(None, {"replay": spec, **more}) as arena:
        lanes = [arena.replay(lane=lane, seed=0) for lane in range(writers)]
        for _ in range(-(-capacity // (writers * len(many["obs"]))) + 1):
            for replay in lanes:
                replay.add(many)
        yield arena, lanes[0], steps


def adding(size, episodic, writers=1):
    with _filled(size, episodic, writers) as (_, replay, steps):
        add, take, before = replay.add, itertools.cycle(steps).__next__, replay.added
        yield lambda: add(take())
        assert replay.added > before and (replay.sample(64)["reward"] == 1).all()


def sampling(size, n_step, writers=1):
    with _filled(size, n_step > 1, writers) as (_, replay, _):
        count = ROWS[size][3]
        batch = yield lambda: replay.sample(count, n_step=n_step, gamma=1.0)
        assert batch["reward"].max() == n_step


def restoring(size, writers):
    with tempfile.TemporaryDirectory() as folder:
        with _filled(size, True, writers) as (arena, replay, _):
            arena.save(path := f"{folder}/snapshot")
            held = len(replay)

        def restore():
            with shmbuf.restore(None, path) as restored:
                return len(restored.replay())

        assert (yield restore) == held


def looping_over_batches(size):
    batches = BatchSpec("replay", ROWS[size][3], 4)
    with _filled(size, False, batches=batches) as (arena, _, _):
        steps = arena.batches(timeout=60)

        def loop():
            for step in itertools.islice(steps, 8):
                for batch in step:
                    reward = batch["reward"]
            return float(reward[0])

        assert (yield loop) == 1


def looping_over_a_ring(envs):
    fields = {"obs": Field((envs, 24, 98)), "actions": Field((envs, 24, 29))}
    fields |= {"rewards": Field((envs, 24)), "dones": Field((envs, 24))}
    rollout = {name: np.ones(field.shape, "f4") for name, field in fields.items()}
    with shmbuf.allocate(None, {"ring": RingSpec(fields, 4)}) as arena:
        ring = arena.ring()

        def loop():
            for _ in range(8):
                with ring.write() as slot:
                    for name, value in rollout.items():
                        slot[name] = value
                with ring.read() as slot:
                    obs = slot["obs"]
            return float(obs[-1, -1, -1])

        assert (yield loop) == 1


def reading_weights(mib):
    with shmbuf.allocate(None, {"w": WeightsSpec({"w": Field(mib << 18)})}) as arena:
        weights, own = arena.weights(), {"w": np.ones(mib << 18, "f4")}
        weights.publish(own)
        own["w"][:] = 0
        yield lambda: weights.read_into(own)
        assert own["w"].all()


def player(name, arguments):
    """Yields a function that times some calls, and the first call's peak of heap."""
    case = globals()[name](*arguments)
    call = next(case)
    tracemalloc.start()
    result = call()
    heap = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    def play(count):
        nonlocal result
        if count:
            seconds, result = time_calls(call, count)
            return seconds
        with contextlib.suppress(StopIteration):
            case.send(result)
        return heap

    yield play
