"""The optional features of a replay buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from shmbuf.errors import SchemaError
from shmbuf.spec.foreign import to_mapping
from shmbuf.support.arguments import (
    FrozenMap,
    ValueObject,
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


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Episodes(ValueObject):
    """Tells a replay buffer where episodes end, for n-step returns, sequences and frame stacks.

    Each name is that of a field or of a group of fields, with "/" between the levels.

    Args:
        reward: The field that an n-step row sums, or None if there is none.
        terminated: The field that is non-zero where an episode terminates, or None if there is
            none.
        truncated: The field that is non-zero where an episode is cut short, or None if there is
            none.
        next_of: Maps each next observation to its observation, as in ``{"next_obs": "obs"}``. By
            default the pairs are found by their names, such as ``next_obs``, ``obs_next``,
            ``new_obs``, ``obs2`` or ``next/obs``.
        store_once: Whether to store a next observation only where it is not the following row's
            observation, as at the end of an episode. You still add and sample it as usual. An env's
            latest step then cannot be sampled until the next arrives, unless it ends an episode.
        stack: Maps a field to a number of frames, as in ``{"obs": 4}``. The field is declared and
            added as one frame. A sample has that many of the latest frames, oldest first.
        pad: What a stack has in place of frames from before its episode began. ``"repeat"`` repeats
            the first frame, and ``"zero"`` gives zeros.
        mean_length: The expected number of steps in an episode. With ``store_once``, the plan
            counts one final observation for this many rows. If episodes are shorter, more memory is
            reserved as they arrive.
        last_step: Further fields that an n-step row takes from its last step, and not from its
            first. Those with names such as ``done`` or ``goal_next`` need not be listed. An empty
            list turns that guessing off, except for top-level names that start with ``next_``.
        check_continuity: Whether windows stop wherever a next observation is not the following
            row's observation. If most steps do not join up in that way, sampling windows raises
            `SchemaError`.

    Raises:
        SchemaError: An argument has the wrong type or is out of range.

    Example:
        Atari frames that are stored once, and sampled as stacks of four:

        >>> frame = shmbuf.Field((84, 84), "uint8")
        >>> fields = {"obs": frame, "next_obs": frame, "reward": shmbuf.Field()}
        >>> fields["done"] = shmbuf.Field(dtype="bool")
        >>> episodes = shmbuf.Episodes(
        ...     terminated="done", truncated=None, store_once=True, stack={"obs": 4}
        ... )
        >>> spec = shmbuf.ReplaySpec(fields, 1_000_000, episodes=episodes)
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


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Priority(ValueObject):
    """Turns on prioritized sampling in a replay buffer.

    A row is drawn in proportion to ``(abs(priority) + epsilon) ** alpha``. A new row gets the
    highest priority so far, unless `Replay.add` is given one. `Replay.update_priorities` changes
    it.

    Args:
        alpha: How strongly the priorities count. With 0, sampling is uniform.
        beta: The exponent of the importance weights, from 0 to 1, for calls that give none.
        epsilon: A small number that lets rows with a priority of 0 still be drawn.
        samplers: The most processes that sample by these priorities or update them at the same
            time, such as the ranks of a distributed learner.

    Raises:
        SchemaError: An argument has the wrong type or is out of range.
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


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Pacing(ValueObject):
    """Holds a replay buffer to a fixed replay ratio, by making the faster side wait.

    The number of rows sampled follows ``samples_per_insert * (rows added - min_size)``.

    Args:
        samples_per_insert: How many rows are sampled for each row that is added.
        tolerance: How far either side may run ahead before it waits, counted in sampled rows.

    Raises:
        SchemaError: An argument is not a number above 0. A spec or a sample also raises this if the
            tolerance is so small that both sides could wait for each other.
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
