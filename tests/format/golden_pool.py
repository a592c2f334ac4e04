"""The kept pool that is format 2's golden arena.

`python tests/format/golden_pool.py` writes it. Do that only for a new format, under a new name.
"""

import gzip
from pathlib import Path

import numpy as np

import shmbuf
from shmbuf import Episodes, Field, Priority, ReplaySpec

ARENA = Path(__file__).parent / "golden" / "pool_v2.arena.gz"
FIELDS = {"obs": Field(), "next_obs": Field(), "terminated": Field(dtype="bool")}
EPISODES = Episodes(reward=None, truncated=None, store_once=True)
SPECS = {
    "replay": ReplaySpec(
        FIELDS, 1200, writers=2, pooled=True, episodes=EPISODES, priority=Priority()
    )
}


def next_of(obs):
    return np.where(obs % 100 == 99, -obs, obs + 1)


def add(arena, lane, start, stop):
    obs = np.arange(start, stop)
    rows = {"obs": obs, "next_obs": next_of(obs), "terminated": obs % 100 == 99}
    arena.replay(lane=lane).add(rows)


def held(arena):
    chunks = list(arena.replay().export())
    for chunk in (*chunks, arena.replay().sample(500, timeout=0)):
        assert (chunk["obs"] == chunk.ids // 2).all()
        assert (chunk["next_obs"] == next_of(chunk["obs"])).all()
    return [chunk["obs"].tolist() for chunk in chunks]


if __name__ == "__main__":
    with shmbuf.allocate(None, SPECS, keep=True) as arena:
        for turn in [(1, 0, 300), (0, 0, 1600), (1, 300, 600), (0, 1600, 2200)]:
            add(arena, *turn)
    kept = Path(arena.directory, f"shmbuf.{arena.name}").read_bytes()
    ARENA.write_bytes(gzip.compress(kept, mtime=0))
    shmbuf.unlink(arena.name)
