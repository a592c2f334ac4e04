"""How to start another Python that imports what this one does."""

from __future__ import annotations

import os
import sys

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def own_python() -> tuple[str, dict[str, str]]:
    """Returns the interpreter, and an environment in which it finds this shmbuf and this NumPy.

    Raises `OSError` in a frozen program, whose executable would start the program again.
    """
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python to run")
    search_path = [path for path in sys.path if isinstance(path, str) and os.path.isabs(path)]
    if _PACKAGE_PARENT not in search_path:
        search_path.insert(0, _PACKAGE_PARENT)
    settings = {"PYTHONPATH": os.pathsep.join(search_path), "OPENBLAS_NUM_THREADS": "1"}
    return sys.executable, {**os.environ, **settings}
