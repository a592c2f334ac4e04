"""Shared memory for async actor-learner RL trainers.

The names here are the public interface, with `shmbuf.testing`, `shmbuf.compat` and
`shmbuf.integrations`. Every other module is internal.
"""

from shmbuf import _native as _native  # first, since it explains an unsupported system

# isort: split
from shmbuf.arena import Arena
from shmbuf.budget import Limit, Plan, largest_fit, plan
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
from shmbuf.figures import BufferStats, GuardStats, Peer, Stats
from shmbuf.guard.settings import Guard
from shmbuf.monitor.tracker import StepStats, StepTracker
from shmbuf.opening import allocate, attach, restore
from shmbuf.segment import collect_garbage, unlink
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
