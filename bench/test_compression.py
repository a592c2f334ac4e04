"""Compressed fields against the same buffer without them, and against peers that compress."""

import contextlib
import itertools
import os
from functools import partial

import numpy as np
import pytest

import shmbuf
from bench import frames
from bench.frames import STACK
from bench.lines import Line
from bench.replays import Cpprb, one_thread_torch
from bench.run import OURS, allocate
from bench.timing import Turn, time_calls

GAMES = ("Pong", "Breakout", "MsPacman", "Seaquest")
PLAIN, BARE_LZ4, BOTH = "uncompressed", "LZ4", "uncompressed + LZ4"
ROWS, PEER_ROWS = 1 << 17, 512
ADDS_PER_FIGURE = 16  # only some adds review the key, and a median of single ones would hide those

lz4 = pytest.importorskip("lz4.block")


def film_specs(film, capacity, compress=False):
    frame = shmbuf.Field(film.frames.shape[1:], "uint8", compress=compress)
    fields = shmbuf.fields_like({name: rows[0] for name, rows in film.rows.items()})
    episodes = shmbuf.Episodes(
        truncated=None,
        store_once=True,
        stack={"obs": STACK},
        mean_length=len(film) // film.rows["terminated"].sum(),
    )
    fields = {**fields, "obs": frame, "next_obs": frame}
    return {"replay": shmbuf.ReplaySpec(fields, capacity, episodes=episodes)}


class Filled:
    """Our buffer with and without compression, each of which has been filled and has wrapped."""

    def __init__(self, stack, run, specs_for, rows, wanted):
        self.capacity = run.fit(specs_for, wanted, copies=3, step=1024)
        self.size = {"size": f"{self.capacity:,} rows", "reduced": self.capacity < wanted}
        self.replays, self.memory = {}, {}
        for name in (OURS, PLAIN):
            arena = stack.enter_context(allocate(specs_for(self.capacity, name == OURS)))
            self.replays[name] = replay = arena.replay()
            while replay.added < 1.1 * self.capacity:
                replay.add(rows)
            assert len(replay) > 0.97 * self.capacity
            # The kernel's count of the file's pages. Rows that are not held get no credit.
            file = os.stat(os.path.join(arena.directory, f"shmbuf.{arena.name}"))
            self.memory[name] = 512 * file.st_blocks * self.capacity / len(replay)

    def memory_line(self, case, peers=None, **target):
        memory = self.memory | (peers or {})
        return Line.of(f"{case}: memory", memory, unit="B", against=PLAIN, **target, **self.size)


@pytest.fixture
def filled(run):
    with contextlib.ExitStack() as stack:
        yield partial(Filled, stack, run)


class TorchRLZlib:
    """`CompressedListStorage`, which has no stacks: an item is a stack and the frame after it.

    It holds few rows and no other field, and only its compressed bytes count as its memory.
    """

    name, module, quick = "TorchRL zlib", "torchrl", False

    def __init__(self, film):
        from torchrl.data import CompressedListStorage, ReplayBuffer

        self.torch, self.film = one_thread_torch(), film
        self.steps = np.linspace(0, len(film) - 1, PEER_ROWS).astype(int)
        storage = CompressedListStorage(PEER_ROWS, **self.codec())
        self.buffer = ReplayBuffer(storage=storage, collate_fn=self.torch.stack)
        self.buffer.extend(list(self.torch.from_numpy(film.windows(self.steps))))
        self.row_bytes = np.mean([len(item) for item in storage._storage])

    def codec(self):
        return {}

    def sample(self, count):
        return self.buffer.sample(count, return_info=True)

    def check(self, sampled):
        windows, steps = sampled[0].numpy(), self.steps[sampled[1]["index"]]
        self.film.check(steps, windows[:, :-1], windows[:, 1:])


class TorchRLLz4(TorchRLZlib):
    name, quick = "TorchRL LZ4", True

    def codec(self):
        as_tensor = partial(self.torch.frombuffer, dtype=self.torch.uint8)

        def compress(tensor):
            return as_tensor(lz4.compress(tensor.numpy(), return_bytearray=True))

        def decompress(tensor, metadata):
            bytes_ = lz4.decompress(tensor.numpy(), return_bytearray=True)
            return as_tensor(bytes_).view(metadata["shape"])

        return {"compression_fn": compress, "decompression_fn": decompress}


class CpprbStacks:
    """``stack_compress`` keeps each frame once, at its full size. It wants the stack last."""

    name, module, quick = "cpprb stack_compress", Cpprb.module, True

    def __init__(self, film):
        import cpprb

        self.film, self.row_bytes = film, film.frames[0].nbytes
        obs = {"shape": (*film.frames.shape[1:], STACK), "dtype": np.uint8}
        fields = {"obs": obs, "action": {"dtype": np.int32}}
        self.buffer = cpprb.ReplayBuffer(len(film), fields, next_of="obs", stack_compress="obs")
        ends = np.flatnonzero(film.rows["terminated"])[:-1] + 1
        for steps in np.split(film.rows["action"], ends):
            windows = np.moveaxis(film.windows(steps), 1, -1)
            self.buffer.add(obs=windows[..., :-1], next_obs=windows[..., 1:], action=steps)
            self.buffer.on_episode_end()
        self.sample = self.buffer.sample

    def check(self, batch):
        stacks = (np.moveaxis(batch[name], -1, 1) for name in ("obs", "next_obs"))
        self.film.check(batch["action"].ravel(), *stacks)


