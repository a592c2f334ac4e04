"""Helpers for the tests of programs that use shmbuf."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from shmbuf.budget.limits.declared import PRETENDED, cap_bytes
from shmbuf.buffers.replay.handle import Replay
from shmbuf.errors import SchemaError
from shmbuf.support.sizes import Size, parse_size

__all__ = ["always_sample", "pretend_limits"]


def always_sample(replay: Replay, batch: Mapping[str, Any]) -> None:
    """Makes one handle's ``sample`` return a fixed batch at once, whatever its arguments.

    Other handles still draw from the buffer, and so does `Arena.batches`.

    Args:
        replay: The handle to change, from `Arena.replay`.
        batch: What ``sample`` returns from now on. It is not copied.

    Raises:
        SchemaError: ``replay`` is not a replay buffer.
    """
    if not callable(getattr(replay, "sample", None)):
        raise SchemaError(f"expected a replay buffer, from arena.replay(); got {replay!r:.200}")
    vars(replay)["sample"] = lambda *arguments, **options: batch


@contextlib.contextmanager
def pretend_limits(
    *,
    memory_limit: Size | None = None,
    memory_used: Size = 0,
    shm_size: Size | None = None,
    shm_used: Size = 0,
) -> Iterator[None]:
    """Makes shmbuf see the given limits in place of the machine's, inside a ``with`` block.

    Processes that are started inside the block see them too. An arena that is allocated inside the
    block keeps them afterwards. A plan sees the figures as given, whatever has been allocated. The
    real limits are still checked while memory is being reserved, so pretending to have more memory
    cannot get a test killed.

    Args:
        memory_limit: The job's memory limit, or None to leave the real one in force.
        memory_used: How much of that limit is already in use.
        shm_size: The size of the shared-memory mount, or None to leave the real one in force.
        shm_used: How much of the mount is already in use.

    Raises:
        SchemaError: Neither limit is given, a usage is given without its limit, or a size is
            invalid.

    Example:
        >>> from shmbuf.testing import pretend_limits
        >>> specs = {"replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(1024)}, 1_000_000)}
        >>> with pretend_limits(memory_limit="1GiB"):
        ...     shmbuf.plan(specs).verdict
        'refuse'
    """
    if memory_limit is None and shm_size is None:
        raise SchemaError("pretend_limits needs memory_limit, shm_size or both")
    figures = {}
    for kind, cap_name, cap, used_name, used in (
        ("memory", "memory_limit", memory_limit, "memory_used", memory_used),
        ("mount", "shm_size", shm_size, "shm_used", shm_used),
    ):
        used_bytes = parse_size(used, used_name)
        if cap is not None:
            figures[PRETENDED[kind]] = f"{cap_bytes(cap, cap_name)} {used_bytes}"
        elif used_bytes:
            raise SchemaError(f"{used_name} needs {cap_name} too")
    before = {name: os.environ[name] for name in figures if name in os.environ}
    os.environ.update(figures)
    try:
        yield
    finally:
        for name in figures:
            os.environ.pop(name, None)
        os.environ.update(before)
