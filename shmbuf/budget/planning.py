"""Holds specs against the limits, and gives a verdict or the largest specs that pass."""

from __future__ import annotations

import dataclasses
import math
import os
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Literal

from shmbuf.budget.footprint import Footprint, Usage
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.machine import Machine, limits_elsewhere
from shmbuf.budget.remedies import Room, Smaller, remedies, room_for_job, smaller_specs
from shmbuf.budget.report import limit_lines, size_lines
from shmbuf.budget.search import DEFAULT_SHARE, Dial, capacity_dial, envs_dial, search
from shmbuf.errors import BudgetExceeded, SchemaError
from shmbuf.spec.specs import Specs, checked_specs, kind_of
from shmbuf.support.arguments import one_of, real_number, whole_number
from shmbuf.support.directory import DEFAULT_DIRECTORY, resolve_directory
from shmbuf.support.sizes import Size
from shmbuf.support.text import format_bytes, printable

WARN_SHARE = 0.8
HIDDEN_PARENTS = (
    "A limit on a cgroup above this container, such as a pod's, cannot be seen from inside. "
    "If you know of one, declare it with memory_limit= or SHMBUF_MEMORY_LIMIT."
)


class Plan:
    """What some specs cost, held against every limit. Print it for the whole report.

    ``payload_bytes`` is the fields' data alone, ``segment_bytes`` the file's exact size, and
    ``memory_bytes`` the estimate of all that counts against a memory limit.
    """

    def __init__(
        self,
        footprint: Footprint,
        limits: Sequence[Limit],
        directory: str,
        *,
        parents_hidden: bool = False,
        failure: str = "",
    ) -> None:
        self._footprint, self._directory = footprint, directory
        self._parents_hidden, self._failure = parents_hidden, failure
        self.limits: tuple[Limit, ...] = tuple(limits)
        self.payload_bytes: int = footprint.layout.payload_bytes
        self.segment_bytes: int = footprint.layout.segment_bytes
        self.memory_bytes: int = footprint.memory_bytes
        self.verdict: Literal["ok", "warn", "refuse"] = "warn" if self._tight() else "ok"
        if failure or any(map(footprint.exceeds, limits)):
            self.verdict = "refuse"

    def _tight(self) -> list[Limit]:
        """The limits that the plan comes near or passes, the tightest first."""
        footprint = self._footprint
        tight = [
            limit
            for limit in self.limits
            if footprint.exceeds(limit, WARN_SHARE)
            or footprint.exceeds(limit, reserved_bytes=-limit.dirty_bytes)
        ]
        return sorted(
            tight, key=lambda limit: (limit.headroom_bytes or 0) / footprint.needed(limit)
        )

    def _summary(self) -> str:
        if not (tight := self._tight()):
            unknown = " or ".join(dict.fromkeys(x.name for x in self.limits if not x.known))
            caveat = f" Nothing is known of the {unknown} limit." if unknown else ""
            fits = f"The arena needs {format_bytes(self.memory_bytes)} of memory, and fits.{caveat}"
            return self._failure or fits
        limit = tight[0]
        needed, headroom = self._footprint.needed(limit), limit.headroom_bytes or 0
        left = f"{format_bytes(headroom)} left under the {limit.name} limit"
        if limit.name == "mount":
            left = f"{format_bytes(headroom)} free in {printable(self._directory)}"
        if needed > headroom:
            outcome = f"{format_bytes(needed - headroom)} more than the {left}"
        else:
            outcome = f"{needed / headroom:.0%} of the {left}"
            if needed > headroom - limit.dirty_bytes:
                outcome += ", and fits only once dirty file cache has been written to disk"
        return f"{self._failure} The arena needs {format_bytes(needed)}, {outcome}.".lstrip()

    def _smaller(self) -> Smaller | None:
        if not any(self._footprint.exceeds(limit, WARN_SHARE) for limit in self.limits):
            return None
        return smaller_specs(self._footprint, self.limits)

    def _remedies(self, smaller: Smaller | None) -> list[str]:
        return remedies(self._footprint, self._tight(), smaller, self._directory)

    def _room(self) -> Room:
        return room_for_job(self._footprint, self._directory)

    def __str__(self) -> str:
        sections = [
            [f"{self.verdict}: {self._summary()}"],
            size_lines(self._footprint),
            limit_lines(self.limits, self._footprint),
        ]
        if self._parents_hidden:
            sections.append(textwrap.wrap(HIDDEN_PARENTS, 80))
        if lines := self._remedies(self._smaller()):
            sections.append(["Remedies", *(f"  {printable(line)}" for line in lines)])
        return "\n\n".join("\n".join(lines) for lines in sections)

    def __repr__(self) -> str:
        return f"<Plan {self.verdict}: {self._summary()}>"

    def to_dict(self) -> dict[str, Any]:
        """The whole report as plain data, as ``shmbuf plan --json`` prints it."""
        footprint, smaller = self._footprint, self._smaller()
        return {
            "verdict": self.verdict,
            "summary": self._summary(),
            "directory": self._directory,
            "processes": footprint.processes,
            "payload_bytes": self.payload_bytes,
            "segment_bytes": self.segment_bytes,
            "memory_bytes": self.memory_bytes,
            "buffers": {
                key: {
                    "kind": kind_of(buffer.spec),
                    "payload_bytes": buffer.payload_bytes,
                    "segment_bytes": buffer.segment_bytes,
                }
                for key, buffer in footprint.layout.buffers.items()
            },
            "memory": [part._asdict() for part in footprint.parts],
            "limits": [
                {**limit_dict(limit), "needed_bytes": footprint.needed(limit)}
                for limit in self.limits
            ],
            "suggestion": smaller._asdict() if smaller else None,
            "remedies": self._remedies(smaller),
        }


