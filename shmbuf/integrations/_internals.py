"""What the adapters need from inside shmbuf, beyond `shmbuf.adapter`.

No other module of an adapter may import shmbuf's inner packages.
"""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import numpy as np

from shmbuf import _native
from shmbuf.adapter import origin
from shmbuf.buffers.batches.handle import Batches
from shmbuf.buffers.batches.minibatches import Minibatches
from shmbuf.buffers.replay.handle import Replay
from shmbuf.buffers.replay.row_range import leaf_bits, priorities_of
from shmbuf.buffers.replay.sampler import Unfinished
from shmbuf.buffers.ring.slot import Slot
from shmbuf.errors import ShmbufError, Timeout
from shmbuf.format import words
from shmbuf.peers.job_limits import room_for_snapshot
from shmbuf.spec.fields import storage_dtype as storage_dtype
from shmbuf.spec.specs import check_pacing
from shmbuf.support.arguments import real_number
from shmbuf.support.atomic_write import MOST_DIRTY_BYTES
from shmbuf.support.deadline import Deadline
from shmbuf.support.text import format_bytes
from shmbuf.support.text import suggestion as suggestion

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Drawn = TypeVar("_Drawn")


def row_reader(
    replay: Replay, fields: Sequence[str] | None = None, *, threads: int = 1
) -> Callable[[NDArray[np.int64]], tuple[dict[str, Any], NDArray[np.int64]]]:
    """Prepares a quick `Replay.get`, for a library that chooses its samples' rows itself.

    Args:
        replay: The buffer.
        fields: The only fields, or groups, to copy.
        threads: How many threads share the copying.

    Returns:
        A function that takes a vector of int64 ids. It returns the rows that can be sampled, and
        their ids. It passes over negative ids, and raises `BadValue` if the guard halts the run.

    Raises:
        SchemaError: A field is unknown, or ``threads`` is out of range.
    """
    options = replay._state().sampler.options(1, 1.0, None, None, 0, fields=fields, threads=threads)

    def read(ids: NDArray[np.int64]) -> tuple[dict[str, Any], NDArray[np.int64]]:
        state = replay._state()
        state.check_not_halted()
        batch = state.storage.fetch(ids.copy(), options.picked, threads=options.threads)
        state.tell_of_findings()
        return batch._fields, batch.ids

    return read


def count_as_sampled(replay: Replay, rows: int) -> None:
    """Counts rows that were read by their ids as a sample, in the stats and for pacing."""
    state = replay._state()
    state.serve_as("readers")
    state.control.add(words.DELIVERED, rows)
    if state.spec.pacing:
        state.wake("writers")


def finish_draw(draw: Callable[[], _Drawn]) -> _Drawn:
    """Calls ``draw`` again for as long as its timeout cuts its work short.

    A first draw from millions of rows has to give them their priorities, for example. With this,
    ``timeout=0`` raises only if there is something to wait for.
    """
    while True:
        with suppress(Unfinished):
            return draw()


def expect_rows(replay: Replay, rows: int) -> None:
    """Does what a `Replay.sample` that must wait does, but takes no rows and returns at once.

    Args:
        replay: The buffer.
        rows: The size of the sample that the caller is waiting for.

    Raises:
        PeerDied: The writers have died.
        SchemaError: Pacing can never allow a sample of that size.
    """
    state = replay._state()
    check_pacing(state.spec, rows)
    with suppress(Timeout):
        state.sampler.draw(lambda: _native.STARVED, rows, Deadline(0))


def highest_priority(replay: Replay) -> float | None:
    """The highest priority that a sampler has seen, even on a row that is gone, or None."""
    state = replay._state()
    if not state.control[words.TOP_LEAF]:
        return None
    top = priorities_of(state.spec.priority, np.array([state.storage.top_leaf()], np.float32))[0]
    return float(top) if top >= 0 else None


def raise_highest_priority(replay: Replay, priority: float) -> None:
    """Makes the buffer go on as if it had seen that priority, such as a checkpoint's highest."""
    state = replay._state()
    if given := state.spec.priority:
        bits = leaf_bits(given, real_number("priority", priority, 0, math.inf))
        while (seen := state.control[words.TOP_LEAF]) < bits:
            state.control.compare_exchange(words.TOP_LEAF, seen, bits)


def map_slots(source: Slot | Batches) -> NDArray[np.uint8] | None:
    """Maps all slots of a ring or a double buffer once more, for a GPU's driver to pin.

    The addresses never move, and share no page with another buffer's. The array shows whatever is
    written later, and holds the arena's memory until it is dropped.

    Args:
        source: A ring's slot inside its ``with`` block, or the result of `Arena.batches`.

    Returns:
        A row of bytes for each slot, or None if the handle gives only copies of its steps.

    Raises:
        Closed: The block has ended, or the arena is closed.
    """
    if isinstance(source, Batches) and source._copy:
        return None
    arena, key = origin(source)
    segment = arena._ref.session().segment
    count = source._spec.slots if isinstance(source, Slot) else 2
    alias: Any = _native.Alias(segment.mapping, *segment.layout.buffers[key].regions["slots"])
    return np.frombuffer(alias, np.uint8).reshape(count, -1)


def slot_number(source: Slot | Minibatches) -> int | None:
    """The row of `map_slots` that has a leased slot or a step, or None for a private step."""
    return source._slot


def within_memory_limit(file: BinaryIO, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Checks the room for a file that another library has opened, as `atomic_write` does.

    Args:
        file: The open file.
        pieces: What is about to be written to it.

    Returns:
        The pieces, each once there is room for it.

    Raises:
        ShmbufError: The file is on a tmpfs and would pass a memory limit. The pieces that it has
            been given are cut off again, since they take memory.
    """
    try:
        before = os.fstat(descriptor := file.fileno())
    except (AttributeError, OSError):  # such as a BytesIO
        before = None
    if before is None or not stat.S_ISREG(before.st_mode):
        yield from pieces
        return
    path, allowed = Path(os.readlink(f"/proc/self/fd/{descriptor}")), 0.0
    for piece in pieces:
        size = os.fstat(descriptor).st_size
        if size + len(piece) > allowed:
            # By another name, or the file would count twice: as written and as to be replaced.
            if size + len(piece) > (room := room_for_snapshot(path.parent / ".new", size)):
                file.flush()
                os.ftruncate(descriptor, before.st_size)
                raise ShmbufError(
                    f"cannot write {path}: that directory is in memory, and the job's limit leaves "
                    f"only {format_bytes(room)} for a file there. Save to a disk, or give the job "
                    "more memory"
                )
            allowed = room if room == math.inf else min(room, size + MOST_DIRTY_BYTES)
        yield piece
