"""The small run whose snapshot and kept arena are the golden files of format 1."""

from pathlib import Path

import numpy as np

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Priority, ReplaySpec, RingSpec, WeightsSpec

GOLDEN = Path(__file__).parent
OBS = {"pixels": Field(2, "uint8")}
FIELDS = {"obs": OBS, "next_obs": OBS, "reward": Field(bound=50), "terminated": Field(dtype="bool")}
SPECS = {
    "replay": ReplaySpec(
        FIELDS,
        12,
        writers=2,
        pooled=False,  # the default when the golden files were written
        episodes=Episodes(
            truncated=None, store_once=True, stack={"obs": 2}, last_step=(), check_continuity=False
        ),
        priority=Priority(alpha=1, epsilon=0),
        pacing=shmbuf.Pacing(samples_per_insert=1, tolerance=1000),
    ),
    "batches": BatchSpec("replay", 4, n_step=2),
    "ring": RingSpec({"x": Field((2, 3), "int16")}, 3, envs=2),
    "policy": WeightsSpec({"w": Field(3, "float64")}),
}


def fill(arena):
    for lane, t in enumerate([np.arange(9), np.arange(20, 23)]):
        pixels = np.stack([t, t], axis=1)
        rows = {"obs": {"pixels": pixels}, "next_obs": {"pixels": pixels + 1}, "reward": t}
        rows["next_obs"]["pixels"][t == 5] = 99
        arena.replay(lane=lane).add(rows | {"terminated": t == 5}, valid=t != 1, priority=t + 1)
    arena.replay().update_priorities([8], [40])
    for version in (1, 2, 3):
        with arena.ring().write(version=version) as slot:
            slot["x"][:] = version
        arena.weights().publish({"w": [version, 0.5, -1]})
    arena.ring().read().discard()


def assert_filled(arena, newest=False):
    """Only a snapshot of today's format has each lane's ``newest`` step."""
    assert arena.specs == SPECS
    replay = arena.replay(seed=0)
    assert (len(replay), replay.added) == (9, 11)
    first, second = replay.export()
    assert (
        first["obs"]["pixels"][..., 0].tolist()
        == [[3, 4], [4, 5], [6, 6], [6, 7]] + [[7, 8]] * newest
    )
    assert (
        first["next_obs"]["pixels"][..., 0].tolist()
        == [[4, 5], [5, 99], [6, 7], [7, 8]] + [[8, 9]] * newest
    )
    assert second["reward"].tolist() == [20, 21] + [22] * newest
    batch = replay.sample(500, beta=1, timeout=0)
    priorities = dict(
        zip(batch["reward"].tolist(), np.round(6 / batch.weights).tolist(), strict=True)
    )
    assert priorities == {4: 40, 5: 6, 6: 7, 7: 8, 20: 21, 21: 22} | (
        {8: 9, 22: 23} if newest else {}
    )
    for version in (2, 3):
        with arena.ring().read(timeout=0) as slot:
            assert slot.version == version and (slot["x"] == version).all()
    version, weights = arena.weights().read(timeout=0)
    assert (version, weights["w"].tolist()) == (3, [3, 0.5, -1])
    assert arena.weights().publish(weights) == 4
