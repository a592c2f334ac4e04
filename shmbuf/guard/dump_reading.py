"""Reads and validates a dump, the guard's or UniLab's."""

from __future__ import annotations

import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbuf.errors import NotFound, ShmbufError
from shmbuf.format.dump import DUMP_VERSION, LATEST_LINK, STATE_FIELD, TIMED, UNTIMED, dumped_dtype
from shmbuf.spec.fields import Field, storage_dtype
from shmbuf.support.text import format_bytes, printable

_DAMAGE = (
    *(ValueError, TypeError, AttributeError, OverflowError, RuntimeError, EOFError, MemoryError),
    *(zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class Series:
    """A field's values, shaped (time, dumped envs, ...), and the rule that the guard held it to."""

    name: str
    values: NDArray[Any]
    rule: Field
    timed: bool  # if not, its one step comes after those of the timed fields


@dataclass(frozen=True, kw_only=True)
class Dump:
    path: Path
    buffer: str | None
    writer: int | None
    sequence: int | None
    step: int
    length: int
    total_envs: int
    bad_envs: tuple[int, ...]
    dumped_envs: tuple[int, ...]
    valid: NDArray[np.bool_]  # (time, dumped envs)
    series: tuple[Series, ...]


def read_dump(path: Path, most_bytes: float = math.inf) -> Dump:
    """Reads a dump.

    A directory stands for its latest dump. ``most_bytes`` bounds the unpacked size.
    """
    path = path / LATEST_LINK if path.is_dir() else path
    if not path.is_file():
        raise NotFound(f"{printable(path)} is not a file; name a nan_dump_*.npz or its directory")
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(session.file_size for session in archive.infolist())
        if size > most_bytes:
            raise ShmbufError(
                f"{printable(path)} unpacks to {format_bytes(size)}, and there is memory to work "
                f"on {format_bytes(most_bytes)}; inspect it where more is free"
            )
        with np.load(path, allow_pickle=False) as arrays:
            return _parsed(path.resolve(), arrays)
    except KeyError as error:
        problem = str(error.args[0])
    except _DAMAGE as error:
        problem = str(error)
    raise ShmbufError(
        f"{printable(path)} is damaged, or not a dump ({problem:.200}); the guard's log line and "
        "its events name the file that it wrote"
    )


def _parsed(path: Path, arrays: Mapping[str, Any]) -> Dump:
    def optional(name: str, kind: Any) -> Any:
        return kind(arrays[f"meta_{name}"].item()) if f"meta_{name}" in arrays else None

    if (version := optional("format_version", int) or 0) > DUMP_VERSION:
        raise ShmbufError(
            f"{printable(path)} has format {version}, and this shmbuf reads format {DUMP_VERSION}; "
            "upgrade shmbuf"
        )
    dumped = tuple(map(int, arrays["meta_dumped_env_ids"]))
    series = _series(arrays, json.loads(optional("fields", str) or "{}"))
    length = max((len(one.values) for one in series if one.timed), default=1)
    valid = arrays["meta_valid"] if "meta_valid" in arrays else np.ones((length, len(dumped)), bool)
    if valid.shape != (length, len(dumped)) or valid.dtype != bool:
        raise ValueError("meta_valid does not match the steps")
    for one in series:
        if one.values.shape[:2] != (length if one.timed else 1, len(dumped)):
            raise ValueError(f"{one.name!r} does not have the steps and envs of the others")
    return Dump(
        path=path,
        buffer=optional("buffer", str),
        writer=optional("writer", int),
        sequence=optional("sequence", int),
        step=int(arrays["meta_detection_step"].item()),
        length=length,
        total_envs=int(arrays["meta_num_envs_total"].item()),
        bad_envs=tuple(map(int, arrays["meta_nan_env_ids"])),
        dumped_envs=dumped,
        valid=valid,
        series=series,
    )


def _series(arrays: Mapping[str, Any], rules: Mapping[str, Any]) -> tuple[Series, ...]:
    keys = {} if UNTIMED + STATE_FIELD in arrays else {"states": STATE_FIELD}
    keys |= {key: key.partition("_")[2] for key in arrays if key.startswith((TIMED, UNTIMED))}
    found = []
    for key, name in keys.items():
        if (values := arrays[key]).size:
            timed = not key.startswith(UNTIMED)
            rule = Field(**rules.get(name, {"dtype": values.dtype}))
            if values.dtype.name != dumped_dtype(rule).name:
                raise ValueError(f"{name!r} is not of its declared dtype")
            values = values.astype(dumped_dtype(rule), copy=False).view(storage_dtype(rule))
            found.append(Series(name, values if timed else values[None], rule, timed))
    declared = {name: index for index, name in enumerate(rules)}
    return tuple(sorted(found, key=lambda one: declared.get(one.name, 0)))
