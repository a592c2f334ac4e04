"""A reentrant lock that Ctrl-C cannot leave held."""

import _thread


class Mutex(_thread.RLock):  # type: ignore[misc]
    """Use this for every lock that is taken by a ``with`` statement.

    Python 3.14 runs signal handlers just after a native ``__enter__`` returns. If one raises there,
    ``__exit__`` is never called (https://github.com/python/cpython/issues/148874). No handler runs
    after an attribute is read or a Python function returns, so the lock is taken in that way.
    """

    _acquired = property(_thread.RLock.acquire)

    def __enter__(self) -> bool:  # type: ignore[override]
        return self._acquired  # type: ignore[no-any-return]
