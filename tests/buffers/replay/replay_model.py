"""A replay buffer as plain lists, written for being obviously right and for nothing else."""

from collections import deque
from dataclasses import dataclass

import numpy as np


@dataclass
class Row:
    id: int
    obs: np.ndarray
    next_obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    valid: bool
    bad: bool
    after_break: bool  # of break_episodes, or a change of writer
    priority: float | None
    jumps: bool = False  # it was compared, and its obs is not the next_obs before it
    settled: bool = False  # its writer has gone on from it, or has said that it will not
    leaf: float | None = None  # None where the order of catching up decides

    @property
    def ends(self):
        return self.terminated or self.truncated


class Pool:
    """Blocks in a queue. Whoever needs one takes the oldest."""

    def __init__(self, oldest, block_steps, blocks):
        self.oldest, self.block_steps = oldest, block_steps
        self.blocks = deque([None] * blocks)  # each is a lane and a list of its steps

    def add_step(self, lane, step):
        own = [block[1] for block in self.blocks if block and block[0] == lane]
        if step % self.block_steps and own and step - 1 in own[-1]:
            own[-1].append(step)
            return
        if taken := self.blocks.popleft():
            self.oldest[taken[0]] = max(self.oldest[taken[0]], taken[1][-1] + 1)
        self.blocks.append((lane, [step]))


