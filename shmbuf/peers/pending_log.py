"""Messages from the threads that a checkpoint needs, which must not log.

A signal handler that waits for a checkpoint may have interrupted `logging`, and so hold its locks.
A log handler can also block on a full pipe. So the owner's maintenance thread logs for them.
"""

from __future__ import annotations

import contextlib
from collections import deque

from shmbuf.peers.session import Session
from shmbuf.support.text import logger


class PendingLog:
    """A part of the owner's session. Closing it logs what is left."""

    def __init__(self) -> None:
        self._messages: deque[tuple[str, Exception | None]] = deque()

    @classmethod
    def of(cls, session: Session) -> PendingLog:
        return session.part(cls, cls)

    def add(self, message: str, error: Exception | None = None) -> None:
        """Adds a warning, or an error with its traceback. It takes no lock."""
        self._messages.append((message, error))

    def flush(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                message, error = self._messages.popleft()
                (logger().error if error else logger().warning)(message, exc_info=error)

    def close(self, forked: bool) -> None:
        if not forked:
            self.flush()
