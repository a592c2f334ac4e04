"""Limits that the kernel does not show, and that the user or a test declares."""

from __future__ import annotations

import os
import re

from shmbuf.budget.limits.limit import Limit
from shmbuf.errors import SchemaError
from shmbuf.support.sizes import Size, parse_size

# Set by shmbuf.testing. They are in the environment so that child processes pretend too.
PRETENDED = {"memory": "_SHMBUF_PRETEND_MEMORY", "mount": "_SHMBUF_PRETEND_MOUNT"}


def cap_bytes(size: Size, name: str) -> int:
    if (cap := parse_size(size, name)) == 0:
        raise SchemaError(f"{name} must be above 0; leave it out where there is no limit")
    return cap


def declared_limit(memory_limit: Size | None) -> list[Limit]:
    source = "memory_limit"
    if memory_limit is None:
        source = "SHMBUF_MEMORY_LIMIT"
        if not (memory_limit := os.environ.get(source, "").strip()):
            return []
    return [Limit("declared", "memory", source, cap_bytes(memory_limit, source))]


def pretended_limits() -> list[Limit]:
    limits = []
    for kind in ("memory", "mount"):
        if figures := re.fullmatch(r"([0-9]+) ([0-9]+)", os.environ.get(PRETENDED[kind], "")):
            name = "cgroup" if kind == "memory" else "mount"
            limits.append(Limit(name, kind, "pretend_limits", int(figures[1]), int(figures[2])))
    return limits
