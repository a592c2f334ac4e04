"""How many rows of each minibatch each source of a double buffer gives."""

from __future__ import annotations

import math
from collections.abc import Collection

Counts = tuple[int, ...]

# The parts of a row. Round shares are whole numbers of them, so their deals repeat.
_PARTS = 10**6 * 9 * 7 * 11 * 13
_WHOLE_WITHIN = 1e-7  # of a share, which may have been a float32


class Quotas:
    """Each source's rows in a minibatch: a whole part, and a fraction that builds up."""

    def __init__(self, shares: Collection[float], batch_size: int) -> None:
        total = math.fsum(shares)
        exact = [share / total * batch_size for share in shares]
        slack = min(_WHOLE_WITHIN * batch_size, 0.5 / len(exact))
        exact = [round(rows) if abs(rows - round(rows)) < slack else rows for rows in exact]
        self._whole = tuple(map(math.floor, exact))
        self._fractions = {
            source: round(rows % 1 * _PARTS) for source, rows in enumerate(exact) if rows % 1
        }
        self._spare = batch_size - sum(self._whole)

    def deal(self, minibatches: int, owed: Counts) -> tuple[tuple[Counts, ...], Counts]:
        """Returns the counts of the next minibatches, and the parts of a row then owed to each.

        A minibatch's spare rows go to the sources that are owed the most, one each.
        """
        if not self._spare:
            return (self._whole,) * minibatches, owed
        dealt, due = [], list(owed)
        for _ in range(minibatches):
            counts = list(self._whole)
            for source, fraction in self._fractions.items():
                due[source] += fraction
            for source in sorted(self._fractions, key=due.__getitem__)[-self._spare :]:
                counts[source] += 1
                due[source] -= _PARTS
            dealt.append(tuple(counts))
        return tuple(dealt), tuple(due)
