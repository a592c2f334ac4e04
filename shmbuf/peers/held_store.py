"""The owner's hold on its store, which outlasts everything else in its session."""

from __future__ import annotations

from collections.abc import Callable


class HeldStore:
    """Keeps the store locked until the owner has left, and remembers what `close` must raise.

    Peers trust the store's files for as long as the arena has an owner. So no other run may take
    the store before then.

    Attributes:
        failure_at_close: Why closing could not write everything to the store.
        failure_was_raised: Whether a call has raised a failure of the store since the last
            checkpoint. The program then knows of it, and `close` does not raise it again.
    """

    def __init__(self, unlock: Callable[[], object]) -> None:
        self._unlock: Callable[[], object] | None = unlock
        self.failure_at_close: Exception | None = None
        self.failure_was_raised = False

    def release(self) -> None:
        """Unlocks the store. If this is interrupted, it can be called again."""
        if self._unlock:
            self._unlock()
            self._unlock = None

    def take_failure(self) -> Exception | None:
        """Returns the error that `close` must raise, if there is one. It does so only once."""
        failure, self.failure_at_close = self.failure_at_close, None
        return None if self.failure_was_raised else failure
