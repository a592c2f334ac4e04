"""Priorities, n-step returns and stacked frames, each against the peers that have them."""

import contextlib
from functools import partial

import numpy as np
import pytest

import shmbuf
from bench import limits, turns
from bench.lines import Line
from bench.replays import Bare, Cpprb, Shmbuf, StableBaselines, opened, sized
from bench.run import LIMIT, OURS, SMALL_PAGES, allocate, needs
from bench.timing import Turn, time_calls_until
from bench.workers import Worker, together
from bench.workloads import CAPACITY, POOL_ROWS, SMALL, origins

BATCH, BETA, N_STEP, GAMMA = 256, 0.4, 3, 0.99
PLAIN = "a plain sample"
ERRORS = np.random.default_rng(0).uniform(0.1, 1, BATCH).astype(np.float32)


@pytest.fixture(scope="module")
def plain(run):
    """The same rows with neither priorities nor episodes, and their bare loop."""
    with opened(run, SMALL, CAPACITY, [Bare], ours=[Shmbuf]) as buffers:
        yield buffers


def plain_samples(race, plain):
    names = {name: PLAIN if name == OURS else name for name in plain}
    return {names[n]: turns.sampling(race, n, buffer, BATCH, 1000) for n, buffer in plain.items()}


def against_plain(case, times, within, size):
    """Takes the plain sample out of ``times``, where it would pass for a peer."""
    figures = {name: times[name] for name in (OURS, LIMIT) if name in times}
    figures[PLAIN] = times.pop(PLAIN)
    return Line.of(f"{case}, against a plain one", figures, within=within, **size)


class CpprbPrioritized(Cpprb):
    kind = "PrioritizedReplayBuffer"


class CpprbSharedPrioritized(Cpprb):
    name, kind = "cpprb MP", "MPPrioritizedReplayBuffer"


def prioritized(buffer):
    """A call that samples, sets the priorities of what it drew, and returns rows and weights."""

    def ours(priorities):
        batch = buffer.replay.sample(BATCH, beta=BETA)
        buffer.replay.update_priorities(batch.ids, priorities)
        return batch, batch.weights

    def theirs(priorities):
        batch = buffer.buffer.sample(BATCH, beta=BETA)
        buffer.buffer.update_priorities(batch["indexes"], priorities)
        return batch, batch["weights"]

    return ours if isinstance(buffer, Shmbuf) else theirs


def test_prioritized_sample_and_update(run, race, plain, one_core):
    def check(buffer, result):
        batch, weights = result
        turns.check_sample(buffer, BATCH, batch)
        assert ((weights > 0) & (weights <= 1.0001)).all()

    peers = (CpprbPrioritized, CpprbSharedPrioritized)
    specs_for = partial(SMALL.specs, priority=shmbuf.Priority(alpha=0.6))
    with opened(run, SMALL, CAPACITY, peers, specs_for=specs_for) as buffers:
        times = race.times(
            {
                name: race.calls(name, partial(prioritized(b), ERRORS), 500, partial(check, b))
                for name, b in buffers.items()
            }
            | plain_samples(race, plain)
        )
        for name, buffer in buffers.items():
            favoured, _ = prioritized(buffer)(np.full(BATCH, 1e12, np.float32))
            drawn, _ = prioritized(buffer)(ERRORS)
            assert np.isin(origins(drawn), origins(favoured)).mean() > 0.9, f"{name} lost updates"
        size = sized(buffers, CAPACITY)
    case = "small: prioritized sample and update"
    race.record(against_plain(case, times, 3.5, size))
    for peer, target, suffix in zip(peers, (2, 5), ("", ", shared"), strict=True):
        if peer.name in times:
            options = {"against": peer.name, "faster": target, "charted": not suffix}
            race.record(Line.of(case + suffix, times, **options, **size))
    if not any(peer.name in times for peer in peers):
        race.record(Line.of(case, times, **size))


def prioritized_sampler(buffer):
    with buffer.joined() as buffer:
        call = partial(prioritized(buffer), ERRORS)
        call()  # which gives all rows their priorities
        yield partial(
            time_calls_until, call=call, check=lambda result: SMALL.check(result[0], BATCH)
        )


