"""Becoming the owner of an arena that is filled from a snapshot."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Unpack

from shmbuf.arena.allocate import create_or_adopt
from shmbuf.arena.handle import Arena
from shmbuf.arena.options import Options
from shmbuf.spec.specs import Specs
from shmbuf.support.forking import importing


def restore(
    name: str | None,
    path: str | os.PathLike[str],
    *,
    specs: Specs | None = None,
    fill: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Unpack[Options],
) -> Arena:
    """Allocates the arena that `Arena.save` wrote to ``path``. The options are `allocate`'s.

    With ``specs``, each buffer gets the newest of what was saved under its key, as far as that
    fits. ``fill={"replay": {"cost": 0}}`` gives the value of a field that the snapshot lacks.

    Nobody can attach until all of it has been read and checked. If a kept arena is adopted instead,
    its rows stand, since they are newer.
    """
    with importing:
        from shmbuf.snapshot.loading import open_snapshot

    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"restore() got an unexpected keyword argument {min(unknown)!r}")
    with open_snapshot(path, specs, fill) as snapshot:
        return create_or_adopt(name, snapshot.specs, options, snapshot)
