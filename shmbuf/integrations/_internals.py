"""What the adapters need from inside shmbuf, beyond `shmbuf.adapter`.

Apart from `_store_internals`, no other module of an adapter may import shmbuf's inner packages.
"""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import numpy as np

from shmbuf import _native
from shmbuf.adapter import origin
from shmbuf.arena.handle import Arena
from shmbuf.budget.limits.limit import memory_limits
from shmbuf.budget.limits.machine import Machine
from shmbuf.buffers.batches.handle import Batches
from shmbuf.buffers.batches.minibatches import Minibatches
from shmbuf.buffers.replay.chunks import LINK_EXACT
from shmbuf.buffers.replay.disk_wait import rows_added_before as rows_added_before
from shmbuf.buffers.replay.handle import Replay
from shmbuf.buffers.replay.row_range import leaf_bits, priorities_of, ranges_by_age
from shmbuf.buffers.replay.sampler import Unfinished
from shmbuf.buffers.replay.writer import Addition
from shmbuf.buffers.ring.slot import Slot
from shmbuf.errors import BudgetExceeded, ShmbufError, SlowRead, Timeout
from shmbuf.format import words
from shmbuf.guard.settings import read_settings
from shmbuf.peers.job_limits import owners_limits, room_for_snapshot
from shmbuf.peers.session import closed_error
from shmbuf.spec.fields import storage_dtype as storage_dtype
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import check_pacing
from shmbuf.support.arguments import real_number
from shmbuf.support.atomic_write import MOST_DIRTY_BYTES
from shmbuf.support.deadline import Deadline
from shmbuf.support.disk_errors import DiskError as DiskError
from shmbuf.support.text import format_bytes
from shmbuf.support.text import suggestion as suggestion

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Drawn = TypeVar("_Drawn")
_FEWEST_ROWS_LISTED, _MOST_ROWS_LISTED = 256, 1 << 16  # at once
_UNCHECKED_COPY_BYTES = 8 << 20  # reading the limits would take longer than such a copy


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


def finish_draw(draw: Callable[[float | None], _Drawn], timeout: float | None = 0) -> _Drawn:
    """Calls ``draw(timeout)`` again for as long as the timeout cuts its work short.

    A first draw from millions of rows has to give them their priorities, for example, and a store's
    disk may be slow. With this, ``timeout=0`` raises only if there is something to wait for.
    """
    while True:
        try:
            return draw(timeout)
        except Unfinished:
            pass
        except SlowRead:
            timeout = None


def add_under_pacing(
    replay: Replay,
    rows: Mapping[str, Any],
    timeout: float | None,
    valid: object = None,
    priority: object = None,
) -> NDArray[np.int64]:
    """As `add_rows`, but only pacing can time out, so a slow disk never leaves half a batch."""
    replay._add_slow(rows, valid, priority, False, timeout, outlasts_disk=True)
    return replay.last_ids


def add_continuing(replay: Replay, step: Mapping[str, Any], follows: NDArray[np.bool_]) -> None:
    """Adds a new writer's first step, which would otherwise begin an episode in every env.

    The caller has made sure that the envs in ``follows`` go on from the lane's last step.
    """
    state = replay._state()
    addition = Addition(state, step, None, None, False)
    starts = np.where(follows, 0, words.ROW_CUT | words.ROW_STARTS)
    addition.links = (starts | LINK_EXACT).astype(np.uint8)
    if isinstance(outcome := state.writer(None).add(addition, replay, math.inf), int):
        state.storage.raise_if_broken(outcome)
        raise closed_error()


def store_of(arena: Arena) -> str | None:
    """The path of the arena's store, if it has one."""
    note = arena._ref.session().segment.store
    return note.path if note else None


def guard_of(arena: Arena) -> Guard | None:
    return read_settings(arena._ref.session().segment)


def first_lane_span(replay: Replay) -> tuple[int, int]:
    """The positions that lane 0 holds, as a start and a stop."""
    lane = replay._state().storage.lane(0)
    return lane.oldest, lane.end


def held_ids(
    replay: Replay, enough: int | None = None, *, newest: bool = False
) -> NDArray[np.int64]:
    """Lists the rows that can be sampled, in the order of `read_runs`.

    Args:
        replay: The buffer.
        enough: It may stop at so many, and then reads no others from a store's disk.
        newest: Whether those are the last rows, and not the first.

    Returns:
        Their ids, oldest first.
    """
    storage, order = replay._state().storage, -1 if newest else 1
    no_fields, found = bytes(len(storage.form.columns)), [np.empty(0, np.int64)]
    most = max(1, _MOST_ROWS_LISTED // storage.envs) * storage.envs
    wanted = math.inf if enough is None else enough
    for rows in list(ranges_by_age(storage, most))[::order]:
        ids = rows.ids()[::order]
        while len(ids) and wanted > 0:
            part, ids = np.split(ids, [int(min(max(wanted, _FEWEST_ROWS_LISTED), most))])
            found.append(storage.fetch(part[::order].copy(), no_fields).ids)
            wanted -= len(found[-1])
        if wanted <= 0:
            break
    return np.concatenate(found[::order])


def check_room_to_copy(replay: Replay, rows: int, remedy: str) -> None:
    """Refuses to copy more of a store's rows than memory could hold, even with no cache.

    Raises:
        BudgetExceeded: They do not fit. The message ends in ``remedy``.
    """
    state = replay._state()
    size = rows * sum(column.sampled.nbytes for column in state.storage.form.columns)
    if size <= _UNCHECKED_COPY_BYTES or not state.storage.cache:
        return
    declared = (x.limit_bytes for x in owners_limits(state.segment) if x.name == "declared")
    limits = memory_limits(Machine(None).limits(next(declared, None)))
    room = min((limit.headroom_bytes or 0 for limit in limits), default=size)
    if size > room + state.storage.native.reserved()[0]:
        raise BudgetExceeded(
            f"a copy of {rows:,} rows takes {format_bytes(size)}, and this job has "
            f"{format_bytes(room)} of memory free. {remedy}"
        )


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
