"""Becoming the owner of an arena that is filled from a snapshot."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from shmbuf.arena.allocate import create_or_adopt
from shmbuf.arena.handle import Arena
from shmbuf.arena.options import Options
from shmbuf.spec.specs import Specs
from shmbuf.support.locks import importing


def restore(
    name: str | None,
    path: str | os.PathLike[str],
    *,
    specs: Specs | None = None,
    fill: Mapping[str, Mapping[str, Any]] | None = None,
    drop: Iterable[str] = (),
    **options: Unpack[Options],
) -> Arena:
    """Allocates the arena that `Arena.save` wrote to ``path``.

    Nobody can attach until all of it has been read and checked. If a kept arena is adopted instead,
    its rows stand, since they are newer.

    Args:
        name: As for `allocate`.
        path: The snapshot, which is only read.
        specs: Specs to convert to. Each buffer gets the newest of what was saved under its key, as
            far as that fits.
        fill: The values of fields that the snapshot lacks, as in ``{"replay": {"cost": 0}}``.
        drop: The keys of the saved buffers that are left out on purpose.
        **options: Those of `allocate`. By default the arena gets the guard that the saved one had.

    Returns:
        The arena, with this process as its owner.

    Raises:
        NotFound: There is no file at ``path``.
        CorruptSegment: The file is damaged, or is no snapshot.
        SchemaError: The snapshot cannot be converted to ``specs``, or they leave out saved rows
            that ``drop`` does not name.
        NameTaken: As for `allocate`, or the kept arena to be adopted is older than the snapshot.
        BudgetExceeded: The arena does not fit.
    """
    with importing:
        from shmbuf.persistence.loading import open_snapshot

    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"restore() got an unexpected keyword argument {min(unknown)!r}")
    with open_snapshot(path, specs, fill, drop) as snapshot:
        return create_or_adopt(name, snapshot.specs, options, snapshot)
