"""Holds specs against the limits, and gives a verdict or the largest specs that pass."""

from __future__ import annotations

import dataclasses
import inspect
import math
import os
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

from shmbuf.budget.backing import AUTO_ADVICE, checked_backing, choose_backing
from shmbuf.budget.footprint import Footprint, Usage
from shmbuf.budget.heaps import (
    INTERPRETER_BYTES,
    Heaps,
    Program,
    estimate_heaps,
    this_program,
    typical_program,
)
from shmbuf.budget.limits.declared import decimal_limits, pretended_limits
from shmbuf.budget.limits.limit import Held, Limit, PossibleLimit
from shmbuf.budget.limits.machine import Machine, limits_elsewhere
from shmbuf.budget.limits.shared_memory import arenas_held
from shmbuf.budget.limits.system_v import FORBIDDEN, system_v_limits
from shmbuf.budget.remedies import Room, Smaller, held_advice, remedies, room_for_job, smaller_specs
from shmbuf.budget.report import growth_lines, limit_lines, size_lines
from shmbuf.budget.search import DEFAULT_SHARE, Dial, capacity_dial, envs_dial, search
from shmbuf.errors import BudgetExceeded, BudgetWarning, SchemaError
from shmbuf.spec.cross_checks import checked_specs
from shmbuf.spec.guard import Guard, choose_guard
from shmbuf.spec.specs import Specs, WeightsSpec, field_bytes, kind_of
from shmbuf.support.arguments import one_of, real_number, whole_number
from shmbuf.support.directory import DEFAULT_DIRECTORY, resolve_directory
from shmbuf.support.sizes import Size
from shmbuf.support.text import format_bytes, printable

WARN_SHARE = 0.8
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
HIDDEN_PARENTS = (
    "A limit on a cgroup above this container, such as a pod's, cannot be seen from inside. "
    "If you know of one, declare it with memory_limit= or SHMBUF_MEMORY_LIMIT."
)