def timed_turns(race, film, buffers, peers=()):
    """Samples of 32 and of 256, and adds of one frame, by case and contender."""

    def check(batch):
        film.check(batch["action"], batch["obs"], batch["next_obs"])

    def adding(call, values):
        each = map(call, itertools.cycle(values)).__next__
        count = 32 * ADDS_PER_FIGURE
        return Turn(lambda: time_calls(each, count)[0].reshape(-1, ADDS_PER_FIGURE).mean(1))

    turns = {}
    for count in (32, 256):
        for name, replay in buffers.replays.items():
            turns[count, name] = race.calls(
                OURS, partial(replay.sample, count), 2048 // count, check
            )
        for peer in peers:
            turns[count, peer.name] = race.calls(OURS, partial(peer.sample, count), 2, peer.check)
    rows = [{name: a[at : at + 1] for name, a in film.rows.items()} for at in range(len(film))]
    for name, replay in buffers.replays.items():
        turns["add", name] = adding(replay.add, rows)
    turns["add", BARE_LZ4] = adding(lz4.compress, list(film.rows["obs"]))
    times = {}
    for (case, name), seconds in race.times(turns).items():
        times.setdefault(case, {})[name] = seconds
    return times


@pytest.mark.parametrize("game", GAMES)
def test_atari(run, race, filled, one_core, game):
    film = frames.atari(game, 4096 if run.full else 2048)
    peers = [kind(film) for kind in run.available([TorchRLZlib, TorchRLLz4, CpprbStacks])]
    buffers = filled(partial(film_specs, film), film.rows, ROWS)
    memory = {peer.name: peer.row_bytes * buffers.capacity for peer in peers}
    race.record(buffers.memory_line(f"Compressed {game}", memory, faster=15))
    times, line = timed_turns(race, film, buffers, peers), partial(Line.of, **buffers.size)
    for count in (32, 256):
        case = f"Compressed {game}: sample {count} stacks"
        race.record(line(case, times[count], against=PLAIN, within=3))
        rivals = {peer.name for peer in peers if isinstance(peer, TorchRLZlib)}
        if rivals:
            theirs = {name: times[count][name] for name in (OURS, *sorted(rivals))}
            race.record(line(f"{case}, against peers", theirs, faster=1))
    adds = times["add"] | {BOTH: times["add"][PLAIN] + times["add"][BARE_LZ4]}
    race.record(line(f"Compressed {game}: add 1 frame", adds, against=BOTH, within=1.5))


def test_noise(race, filled, one_core):
    film = frames.noise(2048)
    buffers = filled(partial(film_specs, film), film.rows, ROWS)
    more, times = buffers.memory[OURS] / buffers.memory[PLAIN] - 1, timed_turns(race, film, buffers)
    line = partial(Line.of, **buffers.size)
    race.record(line("Compressed noise: more memory", {OURS: more}, unit="%", under=0.03))
    for case, what in (
        (32, "sample 32 stacks"),
        (256, "sample 256 stacks"),
        ("add", "add 1 frame"),
    ):
        race.record(line(f"Compressed noise: {what}", times[case], against=PLAIN, within=1.3))


def test_padded_tokens(run, filled):
    """Random tokens from a vocabulary of 50,000, whose lengths are even from 1 to 399 of 2,000."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 400, 4096, np.int32)
    tokens = rng.integers(1, 50_000, (4096, 2000), np.int32) * (np.arange(2000) < lengths[:, None])

    def specs_for(capacity, compress=False):
        fields = {"tokens": shmbuf.Field(2000, "int32", compress=compress)}
        fields |= dict.fromkeys(("length", "origin"), shmbuf.Field(dtype="int32"))
        return {"replay": shmbuf.ReplaySpec(fields, capacity)}

    rows = {"tokens": tokens, "length": lengths, "origin": np.arange(4096, dtype=np.int32)}
    buffers = filled(specs_for, rows, ROWS // 2)
    batch = buffers.replays[OURS].sample(256)
    assert np.array_equal(batch["tokens"], tokens[batch["origin"]])
    run.lines.append(buffers.memory_line("Compressed padded tokens", faster=8))


@pytest.mark.parametrize(
    ("camera", "options"),
    [("fixed", {}), ("moving", {"camera_speed": 0.03}), ("noisy", {"sensor_noise": 1})],
    ids=["fixed", "moving", "noisy"],
)
def test_rendered_scene(run, filled, camera, options):
    film = frames.scene(256, **options)
    buffers = filled(partial(film_specs, film), film.rows, ROWS // 8)
    batch = buffers.replays[OURS].sample(32)
    film.check(batch["action"], batch["obs"], batch["next_obs"])
    run.lines.append(buffers.memory_line(f"Compressed 3D scene, {camera} camera"))
