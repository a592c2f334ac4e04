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
    """A handle of a set of arrays, such as a policy's parameters, from `Arena.weights`.

    The learner calls `publish`, and actors call `read_into` or `read`. A reader always gets one
    whole version. Versions count from 1.
    """

    __module__ = "shmbuf"

    def _state(self) -> WeightsState:
        return WeightsState.of(self._ref.session(), self._key)

    @property
    def spec(self) -> WeightsSpec:
        """The `WeightsSpec` that the weights were allocated with."""
        return self._state().spec

    @property
    def version(self) -> int:
        """The number of the newest version, or 0 before the first. It is cheap to read often."""
        return self._state().version

    def publish(self, arrays: Mapping[str, Any], *, timeout: float | None = None) -> int:
        """Copies the arrays into shared memory, as the newest version.

        If readers are still copying both of the two versions before the newest, it first waits for
        them, for at most a millisecond for each megabyte of the weights.

        Args:
            arrays: An array or a tensor for every field. Floats are cast to the field's dtype.
            timeout: The most seconds to wait for another process that is publishing. It also cuts
                the wait for readers short, which is no error.

        Returns:
            The new version's number.

        Raises:
            SchemaError: A value has the wrong name, shape or dtype, or is too large for its field.
            BadValue: The arena has a guard, and a value is bad. Readers still get the last version.
            Timeout: Another process was publishing for all of ``timeout``.
            Closed: The arena has been closed.

        Example:
            >>> specs = {"policy": shmbuf.WeightsSpec({"w": shmbuf.Field((6, 17))})}
            >>> with shmbuf.allocate(None, specs) as arena:
            ...     arena.weights().publish({"w": np.ones((6, 17))})
            1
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

        The arrays always end up with one whole version. They are untouched if the wait fails. Once
        the copy has begun it is finished, whatever the timeout and even after Ctrl-C.

        Args:
            arrays: A writable NumPy array or CPU tensor for each field that is read, of that
                field's shape and dtype. A tensor may have another float dtype.
            fields: The names of the only fields or groups to read, with ``"group/name"`` for a
                nested field. The default is all. Arrays for the other fields are left as they are.
            newer_than: The version that you have already. By default any version will do.
            timeout: The most seconds to wait for a newer version.

        Returns:
            The number of the version that was copied.

        Raises:
            SchemaError: A name or an array is wrong, or a value is too large for a tensor's dtype.
            Timeout: No newer version came in time.
            BadValue: The newest version has a bad value, and was published before the arena had a
                guard.
            PeerDied: There is no newer version, and the last publisher or the owner has died.
            Closed: The arena has been closed, or there is no newer version and the publishers have
                all left.

        Example:
            >>> specs = {"policy": shmbuf.WeightsSpec({"w": shmbuf.Field(3)})}
            >>> mine, version = {"w": np.zeros(3, np.float32)}, 0
            >>> with shmbuf.allocate(None, specs) as arena:
            ...     policy = arena.weights()
            ...     _ = policy.publish({"w": [1, 2, 3]})  # in the learner
            ...     if policy.version > version:  # in an actor
            ...         version = policy.read_into(mine)
            >>> version, mine["w"].tolist()
            (1, [1.0, 2.0, 3.0])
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
            fields: The names of the only fields or groups to read. The default is all.
            newer_than: The version that you have already. By default any version will do.
            timeout: The most seconds to wait for a newer version.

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
