"""The System V segment that holds an anonymous arena's buffers.

It is as large as the arena, and the arena's file is mapped over its start. Ids are reused, so that
hidden start holds the arena's identifier, which an attacher checks. Unless the arena is kept, the
segment is marked for removal as soon as it is attached, and the kernel frees it with its last
mapping. Until then it has a random key, by which it is found to be removed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import zlib

from shmbuf import _native
from shmbuf.errors import ShmbufError
from shmbuf.format.header import Anonymous, Header
from shmbuf.format.words import OWNER_BYTE
from shmbuf.memory.locks import is_locked
from shmbuf.memory.names import Address, OutOfReach
from shmbuf.support.text import printable

_GONE = (errno.ENOENT, errno.EINVAL, errno.EIDRM)
_USE_THE_MOUNT = 'or use backing="shm", on a mount that is large enough'
_CAUSES = {
    errno.ENOSPC: "kernel.shmmni or kernel.shmall is used up; see `ipcs -m`, and raise them",
    errno.EINVAL: "it is larger than kernel.shmmax; raise that",
    errno.EEXIST: "another program took its key meanwhile; try again",
}


def ipc_namespace() -> int:
    """Returns a number for this IPC namespace, or 0 if it is unknown.

    Two that exist at once have different numbers. A new one may get that of one that has ended,
    whose segments ended with it.
    """
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as boot:
        return zlib.crc32(boot.read()) << 32 | os.stat("/proc/self/ns/ipc").st_ino & 0xFFFFFFFF
    return 0


def is_here(record: Anonymous) -> bool:
    """Whether this process would see the segment, if it exists."""
    return record.ipc_namespace == ipc_namespace()


def new_record(size: int) -> Anonymous:
    key = 1 + int.from_bytes(os.urandom(4)) % 0x7FFFFFFF  # 0 is IPC_PRIVATE
    return Anonymous(key, -1, ipc_namespace(), size)


def create(descriptor: int, header: Header) -> tuple[_native.Mapping, Header]:
    """Makes the segment that the header describes. Returns its mapping, and a header with its id.

    If this fails, the caller must `remove` the segment.
    """
    record = _record(header)
    try:
        segment_id = _native.shm_get(record.key, record.size)
        mapping = _native.Mapping(descriptor, record.size, segment_id)
        if not header.kept:
            _native.shm_remove(segment_id)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise
        cause = _CAUSES.get(error.errno or 0, "this platform forbids System V memory; allow it")
        raise ShmbufError(
            f"cannot make an anonymous arena ({error.strerror}): {cause}, {_USE_THE_MOUNT}"
        ) from None
    memoryview(mapping)[: len(header.uuid)] = header.uuid
    mapping.overlay_file(header.segment_bytes)
    return mapping, header._replace(anonymous=record._replace(id=segment_id))


def attach(
    address: Address, descriptor: int, header: Header, vacated: _native.Mapping | None = None
) -> _native.Mapping:
    """Maps the arena. Raises `NotFound` if its segment is gone, or cannot be reached from here."""
    record, problem = _record(header), None
    try:
        exists = record.id >= 0
        mapping = _native.Mapping(descriptor, record.size, record.id, vacated) if exists else None
        if mapping and memoryview(mapping)[: len(header.uuid)] == header.uuid:
            mapping.overlay_file(header.segment_bytes)
            return mapping
        del mapping  # it is not ours, so the traceback must not keep it
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise
        problem = None if error.errno in _GONE else error.strerror
    if not (header.kept or is_locked(descriptor, OWNER_BYTE)):
        raise address.not_found(": the owner of the one by that name is gone")
    anonymous = f'{printable(address.path)} has backing="anonymous"'
    if not is_here(record):
        raise OutOfReach(
            f"{anonymous}, and its memory is in another IPC namespace, or was lost with one. Share "
            "that namespace (Docker's --ipc=container:NAME, or one Kubernetes pod), or allocate "
            f'with backing="shm". `shmbuf rm {address.name}` frees the name of a kept arena'
        )
    if problem:
        raise OutOfReach(
            f"{anonymous}, and this process may not attach System V memory ({problem}); allow "
            'that, or allocate with backing="shm"'
        )
    raise address.not_found(
        ": the memory of the one by that name was removed, as by `ipcrm` or by logind's RemoveIPC"
    )


def remove(descriptor: int, header: Header) -> bool:
    """Marks the arena's segment, if any, for removal. Returns False if that is out of reach."""
    record = header.anonymous
    if record is None or (record.id >= 0 and not header.kept):
        return True
    if not is_here(record):  # where the same key and id may be a stranger's
        return False
    try:
        if (found := _find(record)) is None:
            return True
        segment_id, maker = found
        if maker != os.fstat(descriptor).st_uid:  # one user's file must not free another's memory
            return False
        _native.shm_remove(segment_id)
    except OSError as error:
        return error.errno in _GONE
    return True


def is_lost(header: Header) -> bool:
    """Whether a kept arena's segment is known to have been removed."""
    record = header.anonymous
    with contextlib.suppress(OSError):
        if record and record.ipc_namespace and is_here(record):
            return _find(record) is None
    return False


def _find(record: Anonymous) -> tuple[int, int] | None:
    """Returns the id and the maker of the segment that has the record's key, size and any id."""
    try:
        segment_id = _native.shm_get(record.key)
        size, maker = _native.shm_stat(segment_id)
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return None
    return (segment_id, maker) if size == record.size and record.id in (-1, segment_id) else None


def _record(header: Header) -> Anonymous:
    assert header.anonymous
    return header.anonymous
