"""Each process's own memory, with the pages that forks share counted once.

The cheap counters count such a page in every process, and do not move when it is copied on write.
Only `smaps_rollup` divides it among the sharers, by a walk of all their page tables. So each
process has a correction, which a walk sets and the counters carry forward. Between walks it errs
low, so that it never invents a peak, and page faults bound by how much.
"""

from __future__ import annotations

import mmap
from collections.abc import Collection, Mapping

from shmbuf.budget.limits.kernel_files import read_table
from shmbuf.cli.measure.tree import Process


class Heaps:
    def __init__(self) -> None:
        self._counted_elsewhere: dict[Process, int] = {}
        self._uncertain = 0
        self.unwalked: set[Process] = set()  # forks whose correction is still a guess
        self.settled = True  # whether the last reading added next to no uncertainty
        self.overcounts = False  # whether the kernel would not tell what a fork shares

    def own_bytes(self, process: Process) -> int:
        whole = process.now.anonymous + process.now.swapped
        return max(0, whole - self._counted_elsewhere.get(process, 0))

    def of_each(self, processes: Collection[Process]) -> dict[Process, int]:
        """Together they hold at least all that the largest has, however it was divided."""
        heaps = {process: self.own_bytes(process) for process in processes}
        if largest := max(processes, key=lambda process: process.now.anonymous, default=None):
            heaps[largest] += max(0, largest.now.anonymous - sum(heaps.values()))
        return heaps

    @property
    def has_sharers(self) -> bool:
        return bool(self._counted_elsewhere)

    @property
    def uncertain_bytes(self) -> int:
        """The most that a walk could add to the total."""
        return min(self._uncertain, sum(self._counted_elsewhere.values()))

    def follow(self, processes: Mapping[int, Process], ended: Collection[Process]) -> None:
        """Carries the corrections over a new reading of the counters."""
        corrections, uncertain = self._counted_elsewhere, 0
        for process in ended:  # its part of what it shared falls to the others
            uncertain += self.own_bytes(process)
            corrections.pop(process, None)
            self.unwalked.discard(process)
        for process in processes.values():
            now, before = process.now, process.before
            if process.readings == 1 and process.stat.forked:
                parent = processes.get(process.stat.parent, process)
                inherited = max(c.anonymous + c.swapped for c in (parent.now, parent.before))
                corrections[process] = min(now.anonymous + now.swapped, inherited)
                uncertain += corrections[process]
                self.unwalked.add(process)
            elif process.stat_before.forked and not process.stat.forked:
                uncertain += corrections.pop(process, 0)
                self.unwalked.discard(process)
            else:  # a fault that added no page may have copied one
                faults = process.stat.faults - process.stat_before.faults
                uncertain += max(0, faults * mmap.PAGESIZE - (now.anonymous - before.anonymous))
        self._uncertain = self._uncertain + uncertain if corrections else 0
        self.settled = 20 * uncertain <= self._uncertain

    def walk(self, processes: Mapping[int, Process]) -> None:
        """Sets the corrections. Read the counters again before using them.

        A process that ends during the walk leaves its share to those that are walked after it, and
        must not be counted too.
        """
        sharers = set(self._counted_elsewhere)
        sharers.update(processes.get(p.stat.parent, p) for p in list(sharers) if p.stat.forked)
        for process in sharers:
            parent = processes.get(process.stat.parent)
            if process.stat.forked and parent and parent.now[:4] == process.now[:4]:
                continue  # after vfork it has its parent's very pages, and no share of them
            rollup = read_table(f"/proc/{process.pid}/smaps_rollup")
            if "Pss_Anon" in rollup:
                swapped = max(0, process.now.swapped - rollup.get("SwapPss", 0))
                shared = rollup["Anonymous"] - rollup["Pss_Anon"] + swapped
                self._counted_elsewhere[process] = shared
            elif "VmRSS" in read_table(f"/proc/{process.pid}/status"):
                self._counted_elsewhere.pop(process, None)
                self.overcounts = True
            self.unwalked.discard(process)
        self._uncertain = 0
