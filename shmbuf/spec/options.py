"""The optional features of a replay buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from shmbuf.errors import SchemaError
from shmbuf.spec.foreign import to_mapping
from shmbuf.support.arguments import (
    FrozenMap,
    flag,
    label,
    one_of,
    real_number,
    settle,
    whole_number,
)

MAX_WINDOW = 1 << 20
MAX_STACK = 256
MAX_SAMPLERS = 64
MAX_THREADS = 64


@dataclass(frozen=True, kw_only=True)
class Episodes:
    """Tells a replay buffer which fields carry time, for n-step returns, sequences and stacks.

    Each name is that of a field or of a group of fields, with "/" between the levels.

    Args:
        reward: The field that an n-step row sums, or None if there is none.
        terminated: An episode ends where this field is non-zero. None says that there is none.
        truncated: A second such field, or None.
        next_of: Pairs such as ``{"next_obs": "obs"}``. By default they are found by their names,
            such as ``next_obs``, ``obs_next``, ``new_obs``, ``obs2`` or ``next/obs``.
        last_step: Further fields that an n-step row takes from its last step. Those with names such
            as ``done`` or ``goal_next`` need not be listed. An empty list turns that guess off.
        check_continuity: Whether windows stop wherever a next observation is not the following
            row's observation. If most steps do not join up, sampling windows then raises.
        store_once: Whether the ``next_of`` fields take room only at the ends of episodes.
        stack: Fields that are declared and added as one frame, and sampled as that many of their
            latest frames, oldest first.
        pad: What a stack has in place of frames from before its episode.
        mean_length: With ``store_once``, there is room for one end of an episode in this many rows.
            With shorter episodes, the buffer holds fewer rows.

    Raises:
        SchemaError: An argument has the wrong type or is out of range.
    """

    reward: str | None = "reward"
    terminated: str | None = "terminated"
    truncated: str | None = "truncated"
    next_of: Mapping[str, str] | None = None
    store_once: bool = False
    stack: Mapping[str, int] | None = None
    pad: Literal["repeat", "zero"] = "repeat"
    mean_length: int = 50
    last_step: Sequence[str] | None = None
    check_continuity: bool = True

    def __post_init__(self) -> None:
        for option in ("reward", "terminated", "truncated"):
            if getattr(self, option) is not None:
                label(option, getattr(self, option))
        settle(
            self,
            store_once=flag("store_once", self.store_once),
            check_continuity=flag("check_continuity", self.check_continuity),
            pad=one_of("pad", self.pad, ("repeat", "zero")),
            mean_length=whole_number("mean_length", self.mean_length),
        )
        if self.next_of is not None:
            pairs = _entries("next_of", self.next_of, "{'next_obs': 'obs'}")
            settle(self, next_of=FrozenMap({k: label("a name in next_of", v) for k, v in pairs}))
        if self.last_step is not None:
            if isinstance(self.last_step, str | bytes) or not isinstance(self.last_step, Sequence):
                raise SchemaError(
                    f"last_step must be a list such as ['done'], got {self.last_step!r:.200}"
                )
            settle(self, last_step=tuple(label("a name in last_step", n) for n in self.last_step))
        if self.stack is not None:
            depths = {
                name: whole_number(f"stack[{name!r}]", depth, 1, MAX_STACK)
                for name, depth in _entries("stack", self.stack, "{'obs': 4}")
            }
            settle(self, stack=FrozenMap(depths))


def _entries(option: str, mapping: object, example: str) -> list[tuple[str, object]]:
    if (entries := to_mapping(mapping)) is None:
        raise SchemaError(f"{option} must be a dict such as {example}, got {mapping!r}")
    return [(label(f"a name in {option}", key), value) for key, value in entries.items()]


@dataclass(frozen=True, kw_only=True)
class Priority:
    """Samples a row in proportion to ``(abs(priority) + epsilon) ** alpha``.

    ``beta`` is the exponent of the importance weights where a call names none. ``samplers`` is
    the most processes that sample by these priorities and update them at once.
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6
    samplers: int = 1

    def __post_init__(self) -> None:
        settle(
            self,
            alpha=real_number("alpha", self.alpha),
            beta=real_number("beta", self.beta, 0, 1),
            epsilon=real_number("epsilon", self.epsilon),
            samplers=whole_number("samplers", self.samplers, 1, MAX_SAMPLERS),
        )


@dataclass(frozen=True, kw_only=True)
class Pacing:
    """Holds rows sampled to ``samples_per_insert`` times the rows added beyond ``min_size``.

    Whichever side is more than ``tolerance`` sampled rows ahead waits for the other.
    """

    samples_per_insert: float
    tolerance: float

    def __post_init__(self) -> None:
        settle(
            self,
            samples_per_insert=real_number(
                "samples_per_insert", self.samples_per_insert, 0, 1e12, above=True
            ),
            tolerance=real_number("tolerance", self.tolerance, above=True),
        )


OPTION_TYPES: dict[str, type] = {"episodes": Episodes, "priority": Priority, "pacing": Pacing}
