"""The rows of any combination. Every value that is added follows from the row's id.

So a reader can tell from a row alone whether it is whole, and whether it is from the right lap.
An update writes the id too, so one that lands on another row shows. `latent` and `stamp` change
together, and each updater has a field of its own, in which no other may undo its work.
"""

import numpy as np
from combination import BALLAST, BURN_IN, GAMMA, LENGTH, N_STEP, UPDATERS

_COUNT_BITS = 24
_TAGS = 1 << 16
_DRAWS = np.random.default_rng(0).random((4, _TAGS))
INVALID, ENDS = _DRAWS[1] < 1 / 64, _DRAWS[2] < 1 / 16
# After a break, the env's obs is not the row's next_obs, though no episode has ended.
BREAKS = (_DRAWS[3] < 1 / 16) & ~ENDS
_BACKGROUNDS = np.random.default_rng(1).integers(1, 1 << 62, (7, BALLAST))


def tags_of(ids):
    return ids & (_TAGS - 1)


def differ(values, expected):
    """By their bits, since an arena that is restored without a guard gives NaNs as written."""
    return values.view(np.int32) != expected.view(np.int32)


def ballast(ids):
    """A background that changes now and then, and the id."""
    values = _BACKGROUNDS[ids // 512 % len(_BACKGROUNDS)]
    values[:, -1] = ids
    return values


class Marks:
    """Numbers by id, in a tally. Each entry is one word, so no death tears it."""

    def __init__(self, words):
        self.words = np.asarray(words)

    def set(self, ids, count=1):
        self.words[ids % len(self.words)] = ids << _COUNT_BITS | count

    def copy(self):
        return Marks(self.words.copy())

    def get(self, ids):
        """0 for an id that has none, or whose entry has been reused."""
        words = self.words[ids % len(self.words)]
        return np.where(words >> _COUNT_BITS == ids, words & (1 << _COUNT_BITS) - 1, 0)

    def may_have(self, ids):
        words = self.words[ids % len(self.words)]
        return (words >> _COUNT_BITS >= ids) & (words > 0)


def priorities_of(ids):
    """What a rank sets. A writer gives 1, or none."""
    return (2 + ids % 13).astype(np.float32)


def _latent(ids, counts):
    return (tags_of(ids) * 128 + counts % 128).astype(np.float32)


def _any_by_row(wrong):
    return wrong.any(axis=tuple(range(1, wrong.ndim)))


def _distinct(values):
    return list(dict.fromkeys(np.ravel(values).tolist()))[-6:]


class Rows:
    def __init__(self, combination):
        self.combination = combination
        self.step = combination.envs * combination.writers
        notices_breaks = combination.check_continuity or combination.store_once
        self.last = ENDS | BREAKS & notices_breaks  # the rows at which a window stops
        # A NaN that halts the run stops every reader, so those are rarer.
        self.poisoned = _DRAWS[0] < (1 / 4096 if combination.guard == "halt" else 1 / 256)
        self.obs = np.where(self.poisoned, np.nan, np.arange(_TAGS)).astype(np.float32)
        self.next_obs = np.where(
            ENDS | BREAKS, -np.roll(self.obs, 1) - 1, np.roll(self.obs, -self.step)
        )
        self.clean = np.isfinite(self.obs) & np.isfinite(self.next_obs)

    def ids(self, lane, start, stop):
        return np.arange(start, stop) * self.combination.writers + lane

    def added(self, ids, source):
        tags = tags_of(ids)
        rows = {
            "id": ids,
            "source": np.full(len(ids), source, np.int8),
            "obs": np.repeat(self.obs[tags, None], self.combination.width, 1),
            "next_obs": np.repeat(self.next_obs[tags, None], self.combination.width, 1),
            "reward": tags.astype(np.float32),
            "terminated": ENDS[tags],
        }
        if self.combination.has_ballast:
            rows["ballast"] = ballast(ids)
        for updater in range(UPDATERS * bool(self.combination.mutable)):
            rows |= self.updated(ids, updater, 0)
        return rows

    def updated(self, ids, updater, count):
        stamp = np.empty((len(ids), 3), np.int64)
        stamp[:, 0], stamp[:, 1:] = ids, (count, updater)
        return {
            "latent": np.repeat(_latent(ids, count)[:, None], self.combination.mutable, 1),
            "stamp": stamp,
            f"own{updater}": stamp[:, :2].copy(),
        }

    def due(self, ids):
        """Those that must be offered, if one writer added all the steps around them."""
        tags = tags_of(ids)
        due = ~INVALID[tags]
        if self.combination.store_once:
            due &= ENDS[tags] | ~INVALID[tags_of(ids + self.step)]
        for k in range(1 - self.combination.frames, 1 + self.combination.store_once):
            due &= self.clean[tags_of(ids + k * self.step)]
        return ids[due]

    def wrong(self, fields, ids, steps, sources):
        """By row, for whichever fields it is given."""
        wrong, reward = (steps < 1) | (steps > N_STEP), 0.0
        for k in range(min(N_STEP, np.max(steps, initial=1))):
            tags = tags_of(ids + k * self.step)
            reward = reward + (k < steps) * GAMMA**k * tags
            wrong = wrong | (k < steps) & INVALID[tags] | (k < steps - 1) & self.last[tags]
        last = ids + (steps - 1) * self.step
        chosen = last if self.combination.last_step else ids
        expected = {"id": chosen, "source": sources, "reward": reward}
        expected["terminated"] = ENDS[tags_of(last)]
        for name in expected.keys() & fields.keys():
            wrong |= fields[name] != expected[name]
        if "ballast" in fields:
            wrong |= _any_by_row(fields["ballast"] != ballast(chosen))
        for name in {"obs", "next_obs"} & fields.keys():
            stacks = fields[name].reshape(len(ids), self.combination.frames, self.combination.width)
            wrong |= _any_by_row(differ(stacks, stacks[:, :, :1]))
            if name == "obs":
                wrong |= self._wrong_frames(stacks[:, :, 0], ids)
            else:
                wrong |= differ(stacks[:, -1, 0], self.next_obs[tags_of(last)])
                wrong |= self._wrong_frames(stacks[:, :-1, 0], last)
        wrong |= self._mixed(fields, ids)
        for row in np.flatnonzero(wrong)[:1]:
            print(f"Row {ids[row]} is wrong:", {n: _distinct(v[row]) for n, v in fields.items()})
        return wrong

    def _wrong_frames(self, frames, ids):
        """A new writer starts a new episode wherever it takes over, so any frame may be padding."""
        if not frames.shape[1]:
            return False
        wrong = differ(frames[:, -1], self.obs[tags_of(ids)])
        for age in range(1, frames.shape[1]):
            tags, frame = tags_of(ids - age * self.step), frames[:, -1 - age]
            padding = frames[:, -age] if self.combination.pad == "repeat" else np.float32(0)
            wrong |= differ(frame, padding) & (differ(frame, self.obs[tags]) | self.last[tags])
        return wrong

    def _mixed(self, fields, ids):
        wrong = np.zeros(len(ids), bool)
        if (latent := fields.get("latent")) is not None:
            wrong |= _any_by_row(latent != latent[:, :1]) | (latent[:, 0] // 128 != tags_of(ids))
        if (stamp := fields.get("stamp")) is not None:
            wrong |= stamp[:, 0] != ids
            wrong |= latent is not None and latent[:, 0] != _latent(ids, stamp[:, 1])
        for updater in range(UPDATERS):
            if (own := fields.get(f"own{updater}")) is not None:
                wrong |= own[:, 0] != ids
                wrong |= stamp is not None and (stamp[:, 2] == updater) & (own[:, 1] < stamp[:, 1])
        return wrong

    def gaps(self, ids):
        """Counts the valid rows that are missing from a run of one lane's ids."""
        span = np.arange(ids[0], ids[-1] + 1, self.combination.writers)
        return np.count_nonzero(~INVALID[tags_of(span)]) - len(ids)

    def _steps(self, batch):
        if batch.discounts is None or not self.combination.episodes:
            return 1
        return np.int64(np.rint(np.log(batch.discounts) / np.log(GAMMA)))

    def wrong_transitions(self, batch, sources):
        return self.wrong(batch, batch.ids, self._steps(batch), sources)

    def chunk_ids(self, batch):
        """The id of each step of each n-step window, and -1 for padding."""
        return np.where(batch.mask, batch.ids[:, None] + self.step * np.arange(N_STEP), -1)

    def wrong_chunks(self, batch, sources, along):
        """The mask has the window's steps. The fields not in `along` are as in any n-step row."""
        steps = self._steps(batch)
        chunks = {name: batch[name] for name in along}
        others = {name: values for name, values in batch.items() if name not in along}
        wrong = batch.mask != (np.arange(N_STEP) < steps[:, None])
        wrong |= self._wrong_steps(chunks, self.chunk_ids(batch), batch.mask, sources)
        wrong[:, 0] |= self._mixed(others | {n: v[:, 0] for n, v in chunks.items()}, batch.ids)
        return wrong.any(axis=1) | self.wrong(others, batch.ids, steps, sources)

    def _wrong_steps(self, fields, ids, real, sources):
        """By step. Each real one is as a sample of that row alone, and the others are zero."""
        sources = np.broadcast_to(np.reshape(sources, (-1, 1)), real.shape)
        wrong = np.zeros(real.shape, bool)
        of_real_steps = {name: values[real] for name, values in fields.items()}
        wrong[real] = self.wrong(of_real_steps, ids[real], 1, sources[real])
        for values in fields.values():
            wrong[~real] |= _any_by_row(values[~real] != 0)
        return wrong

    def wrong_sequences(self, batch, sources):
        """The real steps are one unbroken run through the drawn row, and the others are zero."""
        ids, real = batch.ids[:, None] + self.step * np.arange(-BURN_IN, LENGTH), batch.mask
        wrong = batch.step_ids != np.where(real, ids, -1)
        wrong |= self._wrong_steps(batch, ids, real, sources)
        wrong[:, :-1] |= real[:, :-1] & real[:, 1:] & self.last[tags_of(ids[:, :-1])]
        runs = real[:, 0] + np.count_nonzero(real[:, 1:] & ~real[:, :-1], axis=1)
        return wrong.any(axis=1) | (runs != 1) | ~real[:, BURN_IN]

    def off_stride(self, ids, stride, cuts):
        """`cuts` has the first step of each writer. A lane that holds no start counts from 0."""
        suits, searching = ids // self.step % stride == 0, np.ones(len(ids), bool)
        for first in range(0, 1 << 16, 16 * stride):
            back = ids[:, None] - self.step * np.arange(first, first + 16 * stride)
            before = tags_of(back - self.step)
            steps = back // self.step * self.step + back % self.combination.writers
            starts = self.last[before] | INVALID[before] | cuts.may_have(steps)
            ended = ENDS[before] & ~INVALID[before] | (back < self.step)
            inside = searching[:, None] & (np.cumsum(ended, axis=1) == ended)
            suits |= (starts & inside)[:, ::stride].any(axis=1)
            if not (searching := searching & ~suits & ~ended.any(axis=1)).any():
                break
        return ~suits


def undone_updates(fields, ids, written):
    """Counts the rows that lack an update which was acknowledged before they were read."""
    total = 0
    for updater, marks in enumerate(written):
        if (name := f"own{updater}") in fields:
            found, due = fields[name][..., 1], marks.get(ids)
            if (undone := found < due).any():
                print(f"Rows {ids[undone]} have {name} at {found[undone]}, not at {due[undone]}")
            total += np.count_nonzero(undone)
    return total


def ranks_disagree(batch, acknowledged, first_priorities):
    """Whether the weights fit no priorities that the rows can have. They are the least over each
    row's own, so the product is the same for all."""
    as_set, known = batch.weights * priorities_of(batch.ids), acknowledged(batch.ids)
    highest = np.argmax(batch.weights)
    for least in as_set[known][:1] if known.any() else (1, as_set[highest]):
        as_added = abs(batch.weights / least - 1) < 1e-3 if first_priorities else True
        if ((abs(as_set / least - 1) < 1e-3) | ~known & as_added).all():
            return False
    odd = abs(as_set / np.median(as_set[known] if known.any() else as_set) - 1) >= 1e-3
    print(f"The priorities disagree. These may be wrong: rows {_distinct(batch.ids[odd & known])}")
    return True
