"""Format 2's golden arena and snapshot with mutable fields and several samplers."""

import dataclasses
from pathlib import Path

import numpy as np

import shmbuf
from shmbuf import Field, Priority, ReplaySpec

ARENA = Path(__file__).parent / "golden" / "updates_v2.arena.gz"
SNAPSHOT = ARENA.with_name("updates_v2.snapshot")
FIELDS = {"obs": Field(), "tag": Field(3, "uint8", mutable=True), "latent": Field(2, mutable=True)}
_FIXED = ReplaySpec(
    FIELDS, 8, priority=Priority(alpha=1, beta=1, epsilon=0, samplers=2), pooled=False
)
SPECS = {"fixed": _FIXED, "pooled": dataclasses.replace(_FIXED, pooled=True)}


def add(replay, start, stop):
    obs = np.arange(start, stop)
    rows = {"obs": obs, "tag": np.zeros((len(obs), 3), np.uint8), "latent": np.zeros((len(obs), 2))}
    replay.add(rows, priority=np.ones(len(obs)))


def fill(replay, other_rank):
    """Row 1 is updated and then lapped, so its stamps stay beside a row that they do not fit."""
    add(replay, 0, 8)
    replay.update([1, 5, 6], {"latent": [[1, 1], [5, 50], [6, 60]]})
    other_rank.update([6, 7], {"tag": [[6, 6, 6], [7, 8, 9]]})
    replay.update_priorities([1, 4], [9.0, 4.0])
    other_rank.update_priorities([7], [7.0])
    add(replay, 8, 11)


def changed(replay):
    """By row, its tag, latent and priority, where those are not as they were added."""
    batch = replay.sample(2000, timeout=0)
    assert (batch["obs"] == batch.ids).all() and len(set(batch.ids)) == 8
    values = np.column_stack([batch["tag"], batch["latent"], np.rint(1 / batch.weights)]).tolist()
    rows = zip(batch.ids.tolist(), values, strict=True)
    return {row: own for row, own in rows if own != [0, 0, 0, 0, 0, 1]}


def assert_filled_and_goes_on(arena):
    with shmbuf.attach(arena.name) as other:
        for key in SPECS:
            replay, other_rank = arena.replay(key, seed=0), other.replay(key, seed=1)
            expected = {
                4: [0, 0, 0, 0, 0, 4],
                5: [0, 0, 0, 5, 50, 1],
                6: [6, 6, 6, 6, 60, 1],
                7: [7, 8, 9, 0, 0, 7],
            }
            assert changed(replay) == changed(other_rank) == expected
            add(replay, 11, 13)
            replay.update([5], {"tag": [[1, 2, 3]]})
            replay.update_priorities([5], [2.0])
            del expected[4]
            assert changed(other_rank) == expected | {5: [1, 2, 3, 5, 50, 2]}
