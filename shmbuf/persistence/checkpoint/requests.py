"""How any thread of any peer asks the owner's thread for a checkpoint, and gets its number.

A caller only increments a shared word and waits. So it may be a signal handler, and its timeout
holds even while the disk hangs. One checkpoint answers all who had asked before it began.

The owner offers the number, and a caller marks it as taken. If the caller timed out, nobody takes
the number, so no model's file can name it. Such a checkpoint must not displace an older one, which
a model's file may name.
"""

from __future__ import annotations

from shmbuf import errors
from shmbuf.errors import PeerDied, SchemaError, ShmbufError, Timeout
from shmbuf.format import words
from shmbuf.memory.segment import Segment
from shmbuf.peers.session import Session
from shmbuf.support.deadline import Deadline
from shmbuf.support.disk_errors import DiskError

_TAKEN = 1  # in CHECKPOINT_OFFER, below the number
_MOST_MESSAGE_CHARACTERS = 1000


def ask_for_checkpoint(session: Session, timeout: float | None) -> int:
    try:
        number = _ask(session, timeout)
    except ShmbufError as error:
        if session.store and not isinstance(error, Timeout):
            session.store.failure_was_raised = True
        raise
    if session.store:
        session.store.failure_was_raised = False
    return number


def _ask(session: Session, timeout: float | None) -> int:
    segment, deadline = session.segment, Deadline(timeout)
    control, name = segment.control, segment.address.name
    if not segment.store:
        raise SchemaError(
            f"arena {name!r} has no store to make a checkpoint in. Allocate it with store=, or "
            "write a snapshot with save()"
        )
    _check_owner(session)
    request = control.add(words.CHECKPOINTS_ASKED, 1) + 1
    control.notify(words.CHECKPOINT_ASK_SIGNAL)
    while True:
        seen = control[words.CHECKPOINT_ANSWER_SIGNAL]
        if control[words.CHECKPOINT_MADE] >= request and (number := _take_number(segment)):
            return number
        if control[words.CHECKPOINT_FAILED] >= request:
            raise _noted_error(segment)
        _check_owner(session)
        if deadline.expired:
            raise Timeout(
                f"waited {deadline.timeout:g} s for a checkpoint of arena {name!r}: its disk is "
                "slow, or its owner is stopped. The last checkpoint still stands; allow more time"
            )
        control.wait(words.CHECKPOINT_ANSWER_SIGNAL, seen, deadline.left)


def _check_owner(session: Session) -> None:
    session.check_open()
    session.check_owner()
    if not (session.is_owner or session.segment.has_owner):
        raise PeerDied(
            f"the kept arena {session.segment.address.name!r} has no owner to write its store. "
            "Adopt it with allocate(if_exists='adopt', resume='latest'), and call again"
        )


def _take_number(segment: Segment) -> int:
    """Returns 0 if the offer has been withdrawn, for a newer checkpoint that is under way."""
    offer = segment.control[words.CHECKPOINT_OFFER]
    if offer:
        segment.control.compare_exchange(words.CHECKPOINT_OFFER, offer, offer | _TAKEN)
    return offer >> 1 if segment.control[words.CHECKPOINT_OFFER] == offer | _TAKEN else 0


def _noted_error(segment: Segment) -> Exception:
    note = segment.read_note("checkpoint_note")
    message = str(note.get("message", "the checkpoint failed; see its owner's log"))
    if isinstance(errno := note.get("errno"), int):
        return DiskError(errno, message)
    kind = getattr(errors, str(note.get("kind")), None)
    known = isinstance(kind, type) and issubclass(kind, ShmbufError)
    return kind(message) if known and kind else ShmbufError(message)


class Requests:
    """The owner's side. Requests from before it became the owner are refused."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._control = segment, segment.control
        self._answered = self._control[words.CHECKPOINTS_ASKED]
        self._latest = self._answered
        self.refuse(PeerDied("the arena's owner ended during the checkpoint; call again"))

    def signal(self) -> int:
        """Read this before `are_waiting`, and then `sleep` with it."""
        return self._control[words.CHECKPOINT_ASK_SIGNAL]

    def sleep(self, seen: int) -> None:
        self._control.wait(words.CHECKPOINT_ASK_SIGNAL, seen, 1)

    def wake(self) -> None:
        self._control.notify(words.CHECKPOINT_ASK_SIGNAL)

    def are_waiting(self) -> bool:
        """Whether any request is unanswered. The next answer goes to all those made up to now."""
        self._latest = self._control[words.CHECKPOINTS_ASKED]
        return self._latest != self._answered

    def withdraw_offer(self) -> int | None:
        """Returns the last number offered, if nobody has taken it. Nobody can from now on."""
        offer = self._control[words.CHECKPOINT_OFFER] & ~_TAKEN
        withdrawn = offer and self._control.compare_exchange(words.CHECKPOINT_OFFER, offer, 0)
        return offer >> 1 if withdrawn else None

    def offer(self, number: int) -> None:
        self._control[words.CHECKPOINT_OFFER] = number << 1
        self._answer(words.CHECKPOINT_MADE)

    def refuse(self, error: Exception) -> None:
        errno = error.errno if isinstance(error, OSError) else None
        message = (error.strerror if isinstance(error, OSError) and errno else None) or str(error)
        kinds = (kind.__name__ for kind in type(error).__mro__)
        note = {"kind": next((x for x in kinds if hasattr(errors, x)), None), "errno": errno}
        self._segment.write_note(
            "checkpoint_note", note | {"message": message[:_MOST_MESSAGE_CHARACTERS]}
        )
        self._answer(words.CHECKPOINT_FAILED)

    def _answer(self, word: int) -> None:
        self._control[word] = self._answered = self._latest
        self._control.notify(words.CHECKPOINT_ANSWER_SIGNAL)