class Model:
    """``history[lane][env]`` has every row ever added; ``oldest[lane]`` is the first step held."""

    def __init__(self, lanes, envs, frames, pad, store_once, checks=True):
        self.history = [[[] for _ in range(envs)] for _ in range(lanes)]
        self.oldest = [0] * lanes
        self.lanes, self.envs = lanes, envs
        self.frames, self.pad, self.store_once = frames, pad, store_once
        self.checks, self.pool = checks, None

    def locate(self, row_id):
        position, lane = divmod(int(row_id), self.lanes)
        step, env = divmod(position, self.envs)
        return lane, self.history[lane][env], step

    def held(self):
        return [
            row
            for lane, envs in enumerate(self.history)
            for step in range(self.oldest[lane], len(envs[0]))
            for row in (rows[step] for rows in envs)
        ]

    def mostly_jumps(self):
        """Whether windows are refused, or None where the buffer's count may lag."""
        jumps = steps = 0
        for lane, envs in enumerate(self.history):
            for rows in envs:
                for step in range(self.oldest[lane], len(rows)):
                    jumps += rows[step].jumps
                    steps += rows[step].jumps or self.follows(rows, step)
        if not self.checks or steps < 64 or 2 * jumps <= steps:
            return False
        return min(2 * jumps - steps, steps - 63) > len(self.held()) // 64 or None

    @staticmethod
    def follows(rows, step):
        """Whether that step goes on from the one before, in one episode and under one writer."""
        if not 0 < step < len(rows):
            return False
        before, row = rows[step - 1], rows[step]
        return before.valid and row.valid and not (before.ends or row.after_break or row.jumps)

    def stack(self, lane, rows, step):
        """The frames up to the step, or None if one has aged out or is bad."""
        frames = [rows[step].obs]
        while len(frames) < self.frames and self.follows(rows, step):
            step -= 1
            if step < self.oldest[lane] or rows[step].bad:
                return None
            frames.insert(0, rows[step].obs)
        padding = frames[0] if self.pad == "repeat" else np.zeros_like(frames[0])
        return [padding] * (self.frames - len(frames)) + frames

    def append_step(self, lane, new_rows):
        for rows, row in zip(self.history[lane], new_rows, strict=True):
            if rows and not row.after_break:
                before = rows[-1]
                going_on = before.valid and not before.ends
                if (self.store_once or self.checks) and going_on and row.valid:
                    row.jumps = before.next_obs.tobytes() != row.obs.tobytes()
                before.settled = True
        if self.pool:
            self.pool.add_step(lane, len(rows))
        for rows, row in zip(self.history[lane], new_rows, strict=True):
            rows.append(row)

    def settle(self, lane):
        """Nothing follows from the lane's last step, as its writer or a restore has said."""
        for rows in filter(None, self.history[lane]):
            rows[-1].settled = True

    def age_out(self, lane, lane_steps):
        self.oldest[lane] = max(self.oldest[lane], len(self.history[lane][0]) - lane_steps)

    def has_next(self, rows, step):
        """The one way in which storing once shows: the newest row waits."""
        return not self.store_once or rows[step].ends or rows[step].settled

    def can_sample(self, row_id):
        lane, rows, step = self.locate(row_id)
        return (
            self.oldest[lane] <= step < len(rows)
            and rows[step].valid
            and not rows[step].bad
            and self.has_next(rows, step)
            and self.stack(lane, rows, step) is not None
        )

    def steps_ahead(self, row_id, most):
        _, rows, step = self.locate(row_id)
        count = 1
        while (
            count < most
            and self.follows(rows, step + count)
            and not rows[step + count].bad
            and self.has_next(rows, step + count)
        ):
            count += 1
        return count

    def steps_behind(self, row_id, most):
        lane, rows, step = self.locate(row_id)
        count = 0
        while (
            count < most
            and self.follows(rows, step - count)
            and step - count - 1 >= self.oldest[lane]
            and not rows[step - count - 1].bad
            and self.stack(lane, rows, step - count - 1) is not None
        ):
            count += 1
        return count

    def is_stride_start(self, row_id, stride):
        """Whether its step in its episode is known, and a multiple of the stride."""
        lane, rows, step = self.locate(row_id)
        held = range(self.oldest[lane], len(rows))
        if not any(self.starts(other, t) for other in self.history[lane] for t in held):
            return step % stride == 0
        starts = [t for t in held if t <= step and self.starts(rows, t)]
        return bool(starts) and (step - starts[-1]) % stride == 0

    @staticmethod
    def starts(rows, step):
        """An invalid row between two episodes passes the start on."""
        while not (rows[step].after_break or rows[step].jumps or rows[step - 1].ends):
            if rows[step - 1].valid:
                return False
            step -= 1
        return True

    def transition(self, row_id, n_step=1, gamma=1.0):
        lane, rows, step = self.locate(row_id)
        window = rows[step : step + self.steps_ahead(row_id, n_step)]
        last = window[-1]
        obs = np.array(self.stack(lane, rows, step))
        later = [*self.stack(lane, rows, step + len(window) - 1)[1:], last.next_obs]
        return {
            "obs": obs if self.frames > 1 else obs[0],
            "next_obs": np.array(later) if self.frames > 1 else later[0],
            "reward": sum(gamma**k * row.reward for k, row in enumerate(window)),
            "terminated": last.terminated,
            "truncated": last.truncated,
        }, gamma ** len(window)

    def steps_along(self, row_id, n_step):
        """Each step of the window as a row of its own, and None for each step of padding."""
        real = range(self.steps_ahead(row_id, n_step))
        steps = [self.transition(row_id + step * self.envs * self.lanes)[0] for step in real]
        return steps + [None] * (n_step - len(steps))

    def drifts(self, lane, rows, step):
        """Whether the row is one of several that jump, as under a running normaliser."""
        around = [rows[t] for t in (step - 1, step + 1) if self.oldest[lane] <= t < len(rows)]
        unknown = step == self.oldest[lane]
        return rows[step].jumps and (unknown or any(row.jumps for row in around))

    def episode_length(self, row_id):
        """The steps of the whole episode that starts at that row, or None if none does."""
        lane, rows, step = self.locate(row_id)
        if not self.starts(rows, step) or self.drifts(lane, rows, step):
            return None
        for last in range(step, len(rows)):
            goes_on = last == step or self.follows(rows, last) or self.drifts(lane, rows, last)
            if not (goes_on and self.can_sample(rows[last].id)):
                return None
            if rows[last].ends:
                return last - step + 1
        return None
