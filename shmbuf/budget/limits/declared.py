"""Reads the limits that the kernel does not show, and that the user or a test declares."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from shmbuf.budget.limits.limit import Kind, Limit, PossibleLimit
from shmbuf.budget.limits.reader import LimitSource, UsageFrom
from shmbuf.errors import SchemaError
from shmbuf.support.sizes import MIB, Size, parse_size
from shmbuf.support.text import format_bytes

# Set by shmbuf.testing. They are in the environment so that child processes pretend too.
PRETENDED = {"memory": "_SHMBUF_PRETEND_MEMORY", "mount": "_SHMBUF_PRETEND_MOUNT"}
PRETENCE = "pretend_limits"  # their source

_DECIMAL_IN_KUBERNETES = re.compile(r"[\d.]+[kMGTP]")
_BINARY_IN_COMPOSE = re.compile(r"[\d.]+[kmg]b")
# No interpreter runs in less, so a bare number below it was meant in another unit.
_LEAST_LIKELY_BYTES = 8 * MIB


def cap_bytes(size: Size, name: str) -> int:
    if (cap := parse_size(size, name)) == 0:
        raise SchemaError(f"{name} must be above 0; leave it out where there is no limit")
    return cap


def stated_limit(name: str, kind: Kind, source: str, size: Size) -> Limit:
    """Makes a limit of a size as typed, with a note wherever a platform reads that otherwise."""
    cap, text, note = cap_bytes(size, source), str(size).strip(), ""
    if _DECIMAL_IN_KUBERNETES.fullmatch(text):
        note = f"{text} is read as {text.upper()}iB; for Kubernetes' {text}, write {text}B"
    elif _BINARY_IN_COMPOSE.fullmatch(text):
        note = f"{text} is read as decimal; for Compose's {text}, write {text[:-1]}"
    elif text.isdecimal() and cap < _LEAST_LIKELY_BYTES:
        note = f"{text} is read as bytes; Slurm's {text} is in MiB, so write {text}MiB for that"
    return Limit(name, kind, source, cap, note=note)


def _declared(memory_limit: Size | None) -> tuple[str, Size | None]:
    if memory_limit is not None:
        return "memory_limit", memory_limit
    return "SHMBUF_MEMORY_LIMIT", os.environ.get("SHMBUF_MEMORY_LIMIT", "").strip() or None


def declared_limit(memory_limit: Size | None) -> list[Limit]:
    source, size = _declared(memory_limit)
    return [] if size is None else [stated_limit("declared", "memory", source, size)]


def decimal_limits(
    limits: list[Limit], memory_limit: Size | None, shm_size: Size | None
) -> list[PossibleLimit]:
    """Returns each stated limit as Kubernetes would read it, where that is less."""
    typed, possible = dict([_declared(memory_limit), ("shm_size", shm_size)]), []
    for limit in limits:
        if _DECIMAL_IN_KUBERNETES.fullmatch(text := str(typed.get(limit.source)).strip()):
            decimal = parse_size(f"{text}B")
            reason = f"If {text} is Kubernetes' decimal {text}, which is {format_bytes(decimal)}"
            possible.append(PossibleLimit(replace(limit, limit_bytes=decimal), reason))
    return possible


def pretended_limits() -> list[Limit]:
    limits = []
    for kind in ("memory", "mount"):
        if figures := re.fullmatch(r"([0-9]+) ([0-9]+)", os.environ.get(PRETENDED[kind], "")):
            name = "cgroup" if kind == "memory" else "mount"
            limits.append(Limit(name, kind, PRETENCE, int(figures[1]), int(figures[2])))
    return limits


def pretended_sources(memory_limit: Size | None) -> list[LimitSource]:
    """Returns the pretended limits, whose usage is the pretended figure plus the arena itself.

    While memory is pretended, a declared limit gets that same usage.
    """
    limits = pretended_limits()
    if limits and limits[0].kind == "memory":
        used = limits[0].used_bytes
        limits += [replace(limit, used_bytes=used) for limit in declared_limit(memory_limit)]
    return [LimitSource(x, (), UsageFrom.ARENA, x.used_bytes or 0, is_stated=True) for x in limits]
