"""Arenas with an index and a cache, but no files and no flusher: the test plays its part."""

import contextlib
import functools
from unittest import mock

import numpy as np
from processes import eventually

from shmbuf import Episodes, Field, ReplaySpec, Timeout
from shmbuf.budget import footprint
from shmbuf.format import words
from shmbuf.format.geometry import Stored
from shmbuf.format.layout import layout_of

_FLAG = Field(dtype="bool")


@contextlib.contextmanager
def two_levels(unwritten_bytes=1 << 20, rows=10_000):
    """For the arenas allocated meanwhile. A buffer with no capacity holds ``rows``."""

    @functools.wraps(layout_of)
    def with_cache(specs, *arguments, **options):
        replays = (key for key, spec in specs.items() if isinstance(spec, ReplaySpec))
        options["stored"] = dict.fromkeys(replays, Stored(rows, unwritten_bytes))
        return layout_of(specs, *arguments, **options)

    with mock.patch.object(footprint, "layout_of", with_cache):
        yield


def lane_words(replay):
    return replay._storage().region("lanes", "uint64").reshape(-1, words.LANE_BYTES // 8)


def mark_written(replay, lanes=None):
    """Says that all the rows that can be written are on disk."""
    state = replay._state()
    for lane in range(state.spec.writers) if lanes is None else lanes:
        lane_words(replay)[lane, words.LANE_WRITTEN] = state.storage.native.unwritten(lane)[1]
    state.wake("writers")


class Stream:
    """Steps whose every value follows from their rows' ids, so that any row can be checked.

    ``kind`` is "plain", "once" (stored once) or "compressed" (and stored once). Every row ends an
    episode if ``episode`` is 1.
    """

    def __init__(self, kind="plain", width=64, episode=5):
        self.kind, self.width, self.episode = kind, width, episode
        self._noise = np.random.default_rng(0).integers(0, 256, width, np.uint8)

    def spec(self, capacity, **options):
        obs = Field(self.width, "uint8", compress=self.kind == "compressed")
        fields = {"obs": obs, "next_obs": obs, "reward": Field(dtype="float64"), "done": _FLAG}
        episodes = Episodes(terminated="done", truncated=None, store_once=self.kind != "plain")
        return ReplaySpec(fields, capacity, episodes=episodes, **options)

    def _obs(self, numbers):
        obs = np.tile(self._noise, (len(numbers), 1))
        obs[:, :8] = numbers.astype("<i8").view(np.uint8).reshape(-1, 8)
        return obs

    def rows(self, spec, ids):
        stride = spec.writers * spec.envs_per_writer
        done = ids // stride % self.episode == self.episode - 1
        following = self._obs(np.where(done, -ids, ids + stride))
        return {"obs": self._obs(ids), "next_obs": following, "reward": ids * 1.0, "done": done}

    def add(self, replay, lane, steps, **options):
        spec, end = replay.spec, replay._storage().lane(lane).end
        positions = np.arange(end, end + steps * spec.envs_per_writer)
        replay.add(self.rows(spec, positions * spec.writers + lane), **options)

    def add_and_write(self, replay, lane, steps):
        """Plays the flusher whenever the add would wait. Returns how often that was."""
        envs, storage = replay.spec.envs_per_writer, replay._storage()
        goal, stops = storage.lane(lane).end + steps * envs, []
        while (end := storage.lane(lane).end) < goal:
            try:
                self.add(replay, lane, (goal - end) // envs, timeout=0)
            except Timeout:
                stops.append(storage.lane(lane).end)
                assert stops[-2:-1] != stops[-1:], "it waits though everything is written"
                self.write(replay)
        return len(stops)

    def write(self, replay):
        self.check_cached(replay, only_unwritten=True)
        mark_written(replay)

    def check_cached(self, replay, only_unwritten=False):
        """Checks that no unwritten row was evicted, and every value in the cache."""
        spec = replay.spec
        for index, lane in enumerate(replay._storage().lanes()):
            floor = int(lane_words(replay)[index, words.LANE_FLOOR]) % words.POSITION_LIMIT
            tail = spec.envs_per_writer * (self.kind != "plain")
            assert floor <= lane.written + tail and lane.cache_floor <= max(lane.written, floor)
            first, settled = (
                max(lane.oldest, lane.cache_floor, lane.written * only_unwritten),
                lane.end - tail,
            )
            if first < settled:
                ids = np.arange(first, settled) * spec.writers + index
                got = replay.get(ids)
                for name, wanted in self.rows(spec, ids).items():
                    assert np.array_equal(got[name], wanted), name


def wait_until_written(replay):
    """For an arena with a real store."""
    state = replay._state()
    unwritten = state.storage.native.unwritten
    state.control.notify(words.FLUSH_SIGNAL)
    eventually(lambda: all(len(set(unwritten(n))) == 1 for n in range(state.spec.writers)))


def _owned_blocks(storage, region):
    """Yields the number, the lane and the position of each block that has an owner."""
    units = storage.region(region, "uint64").reshape(-1, words.BLOCK_BYTES // 8)
    bits = np.unpackbits(storage.region(f"reserved_{region}"), bitorder="little")
    for block in np.flatnonzero(bits).tolist():
        if (owner := int(units[block, words.UNIT_OWNER])) >= words.OWNER_PRESENT:
            position, lane = divmod(owner - words.OWNER_PRESENT, 1 << words.OWNER_LANE_BITS)
            yield block, lane, position


def spoil_evicted(replay):
    """Overwrites what the cache still has of rows below its floors, while nobody is adding."""
    storage = replay._storage()
    geometry, floors = storage.cache.geometry, [lane.cache_floor for lane in storage.lanes()]
    rows = storage.region("rows").reshape(geometry.blocks, geometry.block_rows, -1)
    for block, lane, position in _owned_blocks(storage, "cache_blocks"):
        rows[block, : max(0, floors[lane] - position + position % geometry.block_rows)] = 0xFF
    in_use, size = lane_words(replay)[:, words.LANE_LOG_BLOCK], geometry.log_block_bytes
    for block, lane, position in _owned_blocks(storage, "log_blocks"):
        if position < floors[lane] and block != in_use[lane]:
            storage.region("log")[block * size : (block + 1) * size] = 0xFF
