"""Reserving an arena's pages, on either backing, within the budget."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
from collections.abc import Callable, Iterator, Sequence

from shmbuf import _native
from shmbuf.budget.admission import Admission
from shmbuf.budget.limits.kernel_files import read_table
from shmbuf.budget.limits.shared_memory import system_v_segments
from shmbuf.format.regions import Region
from shmbuf.format.rows import round_up
from shmbuf.memory.names import PENDING_PREFIX, names_in
from shmbuf.memory.segment import Segment, wants_huge_pages
from shmbuf.support.deadline import poll
from shmbuf.support.linux import MADV_COLLAPSE, MADV_POPULATE_WRITE, MADV_REMOVE
from shmbuf.support.progress import progress

HUGE_PAGE = 2 << 20

_CHUNK_BYTES = 64 << 20
_TURN_SECONDS = 10.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG, errno.EFAULT)


@contextlib.contextmanager
def allocators_turn(directory: str) -> Iterator[None]:
    """Lets one allocator at a time plan and reserve, so that each sees what the last one took.

    The allocator that has the turn may be stopped, so this waits only while shared memory keeps
    growing. After that both go on, and if they do not both fit, the check before each chunk makes
    one of them roll back.
    """
    descriptor = -1
    try:  # not an ExitStack, whose own exit Ctrl-C can skip
        with contextlib.suppress(OSError):  # the plan explains an unusable directory
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            _wait_for_turn(directory, descriptor)
        yield
    finally:
        if descriptor >= 0:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share it
            except OSError:
                pass
            finally:
                os.close(descriptor)


def _wait_for_turn(directory: str, descriptor: int) -> None:
    def held_bytes() -> int:
        status = os.fstatvfs(descriptor)
        if not status.f_blocks:  # a mount without a cap keeps no count
            return read_table("/proc/meminfo").get("Shmem", 0)
        segments = system_v_segments().values() if names_in(directory, PENDING_PREFIX) else ()
        return (status.f_blocks - status.f_bfree) * status.f_frsize + sum(s for _, s in segments)

    # Each further round needs a chunk more than the last, so the machine's size bounds the rounds.
    before = held_bytes()
    while not poll(lambda: _try_flock(descriptor), _TURN_SECONDS):
        if (now := held_bytes()) < before + _CHUNK_BYTES:
            return
        before = now


def _try_flock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def reserve(segment: Segment, ranges: Sequence[Region], admission: Admission) -> None:
    """Reserves these ranges of a new arena, and rechecks the limits before each chunk.

    The ranges must not overlap, and each must start at a page. It asks for huge pages wherever a
    range covers one, which overwrites data, so call it before writing any. Nothing outside the
    ranges gets memory.
    """
    mapping, file_bytes = segment.mapping, segment.layout.file_bytes
    huge = wants_huge_pages()
    populated = 0

    def held_bytes() -> int:
        return 512 * os.fstat(segment.descriptor).st_blocks + populated

    total = sum(size for _, size in ranges)
    with refusing(admission, held_bytes), progress("reserving", total) as show:
        done = 0
        for start, length in _chunks(ranges, file_bytes):
            admission.recheck(done)
            in_file = start < file_bytes
            huge = huge and collapse(mapping, start, length, in_file) != errno.EINVAL
            (_fallocate if in_file else _populate)(mapping, start, length)
            populated += 0 if in_file else length
            show(done := done + length)


def _chunks(ranges: Sequence[Region], file_bytes: int) -> Iterator[Region]:
    """Cuts the ranges at each multiple of the chunk size, and where the file ends."""
    for start, size in ranges:
        end = start + size
        while start < end:
            cut = min(end, round_up(start + 1, _CHUNK_BYTES))
            cut = min(cut, file_bytes) if start < file_bytes else cut
            yield Region(start, cut - start)
            start = cut


@contextlib.contextmanager
def refusing(admission: Admission, held_bytes: Callable[[], int] = int) -> Iterator[None]:
    """Turns the kernel's lack of room into `BudgetExceeded`."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise admission.refusal(error, held_bytes()) from error
        raise


def _fallocate(mapping: _native.Mapping, start: int, length: int) -> None:
    """Reserves a range of the file, in pieces that are short enough to end between signals.

    Older kernels, such as 6.1, undo the whole call on any signal, so a profiler's timer would keep
    a long one from ever finishing. Blocking signals would not do: a stop undoes it too.
    """
    end, piece = start + length, length
    while start < end:
        piece = min(round_up(piece, mmap.PAGESIZE), end - start)
        try:
            mapping.fallocate(start, piece)
        except InterruptedError:
            piece = max(1, piece // 2)
        else:
            start += piece
            piece += piece // 4  # grow again, or signals would halve it down to one page


def _populate(mapping: _native.Mapping, start: int, length: int) -> None:
    """Reserves a range of a System V segment, which has no descriptor to fallocate."""
    try:
        mapping.advise(MADV_POPULATE_WRITE, start, length)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        pages = memoryview(mapping)[start : start + length : mmap.PAGESIZE]  # before Linux 5.14
        pages[:] = bytes(len(pages))


def collapse(mapping: _native.Mapping, start: int, length: int, in_file: bool = True) -> int | None:
    """Asks for the huge pages inside a range, and returns the errno if they were not all given.

    Collapsing needs one page in each, and is far cheaper before the rest exist, as it copies them.
    """
    pages = range(round_up(start, HUGE_PAGE), start + length - HUGE_PAGE + 1, HUGE_PAGE)
    memory = memoryview(mapping)
    for offset in pages:
        if in_file:  # or a full mount would answer with SIGBUS
            os.posix_fallocate(mapping.fileno(), offset, mmap.PAGESIZE)
        memory[offset] = 0
    try:
        if pages:
            mapping.advise(MADV_COLLAPSE, pages[0], len(pages) * HUGE_PAGE)
    except OSError as error:
        return error.errno
    return None


def why_pages_stay(segment: Segment) -> str:
    """Returns why the kernel cannot free the arena's pages, or "" if it can.

    It tries to free a page that has no memory yet. So no peer may be growing a buffer at this time.
    """
    holes = (hole for buffer in segment.layout.buffers.values() for hole in buffer.holes)
    try:
        for offset, _ in itertools.islice(holes, 1):
            segment.mapping.advise(MADV_REMOVE, offset, mmap.PAGESIZE)
    except OSError as error:
        return str(error.strerror)
    return ""
