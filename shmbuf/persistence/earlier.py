"""Keeps the snapshot that a save would replace, if the new one has lost most of its rows.

The decision uses only the row counts in the files. So it does not matter how the rows were lost,
whether by shrinking or by a restore into less room. Each snapshot also records the peak count of
those that it replaced, so a slow loss over many saves is noticed too. A new run that has not yet
added that many rows does not count as having lost any.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from shmbuf.errors import ShmbufError
from shmbuf.format.snapshot import RowCounts, is_snapshot
from shmbuf.persistence.survey import SnapshotFile
from shmbuf.spec.specs import ReplaySpec
from shmbuf.support.atomic_write import SaveFailed
from shmbuf.support.text import logger

Counts: TypeAlias = Mapping[str, RowCounts]

_NO_ROWS = RowCounts(0, 0, 0)


def check_replaceable(path: Path) -> None:
    """Refuses a file that is no snapshot, such as the model's, whose path was given by mistake."""
    if path.is_file() and os.access(path, os.R_OK, effective_ids=True):
        with path.open("rb") as file:
            if not is_snapshot(file):
                raise SaveFailed(
                    f"{path} is not a shmbuf snapshot, so it was left alone; save to another "
                    "path, or delete that file first"
                )


def with_peaks(path: Path, new: Counts) -> list[RowCounts]:
    """Returns the counts to write, with the peaks of the snapshot that this one will replace."""
    old = _read_counts(path, may_scan=False)
    if _shrunk(old, new):  # that snapshot will be kept, so counting starts over
        old = {}
    peaks = {key: old[key].peak for key in old.keys() & new if new[key].added >= old[key].added}
    return [each._replace(peak=max(each.held, peaks.get(key, 0))) for key, each in new.items()]


def keep_if_fuller(path: Path, new: Counts) -> None:
    """Gives the snapshot at ``path`` a second name, if ``new`` has lost most of a buffer's rows.

    Of the files that were kept before, each stays only if it has the most rows of some buffer.
    """
    old = _read_counts(path)
    if not (shrunk := _shrunk(old, new)):
        return
    others = _kept_files(path)
    kept = path.with_name(f"{path.name}.earlier-{max(others, default=0) + 1}")
    try:
        os.link(path, kept)
    except OSError:  # the file system has no hard links
        path.rename(kept)
    logger().warning(
        "%r is being saved with %s rows, and the snapshot at %s had %s. That one is kept as %s; "
        "restore from it, or delete it if you do not need its rows",
        shrunk[0],
        f"{new[shrunk[0]].held:,}",
        path,
        f"{old[shrunk[0]].held:,}",
        kept,
    )
    # Newest first, since `max` takes the first of equals.
    files = {kept: old} | {others[n]: _read_counts(others[n]) for n in sorted(others, reverse=True)}
    fullest = {_fullest(files, key) for key in new}
    for file, counts in files.items():
        if counts and file != kept and file not in fullest:
            with contextlib.suppress(OSError):
                file.unlink()


def _shrunk(old: Counts, new: Counts) -> list[str]:
    return [
        key
        for key, each in new.items()
        if key in old and 2 * each.held < min(old[key].peak, each.added)
    ]


def _fullest(files: Mapping[Path, Counts], key: str) -> Path:
    return max(files, key=lambda file: files[file].get(key, _NO_ROWS).held)


def _kept_files(path: Path) -> dict[int, Path]:
    pattern = re.compile(re.escape(path.name) + r"\.earlier-([0-9]+)")
    matches = filter(None, map(pattern.fullmatch, os.listdir(path.parent)))
    return {int(match[1]): path.with_name(match[0]) for match in matches}


def _read_counts(path: Path, may_scan: bool = True) -> Counts:
    """Empty if there is no snapshot that can be read. One without counts has to be read whole."""
    if not path.is_file():
        return {}
    with (
        contextlib.suppress(ShmbufError, FileNotFoundError, PermissionError),
        path.open("rb") as file,
    ):
        saved = SnapshotFile(file)
        if (counts := saved.row_counts()) or not may_scan:
            return counts or {}
        return {
            key: RowCounts(held, held, held)
            for key, held in saved.verify().items()
            if isinstance(saved.specs[key], ReplaySpec)
        }
    return {}
