"""Checks the row ids that a caller hands back. `_native/replay/given_ids.h` reads their source."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.buffers.values import as_array, per_row
from shmbuf.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# JAX cuts ids to 32 bits. A mixed batch's ids then lie between this and twice this, and plain ids
# wrap around at twice this.
_CUT_IDS_FROM = 1 << 30


def id_vector(value: object, get_storage: Callable[[], ReplayStorage]) -> NDArray[np.int64]:
    """The ids for `Replay.get` and `Replay.update_priorities`."""
    array = as_array("ids", value)
    if array.ndim == 2:
        raise SchemaError(
            f"ids: expected integers of shape ({array.size},), got {array.dtype} {array.shape}; "
            "for the steps of sequences, give batch.step_ids[batch.mask]"
        )
    if array.ndim != 1 or array.dtype.kind != "i":
        array = per_row("ids", array, array.size, "iu")
    return _as_int64(array, get_storage, 0, "ids must come from a batch's ids")


def id_array(value: object, get_storage: Callable[[], ReplayStorage]) -> NDArray[np.int64]:
    """The ids for `Replay.update`, which have any shape and may have the -1 of padding."""
    if value is None:
        raise SchemaError("ids is None: only sequences have step_ids, so give this batch's ids")
    array, expected = as_array("ids", value), "ids must be a batch's ids or step_ids"
    if array.size and array.dtype.kind not in "iu":
        raise SchemaError(f"{expected}, got {array.dtype} values")
    return _as_int64(array, get_storage, -1, expected)


def _as_int64(
    array: NDArray[Any], get_storage: Callable[[], ReplayStorage], least: int, expected: str
) -> NDArray[np.int64]:
    ids = np.asarray(array, np.int64, order="C")
    if not ids.size:
        return ids
    highest = ids.item(ids.argmax())  # `max` takes several times as long
    looks_cut = _CUT_IDS_FROM <= highest < 2 * _CUT_IDS_FROM
    if looks_cut or array.itemsize == 4:
        storage = get_storage()
        end = max(lane.end for lane in storage.lanes()) * storage.spec.writers
        if (looks_cut and highest >= end) or (array.itemsize == 4 and end > _CUT_IDS_FROM):
            raise SchemaError(
                f"{expected}, and these need 64 bits to name their rows. JAX cuts ids to 32 bits, "
                "so pass the NumPy ids of the batch that was sampled"
            )
    if (lowest := ids.item(ids.argmin())) < least:
        raise SchemaError(f"{expected}, got {lowest}")
    return ids if ids.flags.aligned else ids.copy()
