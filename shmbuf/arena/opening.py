"""The steps of `allocate` and `restore` that depend on where the arena's data comes from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shmbuf.errors import NameTaken
from shmbuf.support.text import printable

if TYPE_CHECKING:
    from shmbuf.budget.admission import Admission
    from shmbuf.memory.segment import Segment
    from shmbuf.peers.session import Session
    from shmbuf.persistence.loading import Snapshot
    from shmbuf.spec.guard import Guard
    from shmbuf.spec.specs import Specs


class Opening:
    """Gives an arena its first contents: those of a snapshot, or none.

    `StoreOpening` extends it for an arena with a store. The steps that do nothing here are its own.

    To adopt a kept arena, call `may_adopt` and `adopt`. For a new arena, call `choose_point`,
    `lock`, `bind`, `fill` and `start`, in that order.

    Attributes:
        specs: The arena's specs.
        snapshot: What a new arena is filled from.
    """

    def __init__(self, specs: Specs, snapshot: Snapshot | None) -> None:
        self.specs, self.snapshot = specs, snapshot

    @property
    def resumes(self) -> bool:
        """Whether the new arena goes on from a store's data."""
        return False

    @property
    def resumed_rows(self) -> dict[str, int]:
        """The rows that each replay buffer gets from the store."""
        return {}

    @property
    def guard(self) -> Guard | None:
        """The guard that the data was saved with."""
        return self.snapshot.guard if self.snapshot else None

    def may_adopt(self, kept: Segment) -> bool:
        """Returns False if the kept arena must be replaced, and raises if it must be left alone."""
        if note := kept.store:
            raise NameTaken(
                f"the kept arena {kept.address.name!r} has the store {printable(note.path)}. To "
                'adopt it, pass that as store=, with resume="latest"'
            )
        return True

    def adopt(self, session: Session) -> None:
        """Goes on writing the store of a kept arena, whose owner this process has become."""

    def choose_point(self) -> None:
        """Chooses the state of the store to resume. It may change `specs` and `snapshot`."""

    def lock(self) -> None:
        """Locks the store, once the budget has admitted the arena."""

    def bind(self, segment: Segment) -> None:
        """Tells a new arena which store it has. Its buffers look for that when they are opened."""

    def fill(self, session: Session, admission: Admission) -> list[str]:
        """Fills a new arena that has no name yet. Returns a sentence for each kind of loss."""
        return self.snapshot.load_into(session) if self.snapshot else []

    def start(self, session: Session, admission: Admission) -> None:
        """Starts writing the store, once the new arena has its name."""
