"""The stock SB3 buffer's arrays, as read-only views that fetch the steps that are indexed."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from shmbuf import SchemaError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

READ_ONLY = (
    "a ShmReplayBuffer's arrays are read-only. To change rewards or observations, wrap the env, or "
    "override the buffer's add or sample"
)
_FETCH_ROWS = 256


class StockArray(np.lib.mixins.NDArrayOperatorsMixin):
    """One array of the stock buffer, shaped (buffer_size, n_envs, ...).

    Indexing it calls ``fetch`` for the chosen steps. Steps from ``filled()`` on read as zero.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        filled: Callable[[], int],
        fetch: Callable[[NDArray[np.int64]], NDArray[Any]],
    ) -> None:
        self.shape, self.dtype, self.ndim = shape, np.dtype(dtype), len(shape)
        self.size = int(np.prod(shape))
        self.nbytes = self.size * self.dtype.itemsize
        self._filled, self._fetch = filled, fetch

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<read-only {self.dtype}{list(self.shape)} of a ShmReplayBuffer>"

    def _read(self, steps: NDArray[np.int64]) -> NDArray[Any]:
        block = np.zeros((len(steps), *self.shape[1:]), self.dtype)
        held, most = np.flatnonzero(steps < self._filled()), max(1, _FETCH_ROWS // self.shape[1])
        for start in range(0, len(held), most):
            places = held[start : start + most]
            block[places] = self._fetch(steps[places]).reshape(len(places), *self.shape[1:])
        block.flags.writeable = False
        return block

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(first, slice):
            return self._read(np.arange(*first.indices(len(self))))[:, *rest]
        if isinstance(first, numbers.Integral) and not isinstance(first, bool):
            return self._read(np.array([range(len(self))[int(first)]]))[0, *rest]
        if (steps := np.asarray(first)).dtype.kind not in "iu":
            return np.asarray(self)[index]
        if steps.max(initial=0) >= len(self) or steps.min(initial=0) < -len(self):
            raise IndexError(f"an index is out of bounds for a buffer of {len(self)} steps")
        wanted, places = np.unique(steps.astype(np.int64) % len(self), return_inverse=True)
        return self._read(wanted)[places.reshape(steps.shape), *rest]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise SchemaError(READ_ONLY)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        whole: NDArray[Any] = self[:]
        return whole.astype(dtype or self.dtype, copy=bool(copy))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(array, StockArray) for array in written):
            raise SchemaError(READ_ONLY)
        arrays = (np.asarray(a) if isinstance(a, StockArray) else a for a in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies as a plain array."""
        return np.array, (np.asarray(self),)

    def __getattr__(self, name: str) -> Any:
        """``mean``, ``copy`` and the like work on a copy of the whole."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


class StockArrays(dict[Any, StockArray]):
    """The arrays of a Dict observation. It refuses changes, which would not reach the buffer."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise SchemaError(READ_ONLY)

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
