"""Checks specs against the limits, and gives a verdict or the largest specs that fit."""

from __future__ import annotations

import dataclasses
import inspect
import math
import os
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

from shmbuf.budget.backing import Backed, checked_backing, choose_backing
from shmbuf.budget.fit import DEFAULT_SHARE, SearchVariable, search, variable_for
from shmbuf.budget.footprint import Footprint, Usage, default_processes
from shmbuf.budget.heaps import (
    INTERPRETER_BYTES,
    Program,
    estimate_heaps,
    this_program,
    typical_program,
)
from shmbuf.budget.limits.declared import decimal_limits
from shmbuf.budget.limits.disk import Disk, disk_of
from shmbuf.budget.limits.limit import Held, Limit, PossibleLimit
from shmbuf.budget.limits.machine import Machine, limits_elsewhere
from shmbuf.budget.limits.shared_memory import arenas_held
from shmbuf.budget.remedies import (
    AUTO_ADVICE,
    Room,
    Smaller,
    held_advice,
    remedies,
    room_for_job,
    small_mount_advice,
    smaller_specs,
    store_advice,
)
from shmbuf.budget.report import (
    HIDDEN_PARENTS,
    disk_lines,
    figures_dict,
    growth_lines,
    limit_lines,
    size_lines,
    strain_sentence,
)
from shmbuf.errors import BudgetExceeded, BudgetWarning, SchemaError
from shmbuf.format.layout import needs_of
from shmbuf.spec.cross_checks import checked_specs
from shmbuf.spec.guard import Guard, choose_guard
from shmbuf.spec.specs import Specs, WeightsSpec, field_bytes
from shmbuf.support.arguments import DEFAULT_DIRECTORY, real_number, resolve_directory, whole_number
from shmbuf.support.sizes import Size
from shmbuf.support.text import format_bytes, printable