def limit_dict(limit: Limit) -> dict[str, Any]:
    return {**dataclasses.asdict(limit), "headroom_bytes": limit.headroom_bytes}


def plan(
    specs: Specs,
    *,
    processes: int | None = None,
    reserve: Size = 0,
    guard: object = False,
    directory: str | os.PathLike[str] | None = None,
    memory_limit: Size | None = None,
    shm_size: Size | None = None,
    elsewhere: bool = False,
) -> Plan:
    """Reads the limits and judges the specs. Nothing is allocated.

    ``processes`` will attach, by default the writers and one learner, and ``reserve`` is what
    their heaps will still grow by. ``memory_limit`` and ``shm_size`` declare caps that the kernel
    does not show. With ``elsewhere`` they describe another machine, and this one is not read.
    """
    footprint = Footprint(specs, Usage.checked(processes, reserve, guard))
    if elsewhere:
        limits = limits_elsewhere(memory_limit, shm_size, footprint.processes)
        return Plan(footprint, limits, resolve_directory(directory or DEFAULT_DIRECTORY))
    return plan_here(footprint, Machine(directory), memory_limit, shm_size)


def plan_here(
    footprint: Footprint, machine: Machine, memory_limit: Size | None, shm_size: Size | None = None
) -> Plan:
    limits = machine.limits(memory_limit, shm_size)
    return Plan(footprint, limits, machine.directory, parents_hidden=machine.parents_hidden)


def largest_fit(
    specs: Specs | Callable[[int], Specs],
    *,
    vary: Literal["capacity", "envs"] = "capacity",
    buffer: str | None = None,
    share: float = DEFAULT_SHARE,
    multiple_of: int = 1,
    **plan_options: Any,
) -> int:
    """The largest capacity, or number of envs, that takes at most ``share`` of every headroom.

    ``buffer`` says whose, where several have one. In place of specs, pass a function from any
    whole number to specs, to vary that. The other options are those of `plan`. Raises
    `BudgetExceeded` when even the smallest value is too much.
    """
    share = real_number("share", share, 0, 1, above=True)
    step = whole_number("multiple_of", multiple_of)
    if callable(specs):
        dial = Dial(specs, step)
    else:
        dial = dial_for(checked_specs(specs), vary, buffer)
        dial = dial._replace(step=math.lcm(dial.step, step))
    # With no room at all, the search ends at the smallest valid specs.
    least = search(dial, Usage(None, 0, False), [Limit("", "memory", "", 0)], share).value
    smallest = plan(dial.specs_for(least), **plan_options)
    if all(limit.limit_bytes is None for limit in smallest.limits):
        raise SchemaError("no limit is known, so there is no largest fit; declare memory_limit")
    found = search(dial, smallest._footprint.usage, smallest.limits, share)
    if not found.fits:
        problem = f"even the smallest value, {least:,}, takes over {share:.0%} of the headroom"
        raise BudgetExceeded(f"{problem}\n\n{smallest}", smallest)
    return found.value


def dial_for(specs: Specs, vary: str, buffer: str | None) -> Dial:
    by_capacity = one_of("vary", vary, ("capacity", "envs")) == "capacity"
    return capacity_dial(specs, buffer) if by_capacity else envs_dial(specs, buffer)
