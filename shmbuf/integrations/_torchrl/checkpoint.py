"""Saves a buffer's rows and priorities in TorchRL's checkpoints, and loads them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from torchrl.data.replay_buffers.checkpointers import StorageCheckpointerBase  # type: ignore[import-untyped]

from shmbuf import NotFound, Replay, SchemaError, attach
from shmbuf.adapter import atomic_write, origin, read_runs
from shmbuf.integrations._internals import highest_priority, raise_highest_priority, store_of
from shmbuf.integrations._row_stream import RunReader, add_run, records

_ROWS_FILE = "rows.shmbuf"


class Checkpointer(StorageCheckpointerBase):  # type: ignore[misc]
    """Streams the rows of a `ShmStorage` to one file, and back."""

    def dumps(self, storage: Any, path: str | Path) -> None:
        replay: Replay = storage.replay
        stream = saved_records(replay)
        with atomic_write(target := Path(path, _ROWS_FILE)) as file:
            for record in stream:
                file.write(record)
            if 2 * len(replay) < replay.added:
                _keep_if_fuller(target, file.tell())

    def loads(self, storage: Any, path: str | Path) -> None:
        if not (saved := Path(path, _ROWS_FILE)).is_file():
            raise NotFound(f"there is no {saved}; pass the path given to a ShmStorage's dumps")

        def pieces() -> Iterator[bytes]:
            with saved.open("rb") as file:
                yield from iter(lambda: file.read(1 << 20), b"")

        load_records(storage.replay, pieces)

    def register_save_hook(self, hook: Any) -> None:
        raise SchemaError(
            "a ShmStorage streams its rows, so it runs no hooks when it saves or loads. Apply the "
            "hook to buffer[:], or use Episodes(store_once=True) to keep each observation once"
        )

    register_load_hook = register_save_hook


def _keep_if_fuller(rows: Path, new_bytes: int) -> None:
    """Keeps the previous checkpoint's file if the new one has under half as many rows.

    Rows are not compressed there, so the files' sizes can be compared. Only the fullest file is
    kept.
    """
    kept = rows.with_name(f"{rows.name}.earlier")
    old_bytes, kept_bytes = (file.stat().st_size if file.is_file() else 0 for file in (rows, kept))
    if old_bytes > 2 * new_bytes and old_bytes >= kept_bytes:
        rows.replace(kept)
        logging.getLogger("shmbuf").warning(
            "the buffer has lost most of its rows since the last checkpoint, whose rows are kept "
            "as %s. To load them, rename that file to %s",
            kept,
            rows.name,
        )


def saved_records(replay: Replay) -> Iterator[bytes]:
    _check_can_be_saved(replay)
    return records(replay.spec, read_runs(replay), highest_priority(replay))


def load_records(replay: Replay, pieces: Callable[[], Iterable[bytes]]) -> None:
    """Adds the saved rows to an empty buffer. ``pieces`` gives their bytes, and is called twice."""
    _check_can_be_saved(replay)
    spec, (shared, key) = replay.spec, origin(replay)
    if replay.added and (store := store_of(shared)):
        raise SchemaError(
            f"this buffer already has the rows and priorities of its store {store!r}. To go on "
            "from those, load only buffer.sampler and buffer.transform. To use this checkpoint's "
            "rows, allocate a new arena with a new store="
        )
    if replay.added:
        raise SchemaError("a checkpoint loads only into a new arena, before its writers start")
    # Attach separately, so that closing this attachment frees the lanes for the writers.
    with attach(shared.name, directory=shared.directory) as arena:
        lanes = [arena.replay(key, lane=lane) for lane in range(spec.writers)]
        # The first pass only checks, so that a damaged checkpoint adds nothing.
        for take in (lambda run: None, lambda run: add_run(lanes[run.lane], run)):
            reader = RunReader(spec, take)
            for piece in pieces():
                reader.feed(piece)
            reader.finish()
    if reader.highest_priority is not None:
        raise_highest_priority(replay, reader.highest_priority)


def _check_can_be_saved(replay: Replay) -> None:
    spec = replay.spec
    if spec.pacing or (spec.episodes and spec.episodes.stack):
        raise SchemaError(
            "a buffer with pacing or frame stacks cannot go into a TorchRL checkpoint; use "
            "arena.save(path) and shmbuf.restore, or a store and arena.checkpoint()"
        )
