"""The compressed, and so elastic, buffer whose snapshot and kept arena are golden files."""

from pathlib import Path

import numpy as np

from shmbuf import Episodes, Field, ReplaySpec

ARENA = Path(__file__).parent / "golden" / "compressed_v2.arena.gz"
SNAPSHOT = ARENA.with_name("compressed_v2.snapshot")
FRAME = Field(128, "uint8", compress=True)
FIELDS = {"obs": FRAME, "next_obs": FRAME, "terminated": Field(dtype="bool")}
EPISODES = Episodes(reward=None, truncated=None, store_once=True)
SPECS = {"replay": ReplaySpec(FIELDS, 4000, envs_per_writer=2, episodes=EPISODES)}
ROWS = 120


def frames(ids):
    """They differ little from each other at first, then are noise, and last are mostly zero."""
    noise = np.arange(128) ** 3 * np.where(ids // 40 == 1, ids, 1)[:, None] % 251
    noise[ids >= 80, 9:] = 0
    noise[:, 0] = ids
    return noise.astype(np.uint8)


def rows(ids):
    ends = ids % 30 >= 28
    return {"obs": frames(ids), "next_obs": frames(np.where(ends, 1, ids + 2)), "terminated": ends}


def assert_filled(arena):
    (chunk,) = arena.replay().export()
    assert chunk.ids.tolist() == list(range(ROWS))
    assert all(np.array_equal(chunk[name], due) for name, due in rows(chunk.ids).items())
