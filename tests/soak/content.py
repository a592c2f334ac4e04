"""The campaign's buffers, and rows whose every value follows from their id.

So a reader can tell from a row alone whether it is whole, and whether it is from the right lap.
"""

import numpy as np

from shmbuf import BatchSpec, Episodes, Field, Priority, ReplaySpec, RingSpec, WeightsSpec

LANES = 2
# No small number of laps is a multiple of the tags' period.
PLAIN_LANE_ROWS = 1021
WINDOWS_LANE_ROWS = 502
ENVS = 2
STEP = ENVS * LANES  # from a row's id to that of the same env's next row
N_STEP = FRAMES = 3
GAMMA = 0.5

_ROLLOUT = {
    "writer": Field(dtype="int64"),
    "attempt": Field(dtype="int64"),
    "acknowledged": Field(dtype="int64"),
    "obs": Field((4, 1024)),
}
SPECS = {
    "plain": ReplaySpec(
        {"id": Field(dtype="int64"), "obs": Field((6,)), "reward": Field()},
        LANES * PLAIN_LANE_ROWS,
        writers=LANES,
    ),
    "batches": BatchSpec("plain", 2048, 4),
    "windows": ReplaySpec(
        {"obs": Field(), "next_obs": Field(), "reward": Field(), "terminated": Field(dtype="bool")},
        LANES * WINDOWS_LANE_ROWS,
        writers=LANES,
        envs_per_writer=ENVS,
        episodes=Episodes(truncated=None, store_once=True, stack={"obs": FRAMES}),
        priority=Priority(),
    ),
    "blocking": RingSpec(_ROLLOUT, slots=3, writers=2),
    "dropping": RingSpec(_ROLLOUT, slots=4, writers=2, when_full="drop_oldest"),
    "policy": WeightsSpec({name: Field((16384,)) for name in ("first", "second", "third")}),
}

_TAGS = 1 << 16
_draws = np.random.default_rng(0).random((3, _TAGS))
POISONED, INVALID, ENDS = _draws[0] < 1 / 256, _draws[1] < 1 / 64, _draws[2] < 1 / 16
_OBS = np.where(POISONED, np.nan, np.arange(_TAGS)).astype(np.float32)
_NEXT_OBS = np.where(ENDS, -np.roll(_OBS, 1), np.roll(_OBS, -STEP))


def tags_of(ids):
    return ids & (_TAGS - 1)


def plain_rows(ids):
    tags = tags_of(ids)
    obs = np.empty((len(ids), 6), np.float32)
    obs[:] = tags[:, None]
    obs[:, 3] = _OBS[tags]
    return {"id": ids, "obs": obs, "reward": tags.astype(np.float32)}


def window_rows(ids):
    tags = tags_of(ids)
    return {
        "obs": _OBS[tags],
        "next_obs": _NEXT_OBS[tags],
        "reward": tags.astype(np.float32),
        "terminated": ENDS[tags],
    }


def wrong_plain_rows(batch):
    tags = tags_of(batch.ids)
    value = tags.astype(np.float32)
    wrong = (batch["id"] != batch.ids) | (batch["reward"] != value) | INVALID[tags]
    for column in batch["obs"].T:
        wrong |= column != value
    return wrong


def wrong_windows(batch):
    ids, steps = batch.ids, np.rint(np.log(batch.discounts) / np.log(GAMMA)).astype(np.int64)
    wrong, reward = (steps < 1) | (steps > N_STEP), 0.0
    for k in range(N_STEP):
        tags = tags_of(ids + k * STEP)
        reward = reward + (k < steps) * GAMMA**k * tags
        wrong |= (k < steps) & INVALID[tags] | (k < steps - 1) & ENDS[tags]
    last = ids + (steps - 1) * STEP
    wrong |= (batch["reward"] != reward) | (batch["terminated"] != ENDS[tags_of(last)])
    wrong |= batch["next_obs"][:, -1] != _NEXT_OBS[tags_of(last)]
    wrong |= _wrong_frames(batch["obs"], ids) | _wrong_frames(batch["next_obs"][:, :-1], last)
    return wrong


def _wrong_frames(frames, ids):
    """A new writer starts a new episode wherever it takes over, so any frame may be padding."""
    wrong = frames[:, -1] != _OBS[tags_of(ids)]
    for age in range(1, frames.shape[1]):
        tags, frame = tags_of(ids - age * STEP), frames[:, -1 - age]
        wrong |= (frame != frames[:, -age]) & ((frame != _OBS[tags]) | ENDS[tags])
    return wrong
