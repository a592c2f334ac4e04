"""The dump as a file: an ``.npz`` that loads without pickle, and that UniLab's viewer reads."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pathlib import Path

    from numpy.typing import NDArray

DUMP_VERSION = 1
STATE_FIELD = "physics_state"
LATEST_LINK = "nan_dump_latest.npz"
# The prefixes of the keys that hold a field's history, and a field that has no time axis.
TIMED, UNTIMED = "field_", "untimed_"


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """``timed`` arrays are shaped (time, dumped envs, ...), oldest first, up to ``step``."""

    step: int
    total_envs: int
    bad_envs: Sequence[int]
    dumped_envs: Sequence[int]
    timed: Mapping[str, NDArray[Any]]
    untimed: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)  # more keys, or other values for them


def write_dump(
    evidence: Evidence,
    *,
    directory: str | os.PathLike[str] | None,
    history: int,
    model_file: str | os.PathLike[str] | None,
) -> Path:
    """The dump appears whole or not at all, and never replaces another."""
    import shutil
    import tempfile
    from pathlib import Path

    folder = Path(os.path.expanduser(directory or tempfile.mkdtemp(prefix="shmbuf-dumps-")))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    now = time.time()
    with _staged(folder) as staged:
        with staged.open("wb") as file:
            np.savez(file, **_arrays(evidence, history, model_file, now))
            file.flush()
            os.fsync(file.fileno())
        while not _take_name(staged, path := folder / _name(now, evidence.step)):
            now += 1
    # The dump is of use without these two, and some file systems have no links.
    if model_file and os.path.isfile(model_file):
        with contextlib.suppress(OSError), _staged(folder) as staged:
            shutil.copyfile(model_file, staged)
            staged.replace(folder / f"{path.stem}_model{Path(model_file).suffix}")
    with contextlib.suppress(OSError), _staged(folder) as staged:
        staged.unlink()
        staged.symlink_to(path.name)
        staged.replace(folder / LATEST_LINK)
    return path


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    staged = folder / f".nan_dump_{os.urandom(8).hex()}.part"
    staged.touch(mode=0o600, exist_ok=False)
    try:
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def _take_name(staged: Path, path: Path) -> bool:
    """The ranks of one job may share a directory, and diverge in the same second and step."""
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
        states = evidence.untimed[STATE_FIELD][None]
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
