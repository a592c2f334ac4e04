"""The rows that are moved, and the checks that they arrived."""

import dataclasses
import functools
import itertools
import math

import numpy as np

import shmbuf

POOL_ROWS = 2048
CAPACITY = 1 << 20
_MOST_CHECKED = 2048
_editions = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Workload:
    """Every row is one of a random pool, and says which, and of what edition, in ``obs[0]``."""

    name: str
    obs: int
    action: int
    critic: int
    envs: int

    def spec(self, capacity, **options):
        """The fields of `shmbuf.offpolicy`. G1 keeps that layout's episodes too."""
        stock = shmbuf.offpolicy(self.envs, 2, self.obs, self.action, self.critic, 1, 1)["replay"]
        options.setdefault("episodes", stock.episodes if self.critic else None)
        return dataclasses.replace(stock, capacity=capacity, **options)

    def specs(self, capacity, **options):
        return {"replay": self.spec(capacity, **options)}

    @functools.cached_property
    def shapes(self):
        return {name: field.shape for name, field in self.spec(POOL_ROWS).fields.items()}

    @functools.cached_property
    def width(self):
        return sum(map(math.prod, self.shapes.values()))

    @functools.cached_property
    def pool(self):
        random = np.random.default_rng(0)
        pool = {
            name: random.standard_normal((POOL_ROWS, *shape), np.float32)
            for name, shape in self.shapes.items()
        }
        pool["obs"][:, 0] = np.arange(POOL_ROWS)
        if self.envs == 1:  # one env's steps in order, so that windows can be sampled
            pool["next_obs"] = np.roll(pool["obs"], -1, axis=0)
        pool["dones"] = (np.arange(POOL_ROWS) % 128 == 127).astype(np.float32)
        pool["truncated"][:] = 0
        return pool

    def fresh_rows(self, count):
        """Rows that can be told from all that were added before."""
        rows = {name: array[:count].copy() for name, array in self.pool.items()}
        rows["obs"][:, 0] += POOL_ROWS * next(_editions)
        return rows

    def describe(self, capacity):
        return f"{capacity:,} rows of {4 * self.width:,} B"

    def check(self, batch, count, *, torn=0):
        """Every value of every row is one that was added, but for at most ``torn`` rows.

        Of a large batch it takes rows at even distances, and the last.
        """
        origin = origins(batch)
        assert len(origin) == count
        taken = np.s_[:: -max(1, count // _MOST_CHECKED)]
        origin = origin[taken]
        wrong = np.zeros(len(origin), bool)
        for name, values in batch.items():
            skip = int(name == "obs")
            expected = self.pool[name].reshape(POOL_ROWS, -1)[origin, skip:]
            wrong |= (np.asarray(values).reshape(count, -1)[taken, skip:] != expected).any(axis=1)
        assert wrong.sum() <= torn, f"{wrong.sum()} of {len(wrong)} rows hold values never added"

    def check_added(self, buffer, rows, added, spare=0.0):
        """The ``added`` copies of fresh ``rows`` take their share of the full buffer.

        ``spare`` is the share of older rows that it may hold beyond its capacity.
        """
        draws, seen, sample = 16 if len(rows["obs"]) == 1 else 2, 0, buffer.sampler(POOL_ROWS)
        for _ in range(draws):
            batch = buffer.fields(sample())
            seen += np.isin(np.asarray(batch["obs"])[:, 0], rows["obs"][:, 0]).sum()
        self.check(batch, POOL_ROWS)
        share = min(1, added / buffer.capacity)
        expected = share * draws * POOL_ROWS
        slack = 7 * math.sqrt(expected * (1 - share)) + 7 + spare * expected
        assert abs(seen - expected) <= slack, f"{seen} new rows in a sample, not {expected:.0f}"


def origins(batch):
    return np.asarray(batch["obs"])[:, 0].astype(np.int64) % POOL_ROWS


SMALL = Workload("small", obs=17, action=6, critic=0, envs=1)
G1 = Workload("G1", obs=98, action=29, critic=101, envs=2048)
SLOT_ROWS = 65_536


def g1_specs(capacity):
    """With a double buffer whose slots shrink with a buffer that had to."""
    batch_size = max(1, min(SLOT_ROWS, capacity // 4) // 8)
    return G1.specs(capacity) | {"batches": shmbuf.BatchSpec("replay", batch_size, 8)}


def g1_capacity(run):
    return CAPACITY if run.full else CAPACITY // 4
