"""Making an arena's file, with every page reserved before anyone can see it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import time
from collections.abc import Iterator

from shmbuf import _native
from shmbuf.budget import Admission
from shmbuf.budget.limits.kernel_files import read_table
from shmbuf.errors import NameTaken
from shmbuf.format.header import Header
from shmbuf.format.layout import Layout
from shmbuf.memory.names import Address
from shmbuf.memory.segment import Segment
from shmbuf.support.deadline import poll
from shmbuf.support.linux import MADV_COLLAPSE, MADV_REMOVE, O_TMPFILE
from shmbuf.support.progress import progress

DRAFT_PREFIX = "shmbuf-draft."

_CHUNK_BYTES = 64 << 20
_HUGE_PAGE = 2 << 20
_TURN_SECONDS = 10.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG)


@contextlib.contextmanager
def allocators_turn(directory: str) -> Iterator[None]:
    """Lets one allocator at a time plan and reserve, so that each sees what the last one took.

    The holder may be stopped, so the wait lasts only while shared memory keeps growing. After it
    both go on, and the check before each chunk makes one of them roll back.
    """
    descriptor = -1
    try:  # not an ExitStack, whose own exit Ctrl-C can skip
        with contextlib.suppress(OSError):  # the plan explains an unusable directory
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            _wait_for_turn(descriptor)
        yield
    finally:
        if descriptor >= 0:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share it
            except OSError:
                pass
            finally:
                os.close(descriptor)


def _wait_for_turn(descriptor: int) -> None:
    def held_bytes() -> int:
        status = os.fstatvfs(descriptor)
        if not status.f_blocks:  # a mount without a cap keeps no count
            return read_table("/proc/meminfo").get("Shmem", 0)
        return (status.f_blocks - status.f_bfree) * status.f_frsize

    # Each further round needs a chunk more than the last, so the mount's size bounds the rounds.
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


@contextlib.contextmanager
def _draft_file(directory: str) -> Iterator[tuple[int, str]]:
    """Yields a descriptor, and a path to link from. Unnamed, it vanishes with its process.

    Without O_TMPFILE it has a draft's name, which the next collection removes after a kill.
    """
    name = None
    try:
        descriptor = os.open(directory, O_TMPFILE | os.O_RDWR, 0o600)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
        name = Address(directory, os.urandom(8).hex(), DRAFT_PREFIX).path
        descriptor = os.open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        os.fchmod(descriptor, 0o600)
        yield descriptor, name or f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
        if name:
            os.unlink(name)


class Draft:
    """An arena that nobody can attach to yet."""

    def __init__(self, segment: Segment, path: str, admission: Admission) -> None:
        self.segment = segment
        self._path = path
        self._admission = admission
        self.maybe_seen = False

    def reserve(self) -> None:
        """Reserves every page, and writes the header."""
        segment, size = self.segment, self.segment.layout.segment_bytes
        huge = os.environ.get("SHMBUF_HUGE_PAGES") != "0"
        with _refusing(self._admission, segment.descriptor), progress("reserving", size) as show:
            for start in range(0, size, _CHUNK_BYTES):
                self._admission.recheck(start)
                length = min(_CHUNK_BYTES, size - start)
                huge = huge and _collapse(segment.mapping, start, length) != errno.EINVAL
                _fallocate(segment.mapping, start, length)
                show(start + length)
        encoded = segment.header.encode()
        memoryview(segment.mapping)[: len(encoded)] = encoded

    def publish(self) -> None:
        address, self.maybe_seen = self.segment.address, True
        try:
            # Naming any directory descriptor makes Python use linkat, which can follow /proc.
            os.link(self._path, address.path, src_dir_fd=self.segment.descriptor)
        except FileExistsError:
            self.maybe_seen = False
            raise NameTaken(
                f"another process made {address.path} meanwhile; use another name"
            ) from None


@contextlib.contextmanager
def draft(address: Address, layout: Layout, keep: bool, admission: Admission) -> Iterator[Draft]:
    header = Header(
        keep,
        layout.segment_bytes,
        time.time_ns(),
        os.urandom(16),
        layout.description,
        layout.version,
    )
    with contextlib.ExitStack() as stack:
        with _refusing(admission):
            descriptor, path = stack.enter_context(_draft_file(address.directory))
            os.ftruncate(descriptor, layout.segment_bytes)
            made = Draft(Segment(address, descriptor, header, layout), path, admission)
        try:
            yield made
        except BaseException:
            # A traceback can keep the mapping alive for long, and a retry needs the memory now.
            if not made.maybe_seen:
                with contextlib.suppress(OSError):
                    made.segment.mapping.advise(MADV_REMOVE, 0, layout.segment_bytes)
            raise


@contextlib.contextmanager
def _refusing(admission: Admission, descriptor: int | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            held_bytes = 0 if descriptor is None else 512 * os.fstat(descriptor).st_blocks
            raise admission.refusal(error, held_bytes) from error
        raise


def _fallocate(mapping: _native.Mapping, start: int, length: int) -> None:
    """Reserves a range of the file, in pieces that are halved whenever a signal interrupts one.

    Older kernels, such as 6.1, undo the whole call on any signal, so a profiler's timer would keep
    a long one from ever finishing. Blocking signals would not do: a stop undoes it too.
    """
    end, piece = start + length, length
    while start < end:
        try:
            mapping.fallocate(start, min(piece, end - start))
        except InterruptedError:
            piece = max(mmap.PAGESIZE, piece // 2)
        else:
            start += piece


def _collapse(mapping: _native.Mapping, start: int, length: int) -> int | None:
    """Asks for huge pages, and returns the errno if they were not all given.

    Collapsing needs one page in each, and is far cheaper before the rest exist, as it copies them.
    """
    length -= length % _HUGE_PAGE
    memory = memoryview(mapping)
    for offset in range(start, start + length, _HUGE_PAGE):
        os.posix_fallocate(mapping.fileno(), offset, mmap.PAGESIZE)
        memory[offset] = 0
    try:
        mapping.advise(MADV_COLLAPSE, start, length)
    except OSError as error:
        return error.errno
    return None


def huge_pages_work(directory: str) -> bool:
    """Tries it, on one huge page that is given back at once."""
    try:
        with _draft_file(directory) as (descriptor, _):
            os.ftruncate(descriptor, _HUGE_PAGE)
            return _collapse(_native.Mapping(descriptor, _HUGE_PAGE), 0, _HUGE_PAGE) is None
    except OSError:
        return False
