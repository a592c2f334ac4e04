"""Registers classes as JAX pytrees once the program imports JAX, before or after shmbuf."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_RANGES: dict[np.dtype[Any], tuple[float, float]] = {
    np.dtype(np.int64): (-(1 << 31), (1 << 31) - 1),
    np.dtype(np.uint64): (0, (1 << 32) - 1),
    np.dtype(np.float64): (-_LARGEST_FLOAT32, _LARGEST_FLOAT32),
}

_waiting: list[Callable[[Any], None]] = []


def when_jax_is_imported(register: Callable[[Any], None]) -> None:
    """Calls ``register(jax)``: now if JAX is there, and otherwise at the end of its import."""
    if hasattr(jax := sys.modules.get("jax"), "tree_util"):
        register(jax)
        return
    if not _waiting:
        sys.meta_path.insert(0, _JaxWatcher())
    _waiting.append(register)


def changed_by_narrowing(array: object) -> float | None:
    """Returns a value that would wrap or become Inf in 32 bits, or None if the array has none."""
    if not isinstance(array, np.ndarray) or array.dtype not in _RANGES or not array.size:
        return None
    least, most = _RANGES[array.dtype]
    if least <= array.min().item() and array.max().item() <= most:
        return None
    outside = array[np.isfinite(array) & ((array < least) | (array > most))]
    return outside[0].item() if outside.size else None


class _JaxWatcher:
    """An import finder that leaves the finding to the others, and adds a step to JAX's loader."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "jax":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (
            other.find_spec(name, path, target) for other in others if hasattr(other, "find_spec")
        )
        if (spec := next(filter(None, found), None)) and spec.loader:
            spec.loader = _Registering(spec.loader)  # type: ignore[assignment]
        return spec


class _Registering:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, jax: ModuleType) -> None:
        assert jax.__spec__
        jax.__loader__ = jax.__spec__.loader = self._loader
        self._loader.exec_module(jax)
        while _waiting and hasattr(jax, "tree_util"):
            _waiting.pop()(jax)
