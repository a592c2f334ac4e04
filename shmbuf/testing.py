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
    """Makes this handle's ``sample`` return ``batch`` itself, at once and whatever is asked.

    Other handles, and so `Arena.batches`, still draw from the buffer.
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
    """Makes plans see these limits in place of the machine's, here and in processes started here.

    The figures stay as given, whatever is allocated. A reservation is still checked against the
    real limits while it runs, so pretending to have more memory cannot get a test killed.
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
