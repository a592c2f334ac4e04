"""Keeps the pickles of release 0.1 loadable, which name classes by the modules that had them.

Each old module is a stand-in that looks its names up here.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from shmbuf.support.forking import importing

# For each old module, where its names are now. A name is "old" or "old:new".
_MOVED: dict[str, dict[str, tuple[str, ...]]] = {
    "arena": {"arena.handle": ("Arena", "attach")},
    "budget.limit": {"budget.limits.limit": ("Limit",)},
    "buffers.batches": {
        "buffers.batches.minibatches": ("Minibatches",),
        "_moved": ("Batches:_batches",),
    },
    "buffers.findings": {"buffers.events": ("GuardEvent",)},
    "buffers.replay": {"_moved": ("Replay:_replay",)},
    "buffers.ring": {"_moved": ("Ring:_ring",)},
    "buffers.weights": {"_moved": ("Weights:_weights",)},
    "figures": {"arena.stats": ("BufferStats", "GuardStats", "Peer", "Stats")},
    "guard.first_dump": {"guard.dumper": ("dump_if_due",)},
    "opening": {"arena.allocate": ("allocate",), "arena.restore": ("restore",)},
    "segment": {},
    "segment.collect": {"memory.collection": ("collect_garbage", "unlink")},
    "segment.link": {"peers.arena_ref": ("Link:ArenaRef",)},
    "segment.names": {"memory.names": ("Address", "OtherUsersFile")},
    "snapshot.replacing": {"support.atomic_write": ("SaveFailed",)},
    "spec.arguments": {"support.arguments": ("FrozenMap",)},
    "spec.layout": {"format.layout": ("BufferLayout", "Layout"), "format.regions": ("Region",)},
    "spec.stock": {"spec.presets": ("appo", "offpolicy")},
}


def _handle(kind: str, name: str) -> Any:
    """A pickled handle has an argument after its key that handles no longer take."""

    def make(ref: object, key: str, unused: object, *options: object) -> object:
        return getattr(import_module(f"shmbuf.buffers.{kind}.handle"), name)(ref, key, *options)

    return make


_batches, _replay = _handle("batches", "Batches"), _handle("replay", "Replay")
_ring, _weights = _handle("ring", "Ring"), _handle("weights", "Weights")


def _forward(module: ModuleType) -> None:
    def find(name: str) -> object:
        for home, names in _MOVED[module.__name__.removeprefix("shmbuf.")].items():
            for old, _, new in (each.partition(":") for each in names):
                if old == name:
                    with importing:
                        return getattr(import_module(f"shmbuf.{home}"), new or old)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find


class _StandIns:
    """A finder and a loader. Their base classes would add much to the time of `import shmbuf`."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        moved = fullname.startswith("shmbuf.") and fullname.removeprefix("shmbuf.") in _MOVED
        return ModuleSpec(fullname, cast(Any, self), is_package=True) if moved else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _forward(module)


def install() -> None:
    """Call it once the other packages that kept an old module's name have been imported."""
    for kind in ("batches", "weights"):  # packages that load nothing by themselves
        import_module(f"shmbuf.buffers.{kind}")
    for old in _MOVED:
        if package := sys.modules.get(f"shmbuf.{old}"):
            _forward(package)
    sys.meta_path.append(_StandIns())
