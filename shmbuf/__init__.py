"""Shared memory for async actor-learner RL trainers.

Describe your buffers with specs, such as `ReplaySpec`. Then `allocate` checks that they fit into
the job's memory, and creates an `Arena` that holds them all. Other processes `attach` to it by its
name, or are passed the arena as an argument.

These words are used throughout:

- A row is one env's transition. A step is one row for each of a writer's envs.
- A peer is a process that has attached. The owner is the peer that allocated the arena.
- A handle is the object through which a process uses one buffer, such as a `Replay`.
- A lane holds one writer's rows in a replay buffer, in the order in which they were added.
- A window is a run of one env's consecutive steps: an n-step return, a sequence or a frame stack.
- Headroom is the memory that is still free under a limit.
- A store is a directory on a disk, to which an arena writes its rows and checkpoints.

Every ``timeout`` is in seconds, and None waits without limit. A size is a number of bytes, or a
text such as ``"2GiB"``. Any call raises `SchemaError` for an invalid argument, and a call that
needs an arena raises `Closed` once that has been closed. The examples in the docstrings assume
``import shmbuf`` and ``import numpy as np``.

The names here are the public interface, with `shmbuf.testing`, `shmbuf.adapter`, `shmbuf.compat`
and `shmbuf.integrations`. Every other module is internal.
"""

import importlib as _importlib
import typing as _typing

from shmbuf import _native as _native  # first, since it explains an unsupported system

# isort: split
from shmbuf import _pickles
from shmbuf.arena.handle import Arena, attach
from shmbuf.buffers.batch import Batch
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
from shmbuf.spec.fields import Field, fields_like
from shmbuf.spec.options import Episodes, Pacing, Priority
from shmbuf.spec.specs import BatchSpec, ExchangeSpec, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.support.locks import importing as _importing

# Few processes need all of these, so a module is imported when one of its names is first used.
# Their classes set `__module__ = "shmbuf"` themselves, which is what a pickle then names.
_ON_DEMAND = {
    "shmbuf.budget.limits.limit": ("Limit",),
    "shmbuf.budget.plan": ("Plan", "largest_fit", "plan"),
    "shmbuf.arena.stats": ("BufferStats", "GuardStats", "Peer", "Stats"),
    "shmbuf.buffers.batches.handle": ("Batches",),
    "shmbuf.buffers.batches.minibatches": ("Minibatches",),
    "shmbuf.buffers.events": ("GuardEvent",),
    "shmbuf.buffers.replay.handle": ("Replay",),
    "shmbuf.buffers.ring.handle": ("Ring",),
    "shmbuf.buffers.ring.slot": ("Slot",),
    "shmbuf.buffers.weights.handle": ("Weights",),
    "shmbuf.spec.presets": ("appo", "offpolicy"),
    "shmbuf.spec.guard": ("Guard",),
    "shmbuf.buffers.replay.losses": ("LaneStats",),
    "shmbuf.arena.step_tracker": ("StepStats", "StepTracker"),
    "shmbuf.arena.allocate": ("allocate", "restore"),
    "shmbuf.memory.collection": ("collect_garbage", "unlink"),
}

if _typing.TYPE_CHECKING:
    from shmbuf.arena.allocate import allocate, restore
    from shmbuf.arena.stats import BufferStats, GuardStats, Peer, Stats
    from shmbuf.arena.step_tracker import StepStats, StepTracker
    from shmbuf.budget.limits.limit import Limit
    from shmbuf.budget.plan import Plan, largest_fit, plan
    from shmbuf.buffers.batches.handle import Batches
    from shmbuf.buffers.batches.minibatches import Minibatches
    from shmbuf.buffers.events import GuardEvent
    from shmbuf.buffers.replay.handle import Replay
    from shmbuf.buffers.replay.losses import LaneStats
    from shmbuf.buffers.ring.handle import Ring
    from shmbuf.buffers.ring.slot import Slot
    from shmbuf.buffers.weights.handle import Weights
    from shmbuf.memory.collection import collect_garbage, unlink
    from shmbuf.spec.guard import Guard
    from shmbuf.spec.presets import appo, offpolicy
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


__version__ = "0.2.0"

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
    "ExchangeSpec",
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

_pickles.install_stand_ins()
for _name in set(__all__) & set(globals()):
    _pickles.make_public(globals()[_name])
