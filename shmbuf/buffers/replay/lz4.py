"""Finds LZ4, which only buffers with compressed fields need."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from shmbuf import _native
from shmbuf.errors import ShmbufError

_SYSTEM_LIBRARY = "liblz4.so.1"


def require_lz4() -> None:
    """Loads the system's library, or else the one inside the ``lz4`` package."""
    if _native.load_lz4(_SYSTEM_LIBRARY):
        return
    package = importlib.util.find_spec("lz4")
    for folder in (package and package.submodule_search_locations) or ():
        if any(_native.load_lz4(str(path)) for path in Path(folder).glob("block/_block*.so")):
            return
    raise ShmbufError(
        f"Field(compress=True) needs LZ4, and neither {_SYSTEM_LIBRARY} nor the lz4 package was "
        "found; run `pip install lz4`, or install your system's liblz4"
    )
