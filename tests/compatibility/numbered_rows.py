"""A stream whose every value follows from the row's id, so that any reader can check any row.

It has ends of episodes, invalid rows, and breaks: an ``obs`` that is not the last ``next_obs``.
"""

import numpy as np

from shmbuf import Episodes, Field, ReplaySpec

LANES, ENVS, GAMMA = 2, 2, 0.5
STEP = LANES * ENVS  # from a row's id to that of the same env's next row
_PERIOD = 1 << 14
_ENDS, _INVALID, _BREAK_DRAW = np.random.default_rng(0).random((3, _PERIOD)) * [[12], [40], [1]]


class Stream:
    """With a ``width`` of 8,192, a lane has room for few final observations, and they wrap."""

    def __init__(self, break_share=0.0, width=3):
        self.break_share, self.width = break_share, width

    def spec(self, lane_rows=202, store_once=False, **options):
        obs = Field(self.width)
        fields = {"obs": obs, "next_obs": obs, "reward": Field(), "terminated": Field(dtype="bool")}
        episodes = Episodes(truncated=None, store_once=store_once)
        return ReplaySpec(
            fields,
            LANES * lane_rows,
            writers=LANES,
            envs_per_writer=ENVS,
            episodes=episodes,
            **options,
        )

    def ids(self, lane, start, stop):
        return np.arange(start, stop) * LANES + lane

    def valid(self, ids):
        return _INVALID[ids % _PERIOD] >= 1

    def ends(self, ids):
        return _ENDS[ids % _PERIOD] < 1

    def breaks_after(self, ids):
        return _BREAK_DRAW[ids % _PERIOD] < self.break_share

    def _obs(self, ids):
        return (ids % _PERIOD).astype(np.float32)

    def _next_obs(self, ids):
        own = self.ends(ids) | self.breaks_after(ids)
        return np.where(own, -self._obs(ids) - 1, self._obs(ids + STEP))

    def rows(self, ids):
        return {
            "obs": np.repeat(self._obs(ids)[:, None], self.width, 1),
            "next_obs": np.repeat(self._next_obs(ids)[:, None], self.width, 1),
            "reward": self._obs(ids),
            "terminated": self.ends(ids),
        }

    def add(self, replay, lane, start, stop, steps_per_call=(1, 1, 2, 7, 30)):
        random = np.random.default_rng(start)
        while start < stop:
            ids = self.ids(lane, start, min(stop, start + ENVS * random.choice(steps_per_call)))
            replay.add(self.rows(ids), valid=self.valid(ids), timeout=30)
            start += len(ids)

    def check(self, batch, ids, steps=1, cut_at_breaks=False):
        """Each row is the window of that many steps from its id."""
        steps, reward = np.broadcast_to(steps, ids.shape), 0
        for k in range(steps.max(initial=0)):
            at = ids + k * STEP
            stops = self.ends(at) | (self.breaks_after(at) & cut_at_breaks)
            assert not (stops & (k < steps - 1)).any(), "a window spans an end or a break"
            assert (self.valid(at) | (k >= steps)).all(), "a window holds an invalid row"
            reward = reward + (k < steps) * GAMMA**k * self._obs(at)
        last = ids + (steps - 1) * STEP
        assert (batch["obs"] == self._obs(ids)[:, None]).all(), "wrong obs"
        assert (batch["next_obs"] == self._next_obs(last)[:, None]).all(), "wrong next_obs"
        assert (batch["reward"] == reward).all(), "wrong reward"
        assert (batch["terminated"] == self.ends(last)).all(), "wrong end flag"

    def check_samples(self, replay, size=64):
        cut = replay.spec.episodes.store_once
        batch = replay.sample(size, n_step=3, gamma=GAMMA, timeout=30)
        self.check(batch, batch.ids, np.rint(-np.log2(batch.discounts)).astype(int), cut)
        batch = replay.sample_sequences(size // 4, 3, burn_in=1, timeout=30)
        ids, real = batch.ids[:, None] + STEP * np.arange(-1, 3), batch.mask
        self.check({name: values[real] for name, values in batch.items()}, ids[real])
        going_on = ids[:, :-1][real[:, :-1] & real[:, 1:]]
        assert not (self.ends(going_on) | (self.breaks_after(going_on) & cut)).any()

    def check_all(self, arena):
        """Reads by every route, and returns the ids of the rows that are offered."""
        replay, offered = arena.replay(), []
        for chunk in replay.export():
            self.check(chunk, chunk.ids)
            offered += chunk.ids.tolist()
        if offered:
            found = replay.get(np.arange(max(offered) + 2 * STEP))
            assert sorted(found.ids) == sorted(offered)
            self.check_samples(replay)
        return offered
