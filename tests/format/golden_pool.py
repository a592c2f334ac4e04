"""The kept pool that is format 2's golden arena."""

from pathlib import Path

import numpy as np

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
