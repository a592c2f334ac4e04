"""Says which kernel files give a memory limit's figures, for a watch that polls them itself."""

from __future__ import annotations

from typing import NamedTuple

from shmbuf.budget.limits.kernel_files import UNLIMITED, read_number, read_table


class Reading(NamedTuple):
    """The one number in a file, or with ``keys`` the sum of those lines, where kB is 1,024."""

    path: str
    keys: tuple[str, ...] = ()

    def read(self) -> int:
        if not self.keys:
            return read_number(self.path) or 0
        table = read_table(self.path)
        return sum(table.get(key, 0) for key in self.keys)


class Gauge(NamedTuple):
    """A limit's headroom as ``limit - usage + reclaimable - withheld_bytes``, each term a sum.

    A stated ``limit`` is a number. One that is read can change, and is no limit while it is "max"
    or at least 2**62. ``withheld_bytes`` is what no file shows, as of when the gauge was made:
    protected cache, a pod's leftovers, or a node's watermarks.
    """

    name: str
    limit: int | tuple[Reading, ...]
    usage: tuple[Reading, ...]
    reclaimable: tuple[Reading, ...] = ()
    withheld_bytes: int = 0

    def headroom_bytes(self) -> int | None:
        limit = self.limit if isinstance(self.limit, int) else _total(self.limit)
        if not 0 < limit < UNLIMITED:
            return None
        used = _total(self.usage) - _total(self.reclaimable) + self.withheld_bytes
        return max(0, limit - max(0, used))


def _total(readings: tuple[Reading, ...]) -> int:
    return sum(reading.read() for reading in readings)
