"""Weights, as their publishers and readers use them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf.buffers import values
from shmbuf.buffers.base import Handle
from shmbuf.buffers.values import slot_fields
from shmbuf.buffers.weights.state import WeightsState
from shmbuf.spec.fields import Field, Path, storage_dtype
from shmbuf.spec.specs import WeightsSpec
from shmbuf.support.arguments import MAX_BYTES, whole_number
from shmbuf.support.deadline import Deadline

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Weights(Handle):
    """A published set of arrays, from `Arena.weights`. Versions count from 1."""

    def _state(self) -> WeightsState:
        return WeightsState.of(self._ref.session(), self._key)

    @property
    def spec(self) -> WeightsSpec:
        return self._state().spec

    @property
    def version(self) -> int:
        """The newest version, or 0 before the first. Cheap enough to ask at every step."""
        return self._state().version

    def publish(self, arrays: Mapping[str, Any], *, timeout: float | None = None) -> int:
        """Publishes a new version, and returns its number. It never waits for readers."""
        state = self._state()
        given = values.matched(state.spec.fields, arrays)
        checked = [_publishable(path, field, value) for path, field, value in given]
        state.serve_as("writers")
        return state.publish(checked, Deadline(timeout))

    def read_into(
        self, arrays: Mapping[str, Any], *, newer_than: int = 0, timeout: float | None = None
    ) -> int:
        """Waits for a version above ``newer_than``, copies the newest, and returns its number.

        After an error ``arrays`` are untouched, and after Ctrl-C they are all old or all new.
        """
        state = self._state()
        given = values.matched(state.spec.fields, arrays)
        checked = [values.destination(path, field, value, ()) for path, field, value in given]
        copy = partial(state.copy_through_staging, checked)
        return state.read(copy, _checked_version(newer_than), Deadline(timeout))

    def read(
        self, *, newer_than: int = 0, timeout: float | None = None
    ) -> tuple[int, dict[str, Any]]:
        """Like `read_into`, but returns the version and new arrays."""
        state = self._state()
        memory = np.empty_like(state.copies[0])
        copy = partial(state.copy_into, memory)
        version = state.read(copy, _checked_version(newer_than), Deadline(timeout))
        return version, slot_fields(state.spec.fields, memory)


def _publishable(path: Path, field: Field, value: object) -> NDArray[Any]:
    """Checks a value. A float array is left to be cast as it is stored, which saves a copy."""
    if (
        type(value) is np.ndarray
        and value.shape == field.shape
        and value.dtype.kind == "f" == storage_dtype(field).kind
    ):
        return value
    return values.converted(path, field, value, ())


def _checked_version(newer_than: int) -> int:
    return max(0, whole_number("newer_than", newer_than, -MAX_BYTES))