class Plan:
    """What some specs cost, held against every limit. Print it for the whole report.

    ``payload_bytes`` is the fields' data alone, ``segment_bytes`` the file's exact size, and
    ``memory_bytes`` the estimate of all that counts against a memory limit. None of them has the
    estimate of the heaps, which can turn "ok" into "warn" and no further. An elastic buffer counts
    with its minimum.
    """

    # For the pickles that lack them.
    _doubts: tuple[PossibleLimit, ...] = ()
    _held: tuple[tuple[str | None, int], ...] = ()
    _auto_would_fit = False

    def __init__(
        self,
        footprint: Footprint,
        limits: Sequence[Limit],
        directory: str,
        *,
        parents_hidden: bool = False,
        failure: str = "",
        doubts: Sequence[PossibleLimit] = (),
    ) -> None:
        self._doubts = tuple(doubts)
        self._footprint, self._directory = footprint, directory
        self._parents_hidden, self._failure = parents_hidden, failure
        self.limits: tuple[Limit, ...] = tuple(limits)
        self.payload_bytes: int = footprint.layout.payload_bytes
        self.segment_bytes: int = footprint.layout.least_bytes
        self.memory_bytes: int = footprint.memory_bytes
        self.verdict: Literal["ok", "warn", "refuse"] = "ok"
        if self._tight() or self._risks():
            self.verdict = "warn"
        if failure or any(map(footprint.exceeds, limits)):
            self.verdict = "refuse"

    def _tight(self) -> list[Limit]:
        """The limits that the plan comes near or passes, the tightest first."""
        footprint = self._footprint
        tight = [
            limit
            for limit in self.limits
            if footprint.strains(limit, WARN_SHARE)
            or footprint.exceeds(limit, reserved_bytes=-limit.dirty_bytes)
        ]
        tight.sort(key=lambda limit: (limit.headroom_bytes or 0) / footprint.expected(limit))
        return sorted(tight, key=lambda limit: not footprint.exceeds(limit))

    def _risks(self) -> list[str]:
        """Returns a sentence for each hidden limit that the plan would pass."""
        footprint = self._footprint
        return [
            f"{reason}, the job needs {format_bytes(footprint.expected(limit))} of the "
            f"{format_bytes(limit.headroom_bytes or 0)} left."
            for limit, reason, _ in self._doubts
            if footprint.strains(limit, 1)
        ]

    def _summary(self) -> str:
        if not (tight := self._tight()):
            unknown = " or ".join(dict.fromkeys(x.name for x in self.limits if not x.known))
            caveat = f" Nothing is known of the {unknown} limit." if unknown else ""
            outcome = "may not fit" if self._risks() else "fits"
            size = format_bytes(self.memory_bytes)
            fits = f"The arena needs {size} of memory, and {outcome}.{caveat}"
            return self._failure or fits
        limit = tight[0]
        if limit.name == FORBIDDEN:
            return f"An anonymous arena cannot be made: {limit.note} ({limit.source})."
        needed, headroom = self._footprint.needed(limit), limit.headroom_bytes or 0
        left = f"{format_bytes(headroom)} left under the {limit.name} limit"
        if limit.name == "mount":
            left = f"{format_bytes(headroom)} free in {printable(self._directory)}"
        if needed > headroom:
            outcome = f"{format_bytes(needed - headroom)} more than the {left}"
        else:
            outcome = f"{needed / headroom:.0%} of the {left}"
            if heaps := self._footprint.estimated(limit):
                outcome += (
                    f", or {(needed + heaps) / headroom:.0%} with an estimated "
                    f"{format_bytes(heaps)} of heaps to come"
                )
            if needed > headroom - limit.dirty_bytes:
                outcome += ", and fits only once dirty file cache has been written to disk"
        return f"{self._failure} The arena needs {format_bytes(needed)}, {outcome}.".lstrip()

    def _smaller(self) -> Smaller | None:
        if not any(self._footprint.strains(limit, WARN_SHARE) for limit in self.limits):
            return None
        return smaller_specs(self._footprint, self._sizing_limits())

    def _sizing_limits(self) -> list[Limit]:
        return [*self.limits, *(doubt.limit for doubt in self._doubts if doubt.likely)]

    def _remedies(self, smaller: Smaller | None) -> list[str]:
        likely = [d.limit for d in self._doubts if d.likely and self._footprint.strains(d.limit, 1)]
        lines = remedies(self._footprint, self._tight() + likely, smaller, self._directory)
        return [AUTO_ADVICE] * self._auto_would_fit + held_advice(self._held) + lines

    def _room(self) -> Room:
        return room_for_job(self._footprint, self._directory)

    def __str__(self) -> str:
        sections = [
            [f"{self.verdict}: {self._summary()}"],
            size_lines(self._footprint),
            limit_lines(self.limits, self._footprint),
        ]
        if self._footprint.elastic:
            sections.insert(2, growth_lines(self._footprint, self.limits))
        sections[1:1] = [textwrap.wrap(risk, 80) for risk in self._risks()]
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
        heaps = footprint.usage.heaps or Heaps()
        growth, binding = footprint.growth(self.limits)
        return {
            "verdict": self.verdict,
            "summary": self._summary(),
            "directory": self._directory,
            "backing": footprint.layout.backing,
            "processes": footprint.processes,
            "payload_bytes": self.payload_bytes,
            "segment_bytes": self.segment_bytes,
            "memory_bytes": self.memory_bytes,
            "growth": {"expected_bytes": growth, "limit": binding.name if binding else None},
            "buffers": {
                key: {
                    "kind": kind_of(buffer.spec),
                    "payload_bytes": buffer.payload_bytes,
                    "segment_bytes": buffer.least_bytes,
                }
                for key, buffer in footprint.layout.buffers.items()
            },
            "memory": [part._asdict() for part in footprint.parts],
            "heaps": {"estimate_bytes": heaps.size_bytes, "basis": "; ".join(heaps.basis)},
            "risks": self._risks(),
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
    reserve: Size | None = None,
    guard: Guard | bool | None = None,
    directory: str | os.PathLike[str] | None = None,
    memory_limit: Size | None = None,
    shm_size: Size | None = None,
    elsewhere: bool = False,
    backing: Literal["shm", "anonymous", "auto"] | None = None,
) -> Plan:
    """Reads the limits and judges the specs. Nothing is allocated.

    ``processes`` will attach, by default the writers and the learners, and ``reserve`` is what
    their heaps will still grow by. Left out, it is estimated, which can warn and never refuses.
    ``memory_limit`` and ``shm_size`` declare caps that the kernel does not show. With ``elsewhere``
    they describe another machine, and this one is not read. ``guard`` and ``backing`` are those
    of `allocate`.
    """
    footprint = footprint_of(specs, processes, reserve, guard, elsewhere)
    chosen = checked_backing(backing)
    if elsewhere:
        limits = limits_elsewhere(memory_limit, shm_size, footprint.processes, INTERPRETER_BYTES)
        directory = resolve_directory(directory or DEFAULT_DIRECTORY)
        doubts = decimal_limits(limits, memory_limit, shm_size)
        footprint, limits, auto_would_fit = choose_backing(chosen, footprint, limits, list)
        judged = Plan(footprint, limits, directory, doubts=doubts)
        judged._auto_would_fit = auto_would_fit
        return judged
    machine = Machine(directory)
    machine.discount_dead_arenas()
    return plan_here(footprint, machine, memory_limit, shm_size, chosen)


