"""The campaign's buffers, and rows whose every value follows from their id.

So a reader can tell from a row alone whether it is whole, and whether it is from the right lap.
"""

import dataclasses

import numpy as np

from shmbuf import BatchSpec, Episodes, Field, Pacing, Priority, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.format import geometry

LANES = 2
# No small number of laps is a multiple of the tags' period.
PLAIN_LANE_ROWS = 1021
WINDOWS_LANE_ROWS = 502
POOL_ROWS = 2448
BALLAST = 32
ENVS = 2
STEP = ENVS * LANES  # from a row's id to that of the same env's next row
N_STEP = FRAMES = 3
GAMMA = 0.5
BURN_IN, LENGTH = 2, 4
PACING = Pacing(samples_per_insert=4, tolerance=2048)

_ROLLOUT = {
    "writer": Field(dtype="int64"),
    "attempt": Field(dtype="int64"),
    "acknowledged": Field(dtype="int64"),
    "obs": Field((4, 1024)),
}
_PLAIN = {"id": Field(dtype="int64"), "obs": Field((6,)), "reward": Field()}
SPECS = {
    "plain": ReplaySpec(_PLAIN, LANES * PLAIN_LANE_ROWS, writers=LANES, pooled=False),
    "paced": ReplaySpec(
        _PLAIN, LANES * PLAIN_LANE_ROWS, writers=LANES, pooled=False, pacing=PACING
    ),
    "batches": BatchSpec("plain", 2048, 4),
    "windows": ReplaySpec(
        {"obs": Field(), "next_obs": Field(), "reward": Field(), "terminated": Field(dtype="bool")},
        LANES * WINDOWS_LANE_ROWS,
        writers=LANES,
        envs_per_writer=ENVS,
        episodes=Episodes(truncated=None, store_once=True, stack={"obs": FRAMES}),
        priority=Priority(),
        pooled=False,
    ),
    "blocking": RingSpec(_ROLLOUT, slots=4, writers=2),
    "dropping": RingSpec(_ROLLOUT, slots=5, writers=2, when_full="drop_oldest"),
    "policy": WeightsSpec({name: Field((16384,)) for name in ("first", "second", "third")}),
}
SPECS["pool"] = dataclasses.replace(SPECS["plain"], capacity=POOL_ROWS, pooled=True)
SPECS["pooled_windows"] = dataclasses.replace(SPECS["windows"], capacity=POOL_ROWS, pooled=True)
# Their rows are wide enough for a block to have pages of its own. The second compresses them.
for _key, _like in (("elastic", "plain"), ("elastic_windows", "windows")):
    SPECS[_key] = dataclasses.replace(
        SPECS[_like],
        fields={
            **SPECS[_like].fields,
            "ballast": Field(BALLAST, "int64", compress=_like == "windows"),
        },
        capacity=3 * POOL_ROWS,
        pooled=True,
        min_capacity=POOL_ROWS // 4,
    )

# So that the log of finals has to grow on demand.
geometry._PLANNED_FINALS_BYTES = 0

_TAGS = 1 << 16
_draws = np.random.default_rng(0).random((4, _TAGS))
POISONED, INVALID, ENDS = _draws[0] < 1 / 256, _draws[1] < 1 / 64, _draws[2] < 1 / 16
# After a break, the env's obs is not the row's next_obs, though no episode has ended.
BREAKS = (_draws[3] < 1 / 16) & ~ENDS
_BACKGROUNDS = np.random.default_rng(1).integers(1, 1 << 62, (7, BALLAST))
_LAST = ENDS | BREAKS
OBS = np.where(POISONED, np.nan, np.arange(_TAGS)).astype(np.float32)
_NEXT_OBS = np.where(_LAST, -np.roll(OBS, 1) - 1, np.roll(OBS, -STEP))
_CLEAN = np.isfinite(OBS) & np.isfinite(_NEXT_OBS)


def tags_of(ids):
    return ids & (_TAGS - 1)


def ids_of(lane, start, stop):
    return np.arange(start, stop) * LANES + lane


def differ(values, expected):
    """By their bits, since an arena that is restored without a guard gives NaNs as written."""
    return values.view(np.int32) != expected.view(np.int32)