@needs(shmbuf.Priority, "samplers")
def test_two_samplers(run, race):
    def specs_for(capacity, samplers):
        return SMALL.specs(capacity, priority=shmbuf.Priority(alpha=0.6, samplers=samplers))

    capacity = run.fit(partial(specs_for, samplers=2), CAPACITY, copies=2, step=POOL_ROWS)

    def sampling(stack, samplers):
        buffer = Shmbuf(SMALL, capacity, specs_for(capacity, samplers))
        stack.callback(buffer.close)
        buffer.fill()
        workers = [
            stack.enter_context(Worker(prioritized_sampler, buffer, core=core))
            for core in range(samplers)
        ]
        return Turn(lambda: np.hstack(together(workers, run.turn_seconds)))

    with contextlib.ExitStack() as stack:
        times = race.times({OURS: sampling(stack, 2), "one sampler": sampling(stack, 1)})
    size = {"size": SMALL.describe(capacity), "reduced": capacity < CAPACITY}
    race.record(Line.of("small, two samplers: sample and update", times, within=1.5, **size))


class StableBaselinesNStep(StableBaselines):
    name, kind, quick = "Stable-Baselines3 n-step", "NStepReplayBuffer", True

    def __init__(self, workload, capacity):
        super().__init__(workload, capacity, n_steps=N_STEP, gamma=GAMMA)


def check_n_step(buffer, sampled):
    """The pool is whole episodes in order, so a row's origin gives its whole window."""
    batch, pool = buffer.fields(sampled), SMALL.pool
    first = origins(batch)
    last, returns = first.copy(), pool["rewards"][first].astype(np.float64)
    for step in range(1, N_STEP):
        going = pool["dones"][last] == 0
        last += going
        returns += going * GAMMA**step * pool["rewards"][last]
    assert len(first) == BATCH
    assert np.allclose(batch["rewards"].ravel(), returns, atol=1e-5)
    assert np.allclose(np.asarray(sampled.discounts).ravel(), GAMMA ** (last - first + 1))
    for name, row in (("obs", first), ("actions", first), ("next_obs", last), ("dones", last)):
        assert np.array_equal(batch[name].ravel(), pool[name][row].ravel()), name


def bare_windows(race, bare):
    """The first row's observation and action, each row's reward and flags, and the last's next."""
    row, obs, ends = 4 * SMALL.width, 4 * SMALL.obs, 12
    pieces = [(0, obs), (2 * obs, row - 2 * obs - ends), ((N_STEP - 1) * row + obs, obs)]
    pieces += [((step + 1) * row - ends, ends) for step in range(N_STEP)]

    def check(windows):
        first = origins({"obs": windows})
        assert np.array_equal(windows[:, -3], SMALL.pool["rewards"][(first + 2) % POOL_ROWS])

    return race.calls(LIMIT, bare.sampler(BATCH, pieces=pieces), 1000, check)


@needs(shmbuf.Replay.sample, "along")
def test_action_chunks(run, race, one_core):
    image, rows, count, length = shmbuf.Field((2, 128, 128, 3), "uint8"), 1000, 64, 16
    fields = {"obs": image, "next_obs": image, "action": shmbuf.Field(7), "reward": shmbuf.Field()}
    fields["terminated"] = shmbuf.Field(dtype="bool")
    spec = shmbuf.ReplaySpec(fields, rows, episodes=shmbuf.Episodes(truncated=None))

    def check(steps, batch):
        ahead = np.minimum(steps, 100 - batch.ids % 100)
        assert (batch["obs"][:, -1, -1, -1, -1] == batch.ids % 256).all()
        assert (batch["next_obs"][:, -1, -1, -1, -1] == (batch.ids + ahead) % 256).all()
        actions = (batch.ids[:, None] + np.arange(steps)) * (np.arange(steps) < ahead[:, None])
        assert np.array_equal(batch["action"][..., 0].reshape(count, steps), actions)

    with allocate({"replay": spec}) as arena:
        replay = arena.replay(seed=0)
        for row in range(rows):
            obs, next_obs = (np.full(image.shape, n % 256, np.uint8) for n in (row, row + 1))
            step = {"obs": obs, "next_obs": next_obs, "action": np.full(7, row), "reward": 1}
            replay.add_one(step | {"terminated": row % 100 == 99})
        chunks = partial(replay.sample, count, n_step=length, along=["action"])
        single = partial(replay.sample, count)
        times = race.times(
            {
                OURS: race.calls(OURS, chunks, 16, partial(check, length)),
                "a 1-step sample": race.calls(OURS, single, 16, partial(check, 1)),
            }
        )
    case = f"Sample {count} chunks of {length} actions, with two observations of 96 KiB"
    race.record(Line.of(case, times, within=1.3))


