"""Rows that tell which they are, and a way to leave any of them on disk alone."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import numpy as np

import shmbuf
from shmbuf import Episodes, Field, ReplaySpec
from shmbuf.budget import disk

FLAG = Field(dtype="bool")
BACKGROUND = np.random.default_rng(0).random(1 << 15, np.float32)


def spec_of(capacity=600, width=3, compress=False, episodes=None, extra=None, **options):
    obs = Field(width, compress=compress)
    fields = {"id": Field(dtype="int64"), "obs": obs, "next_obs": obs}
    fields |= {"reward": Field(), "done": FLAG, **(extra or {})}
    episodes = Episodes(terminated="done", truncated=None, **(episodes or {}))
    return ReplaySpec(fields, capacity, episodes=episodes, **options)


def frames(numbers, width):
    """Mostly a background, which changes now and then, so that compressed ones need keys."""
    values = BACKGROUND[:width] + (numbers[:, None] // 200).astype(np.float32)
    values[:, : 1 + width // 16] *= numbers[:, None] + 1
    return values


def rows_of(spec, lane, start, stop):
    """Episodes have 11 steps, and one step in 29 does not lead to the next."""
    positions, envs = np.arange(start, stop), spec.envs_per_writer
    ids, steps = positions * spec.writers + lane, positions // envs + positions % envs
    done, (width,) = steps % 11 == 10, spec.fields["obs"].shape
    following = frames(ids + envs * spec.writers, width)
    following[done | (steps % 29 == 28), 0] = -1
    rows = {"id": ids, "obs": frames(ids, width), "next_obs": following, "done": done}
    return rows | {
        name: np.ones((len(ids), *field.shape)) * (ids % 97).reshape(-1, *[1] * len(field.shape))
        for name, field in spec.fields.items()
        if name not in rows
    }


def add_steps(arena, steps, change=lambda rows: rows):
    for lane in range(arena.specs["replay"].writers):
        replay, spec = arena.replay(lane=lane), arena.specs["replay"]
        start = storage_of(arena).lane(lane).end
        replay.add(change(rows_of(spec, lane, start, start + steps * spec.envs_per_writer)))


def small_segments():
    """For the stores that are planned meanwhile, which then have dozens however small they are."""
    return mock.patch.object(disk, "_LEAST_SEGMENT_BYTES", 1 << 10)


def storage_of(arena):
    return arena.replay()._state().storage


def leave_on_disk(arena, share=1.0):
    """Evicts that share of each lane from the cache, and overwrites what it had of those rows."""
    arena.checkpoint()
    storage = storage_of(arena)
    for number, lane in enumerate(storage.lanes()):
        storage.native.evict_below(number, lane.oldest + int(share * (lane.end - lane.oldest)))
    floors = np.array([lane.cache_floor for lane in storage.lanes()])
    rows = storage.region("rows")
    rows = rows[: len(rows) // storage.form.row_bytes * storage.form.row_bytes]
    rows = rows.reshape(-1, storage.form.row_bytes)
    at = storage.form.columns[0].offset
    positions, lanes = np.divmod(rows[:, at : at + 8].copy().view(np.int64)[:, 0], len(floors))
    rows[positions < floors[lanes]] = 0xFF


@contextlib.contextmanager
def on_disk(store, spec, steps, others=None, **options):
    with shmbuf.allocate(None, {"replay": spec, **(others or {})}, store=store, **options) as arena:
        add_steps(arena, steps)
        leave_on_disk(arena)
        yield arena


def assert_true_rows(spec, batch):
    assert np.array_equal(batch["id"], batch.ids)
    assert np.array_equal(batch["obs"], frames(batch.ids, *spec.fields["obs"].shape))


def segments(store):
    return sorted(Path(store).glob("0/*.rows"), key=lambda path: int(path.stem))


def read_only_descriptors(store):
    """This process's readers' descriptors of segments, as the paths that they name."""
    found = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            path = os.readlink(f"/proc/self/fd/{number}")
            flags = int(Path(f"/proc/self/fdinfo/{number}").read_text().split()[3], 8)
            if path.startswith(str(store)) and ".rows" in path and not flags & os.O_ACCMODE:
                found.append(path)
    return found
