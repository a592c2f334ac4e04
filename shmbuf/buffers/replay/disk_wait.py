"""The checks that a writer makes while `add` waits for the store's disk, or for memory."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from shmbuf.errors import Closed, Timeout
from shmbuf.format import words
from shmbuf.support.locks import importing

if TYPE_CHECKING:
    from shmbuf.memory.segment import Segment
    from shmbuf.peers.session import Session


class DiskWait:
    """The native writer calls it before each short sleep, and stops if it raises.

    Its references are weak, so that a stale handle holds no memory.
    """

    def __init__(self, segment: Segment, key: str, session: Session | None) -> None:
        self._segment, self._key = weakref.ref(segment), key
        self._session = weakref.ref(session) if session else lambda: None

    def __call__(self, cause: int, added: int, waited: float, timeout: float) -> None:
        """``cause`` is the flusher's error or 0, and ``added`` counts the rows of this call."""
        if session := self._session():
            session.check_open()
            session.check_owner()
        if (segment := self._segment()) is None:
            raise Closed("the arena has been closed")
        kept = f"the first {added:,} of this call were" if added else "none of this call was"
        outcome = f"No earlier row is lost, and {kept} added"
        if cause:
            with importing:
                from shmbuf.support.disk_errors import DiskError, disk_error

            if session and session.store:
                session.store.failure_was_raised = True
            error = disk_error(cause, segment.store.path if segment.store else "")
            raise _after(added, DiskError(error.errno, f"{error.strerror}. {outcome}"))
        if waited >= timeout:
            reason = _obstacle(segment, self._key)
            message = f"waited {round(waited, 2):g} s on {self._key!r}: {reason}. {outcome}"
            raise _after(added, Timeout(message))


def _obstacle(segment: Segment, key: str) -> str:
    if not segment.has_owner:
        return (
            "the arena has no owner to write its rows to the store, and memory has no room for "
            "more of them. Start its owner again"
        )
    buffer = segment.layout.buffers[key]
    if not buffer.cache or segment.words(buffer.regions["control"])[words.ROOM_WANTED]:
        return "it needs memory that only the arena's owner can free, and that is slow or stopped"
    return "rows are added faster than the store's disk takes them"


def _after(added: int, error: Exception) -> Exception:
    vars(error)["_rows_added"] = added
    return error


def rows_added_before(error: BaseException) -> int:
    """Returns how many of its rows an `add` had taken when the disk made it raise that."""
    return int(vars(error).get("_rows_added", 0))
