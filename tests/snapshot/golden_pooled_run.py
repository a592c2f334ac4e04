"""The small pooled run whose snapshot is the golden file of format 2.

`python tests/snapshot/golden_pooled_run.py` writes it. Do that only for a new format, under a new
name.
"""

from pathlib import Path

import numpy as np

import shmbuf
from shmbuf import Episodes, Field, Priority, ReplaySpec

SNAPSHOT = Path(__file__).parent / "format-2.snapshot"
FIELDS = {
    "obs": Field(dtype="uint8"),
    "next_obs": Field(dtype="uint8"),
    "done": Field(dtype="bool"),
}
SPEC = ReplaySpec(
    FIELDS,
    10,
    writers=3,
    pooled=True,
    episodes=Episodes(
        reward=None,
        terminated="done",
        truncated=None,
        store_once=True,
        last_step=(),
        check_continuity=False,
    ),
    priority=Priority(alpha=1, epsilon=0),
)
# A lane and its observations, in the order added. The first four rows age out.
TURNS = [(2, [50, 51]), (0, [0, 1, 2, 3]), (1, [20, 21]), (0, [4, 5, 6]), (1, [22]), (0, [7, 8])]


def add(arena, lane, obs):
    obs = np.array(obs)
    rows = {"obs": obs, "next_obs": np.where(obs == 5, 99, obs + 1), "done": obs == 5}
    arena.replay(lane=lane).add(rows, valid=obs != 3, priority=obs + 1)


if __name__ == "__main__":
    with shmbuf.allocate(None, {"replay": SPEC}) as arena:
        for turn in TURNS:
            add(arena, *turn)
        arena.replay().update_priorities([4 * 3], [40])
        arena.save(SNAPSHOT)
