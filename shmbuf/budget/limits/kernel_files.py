"""Reads /proc and /sys. What is absent, denied or garbled comes back as None, never an error."""

from __future__ import annotations

import functools
import math
import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

# The tests point this at trees that stand for other machines.
ROOT = ""

# cgroup v1 and gVisor spell "no limit" as numbers just under 2**63.
UNLIMITED = 1 << 62

_MOST_BYTES = 16 << 20
_FIRST_BYTES = 4096  # a file in /proc/sys answers a read of megabytes with ENOMEM
_KEYED_NUMBER = re.compile(
    r"^(?:Node \d+ )?([\w()]+):?[ \t]+(\d{1,20})( kB)?[ \t]*$", re.MULTILINE | re.ASCII
)
_ESCAPE = re.compile(r"\\([0-3][0-7]{2})")
# By the controller that a line of /proc/self/cgroup names: the mount, and the quota and its period.
_QUOTA_FILES = {
    "": ("/sys/fs/cgroup", ("cpu.max",)),
    "cpu": ("/sys/fs/cgroup/cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")),
}


def read_text(path: str, most_bytes: int = _MOST_BYTES) -> str | None:
    try:
        with open(ROOT + path, "rb") as file:
            start = file.read(min(most_bytes, _FIRST_BYTES))
            rest = file.read(most_bytes - len(start)) if len(start) == _FIRST_BYTES else b""
            return os.fsdecode(start + rest)
    except (OSError, ValueError):
        return None


def is_absent(path: str) -> bool:
    """Tells whether the path is known not to exist. One that may not be looked at is not."""
    try:
        os.stat(ROOT + path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return True
    except OSError:
        pass
    return False


def subdirectories(path: str) -> list[str]:
    try:
        with os.scandir(ROOT + path) as entries:
            return sorted(f"{path}/{e.name}" for e in entries if e.is_dir(follow_symlinks=False))
    except OSError:
        return []


def read_number(path: str) -> int | None:
    """Reads the one number in a file, with ``max`` and its like as `UNLIMITED`."""
    text = (read_text(path) or "").strip()
    if text in ("max", "-1"):
        return UNLIMITED
    return min(int(text), UNLIMITED) if re.fullmatch(r"[0-9]{1,20}", text) else None


def read_table(path: str) -> dict[str, int]:
    """Reads a file such as memory.stat or meminfo into numbers by key, with kB as bytes."""
    rows = _KEYED_NUMBER.findall(read_text(path) or "")
    return {key: int(number) * (1024 if in_kib else 1) for key, number, in_kib in rows}


def numbers_in(text: str) -> set[int]:
    """Reads a list of CPUs or nodes, such as "0-3,8"."""
    spans = re.findall(r"\b([0-9]{1,6})(?:-([0-9]{1,6}))?\b", text)
    return {number for first, last in spans for number in range(int(first), int(last or first) + 1)}


class Mount(NamedTuple):
    device: str
    root: str
    point: str
    type: str
    options: tuple[str, ...]


def read_mounts() -> list[Mount]:
    mounts = []
    for line in (read_text("/proc/self/mountinfo") or "").split("\n"):
        head, _, tail = line.partition(" - ")
        before, after = head.split(" "), tail.split(" ", 2)
        if len(before) >= 6 and len(after) == 3:
            root, point = _unescape(before[3]), _unescape(before[4])
            mounts.append(Mount(before[2], root, point, after[0], tuple(after[2].split(","))))
    return mounts


def _unescape(field: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 8)), field)


def mount_of(directory: str, mounts: list[Mount]) -> Mount | None:
    """Finds the directory's mount by its device, since mounts can be stacked on one point."""
    try:
        device = os.stat(directory).st_dev
    except OSError:
        return None
    wanted = f"{os.major(device)}:{os.minor(device)}"
    return next((mount for mount in reversed(mounts) if mount.device == wanted), None)


@functools.cache
def cpu_quota() -> float:
    """The CPUs' worth of the tightest quota, such as ``docker run --cpus`` sets, or infinity."""
    tightest = math.inf
    for line in (read_text("/proc/self/cgroup") or "").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            (mount, names), own = _QUOTA_FILES[controller], PurePosixPath(path)
            for level in (own, *own.parents):
                texts = (read_text(f"{mount}{level}/{name}") or "" for name in names)
                numbers = [int(word) for text in texts for word in text.split() if word.isdecimal()]
                if len(numbers) == 2 and all(numbers):
                    tightest = min(tightest, numbers[0] / numbers[1])
    return tightest
