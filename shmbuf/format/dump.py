"""The dump as a file: an ``.npz`` that loads without pickle, and that UniLab's viewer reads."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shmbuf.spec.fields import Field
from shmbuf.support.atomic_write import Room, part_file, unlimited
from shmbuf.support.locks import importing

DUMP_VERSION = 1
STATE_FIELD = "physics_state"
LATEST_LINK = "nan_dump_latest.npz"
# The prefixes of the keys that hold a field's history, and a field that has no time axis.
TIMED, UNTIMED = "field_", "untimed_"


@dataclass(frozen=True)
class Streamed:
    """An array that is never whole in memory. ``pieces`` gives its bytes in C order."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[bytes]]

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, shape: tuple[int, ...]) -> Streamed:
        return replace(self, shape=shape)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """``timed`` arrays are shaped (time, dumped envs, ...), oldest first, up to ``step``."""

    step: int
    total_envs: int
    bad_envs: Sequence[int] | NDArray[np.intp]
    dumped_envs: Sequence[int] | NDArray[np.intp]
    timed: Mapping[str, NDArray[Any] | Streamed]
    untimed: Mapping[str, NDArray[Any] | Streamed] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)  # more keys, or other values for them


def write_dump(
    evidence: Evidence,
    *,
    directory: str | os.PathLike[str] | None,
    history: int,
    model_file: str | os.PathLike[str] | None,
    room: Room = unlimited,
) -> Path:
    """The dump appears whole or not at all, and never replaces another."""
    with importing:
        import shutil
        import tempfile

    folder = Path(os.path.expanduser(directory or tempfile.mkdtemp(prefix="shmbuf-dumps-")))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    now = time.time()
    with part_file(folder, "nan_dump", room) as file:
        _write_npz(file, _arrays(evidence, history, model_file, now))
        staged = file.finish()
        while not _take_name(staged, path := folder / _name(now, evidence.step)):
            now += 1
    # The model's copy and the link to the latest dump are optional, so errors are ignored.
    if model_file and os.path.isfile(model_file):
        with (
            contextlib.suppress(OSError),
            open(model_file, "rb") as model,
            part_file(folder, "nan_dump", room) as file,
        ):
            shutil.copyfileobj(model, file)
            file.finish().replace(folder / f"{path.stem}_model{Path(model_file).suffix}")
    with contextlib.suppress(OSError):
        try:
            staged.symlink_to(path.name)
            staged.replace(folder / LATEST_LINK)
        finally:
            staged.unlink(missing_ok=True)
    return path


def dumped_dtype(field: Field) -> np.dtype[Any]:
    """The ``.npy`` format has no bfloat16, so a dump holds its bits as uint16."""
    return np.dtype("uint16" if field.dtype == "bfloat16" else field.dtype)


def _write_npz(file: BinaryIO, arrays: Mapping[str, Any]) -> None:
    """Writes what `np.savez` would, which takes only arrays that are in memory."""
    with importing:
        import zipfile

    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                if isinstance(array, Streamed):
                    header = {"descr": array.dtype.str, "fortran_order": False}
                    npy.write_array_header_1_0(entry, {**header, "shape": array.shape})
                    entry.writelines(array.pieces())
                else:
                    npy.write_array(entry, np.asanyarray(array))


def _take_name(staged: Path, path: Path) -> bool:
    """Gives the dump that name, unless it is taken.

    The ranks of one job may share a directory, and fail in the same second and at the same step.
    """
    try:
        os.link(staged, path)
    except OSError:  # the name is taken, or the file system has no hard links
        if os.path.lexists(path):
            return False
        staged.replace(path)
    return True


def _name(seconds: float, step: int) -> str:
    return f"nan_dump_{time.strftime('%Y%m%d_%H%M%S', time.localtime(seconds))}_step{step}.npz"


def _arrays(
    evidence: Evidence, history: int, model_file: str | os.PathLike[str] | None, now: float
) -> dict[str, Any]:
    timed = dict(evidence.timed)
    length = max(map(len, timed.values()), default=0)
    states = timed.pop(STATE_FIELD, None)
    if STATE_FIELD in evidence.untimed:  # one state for a whole rollout
        state = evidence.untimed[STATE_FIELD]
        states = state.reshape((1, *state.shape))
    meta = {
        "format_version": DUMP_VERSION,
        "num_envs_total": evidence.total_envs,
        "nan_env_ids": np.array(evidence.bad_envs, np.int32),
        "dumped_env_ids": np.array(evidence.dumped_envs, np.int32),
        "buffer_size": history,
        "buffer_len": length if states is None else len(states),
        "detection_step": evidence.step,
        "timestamp": now,
        "model_file": os.fspath(model_file or ""),
        "supports_state_playback": states is not None,
        **evidence.meta,
    }
    return {
        "states": np.empty(0, np.float32) if states is None else states,
        **{TIMED + name: array for name, array in timed.items()},
        **{UNTIMED + name: array for name, array in evidence.untimed.items()},
        **{f"meta_{name}": value for name, value in meta.items()},
    }