WARN_SHARE = 0.8
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Plan:
    """What some specs would cost, and whether that fits under every limit, from `plan`.

    Print it for the whole report, with remedies if the arena does not fit. In all its sizes, an
    elastic buffer counts with its minimum.

    Attributes:
        verdict: ``"ok"``, ``"warn"`` or ``"refuse"``, for what `allocate` would do. It warns above
            80% of a limit's headroom, or if a limit that it cannot see for sure might be exceeded.
        payload_bytes: The size of the fields' data alone.
        segment_bytes: The exact size of the arena's shared memory.
        memory_bytes: An estimate of all that counts against a memory limit, such as page tables and
            the guard's process. It includes a ``reserve`` that you gave, but not an estimated one.
        limits: Each `Limit` that was checked.
    """

    __module__ = "shmbuf"

    # Defaults for the attributes that old pickles lack.
    _held: tuple[tuple[str | None, int], ...] = ()
    _auto_would_fit = False
    _small_mount: Limit | None = None

    def __init__(
        self,
        backed: Backed,
        directory: str,
        *,
        parents_hidden: bool = False,
        failure: str = "",
        possible: Sequence[PossibleLimit] = (),
    ) -> None:
        footprint, limits, self._auto_would_fit, self._small_mount = backed
        self._footprint, self._directory, self._possible = footprint, directory, tuple(possible)
        failure = failure or (footprint.usage.disk.problem if footprint.usage.disk else "")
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_possible": state.pop("_doubts", ()), **state})

    def _tight(self) -> list[Limit]:
        """The limits that the plan comes near or exceeds, the tightest first."""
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
        """Returns a sentence for each hidden limit that the plan would exceed."""
        footprint = self._footprint
        return [
            f"{reason}, the job needs {format_bytes(footprint.expected(limit))} of the "
            f"{format_bytes(limit.headroom_bytes or 0)} left."
            for limit, reason, _ in self._possible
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
        strain = strain_sentence(self._footprint, tight[0], self._directory)
        return f"{self._failure} {strain}".lstrip()

    def _smaller(self) -> Smaller | None:
        if not any(self._footprint.strains(limit, WARN_SHARE) for limit in self.limits):
            return None
        return smaller_specs(self._footprint, self._sizing_limits())

    def _sizing_limits(self) -> list[Limit]:
        return [*self.limits, *(each.limit for each in self._possible if each.likely)]

    def _remedies(self, smaller: Smaller | None) -> list[str]:
        likely = [x for x, _, likely in self._possible if likely and self._footprint.strains(x, 1)]
        lines = remedies(
            self._footprint, self._tight() + likely, smaller, self._directory, self._small_mount
        )
        lines[:0] = store_advice(self._footprint, self.limits)
        return [AUTO_ADVICE] * self._auto_would_fit + held_advice(self._held) + lines

    def _room(self) -> Room:
        on_mount = self._footprint.usage.backing == "shm" or self._small_mount is not None
        return room_for_job(self._footprint, self._directory, on_mount)

    def _notices(self) -> list[str]:
        """Returns what `allocate` warns of even if the verdict is "ok"."""
        if self._small_mount is None:
            return []
        return [small_mount_advice(self._footprint, self._small_mount, self._directory)]

    def __str__(self) -> str:
        sections = [
            [f"{self.verdict}: {self._summary()}"],
            size_lines(self._footprint),
            limit_lines(self.limits, self._footprint),
        ]
        if self._footprint.disk:
            sections.insert(2, disk_lines(self._footprint.disk))
        if self._footprint.elastic:
            sections.insert(2, growth_lines(self._footprint, self.limits))
        notes = self._risks() + self._notices() * (self.verdict != "refuse")
        sections[1:1] = [textwrap.wrap(note, 80, break_on_hyphens=False) for note in notes]
        if self._parents_hidden:
            sections.append(textwrap.wrap(HIDDEN_PARENTS, 80))
        if lines := self._remedies(self._smaller()):
            sections.append(["Remedies", *(f"  {printable(line)}" for line in lines)])
        return "\n\n".join("\n".join(lines) for lines in sections)

    def __repr__(self) -> str:
        return f"<Plan {self.verdict}: {self._summary()}>"

    def to_dict(self) -> dict[str, Any]:
        """Gives the whole report as plain data.

        Returns:
            A dict that can be written as JSON, as ``shmbuf plan --json`` prints it.
        """
        smaller = self._smaller()
        return {
            "verdict": self.verdict,
            "summary": self._summary(),
            "directory": self._directory,
            **figures_dict(self._footprint, self.limits),
            "risks": self._risks(),
            "suggestion": smaller._asdict() if smaller else None,
            "remedies": self._remedies(smaller) + self._notices(),
        }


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
    store: str | os.PathLike[str] | None = None,
    max_disk: Size | None = None,
) -> Plan:
    """Works out what the buffers would cost, and whether they fit, without allocating anything.

    Args:
        specs: A dict with a spec for each buffer, as for `allocate`.
        processes: How many processes will attach, this one included. The default is the specs'
            writers and learners.
        reserve: How much more memory the job's processes will need for themselves, such as for
            models and envs, including the processes that have not started yet. By default it is
            estimated. The estimate can cause a warning, but only the part that is certain can cause
            a refusal.
        guard: As for `allocate`.
        directory: As for `allocate`.
        memory_limit: A limit on the job's memory that the kernel does not show, such as a
            Kubernetes pod's.
        shm_size: A limit on the size of the shared-memory mount that the kernel does not show.
        elsewhere: Whether the plan is for another machine. ``memory_limit``, ``shm_size`` and
            ``max_disk`` are then the only limits, and this machine's are not read.
        backing: As for `allocate`.
        store: As for `allocate`. Nothing is written there.
        max_disk: As for `allocate`.

    Returns:
        The plan, even if its verdict is ``"refuse"``. Print it for the report.

    Raises:
        SchemaError: A spec or an option is invalid.

    Example:
        A million Atari frames, planned for two sizes of container:

        >>> frames = {"obs": shmbuf.Field((84, 84), "uint8")}
        >>> specs = {"replay": shmbuf.ReplaySpec(frames, 1_000_000)}
        >>> shmbuf.plan(specs, memory_limit="4GiB", elsewhere=True).verdict
        'refuse'
        >>> shmbuf.plan(specs, memory_limit="16GiB", elsewhere=True).verdict
        'ok'
    """
    disk = disk_of(store, max_disk, elsewhere)
    footprint = footprint_of(specs, processes, reserve, guard, disk, elsewhere)
    chosen = checked_backing(backing, directory)
    if elsewhere:
        limits = limits_elsewhere(memory_limit, shm_size, footprint.processes, INTERPRETER_BYTES)
        limits += [disk.limit] if disk else []
        return Plan(
            choose_backing(chosen, footprint, limits, list),
            resolve_directory(directory or DEFAULT_DIRECTORY),
            possible=decimal_limits(limits, memory_limit, shm_size),
        )
    machine = Machine(directory)
    machine.discount_dead_arenas()
    return plan_here(footprint, machine, memory_limit, shm_size, chosen)


