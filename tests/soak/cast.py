"""The roles that a combination needs, and what their processes have in common."""

import ctypes
import mmap

from combination import CLIENTS, UPDATERS
from content import Rows
from exchange_roles import Client, Server
from replay_roles import (
    BatchLearner,
    DemosWriter,
    Follower,
    LargeReader,
    Rank,
    Reader,
    Updater,
    Writer,
)
from roles import Guard, Owner, Tally
from saver import Saver
from slot_roles import RINGS, Publisher, WeightsReader

from shmbuf.budget.disk import plan_disk
from shmbuf.budget.limits.disk import disk_of


def cast_for(combination):
    """Returns how many processes play each role."""
    cast = {
        Owner: 1,
        Guard: bool(combination.guard) and not combination.guard_process,
        Writer: combination.writers,
        DemosWriter: combination.batches == "mixed",
        Reader: 1,
        LargeReader: combination.pacing or not combination.aimed,
        Rank: combination.ranks,
        Updater: UPDATERS * bool(combination.mutable),
        Follower: combination.follower,
        BatchLearner: bool(combination.batches),
        Saver: combination.snapshots,
        **RINGS.get(combination.ring, {}),
        Publisher: 2 * combination.weights,
        WeightsReader: combination.weights,
        Client: CLIENTS * bool(combination.exchange),
        Server: 2 * bool(combination.exchange),
    }
    return {kind: int(count) for kind, count in cast.items() if count}


class Stage:
    def __init__(self, combination, scratch, disk):
        self.combination, self.scratch, self.disk = combination, scratch, disk
        self.specs, self.rows = combination.specs(), Rows(combination)
        self.store_options = {}
        if combination.store:
            size = 4 << 30
            # So that it fills its disk and drops segments. Demonstrations would be refused there.
            if combination.storage == "unsized" and combination.batches != "mixed":
                size = plan_disk(self.specs, disk_of(disk, size), ()).needed_bytes + (256 << 10)
            self.store_options = {"store": f"{disk}/store", "resume": "latest", "max_disk": size}
        self.timeout = 0.002 if combination.aimed else 0.05
        self.tallies = {}
        for kind, count in cast_for(combination).items():
            tallies = Tally * count
            self.tallies[kind] = tallies.from_buffer(mmap.mmap(-1, ctypes.sizeof(tallies)))
        self.bells, self.idle_bell = {}, None
