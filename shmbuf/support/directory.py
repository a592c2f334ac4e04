"""Where arenas live."""

from __future__ import annotations

import os

DEFAULT_DIRECTORY = "/dev/shm"


def resolve_directory(directory: str | os.PathLike[str] | None = None) -> str:
    """The argument, else ``SHMBUF_DIR``, else /dev/shm, as an absolute path."""
    chosen = directory or os.environ.get("SHMBUF_DIR") or DEFAULT_DIRECTORY
    return os.path.abspath(os.path.expanduser(os.fsdecode(chosen)))