def test_n_step_sample(run, race, plain, one_core):
    specs_for = partial(SMALL.specs, episodes=shmbuf.Episodes(reward="rewards", terminated="dones"))
    with opened(run, SMALL, CAPACITY, [StableBaselinesNStep], specs_for=specs_for) as buffers:
        samples = {}
        for name, buffer in buffers.items():
            options = {"n_step": N_STEP, "gamma": GAMMA} if isinstance(buffer, Shmbuf) else {}
            call = partial(buffer.sampler(BATCH), **options)
            samples[name] = race.calls(name, call, 1000, partial(check_n_step, buffer))
        samples |= plain_samples(race, plain)
        if LIMIT in plain:
            samples[LIMIT] = bare_windows(race, plain[LIMIT])
        times, size = race.times(samples), sized(buffers, CAPACITY)
    case = "small: sample 256 3-step returns"
    race.record(against_plain(case, times, 3, size), Line.of(case, times, faster=1, **size))
    if LIMIT in times:
        case, both = f"{case}, against the bare loop", {n: times[n] for n in (OURS, LIMIT)}
        race.record(Line.of(case, both, against=LIMIT, within=1.3, **size))


@needs(shmbuf.Replay.sample, "fields")
def test_one_field_of_image_rows(run, race, one_core):
    actions = SMALL.pool["actions"]
    small = {"action": shmbuf.Field(SMALL.action)}
    whole = {"image": shmbuf.Field((84, 84, 3), "uint8"), **small}

    def specs_for(capacity):
        return {OURS: shmbuf.ReplaySpec(whole, capacity), "own": shmbuf.ReplaySpec(small, capacity)}

    def check(batch):
        assert list(batch) == ["action"]
        assert np.array_equal(batch["action"], actions[batch.ids % POOL_ROWS])

    wanted = (32 if run.full else 8) * POOL_ROWS
    capacity = run.fit(specs_for, wanted, copies=1, step=POOL_ROWS)
    with allocate(specs_for(capacity)) as arena:
        ours, own = arena.replay(OURS), arena.replay("own")
        images = np.broadcast_to(np.ones((84, 84, 3), np.uint8), (POOL_ROWS, 84, 84, 3))
        for _ in range(capacity // POOL_ROWS):
            ours.add({"image": images, "action": actions})
            own.add({"action": actions})
        calls = {
            OURS: lambda: ours.sample(BATCH, fields=["action"]),
            "in a buffer of its own": lambda: own.sample(BATCH),
        }
        times = race.times({n: race.calls(OURS, call, 2000, check) for n, call in calls.items()})
    size = {"size": f"{capacity:,} rows of 21 KiB", "reduced": capacity < wanted}
    race.record(Line.of("Image rows: sample 256 of one small field", times, within=1.5, **size))


FRAME, STACK, EPISODE, ATARI_BATCH = (84, 84), 4, 512, 32


def atari_specs(capacity):
    frame = shmbuf.Field(FRAME, "uint8")
    fields = {"obs": frame, "next_obs": frame, "action": shmbuf.Field(dtype="int32")}
    fields |= {"reward": shmbuf.Field(), "terminated": shmbuf.Field(dtype="bool")}
    episodes = shmbuf.Episodes(
        truncated=None, store_once=True, stack={"obs": STACK}, mean_length=EPISODE // 2
    )
    return {"replay": shmbuf.ReplaySpec(fields, capacity, episodes=episodes)}


class Game:
    """One episode of random frames, played over and over. The action is the step's number."""

    def __init__(self):
        self._frames = np.random.default_rng(0).integers(0, 256, (EPISODE + 1, *FRAME), np.uint8)
        self._steps = steps = np.arange(EPISODE, dtype=np.int32)
        self._rest = {
            "action": steps,
            "reward": np.float32(steps),
            "terminated": steps == steps[-1],
        }

    def _stacks(self, steps, axis):
        stacks = self._frames[np.maximum(0, steps[:, None] + np.arange(1 - STACK, 1))]
        return np.moveaxis(stacks, 1, axis)

    def frames(self):
        return {"obs": self._frames[:-1], "next_obs": self._frames[1:], **self._rest}

    def stacks(self):
        obs, next_obs = (self._stacks(self._steps + later, -1).copy() for later in (0, 1))
        return {"obs": obs, "next_obs": next_obs, **self._rest}

    def check(self, axis, batch):
        steps = batch["action"].reshape(ATARI_BATCH)
        assert np.array_equal(batch["obs"], self._stacks(steps, axis))
        assert np.array_equal(batch["next_obs"], self._stacks(steps + 1, axis))
        for name, values in self._rest.items():
            assert np.array_equal(batch[name].ravel(), values[steps])


def cpprb_atari(game, capacity):
    """With both of its compressions, which want the stack as the last axis."""
    import cpprb

    fields = {"obs": {"shape": (*FRAME, STACK), "dtype": np.uint8}, "action": {"dtype": np.int32}}
    fields |= {"reward": {}, "terminated": {"dtype": np.bool_}}
    buffer = cpprb.ReplayBuffer(capacity, fields, next_of="obs", stack_compress="obs")
    episode = game.stacks()
    for _ in range(capacity // EPISODE):
        buffer.add(**episode)
        buffer.on_episode_end()
    return buffer


def bare_stacks(stack, race, game, capacity):
    """Reads five frames in a row, and writes the first four and the last four."""
    frames = game.frames()["obs"].reshape(EPISODE, -1)
    size = frames.shape[1]
    store = stack.enter_context(limits.memory(capacity * size))
    store.reshape(-1, *frames.shape)[:] = frames
    pieces = [(0, STACK * size), (size, STACK * size)]

    def check(stacks):
        obs, next_obs = stacks.reshape(ATARI_BATCH, 2, STACK, size).swapaxes(0, 1)
        assert obs.any(axis=2).all() and np.array_equal(obs[:, 1:], next_obs[:, :-1])

    return race.calls(
        LIMIT, limits.Gather(store.reshape(-1, size), ATARI_BATCH, pieces), 250, check
    )


def test_atari_sample(run, race, one_core):
    wanted, peers, game = (64 if run.full else 16) * POOL_ROWS, run.available([Cpprb]), Game()
    capacity = run.fit(atari_specs, wanted, copies=5, step=EPISODE)

    def sampling(name, buffer, stack_axis):
        call = partial(buffer.sample, ATARI_BATCH)
        return race.calls(name, call, 250, partial(game.check, stack_axis))

    with contextlib.ExitStack() as stack:
        samples = {}
        for name in (OURS, SMALL_PAGES):
            arena = stack.enter_context(allocate(atari_specs(capacity), huge_pages=name == OURS))
            replay = arena.replay()
            for _ in range(capacity // EPISODE):
                replay.add(game.frames())
            samples[name] = sampling(name, replay, 1)
        if peers:
            samples[Cpprb.name] = sampling(Cpprb.name, cpprb_atari(game, capacity), -1)
        if run.available([Bare]):
            samples[LIMIT] = bare_stacks(stack, race, game, capacity)
        times = race.times(samples)
    size = {"size": f"{capacity:,} frames", "reduced": capacity < wanted}
    race.record(Line.of("Atari: sample 32 stacks, with the next", times, faster=1.5, **size))