def plain_rows(ids):
    tags = tags_of(ids)
    obs = np.empty((len(ids), 6), np.float32)
    obs[:] = tags[:, None]
    obs[:, 3] = OBS[tags]
    return {"id": ids, "obs": obs, "reward": tags.astype(np.float32)}


def window_rows(ids):
    tags = tags_of(ids)
    return {
        "obs": OBS[tags],
        "next_obs": _NEXT_OBS[tags],
        "reward": tags.astype(np.float32),
        "terminated": ENDS[tags],
    }


def ballast(ids):
    """A background that changes now and then, and the id."""
    values = _BACKGROUNDS[ids // 512 % len(_BACKGROUNDS)]
    values[:, -1] = ids
    return values


def with_ballast(rows):
    def make(ids):
        return {**rows(ids), "ballast": ballast(ids)}

    return make


def _wrong_ballast(fields, ids):
    return (fields["ballast"] != ballast(ids)).any(axis=1) if "ballast" in fields else False


def due_plain_rows(ids):
    tags = tags_of(ids)
    return ids[~(INVALID[tags] | POISONED[tags])]


def due_window_rows(ids):
    """Those that must be offered, if one writer added all the steps around them."""
    due = ~INVALID[tags_of(ids)] & (ENDS[tags_of(ids)] | ~INVALID[tags_of(ids + STEP)])
    for k in range(1 - FRAMES, 2):
        due &= _CLEAN[tags_of(ids + k * STEP)]
    return ids[due]


def wrong_plain_rows(batch):
    tags = tags_of(batch.ids)
    value = tags.astype(np.float32)
    wrong = (batch["id"] != batch.ids) | (batch["reward"] != value) | INVALID[tags]
    for index, column in enumerate(batch["obs"].T):
        wrong |= differ(column, OBS[tags] if index == 3 else value)
    return wrong | _wrong_ballast(batch, batch.ids)


def wrong_windows(batch):
    steps = 1 if batch.discounts is None else np.rint(np.log(batch.discounts) / np.log(GAMMA))
    return _wrong_windows(batch, batch.ids, np.int64(steps))


def _wrong_windows(fields, ids, steps):
    wrong, reward = (steps < 1) | (steps > N_STEP), 0.0
    for k in range(N_STEP):
        tags = tags_of(ids + k * STEP)
        reward = reward + (k < steps) * GAMMA**k * tags
        wrong = wrong | (k < steps) & INVALID[tags] | (k < steps - 1) & _LAST[tags]
    last = ids + (steps - 1) * STEP
    wrong |= (fields["reward"] != reward) | (fields["terminated"] != ENDS[tags_of(last)])
    wrong |= differ(fields["next_obs"][:, -1], _NEXT_OBS[tags_of(last)])
    wrong |= _wrong_frames(fields["obs"], ids) | _wrong_frames(fields["next_obs"][:, :-1], last)
    return wrong | _wrong_ballast(fields, ids)


def _wrong_frames(frames, ids):
    """A new writer starts a new episode wherever it takes over, so any frame may be padding."""
    wrong = differ(frames[:, -1], OBS[tags_of(ids)])
    for age in range(1, frames.shape[1]):
        tags, frame = tags_of(ids - age * STEP), frames[:, -1 - age]
        wrong |= differ(frame, frames[:, -age]) & (differ(frame, OBS[tags]) | _LAST[tags])
    return wrong


def wrong_sequences(batch):
    """The real steps are one unbroken run through the drawn row, and the others are zero."""
    ids, real = batch.ids[:, None] + STEP * np.arange(-BURN_IN, LENGTH), batch.mask
    wrong = np.zeros(real.shape, bool)
    wrong[real] = _wrong_windows({name: batch[name][real] for name in batch}, ids[real], 1)
    for values in batch.values():
        wrong |= ~real & values.reshape(*real.shape, -1).any(axis=2)
    wrong[:, :-1] |= real[:, :-1] & real[:, 1:] & _LAST[tags_of(ids[:, :-1])]
    runs = real[:, 0] + np.count_nonzero(real[:, 1:] & ~real[:, :-1], axis=1)
    return wrong.any(axis=1) | (runs != 1) | ~real[:, BURN_IN]
