"""Shared memory for async actor-learner RL trainers.

The names here are the public interface, with `shmbuf.testing`, `shmbuf.adapter`, `shmbuf.compat`
and `shmbuf.integrations`. Every other module is internal.
"""

import importlib as _importlib
import typing as _typing

from shmbuf import _native as _native  # first, since it explains an unsupported system

# isort: split
from shmbuf.arena import Arena, attach
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.batches import Batches, Minibatches
from shmbuf.buffers.findings import GuardEvent
from shmbuf.buffers.replay import Replay
from shmbuf.buffers.ring import Ring, Slot
from shmbuf.buffers.weights import Weights
from shmbuf.errors import (
    BadValue,
    BudgetExceeded,
    BudgetWarning,
    Closed,
    CorruptSegment,
    NameTaken,
    NoFreeLane,
    NotFound,
    PeerDied,
    SchemaError,
    ShmbufError,
    Timeout,
)
from shmbuf.forking import importing as _importing
from shmbuf.guard.settings import Guard
from shmbuf.spec import (
    BatchSpec,
    Episodes,
    Field,
    Pacing,
    Priority,
    ReplaySpec,
    RingSpec,
    WeightsSpec,
    appo,
    fields_like,
    offpolicy,
)

# Most actors need none of these, so a module is imported when one of its names is first used.
_ON_DEMAND = {
    "shmbuf.budget": ("Limit", "Plan", "largest_fit", "plan"),
    "shmbuf.figures": ("BufferStats", "GuardStats", "LaneStats", "Peer", "Stats"),
    "shmbuf.monitor.tracker": ("StepStats", "StepTracker"),
    "shmbuf.opening": ("allocate", "restore"),
    "shmbuf.segment.collect": ("collect_garbage", "unlink"),
}

if _typing.TYPE_CHECKING:
    from shmbuf.budget import Limit, Plan, largest_fit, plan
    from shmbuf.figures import BufferStats, GuardStats, LaneStats, Peer, Stats
    from shmbuf.monitor.tracker import StepStats, StepTracker
    from shmbuf.opening import allocate, restore
    from shmbuf.segment.collect import collect_garbage, unlink
else:

    def __getattr__(name: str) -> object:
        for module, names in _ON_DEMAND.items():
            if name in names:
                with _importing:
                    globals()[name] = getattr(_importlib.import_module(module), name)
                return globals()[name]
        raise AttributeError(f"module 'shmbuf' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__version__ = "0.1.0"

__all__ = [
    "Arena",
    "BadValue",
    "Batch",
    "BatchSpec",
    "Batches",
    "BudgetExceeded",
    "BudgetWarning",
    "BufferStats",
    "Closed",
    "CorruptSegment",
    "Episodes",
    "Field",
    "Guard",
    "GuardEvent",
    "GuardStats",
    "LaneStats",
    "Limit",
    "Minibatches",
    "NameTaken",
    "NoFreeLane",
    "NotFound",
    "Pacing",
    "Peer",
    "PeerDied",
    "Plan",
    "Priority",
    "Replay",
    "ReplaySpec",
    "Ring",
    "RingSpec",
    "SchemaError",
    "ShmbufError",
    "Slot",
    "Stats",
    "StepStats",
    "StepTracker",
    "Timeout",
    "Weights",
    "WeightsSpec",
    "allocate",
    "appo",
    "attach",
    "collect_garbage",
    "fields_like",
    "largest_fit",
    "offpolicy",
    "plan",
    "restore",
    "unlink",
]
