"""``shmbuf doctor``: what limits this machine sets, and what might go wrong on it."""

from __future__ import annotations

import contextlib
import os
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import click

from shmbuf.budget.admission import check_directory
from shmbuf.budget.limits.cgroup import Cgroup
from shmbuf.budget.limits.host import disk_type
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.logind import REMEDY, remove_ipc_risk
from shmbuf.budget.limits.machine import Machine
from shmbuf.budget.limits.slurm import RSS_SUM
from shmbuf.budget.report import HIDDEN_PARENTS, limit_dict, limit_lines
from shmbuf.cli.common import directory_option, json_option, print_json, user_name
from shmbuf.errors import ShmbufError
from shmbuf.memory.collection import survey
from shmbuf.memory.draft import huge_pages_work
from shmbuf.support.sizes import MIB
from shmbuf.support.text import aligned, format_bytes, printable

_MOST_SHOWN = 10
_DOCKER_DEFAULT_BYTES = 64 * MIB


@click.command()
@directory_option
@json_option
def command(directory: str | None, as_json: bool) -> None:
    """Show the memory limits, what fills the mount, and what could kill a run.

    Changes nothing. Exits with 1 only when the mount cannot be used.
    """
    machine = Machine(directory)
    limits = machine.limits()
    found = _examine(machine, limits)
    found["advice"] = list(_advice(found, limits))
    if as_json:
        print_json(found)
    else:
        sections = [limit_lines(limits), _occupant_lines(found), _check_lines(found)]
        sections += [textwrap.wrap(printable(advice), 80) for advice in found["advice"]]
        click.echo("\n\n".join("\n".join(lines) for lines in sections))
    if found["directory_problem"]:
        raise SystemExit(1)


def _examine(machine: Machine, limits: Sequence[Limit]) -> dict[str, Any]:
    directory, problem = machine.directory, None
    try:
        check_directory(directory)
    except ShmbufError as error:
        problem = str(error)
    occupants = _occupants(directory)
    used = next(limit.used_bytes for limit in limits if limit.name == "mount")
    listed = sum(occupant["size_bytes"] for occupant in occupants)
    return {
        "directory": directory,
        "directory_problem": problem,
        "limits": [limit_dict(limit) for limit in limits],
        "parents_hidden": machine.parents_hidden,
        "occupants": occupants,
        "unlisted_bytes": max(0, (used or 0) - listed),
        "oom_kills": machine.cgroup.oom_kills() if isinstance(machine.cgroup, Cgroup) else {},
        "huge_pages": None if problem else huge_pages_work(directory),
        "remove_ipc": remove_ipc_risk(directory, os.geteuid())._asdict(),
    }


def _occupants(directory: str) -> list[dict[str, Any]]:
    """The directory's entries, largest first, by the pages that they really hold."""
    try:
        names = os.listdir(directory)
        states = {f"shmbuf.{arena.name}": arena.state for arena in survey(directory)}
    except OSError:
        return []
    occupants = []
    for name in names:
        with contextlib.suppress(OSError):  # it went meanwhile
            path = os.path.join(directory, name)
            occupants.append(
                {
                    "name": name,
                    "size_bytes": _held_bytes(path),
                    "user": user_name(os.lstat(path).st_uid),
                    "arena": states.get(name),
                }
            )
    return sorted(occupants, key=lambda occupant: (-occupant["size_bytes"], occupant["name"]))


def _held_bytes(path: str) -> int:
    blocks = os.lstat(path).st_blocks
    if not os.path.islink(path):
        for parent, _, names in os.walk(path):
            for name in names:
                with contextlib.suppress(OSError):
                    blocks += os.lstat(os.path.join(parent, name)).st_blocks
    return 512 * blocks


def _occupant_lines(found: dict[str, Any]) -> list[str]:
    shown, rest = found["occupants"][:_MOST_SHOWN], found["occupants"][_MOST_SHOWN:]
    rows = [
        (
            f"  {printable(entry['name']):.44}",
            format_bytes(entry["size_bytes"]),
            printable(entry["user"]),
            f"{entry['arena']} arena" if entry["arena"] else "",
        )
        for entry in shown
    ]
    if rest:
        rows.append((f"  {len(rest)} more", format_bytes(_total(rest)), "", ""))
    if found["unlisted_bytes"]:
        name = "  deleted but open, or not visible here"
        rows.append((name, format_bytes(found["unlisted_bytes"]), "", ""))
    return [
        f"In {printable(found['directory'])}",
        *(aligned(rows, "<><<") if rows else ["  nothing"]),
    ]


def _total(occupants: Sequence[dict[str, Any]]) -> int:
    return sum(occupant["size_bytes"] for occupant in occupants)


def _check_lines(found: dict[str, Any]) -> list[str]:
    kills = [f"{count} in {path}" for path, count in found["oom_kills"].items() if count]
    kills = kills or ["none" if found["oom_kills"] else "unknown"]
    huge = {True: "work", False: "not available, so sampling is slower", None: "not tried"}
    risk = found["remove_ipc"]
    rows = [
        ("  dead arenas", str(len(_dead(found)) or "none")),
        *(("" if index else "  OOM kills", printable(text)) for index, text in enumerate(kills)),
        ("  huge pages", huge[found["huge_pages"]]),
        ("  RemoveIPC", f"{'at risk' if risk['at_risk'] else 'no risk'}: {risk['reason']}"),
    ]
    return ["Checks", *aligned(rows, "<<")]


def _dead(found: dict[str, Any]) -> list[dict[str, Any]]:
    return [occupant for occupant in found["occupants"] if occupant["arena"] == "dead"]


def _advice(found: dict[str, Any], limits: Sequence[Limit]) -> Iterator[str]:
    if found["directory_problem"]:
        yield f"{found['directory_problem']}."
    if disk := disk_type(found["directory"]):
        yield (
            f"{found['directory']} is on a disk ({disk}), so an arena there is written to it again "
            "and again. Name a tmpfs in SHMBUF_DIR or directory=."
        )
    elif any(x.name == "mount" and x.limit_bytes == _DOCKER_DEFAULT_BYTES for x in limits):
        yield (
            "The mount has a container's default of 64 MiB, so a larger arena goes to anonymous "
            "memory. `shmbuf plan` prints the --shm-size or the Kubernetes volume that would hold "
            "it."
        )
    if dead := _dead(found):
        yield (
            f"Dead arenas hold {format_bytes(_total(dead))}. `shmbuf gc` frees that, and so does "
            "the next allocate."
        )
    if any(found["oom_kills"].values()):
        yield (
            "The kernel has killed for memory here. If a trainer's heap grows after it has "
            "allocated, pass that growth as reserve=."
        )
    if found["remove_ipc"]["at_risk"]:
        yield (
            "When your last login ends, logind deletes your arenas' names, and nothing more can "
            f"attach. To prevent that, {REMEDY}."
        )
    if any(limit.name == RSS_SUM for limit in limits):
        yield (
            "Slurm kills here by the sum of the processes' RSS, which counts an arena once for "
            "each. Ask for that much memory, or ask the administrator for "
            "JobAcctGatherParams=UsePss."
        )
    if found["parents_hidden"]:
        yield HIDDEN_PARENTS