def footprint_of(
    specs: Specs,
    processes: int | None,
    reserve: Size | Program | None,
    guard: object,
    elsewhere: bool = False,
) -> Footprint:
    """Estimates the heaps unless ``reserve`` is a size: for that `Program`, or else this one."""
    guarded = choose_guard(guard, checked_specs(specs)) is not None
    if not isinstance(reserve, Program | None):
        return Footprint(specs, Usage.checked(processes, reserve, guarded))
    footprint = Footprint(specs, Usage.checked(processes, 0, guarded))
    heaps = Heaps(basis=("none is made under pretend_limits",))
    if not pretended_limits():
        program = reserve or (typical_program() if elsewhere else this_program())
        models = [spec for spec in footprint.layout.specs.values() if isinstance(spec, WeightsSpec)]
        weights = sum(field_bytes(spec.fields) for spec in models)
        heaps = estimate_heaps(program, footprint.processes, weights, elsewhere)
    footprint.usage = dataclasses.replace(footprint.usage, heaps=heaps)
    return footprint


def plan_here(
    footprint: Footprint,
    machine: Machine,
    memory_limit: Size | None,
    shm_size: Size | None = None,
    backing: str = "shm",
) -> Plan:
    limits = machine.limits(memory_limit, shm_size)
    footprint, limits, auto_would_fit = choose_backing(
        backing, footprint, limits, lambda: system_v_limits(machine.freeing.system_v_bytes)
    )
    judged = Plan(
        footprint,
        limits,
        machine.directory,
        parents_hidden=machine.parents_hidden,
        doubts=machine.possible_limits(limits) + decimal_limits(limits, memory_limit, shm_size),
    )
    judged._auto_would_fit = auto_would_fit
    if judged.verdict != "ok" and machine.freeing == Held():
        judged._held = tuple(arenas_held())
    return judged


def warn_caller(message: str) -> None:
    """Gives a `BudgetWarning` at the first frame outside shmbuf."""
    frame, levels = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, levels = frame.f_back, levels + 1
    warnings.warn(message, BudgetWarning, stacklevel=levels)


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
    whole number to specs, to vary that. For an elastic buffer, the capacity that is varied and
    returned is ``min_capacity``.

    The other options are those of `plan`. Raises
    `BudgetExceeded` when even the smallest value is too much. An estimate of the heaps takes at
    most three quarters of the room, with a `BudgetWarning` if it wants more.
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
    if checked_backing(plan_options.get("backing")) == "auto":
        smallest = _beyond_the_mount(dial, least, share, plan_options) or smallest
    if not _is_bounded(smallest):
        raise SchemaError("no limit is known, so there is no largest fit; declare memory_limit")
    if any(smallest._footprint.exceeds(limit, share) for limit in smallest.limits):
        problem = f"even the smallest value, {least:,}, takes over {share:.0%} of the headroom"
        smallest._held = tuple(arenas_held())
        raise BudgetExceeded(f"{problem}\n\n{smallest}", smallest)
    usage, limits = smallest._footprint.usage, smallest._sizing_limits()
    value = search(dial, usage, limits, share).value
    footprint = Footprint(dial.specs_for(value), usage)
    if limit := next((limit for limit in limits if footprint.strains(limit, share)), None):
        warn_caller(
            f"The largest fit, {value:,}, may leave too little for the rest of the job: it needs "
            f"an estimated {format_bytes(footprint.expected(limit))} of the "
            f"{format_bytes(limit.headroom_bytes or 0)} left under the {limit.name} limit. "
            "`plan` shows the estimate, and reserve= replaces it."
        )
    return value


def _is_bounded(judged: Plan) -> bool:
    anonymous = judged._footprint.layout.backing == "anonymous"
    return any(
        limit.limit_bytes is not None and not (anonymous and limit.kind in ("mount", "file_size"))
        for limit in judged.limits
    )


def _beyond_the_mount(dial: Dial, least: int, share: float, options: dict[str, Any]) -> Plan | None:
    """Returns the smallest anonymous plan, if "auto" would make the largest such one anonymous."""
    smallest = plan(dial.specs_for(least), **{**options, "backing": "anonymous"})
    if not _is_bounded(smallest):
        return smallest
    most = search(dial, smallest._footprint.usage, smallest._sizing_limits(), share).value
    chosen = plan(dial.specs_for(most), **options)._footprint.layout.backing
    return smallest if chosen == "anonymous" else None


def dial_for(specs: Specs, vary: str, buffer: str | None) -> Dial:
    by_capacity = one_of("vary", vary, ("capacity", "envs")) == "capacity"
    return capacity_dial(specs, buffer) if by_capacity else envs_dial(specs, buffer)
