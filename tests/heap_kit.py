"""How much of Python's heap a call takes."""

import tracemalloc


def peak_bytes(act):
    """The lesser peak of two calls.

    Any one call may also import a module, or grow a table of Python's own. That of the interned
    strings takes megabytes, and the tests that ran earlier decide when it is due.
    """
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        try:
            act()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)
