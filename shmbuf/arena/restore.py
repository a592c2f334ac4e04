"""Becoming the owner of an arena that is filled from a snapshot."""

from __future__ import annotations

import os
from typing import Unpack

from shmbuf.arena.allocate import Options, own
from shmbuf.arena.handle import Arena
from shmbuf.support.forking import importing


def restore(name: str | None, path: str | os.PathLike[str], **options: Unpack[Options]) -> Arena:
    """Allocates the arena that `Arena.save` wrote to ``path``. The options are `allocate`'s.

    Nobody can attach until all of it has been read and checked. If a kept arena is adopted instead,
    its rows stand, since they are newer.
    """
    with importing:
        from shmbuf.snapshot.loading import open_snapshot

    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"restore() got an unexpected keyword argument {min(unknown)!r}")
    with open_snapshot(path) as snapshot:
        return own(name, snapshot.specs, snapshot.load_into, options)
