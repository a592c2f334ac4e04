"""``if_exists="replace"``: removes the old arena for a new one, as late as the budget allows."""

from __future__ import annotations

import contextlib
import gc
import os
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shmbuf.budget.admission import Admission
from shmbuf.budget.limits.limit import Held
from shmbuf.budget.limits.shared_memory import system_v_segments
from shmbuf.errors import BudgetExceeded, CorruptSegment, NotFound
from shmbuf.format.header import Header, read_header
from shmbuf.format.words import OWNER_BYTE
from shmbuf.memory import system_v
from shmbuf.memory.collection import check_unused, remove_arena, remove_if_unused, state_of
from shmbuf.memory.locks import is_locked_here
from shmbuf.memory.names import Address
from shmbuf.peers.arena_ref import close_all_of
from shmbuf.support.deadline import poll

if TYPE_CHECKING:
    from shmbuf.persistence.loading import Snapshot

# How long to wait for the old arena's other peers to leave. Its memory is freed only then.
_PEERS_SECONDS = 5.0


@dataclass(frozen=True)
class Predecessor:
    """An arena that this process owns, or a kept one that nobody uses."""

    address: Address
    header: Header
    is_own: bool
    held: Held

    @classmethod
    def at(cls, address: Address) -> Predecessor | None:
        """Returns the arena of that name, or None if there is none that may be replaced.

        Raises `NameTaken` for a kept arena that still has peers.
        """
        with contextlib.suppress(NotFound, CorruptSegment), address.opened() as descriptor:
            is_own = is_locked_here(descriptor, OWNER_BYTE)
            if not is_own:
                if state_of(descriptor) != "kept":
                    return None
                check_unused(address, descriptor)
            header = read_header(descriptor)
            return cls(address, header, is_own, _held(descriptor, header, is_own))
        return None

    def remove(self) -> None:
        with contextlib.suppress(NotFound):
            if not self.is_own:
                remove_if_unused(self.address)
            elif self.header.kept:  # while this process still owns it, so that nobody adopts it
                with self.address.opened() as descriptor:
                    if is_locked_here(descriptor, OWNER_BYTE):
                        remove_arena(self.address, descriptor)
        close_all_of(self.header.uuid)

    def admit_successor(
        self, admit: Callable[..., Admission], snapshot: Snapshot | None
    ) -> Admission:
        """Checks the new arena's budget, and removes the old arena now if its memory is needed.

        If both fit with ease, the old one stays for now, so that a later failure does not lose it.
        Otherwise it is removed, but only after the new arena's ``snapshot`` has been verified.
        """
        old = f"The old arena {self.address.name!r}"
        with _noting(f"{old} was not replaced, and is as it was. Its memory counts as free above."):
            alone = admit(freeing=self.held)
        found: list[Admission] = []

        def is_judged(*verdicts: str) -> bool:
            with contextlib.suppress(BudgetExceeded):
                admission = admit(quiet=True)
                same_backing = admission.layout.backing == alone.layout.backing
                if same_backing and admission.plan.verdict in verdicts:
                    found.append(admission)
            return bool(found)

        if is_judged("ok"):
            return found[0]
        if snapshot:
            snapshot.verify()
        self.remove()
        gc.collect()  # a notebook's last results can hold a leased slot in a cycle
        poll(lambda: is_judged("ok", "warn", alone.plan.verdict), _PEERS_SECONDS)
        with _noting(
            f"{old} is gone, but its memory stays while any process maps it. End its actors, "
            "finish with any slot that is still leased, and allocate again."
        ):
            return found[0] if found else admit()


@contextlib.contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except BudgetExceeded as error:
        raise BudgetExceeded(f"{error}\n\n{textwrap.fill(note, 80)}", error.plan) from None


def _held(descriptor: int, header: Header, is_own: bool) -> Held:
    size, resident = header.segment_bytes, 0
    if (record := header.anonymous) and system_v.is_here(record):
        size, (_, resident) = record.size, system_v_segments().get(record.id, (0, 0))
    return Held(512 * os.fstat(descriptor).st_blocks, resident, size if is_own else 0)
