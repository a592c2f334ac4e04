"""The budget's part in an allocation: the check before it, and the checks while it runs."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from dataclasses import replace

from shmbuf.budget.backing import Backed, checked_backing
from shmbuf.budget.footprint import DRIFT_BYTES, Footprint
from shmbuf.budget.growth import DEFAULT_CUSHION, Cushion
from shmbuf.budget.limits.disk import disk_of
from shmbuf.budget.limits.host import segments_outlive_their_users
from shmbuf.budget.limits.limit import Held, Limit, with_more_used
from shmbuf.budget.limits.machine import Machine
from shmbuf.budget.plan import Plan, footprint_of, plan_here, warn_caller
from shmbuf.errors import BudgetExceeded, NotFound, ShmbufError
from shmbuf.spec.specs import Specs
from shmbuf.support.arguments import FrozenMap, one_of
from shmbuf.support.sizes import Size
from shmbuf.support.text import format_bytes

_CAUSES = {
    errno.ENOSPC: "the mount filled up, or strict overcommit ran out",
    errno.EDQUOT: "your quota on the mount is used up; delete your files there, or have it raised",
    errno.ENOMEM: "the kernel has no memory or address space left for this process",
    errno.EFBIG: "the file is larger than `ulimit -f` or the file system allows",
}


class Admission:
    """Rechecks the memory limits between chunks while an arena is being reserved."""

    def __init__(self, plan: Plan, machine: Machine, at_own_risk: bool) -> None:
        self.plan = plan
        self._footprint = plan._footprint
        self.layout = plan._footprint.layout
        self.disk = plan._footprint.disk
        self._machine = machine
        self._at_own_risk = at_own_risk

    def _refuses(self, limit: Limit, reserved_bytes: int = 0) -> bool:
        """Whether the limit rules the arena out.

        ``over_budget="warn"`` overrides only memory limits. Beyond any other limit, reserving would
        certainly fail.
        """
        if self._at_own_risk and limit.kind == "memory":
            return False
        return self._footprint.exceeds(limit, reserved_bytes=reserved_bytes)

    def recheck(self, reserved_bytes: int) -> None:
        """Raises `BudgetExceeded` if others have taken the room for what is not yet reserved."""
        limits = self._machine.moving_limits()
        for limit in limits:
            # Some of the margin is for this allocation's own objects, which exist by now.
            spent = DRIFT_BYTES if limit.kind == "memory" else 0
            if self._refuses(limit, reserved_bytes + spent):
                raise self._failure(limits, reserved_bytes, "something else took the room")

    def refusal(self, error: OSError, reserved_bytes: int = 0) -> BudgetExceeded:
        """Builds the error for a failed ``fallocate`` or ``mmap``, after that much was reserved."""
        cause = _CAUSES.get(error.errno or 0, "the kernel refused")
        limits = self._machine.moving_limits()
        return self._failure(limits, reserved_bytes, f"{cause} ({error.strerror})")

    def _failure(self, fresh: list[Limit], reserved_bytes: int, cause: str) -> BudgetExceeded:
        reread = {limit.name for limit in fresh}
        # Remedies need the limits as they will be without the half-made arena.
        limits = [with_more_used(x, -self._footprint.spent(x, reserved_bytes)) for x in fresh]
        limits += [limit for limit in self.plan.limits if limit.name not in reread]
        failure = f"The reservation stopped after {format_bytes(reserved_bytes)}: {cause}."
        plan = Plan(Backed(self._footprint, limits), self._machine.directory, failure=failure)
        plan._held = self.plan._held
        return BudgetExceeded(str(plan), plan)


def admit(
    specs: Specs,
    *,
    over_budget: str | None = None,
    processes: int | None = None,
    reserve: Size | None = None,
    guard: bool = False,
    directory: str | os.PathLike[str] | None = None,
    memory_limit: Size | None = None,
    restoring: int | None = None,
    backing: str | None = None,
    keep: bool = False,
    freeing: Held | None = None,
    quiet: bool = False,
    cushion: Cushion | None = None,
    store: str | os.PathLike[str] | None = None,
    max_disk: Size | None = None,
    resumed_rows: Mapping[str, int] | None = None,
) -> Admission:
    """Makes the plan, and raises `BudgetExceeded` or admits the arena with at most one warning.

    ``freeing`` is the memory of an arena that is about to be removed, which counts as free.
    """
    at_own_risk = checked_policy(over_budget) == "warn"
    if (disk := disk_of(store, max_disk)) and resumed_rows:
        disk = disk._replace(resumed_rows=FrozenMap(resumed_rows))
    footprint = footprint_of(specs, processes, reserve, guard, disk)
    if restoring is not None or cushion:
        usage = replace(footprint.usage, restoring=restoring, cushion=cushion or DEFAULT_CUSHION)
        footprint = Footprint(specs, usage)
    machine = Machine(directory)
    check_directory(machine.directory)
    if freeing:
        machine.discount(freeing)
    backing = checked_backing(backing, directory)
    can_keep = not keep or segments_outlive_their_users()
    if backing == "anonymous" and not can_keep:
        raise ShmbufError(
            "an anonymous arena cannot be kept here, since kernel.shm_rmid_forced frees it with "
            'its last process; set that to 0, leave out keep=True, or use backing="shm"'
        )
    plan = plan_here(footprint, machine, memory_limit, None, backing if can_keep else "shm")
    plan._auto_would_fit &= can_keep
    admission = Admission(plan, machine, at_own_risk)
    if plan._failure or any(map(admission._refuses, plan.limits)):
        raise BudgetExceeded(str(plan), plan)
    if cushion and cushion != DEFAULT_CUSHION:
        _check_cushion(plan, cushion)
    if plan.verdict != "ok" and not quiet:
        risk = "Going on over budget, as asked; the kernel may kill this job.\n"
        warn_caller((risk if plan.verdict == "refuse" else "") + str(plan))
    elif plan._notices() and not quiet:
        warn_caller(" ".join(plan._notices()))
    return admission


def _check_cushion(plan: Plan, cushion: Cushion) -> None:
    for limit in plan.limits:
        if limit.kind == "memory" and limit.headroom_bytes is not None:
            left = limit.headroom_bytes - plan._footprint.needed(limit)
            if 0 <= left < (size := cushion.under(limit, plan.limits)):
                raise BudgetExceeded(
                    f"a cushion of {format_bytes(size)} leaves no room: beside the arena, "
                    f"{format_bytes(left)} is free under the {limit.name} limit. Pass less than "
                    f"that, such as cushion='{left // 2 >> 10}KiB', or raise the limit",
                    plan,
                )


def checked_policy(over_budget: str | None) -> str:
    """Returns the argument, else ``SHMBUF_OVER_BUDGET``, else "refuse"."""
    if over_budget is not None:
        return one_of("over_budget", over_budget, ("refuse", "warn"))
    chosen = os.environ.get("SHMBUF_OVER_BUDGET", "").strip().lower() or "refuse"
    return one_of("SHMBUF_OVER_BUDGET", chosen, ("refuse", "warn"))


def check_directory(directory: str) -> None:
    remedy = "pass directory= or set SHMBUF_DIR to name a writable tmpfs"
    try:
        read_only = os.statvfs(directory).f_flag & os.ST_RDONLY
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"{directory} does not exist; {remedy}") from None
    except OSError as error:
        raise ShmbufError(f"{directory} cannot be used ({error.strerror}); {remedy}") from None
    if not os.path.isdir(directory):
        raise NotFound(f"{directory} is not a directory; {remedy}")
    if read_only:
        raise ShmbufError(f"{directory} is mounted read-only; {remedy}")
    if not os.access(directory, os.W_OK | os.X_OK, effective_ids=True):
        raise ShmbufError(f"this user may not write to {directory}; {remedy}")
