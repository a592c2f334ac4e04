"""Keeps users' pickles loadable, although a pickle names each class by its module.

The public classes give their module as ``shmbuf``, so they can move freely. Pickles of earlier
releases name internal modules. For each of those that no longer exists, importing it gives a
stand-in module that forwards to the class's present home.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from shmbuf.support.locks import importing

# For each module that stored pickles name, where its classes are now. "" is `shmbuf` itself.
_MOVED: dict[str, dict[str, str]] = {
    "budget.limit": {"Limit": ""},
    "budget.planning": {"Plan": ""},
    "buffers.batches": {"Minibatches": ""},
    "buffers.findings": {"GuardEvent": ""},
    "figures": dict.fromkeys(("BufferStats", "GuardStats", "Peer", "Stats"), ""),
    "monitor": {},
    "monitor.tracker": dict.fromkeys(("StepStats", "StepTracker"), ""),
    "snapshot": {},
    "snapshot.replacing": {"SaveFailed": ".support.atomic_write"},
    "spec.arguments": {"FrozenMap": ".support.arguments"},
    "spec.layout": dict.fromkeys(("BufferLayout", "Layout", "Region"), ".format.layout"),
    "spec.stock": {"appo": "", "offpolicy": ""},
}
_SPEC_CLASSES = ("Field", "Episodes", "Priority", "ReplaySpec", "BatchSpec", "RingSpec")


def make_public(value: Any) -> None:
    """Makes pickles name that class as ``shmbuf``'s, and upgrades the state in old ones."""
    if isinstance(value, type):
        value.__module__ = "shmbuf"
        if value.__name__ in _SPEC_CLASSES:
            cast(Any, value).__setstate__ = _set_spec_state
        elif value.__name__ == "Batch":
            cast(Any, value).__setstate__ = _set_batch_state


def _set_spec_state(spec: object, state: dict[str, Any]) -> None:
    with importing:
        from shmbuf.format.migrate import upgrade_pickled_spec

    name = next(kind.__name__ for kind in type(spec).__mro__ if kind.__name__ in _SPEC_CLASSES)
    vars(spec).update(upgrade_pickled_spec(name, state))


def _set_batch_state(batch: object, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
    with importing:
        from shmbuf.format.migrate import upgrade_pickled_batch

    for name, value in upgrade_pickled_batch((state[0] or {}) | state[1]).items():
        setattr(batch, name, value)


def _forward(module: ModuleType) -> None:
    def find(name: str) -> object:
        if (home := _MOVED[module.__name__.removeprefix("shmbuf.")].get(name)) is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        with importing:
            return getattr(import_module(f"shmbuf{home}"), name)

    vars(module)["__getattr__"] = find


class _StandIns:
    """Finds and loads the stand-in modules.

    It does not derive from importlib's base classes, which would slow down ``import shmbuf``.
    """

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        moved = fullname.startswith("shmbuf.") and fullname.removeprefix("shmbuf.") in _MOVED
        return ModuleSpec(fullname, cast(Any, self), is_package=True) if moved else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _forward(module)


def install_stand_ins() -> None:
    _forward(import_module("shmbuf.buffers.batches"))  # it still exists, and loads nothing itself
    sys.meta_path.append(_StandIns())
