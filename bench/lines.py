"""One line of the table: every contender's figure for a case, and the target it is held to."""

import dataclasses
import operator
from typing import NamedTuple

import numpy as np

from bench.run import LIMIT, MEMCPY, OURS, SMALL_PAGES

LEAST_FOR_P99 = 100


class Figure(NamedTuple):
    median: float
    p99: float | None  # of one call, in seconds
    samples: int

    @classmethod
    def of(cls, samples, calls=None):
        """``calls`` are the single calls' seconds, where the samples are something else."""
        samples = np.atleast_1d(samples)
        calls = samples if calls is None else calls
        p99 = float(np.percentile(calls, 99)) if len(calls) >= LEAST_FOR_P99 else None
        return cls(float(np.median(samples)), p99, len(samples))


@dataclasses.dataclass(frozen=True)
class Line:
    """The unit is "s", "/s", "%", "B" or "B/s". The ratio is to ``against`` or the fastest peer.

    The target is at most one of ``faster`` (shmbuf's speed over the other's), ``within``
    (shmbuf's time over the other's), ``under`` and ``over`` (shmbuf's figure itself). ``cost``
    gives the ratio as ``within`` does, with no target. ``held_to`` names the peers for which the
    target was set, where others may be faster. A time within ``near_limit`` times the bare loop's
    also meets the target.
    """

    case: str
    figures: dict[str, Figure]
    _: dataclasses.KW_ONLY
    unit: str = "s"
    against: str | None = None
    faster: float | None = None
    within: float | None = None
    under: float | None = None
    over: float | None = None
    held_to: tuple[str, ...] = ()
    near_limit: float | None = None
    cost: bool = False
    size: str = ""
    reduced: bool = False
    charted: bool = False

    @classmethod
    def of(cls, case, samples, **options):
        return cls(case, {name: Figure.of(each) for name, each in samples.items()}, **options)

    def _fastest(self, names):
        best = max if self.unit == "/s" else min
        return best(names, key=lambda name: self.figures[name].median, default=None)

    @property
    def rival(self):
        peers = [name for name in self.figures if name not in (OURS, SMALL_PAGES, MEMCPY, LIMIT)]
        return self.against or self._fastest(peers)

    @property
    def target_rival(self):
        present = [name for name in self.held_to if name in self.figures]
        return self._fastest(present) if self.held_to else self.rival

    def speedup_over(self, name):
        ratio = self.figures[OURS].median / self.figures[name].median
        return ratio if self.unit == "/s" else 1 / ratio

    @property
    def ratio_is_of_time(self):
        return self.cost or self.within is not None

    def ratio_to(self, name):
        if name is None:
            return None
        speedup = self.speedup_over(name)
        return 1 / speedup if self.ratio_is_of_time else speedup

    @property
    def ratio(self):
        return self.ratio_to(self.rival)

    @property
    def over_limit(self):
        """shmbuf's time over the bare loop's."""
        return 1 / self.speedup_over(LIMIT) if LIMIT in self.figures else None

    @property
    def met(self):
        """None where there is no target, or no peer to hold it against."""
        if self.near_limit and self.over_limit and self.over_limit <= self.near_limit:
            return True
        for target, holds, figure in (
            (self.faster, operator.ge, self.ratio_to(self.target_rival)),
            (self.within, operator.le, self.ratio_to(self.target_rival)),
            (self.under, operator.lt, self.figures[OURS].median),
            (self.over, operator.ge, self.figures[OURS].median),
        ):
            if target is not None and figure is not None:
                return holds(figure, target)
        return None

    def to_dict(self):
        figures = {name: figure._asdict() for name, figure in self.figures.items()}
        derived = {"figures": figures, "against": self.rival, "ratio": self.ratio, "met": self.met}
        return dataclasses.asdict(self) | derived | {"over_limit": self.over_limit}
