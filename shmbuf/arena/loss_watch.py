"""The owner's watch on rows and rollouts that are lost: it says once why, and what cures it."""

from __future__ import annotations

import logging

from shmbuf.buffers.kinds import all_states
from shmbuf.peers.session import Session
from shmbuf.support.deadline import Deadline

_log = logging.getLogger("shmbuf")
_PAUSE_SECONDS = 0.5


class LossWatch:
    def __init__(self, session: Session) -> None:
        self._name = session.segment.address.name
        # Made now, so that they close after this watch, whose last look is at closing.
        self._states = all_states(session)
        self._told: set[tuple[str, str]] = set()
        self._next_check = Deadline(0)

    def check(self, *, last: bool = False) -> None:
        if not (last or self._next_check.expired):
            return
        self._next_check = Deadline(_PAUSE_SECONDS)
        for state in self._states:
            for cause, sentence in state.losses():
                if (state.key, cause) not in self._told:
                    self._told.add((state.key, cause))
                    _log.warning("%r of arena %r %s", state.key, self._name, sentence)
