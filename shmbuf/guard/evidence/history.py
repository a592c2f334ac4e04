"""Copies the steps that led to a finding straight out of the buffer, for the dump.

Writers go on meanwhile, so this copies a short run of steps, and then checks which of them were
overwritten. It goes backwards from the bad step until it meets overwritten steps. So the history
has no gap, however slow the copy is.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.events import GuardEvent
from shmbuf.format.dump import Streamed, dumped_dtype
from shmbuf.guard.evidence.spool import PIECE_BYTES, Spool
from shmbuf.spec.fields import Field, Fields, leaves, path_name

Envs: TypeAlias = "NDArray[np.intp]"
# Given a field's name, steps, envs and a slice of the field's bytes: (steps, envs, those bytes).
_Read: TypeAlias = "Callable[[str, range, Envs, slice], NDArray[np.uint8]]"

_INDEX_BYTES = 32  # what finding a row takes, beside its data


def dump_meta(event: GuardEvent, fields: Fields) -> dict[str, Any]:
    rules = {
        path_name(path): {"dtype": field.dtype, "bound": field.bound, "check": field.check}
        for path, field in leaves(fields)
    }
    return {"buffer": event.buffer, "writer": event.writer, "fields": json.dumps(rules)}


class _SpooledSteps(NamedTuple):
    """Steps that lie in the spool field by field. The first ``lost`` were overwritten."""

    start: int
    steps: int
    lost: int


class History:
    """The last steps of some envs, copied to a spool. ``fields`` describe one env's one step."""

    def __init__(self, spool: Spool, fields: Mapping[str, Field], envs: Envs) -> None:
        self._spool, self._fields, self._envs = spool, fields, envs
        self._runs: list[_SpooledSteps] = []  # newest first
        self.length = 0

    def prepend(self, steps: range, read: _Read, oldest_intact: Callable[[], int]) -> bool:
        """Copies steps that come before those it has. Returns whether it got them all."""
        row_bytes = sum(field.nbytes for field in self._fields.values()) + _INDEX_BYTES
        most = max(1, PIECE_BYTES // (row_bytes * len(self._envs)))
        for stop in range(steps.stop, steps.start, -most):
            run, start = range(max(stop - most, steps.start), stop), self._spool.size
            try:
                self._copy(run, read)
            except OSError:
                if not self.length:
                    raise
                return False  # a short history is better than none
            lost = min(max(0, oldest_intact() - run.start), len(run))
            self._runs.append(_SpooledSteps(start, len(run), lost))
            self.length += len(run) - lost
            if lost:
                return False
        return True

    def _copy(self, run: range, read: _Read) -> None:
        """Appends a run to the spool, field by field, in pieces of bounded size.

        Only a run of one step can exceed a piece, so the pieces come in the array's order.
        """
        for name, field in self._fields.items():
            group = max(1, PIECE_BYTES // (field.nbytes + _INDEX_BYTES))
            for first in range(0, len(self._envs), group):
                for byte in range(0, field.nbytes, PIECE_BYTES):
                    part = slice(byte, min(byte + PIECE_BYTES, field.nbytes))
                    piece = read(name, run, self._envs[first : first + group], part)
                    self._spool.append(piece.reshape(-1))

    def arrays(self) -> dict[str, Streamed]:
        arrays, offset = {}, 0
        for name, field in self._fields.items():
            shape, size = (self.length, len(self._envs), *field.shape), field.nbytes
            pieces = partial(self._pieces, offset * len(self._envs), size * len(self._envs))
            arrays[name] = Streamed(dumped_dtype(field), shape, pieces)
            offset += size
        return arrays

    def _pieces(self, step_offset: int, step_bytes: int) -> Iterator[bytes]:
        for start, steps, lost in reversed(self._runs):
            first = start + steps * step_offset
            yield from self._spool.read(first + lost * step_bytes, first + steps * step_bytes)
