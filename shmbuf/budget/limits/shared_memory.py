"""Finds the shared memory that processes map, and that lies on a mount with nobody to use it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shmbuf.budget.limits.kernel_files import read_text
from shmbuf.errors import CorruptSegment
from shmbuf.format.header import read_header

_ARENA_PREFIX = "shmbuf."
_SHARED = re.compile(
    r"^([0-9a-f]+)-([0-9a-f]+) ...s ([0-9a-f]+) ([0-9a-f]+):([0-9a-f]+) (\d+) +(.*)$", re.MULTILINE
)
# Its maker maps an arena before it has a name, and the kernel goes on calling that "#inode".
_ARENA_FILE = re.compile(r"shmbuf\.\S+( \(deleted\))?|#\d+ \(deleted\)")


class Mapped(NamedTuple):
    """A file or a System V segment that is mapped shared. A segment's id stands as its inode."""

    device: int
    inode: int
    path: str
    size_bytes: int

    @property
    def is_system_v(self) -> bool:
        return self.path.startswith("/SYSV")

    @property
    def key(self) -> tuple[int, int, bool]:
        return self.device, self.inode, self.is_system_v

    def is_in(self, directory: str) -> bool:
        return self.path.startswith(os.path.realpath(directory).rstrip("/") + "/")

    @property
    def is_arena(self) -> bool:
        return bool(_ARENA_FILE.fullmatch(os.path.basename(self.path)))


def shared_mappings(maps: Iterable[str]) -> list[Mapped]:
    """Lists each object in these texts of /proc/PID/maps once, up to its last mapped byte.

    Their order is that of their longest mappings, and not of a slot's second mapping.
    """
    found: dict[tuple[int, int, bool], Mapped] = {}
    longest: dict[tuple[int, int, bool], int] = {}
    for text in maps:
        for start, end, offset, major, minor, inode, path in _SHARED.findall(text):
            length, device = (
                int(end, 16) - int(start, 16),
                os.makedev(int(major, 16), int(minor, 16)),
            )
            mapped = Mapped(device, int(inode), path, int(offset, 16) + length)
            if mapped.size_bytes > found.setdefault(mapped.key, mapped).size_bytes:
                found[mapped.key] = mapped
            if length > longest.get(mapped.key, 0):
                longest[mapped.key], found[mapped.key] = length, found.pop(mapped.key)
    return list(found.values())


def mapped_by(processes: Iterable[int | str]) -> list[Mapped]:
    return shared_mappings(read_text(f"/proc/{process}/maps") or "" for process in processes)


def system_v_segments() -> dict[int, tuple[int, int]]:
    """Returns the owner and the resident bytes of each segment in this IPC namespace, by its id."""
    heading, *lines = (read_text("/proc/sysvipc/shm") or "").split("\n")
    segments = {}
    for line in lines:
        row = dict(zip(heading.split(), line.split(), strict=False))
        with contextlib.suppress(KeyError, ValueError):
            segments[int(row["shmid"])] = int(row["uid"]), int(row["rss"])
    return segments


def files_in(directory: str, follow_links: bool = False) -> Iterator[tuple[str, os.stat_result]]:
    names = []
    with contextlib.suppress(OSError):
        names = os.listdir(directory)
    for name in names:
        with contextlib.suppress(OSError):  # it went meanwhile
            yield name, os.stat(os.path.join(directory, name), follow_symlinks=follow_links)


def in_kubernetes() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def shared_in_pod(directory: str, mount_used_bytes: int | None) -> int:
    """Adds up the shared memory that a container sees, and that a limit around it may count.

    Outside Kubernetes the mount can be the host's, so other users' memory is left out there.
    """
    files = [(status.st_uid, 512 * status.st_blocks) for _, status in files_in(directory)]
    segments = list(system_v_segments().values())
    if mount_used_bytes is None:  # a mount without a cap keeps no count
        mount_used_bytes = sum(size for _, size in files)
    total = mount_used_bytes + sum(size for _, size in segments)
    if in_kubernetes():
        return total
    return max(0, total - sum(size for uid, size in files + segments if uid != os.geteuid()))


def dead_arena_sizes(directory: str) -> tuple[int, ...]:
    """Lists the arenas that the next `allocate` will free: ours, not kept, and not locked."""
    dead = {}
    for name, status in files_in(directory):
        if name.startswith(_ARENA_PREFIX) and status.st_uid == os.geteuid():
            with contextlib.suppress(OSError, CorruptSegment):
                path = os.path.join(directory, name)
                with open(path, "rb", buffering=0, opener=_open_plainly) as file:
                    os.lockf(file.fileno(), os.F_TEST, 0)  # raises if any byte is locked
                    if not read_header(file.fileno()).kept:
                        dead[status.st_ino] = 512 * status.st_blocks
    for mapped in mapped_by(["self"]) if dead else ():
        if mapped.is_in(directory):
            dead.pop(mapped.inode, None)
    return tuple(dead.values())


def _open_plainly(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def names_and_sizes(mappings: list[Mapped]) -> list[tuple[str | None, int]]:
    """Gives each mapping's name if it is an arena that has one, and the memory that it takes.

    That is the whole mapping, unless it is a segment or a named arena, whose pages can be counted.
    """
    known: dict[tuple[int, int, bool], tuple[str | None, int]] = {
        (status.st_dev, status.st_ino, False): (
            name.removeprefix(_ARENA_PREFIX),
            512 * status.st_blocks,
        )
        for directory in {os.path.dirname(each.path) for each in mappings if each.is_arena}
        for name, status in files_in(directory)
        if name.startswith(_ARENA_PREFIX)
    }
    if segments := [each for each in mappings if each.is_system_v]:
        sizes = system_v_segments()
        known |= {s.key: (None, sizes[s.inode][1]) for s in segments if s.inode in sizes}
    return [known.get(each.key, (None, each.size_bytes)) for each in mappings]


def arenas_held() -> list[tuple[str | None, int]]:
    """Lists the name and size of each arena that this process maps. A closed one has no name."""
    mappings = [each for each in mapped_by(["self"]) if each.is_arena or each.is_system_v]
    held, follows_arena = [], False
    for mapped, (name, size) in zip(mappings, names_and_sizes(mappings), strict=True):
        if mapped.is_arena:
            held.append((name, size))
        elif follows_arena:  # an anonymous arena's segment lies straight after its file
            held[-1] = held[-1][0], held[-1][1] + size
        follows_arena = mapped.is_arena
    return held