def footprint_of(
    specs: Specs,
    processes: int | None,
    reserve: Size | Program | None,
    guard: object,
    disk: Disk | None = None,
    elsewhere: bool = False,
) -> Footprint:
    """Returns the specs' footprint. Unless ``reserve`` is a size, it estimates the heaps.

    The estimate is for ``reserve`` if that is a `Program`, and otherwise for this program.
    """
    specs = checked_specs(specs)
    guarded = choose_guard(guard, specs) is not None
    if not isinstance(reserve, Program | None):
        return Footprint(specs, Usage.checked(processes, reserve, guarded, disk))
    usage = Usage.checked(processes, 0, guarded, disk)
    count = usage.processes or default_processes([needs_of(x, specs) for x in specs.values()])
    program = reserve or (typical_program() if elsewhere else this_program())
    weights = sum(field_bytes(x.fields) for x in specs.values() if isinstance(x, WeightsSpec))
    heaps = estimate_heaps(program, count, weights, elsewhere)
    return Footprint(specs, dataclasses.replace(usage, heaps=heaps))


def plan_here(
    footprint: Footprint,
    machine: Machine,
    memory_limit: Size | None,
    shm_size: Size | None,
    backing: str,
) -> Plan:
    """Plans for this machine. It also sets ``machine`` to read the chosen backing's limits."""
    limits = machine.limits(memory_limit, shm_size)
    limits += [footprint.usage.disk.limit] if footprint.usage.disk else []
    backed = choose_backing(backing, footprint, limits, machine.off_the_mount)
    machine.on_mount = backed.footprint.usage.backing == "shm"
    possible = machine.possible_limits(limits) + decimal_limits(limits, memory_limit, shm_size)
    judged = Plan(
        backed, machine.directory, parents_hidden=machine.parents_hidden, possible=possible
    )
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
    """Finds the largest capacity, or number of envs, that fits under every limit.

    Without ``reserve``, it leaves room for an estimate of the processes' own memory. That estimate
    gets at most three quarters of the room, with a `BudgetWarning` if it would need more.

    Args:
        specs: The specs, by key. To vary any other number, give a function that makes the specs
            from that number.
        vary: ``"capacity"`` or ``"envs"``. For an elastic buffer, the capacity that is varied and
            returned is ``min_capacity``.
        buffer: The key of the buffer to vary. The default is the largest.
        share: The share of each limit's headroom that the job may take. With the default,
            `allocate` gives no warning for the answer.
        multiple_of: The answer is a multiple of this.
        **plan_options: The options of `plan`.

    Returns:
        The largest value that fits.

    Raises:
        BudgetExceeded: Even the smallest value is too much.
        SchemaError: A spec or an option is invalid, or no limit is known.
    """
    share = real_number("share", share, 0, 1, above=True)
    step = whole_number("multiple_of", multiple_of)
    on_disk = plan_options.get("store") is not None
    if callable(specs):
        variable = SearchVariable(specs, step)
    else:
        variable = variable_for(checked_specs(specs), vary, buffer, on_disk)
        variable = variable._replace(step=math.lcm(variable.step, step))
    # With no room at all, the search ends at the smallest valid specs.
    least = search(variable, Usage(None, 0, False), [Limit("", "memory", "", 0)], share).value
    backing = checked_backing(plan_options.get("backing"), plan_options.get("directory"))
    if backing == "auto":
        backing = _backing_of_largest(variable, least, share, plan_options)
    smallest = plan(variable.specs_for(least), **{**plan_options, "backing": backing})
    if not _is_bounded(smallest):
        raise SchemaError("no limit is known, so there is no largest fit; declare memory_limit")
    if any(smallest._footprint.exceeds(limit, share) for limit in smallest.limits):
        problem = f"even the smallest value, {least:,}, takes over {share:.0%} of the headroom"
        smallest._held = tuple(arenas_held())
        raise BudgetExceeded(f"{problem}\n\n{smallest}", smallest)
    usage, limits = smallest._footprint.usage, smallest._sizing_limits()
    value = search(variable, usage, limits, share).value
    footprint = Footprint(variable.specs_for(value), usage)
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


def _backing_of_largest(
    variable: SearchVariable, least: int, share: float, options: dict[str, Any]
) -> str:
    """Returns the backing that "auto" would give the largest arena that fits in memory."""
    smallest = plan(variable.specs_for(least), **{**options, "backing": "anonymous"})
    if not _is_bounded(smallest):  # only the mount's size was given
        return "shm"
    most = search(variable, smallest._footprint.usage, smallest._sizing_limits(), share).value
    return plan(variable.specs_for(most), **options)._footprint.layout.backing
