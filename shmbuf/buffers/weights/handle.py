"""Weights, as their publishers and readers use them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from shmbuf.buffers import values
from shmbuf.buffers.base import Handle
from shmbuf.buffers.weights.arrays import source
from shmbuf.buffers.weights.state import WeightsState
from shmbuf.spec.specs import WeightsSpec
from shmbuf.support.arguments import MAX_BYTES, whole_number
from shmbuf.support.deadline import Deadline


class Weights(Handle):
    """A published set of arrays, from `Arena.weights`. Versions count from 1."""

    __module__ = "shmbuf"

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
        """Publishes a new version.

        If readers are still copying both of the two versions before the newest, it waits for them,
        for at most a millisecond for each megabyte of the weights.

        Args:
            arrays: A value for every field. Floats are cast to the field's dtype.
            timeout: The most seconds to wait. When it ends, a wait for readers raises nothing.

        Returns:
            The new version's number.

        Raises:
            SchemaError: A value has the wrong name, shape or dtype, or is too large for its field.
            BadValue: The arena has a guard, and a value is bad. The last version stands.
            Timeout: Another peer was publishing for all of ``timeout``.
            Closed: The arena was closed.
        """
        state = self._state()
        given, guarded = values.matched(state.spec.fields, arrays), state.guarded
        checked = [source(path, field, value, guarded) for path, field, value in given]
        return state.publish(checked, Deadline(timeout))

    def read_into(
        self,
        arrays: Mapping[str, Any],
        *,
        fields: Collection[str] | None = None,
        newer_than: int = 0,
        timeout: float | None = None,
    ) -> int:
        """Waits for a version above ``newer_than``, and copies the newest into your arrays.

        The arrays always end up with one whole version. They are untouched if the wait fails, and
        once the copy has begun it is finished, whatever the timeout and even after Ctrl-C.

        Args:
            arrays: A writable NumPy array or CPU tensor for each field that is read, of that
                field's shape and dtype. A tensor may have another float dtype.
            fields: The names of the fields or groups to read, with ``"group/name"`` for a nested
                field. The default is all. Arrays for the other fields are left as they are.
            newer_than: The version that you have already.
            timeout: The most seconds to wait for such a version.

        Returns:
            The number of the version that was copied.

        Raises:
            SchemaError: A name or an array is wrong, or a value is too large for a tensor's dtype.
            Timeout: No such version came in time.
            BadValue: The arena has a guard, and the newest version is a bad one from before it.
            PeerDied: The last publisher died, or the arena's owner did.
            Closed: The publishers have all left, or the arena was closed.
        """
        state = self._state()
        selection = state.selection(fields)
        targets = selection.destinations(arrays)
        return state.read(selection, targets, _checked_version(newer_than), Deadline(timeout))

    def read(
        self,
        *,
        fields: Collection[str] | None = None,
        newer_than: int = 0,
        timeout: float | None = None,
    ) -> tuple[int, dict[str, Any]]:
        """Waits for a version above ``newer_than``, and copies the newest into new arrays.

        Args:
            fields: The names of the fields or groups to read. The default is all.
            newer_than: The version that you have already.
            timeout: The most seconds to wait for such a version.

        Returns:
            The version's number, and a dict of the arrays.

        Raises:
            ShmbufError: The same errors as `read_into`.
        """
        state = self._state()
        selection = state.selection(fields)
        targets = selection.new_arrays()
        version = state.read(selection, targets, _checked_version(newer_than), Deadline(timeout))
        return version, selection.named(targets)


def _checked_version(newer_than: int) -> int:
    return max(0, whole_number("newer_than", newer_than, -MAX_BYTES))
