"""Making an arena that nobody can see until it is whole, and that a kill does not leak."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterator

from shmbuf import _native
from shmbuf.budget.admission import Admission
from shmbuf.errors import NameTaken, NotFound
from shmbuf.format.geometry import first_contents
from shmbuf.format.header import Header
from shmbuf.format.words import NAME_BYTE, PENDING_BYTE
from shmbuf.memory import cleanup, system_v
from shmbuf.memory.collection import has_only_this_name
from shmbuf.memory.locks import LockHolder
from shmbuf.memory.names import DRAFT_PREFIX, PENDING_PREFIX, Address
from shmbuf.memory.reservation import HUGE_PAGE, collapse, refusing, reserve
from shmbuf.memory.segment import Segment
from shmbuf.support.linux import MADV_REMOVE, O_TMPFILE


class Draft:
    """An arena that nobody can attach to yet."""

    def __init__(
        self, segment: Segment, path: str, temporary: Address, admission: Admission
    ) -> None:
        self.segment = segment
        self._path, self._temporary = path, temporary
        self._admission = admission
        self.maybe_seen = False

    def reserve(self) -> None:
        """Reserves the pages, and writes what a new arena holds besides zeros."""
        segment = self.segment
        reserve(segment, segment.layout.reserved, self._admission)
        contents = [(0, segment.header.encode())]
        for buffer in segment.layout.buffers.values():
            if buffer.geometry:
                marks = first_contents(buffer.geometry, buffer.cache)
                contents += [(buffer.regions[name].offset, data) for name, data in marks]
        for offset, data in contents:
            memoryview(segment.mapping)[offset : offset + len(data)] = data

    def publish(self) -> None:
        address, self.maybe_seen = self.segment.address, True
        try:
            _link(self._path, address, self.segment.descriptor)
        except FileExistsError:
            self.maybe_seen = False
            raise NameTaken(
                f"another process made {address.path} meanwhile; use another name"
            ) from None

    def publish_in_place_of(self, old: int, old_header: Header) -> None:
        """Takes the name from the arena that is open as ``old``, so that a kill leaves one of them.

        The old one has a pending name meanwhile, by which a collector finds its System V segment.
        """
        address, descriptor = self.segment.address, self.segment.descriptor
        retired = _temporary_name(address.directory, PENDING_PREFIX)
        with contextlib.closing(LockHolder(old)) as holder:
            if not (holder.take(PENDING_BYTE) and holder.take(NAME_BYTE) and address.names(old)):
                raise NameTaken(f"{address.path} was removed while it was being adopted; try again")
            try:
                _link(f"/proc/self/fd/{old}", retired, old)
                if not self._temporary.names(descriptor):
                    _link(self._path, self._temporary, descriptor)
                self.maybe_seen = True
                os.rename(self._temporary.path, address.path)
            finally:
                _end_pending(retired, old_header)


@contextlib.contextmanager
def draft(
    address: Address, keep: bool, admission: Admission, continued: Header | None = None
) -> Iterator[Draft]:
    """Yields a new arena that has no name yet. After a failure its memory is freed at once.

    If it replaces the arena with the header ``continued``, it keeps that one's UUID, so that
    cursors stay valid.
    """
    layout = admission.layout
    header = Header(keep, layout.file_bytes, time.time_ns(), os.urandom(16), layout.description)
    if continued:
        header = header._replace(created_ns=continued.created_ns, uuid=continued.uuid)
    anonymous = layout.backing == "anonymous"
    temporary = _temporary_name(address.directory, PENDING_PREFIX if anonymous else DRAFT_PREFIX)
    registration = cleanup.register(header.uuid, None if keep else address, temporary)
    made = None
    try:
        with contextlib.ExitStack() as stack:
            with refusing(admission):
                descriptor, path = stack.enter_context(_draft_file(temporary))
                os.ftruncate(descriptor, layout.file_bytes)
                if anonymous:
                    header = header._replace(anonymous=system_v.new_record(layout.segment_bytes))
                    mapping, header = stack.enter_context(
                        _pending_segment(temporary, path, descriptor, header)
                    )
                else:
                    mapping = _native.Mapping(descriptor, layout.segment_bytes)
                made = Draft(Segment(address, mapping, header, layout), path, temporary, admission)
                made.segment.cleanup_registration = registration
            yield made
    except BaseException:
        # A traceback can keep the mapping alive for long, and a retry needs the memory now.
        if made and not made.maybe_seen:
            with contextlib.suppress(OSError):
                made.segment.mapping.advise(MADV_REMOVE, 0, layout.segment_bytes)
        raise


@contextlib.contextmanager
def _pending_segment(
    pending: Address, path: str, descriptor: int, header: Header
) -> Iterator[tuple[_native.Mapping, Header]]:
    """Makes a System V segment, and yields its mapping and the header that names it.

    A segment outlives its maker. So from before it exists until the arena has its own name, the
    file has the name ``pending``, and a header from which a collector can find the segment.
    """
    with contextlib.closing(LockHolder(descriptor)) as holder:
        holder.take(PENDING_BYTE)
        try:
            os.pwrite(descriptor, header.encode(), 0)
            if path != pending.path:
                _link(path, pending, descriptor)
            mapping, complete = system_v.create(descriptor, header)
            os.pwrite(descriptor, complete.encode(), 0)
            yield mapping, complete
            _end_pending(pending, header)
        except BaseException:  # not `finally`: this finishes what Ctrl-C cut short above
            _end_pending(pending, header)
            raise


def _end_pending(pending: Address, header: Header) -> None:
    with contextlib.suppress(NotFound), pending.opened() as descriptor:
        if has_only_this_name(pending, descriptor):
            system_v.remove(descriptor, header)
        os.unlink(pending.path)


def _temporary_name(directory: str, prefix: str) -> Address:
    return Address(directory, os.urandom(8).hex(), prefix)


@contextlib.contextmanager
def _draft_file(temporary: Address) -> Iterator[tuple[int, str]]:
    """Yields a descriptor, and a path to link from. Unnamed, it vanishes with its process.

    Without O_TMPFILE it has the temporary name, which the next collection removes after a kill.
    """
    name = None
    try:
        descriptor = os.open(temporary.directory, O_TMPFILE | os.O_RDWR, 0o600)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
        name = temporary.path
        descriptor = os.open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        os.fchmod(descriptor, 0o600)
        yield descriptor, name or f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
        if name:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name)


def _link(path: str, address: Address, descriptor: int) -> None:
    # Naming any directory descriptor makes Python use linkat, which can follow /proc.
    os.link(path, address.path, src_dir_fd=descriptor)


def huge_pages_work(directory: str) -> bool:
    """Finds out whether huge pages are available, by taking one and freeing it at once."""
    try:
        with _draft_file(_temporary_name(directory, DRAFT_PREFIX)) as (descriptor, _):
            os.ftruncate(descriptor, HUGE_PAGE)
            return collapse(_native.Mapping(descriptor, HUGE_PAGE), 0, HUGE_PAGE) is None
    except OSError:
        return False
