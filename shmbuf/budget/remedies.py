"""What to type, on each platform, to give a plan the room that it needs."""

from __future__ import annotations

import json
import math
import mmap
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shmbuf.budget.fit import DEFAULT_SHARE, MANY_BUFFERS, envs_of, search, variable_for
from shmbuf.budget.footprint import Footprint
from shmbuf.budget.heaps import INTERPRETER_BYTES
from shmbuf.budget.limits.disk import MAX_DISK, disk_of
from shmbuf.budget.limits.host import COMMIT, FORBIDDEN, disk_type
from shmbuf.budget.limits.kernel_files import is_absent, read_text
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.numa import NUMA
from shmbuf.budget.limits.slurm import RSS_SUM_AT_WORST, slurm_requests
from shmbuf.errors import SchemaError
from shmbuf.support.arguments import DEFAULT_DIRECTORY
from shmbuf.support.sizes import MIB, setting
from shmbuf.support.text import format_bytes, printable

AUTO_ADVICE = 'Pass backing="auto" for memory outside the mount.'
_MOST_HELD = 3


class Room(NamedTuple):
    """The sizes to ask a platform for; 0 where the present one will do."""

    memory_bytes: int
    mount_bytes: int
    directory: str


def size_for(footprint: Footprint, limit: Limit) -> int:
    """A value for the limit under which the plan passes without a warning."""
    return (limit.used_bytes or 0) + math.ceil(footprint.expected(limit) / DEFAULT_SHARE)


def _mount_for_file(footprint: Footprint, mount: Limit) -> int:
    """A size at which the mount holds the whole arena, even one that is now anonymous."""
    return (mount.used_bytes or 0) + math.ceil(footprint.file_bytes / DEFAULT_SHARE)


def room_for_job(footprint: Footprint, directory: str, on_mount: bool) -> Room:
    """For a new job that holds nothing but this arena and its processes."""
    memory = Limit("", "memory", "", used_bytes=footprint.processes * INTERPRETER_BYTES)
    mount = _mount_for_file(footprint, Limit("", "mount", "")) if on_mount else 0
    return Room(size_for(footprint, memory), mount, directory)


def small_mount_advice(footprint: Footprint, mount: Limit, directory: str) -> str:
    """Says that "auto" has left a mount that is too small, and what size would hold the arena."""
    size = _mount_for_file(footprint, mount)
    return (
        f"{printable(directory)} has {format_bytes(mount.headroom_bytes or 0)} free, and the arena "
        f"reserves {format_bytes(footprint.file_bytes)}, so it is in anonymous memory. Only "
        "processes in this IPC namespace can attach to that. For a mount that holds the arena, "
        f"give Docker {printable(_docker(Room(0, size, directory))[0])}, or pass "
        'backing="anonymous" to go on without this warning.'
    )


def _docker(room: Room) -> list[str]:
    flags = []
    if room.memory_bytes:
        flags.append(f"--memory={setting(room.memory_bytes, 'm', 'g')}")
    if room.mount_bytes:
        size = setting(room.mount_bytes, "m", "g")
        other = f"--tmpfs {shlex.quote(f'{room.directory}:size={size}')}"
        flags.append(f"--shm-size={size}" if room.directory == DEFAULT_DIRECTORY else other)
    return [" ".join(flags)]


def _compose(room: Room) -> list[str]:
    lines = [f"mem_limit: {setting(room.memory_bytes, 'm', 'g')}"] if room.memory_bytes else []
    if room.mount_bytes:
        size = setting(room.mount_bytes, "m", "g")
        other = f"tmpfs: [{json.dumps(f'{room.directory}:size={size}')}]"
        lines.append(f"shm_size: {size}" if room.directory == DEFAULT_DIRECTORY else other)
    return lines


def _kubernetes(room: Room) -> list[str]:
    pod, container = [], ["containers:", "- name: trainer"]
    if room.mount_bytes:
        size = setting(room.mount_bytes, "Mi", "Gi")
        path = room.directory if room.directory == DEFAULT_DIRECTORY else json.dumps(room.directory)
        pod = ["volumes:", f"- {{name: shm, emptyDir: {{medium: Memory, sizeLimit: {size}}}}}"]
        container.append(f"  volumeMounts: [{{name: shm, mountPath: {path}}}]")
    if room.memory_bytes:
        memory = f"{{memory: {setting(room.memory_bytes, 'Mi', 'Gi')}}}"
        container.append(f"  resources: {{requests: {memory}, limits: {memory}}}")
    return pod + container


def _slurm(room: Room) -> list[str]:
    """Slurm refuses a job with two kinds of request, so this keeps to the one in use."""
    if not room.memory_bytes:
        return []
    kinds = {request.per: request.units for request in reversed(slurm_requests())}
    if len(kinds) == 1 and "node" not in kinds and all(kinds.values()):
        ((per, count),) = kinds.items()
        return [f"#SBATCH --mem-per-{per}={setting(-(-room.memory_bytes // count), 'M', 'G')}"]
    others = "".join(f"  # in place of --mem-per-{per}" for per in kinds if per != "node")
    return [f"#SBATCH --mem={setting(room.memory_bytes, 'M', 'G')}{others}"]


def _systemd(room: Room) -> list[str]:
    size = setting(room.memory_bytes, "M", "G")
    return [f"MemoryMax={size}", f"MemoryHigh={size}"] if room.memory_bytes else []


def _host(room: Room) -> list[str]:
    size, directory = setting(room.mount_bytes, "M", "G"), shlex.quote(room.directory)
    if not room.mount_bytes:
        return []
    if room.directory != DEFAULT_DIRECTORY and disk_type(room.directory):
        return [f"sudo mount -t tmpfs -o size={size} tmpfs {directory}"]
    return [f"sudo mount -o remount,size={size} {directory}"]


PLATFORMS: dict[str, Callable[[Room], list[str]]] = {
    "Docker": _docker,
    "Compose": _compose,
    "Kubernetes": _kubernetes,
    "Slurm": _slurm,
    "systemd": _systemd,
    "host": _host,
}


def settings_table(room: Room) -> list[str]:
    return [
        f"  {'' if index else platform:<12}{line}"
        for platform, lines_for in PLATFORMS.items()
        for index, line in enumerate(lines_for(room))
    ]


class Smaller(NamedTuple):
    """One buffer's ``capacity``, ``min_capacity`` or ``envs`` at which the plan passes."""

    buffer: str
    vary: str
    value: int


def smaller_specs(footprint: Footprint, limits: Sequence[Limit]) -> Smaller | None:
    def takes_less(smaller: Footprint) -> bool:
        return any(smaller.needed(limit) < footprint.needed(limit) for limit in limits)

    tries = [("capacity", True)] * bool(footprint.disk) + [("capacity", False), ("envs", False)]
    for vary, on_disk in tries:
        if vary == "envs" and footprint.usage.restoring is not None:
            break  # saved rollouts cannot take another shape
        if vary == "envs" and len(footprint.layout.specs) > MANY_BUFFERS:
            break  # each value tried would lay them all out again
        try:
            variable = variable_for(footprint.layout.specs, vary, on_disk=on_disk)
            found = search(variable, footprint.usage, limits, DEFAULT_SHARE)
        except SchemaError:
            continue
        specs = variable.specs_for(found.value)
        if found.fits and takes_less(Footprint(specs, footprint.usage)):
            return Smaller(variable.buffer, variable.vary, found.value)
    return None


def store_advice(footprint: Footprint, limits: Sequence[Limit]) -> list[str]:
    """Offers a store where replay buffers are too large for memory, and would fit with one."""
    is_short = any(x.kind == "memory" and footprint.exceeds(x) for x in limits)
    if footprint.disk or not is_short or len(footprint.layout.specs) > MANY_BUFFERS:
        return []
    usage = replace(footprint.usage, disk=disk_of(".", None, elsewhere=True))
    try:
        stored = Footprint(footprint.layout.specs, usage).within(limits)
    except SchemaError:
        return []
    if not stored.disk or any(x.kind == "memory" and stored.exceeds(x) for x in limits):
        return []
    return [
        "Pass store=, a directory on a disk. Memory then holds only the newest rows,",
        f"and the arena needs {format_bytes(stored.memory_bytes)} of memory and "
        f"{format_bytes(stored.disk.needed_bytes)} of disk.",
    ]


def _disk_advice(footprint: Footprint, limit: Limit, size: int) -> list[str]:
    assert footprint.usage.disk
    lines = []
    if limit.name == MAX_DISK:
        lines.append(f"Pass max_disk='{setting(size, 'MiB', 'GiB')}' or more.")
    else:
        lacking = format_bytes(size - (limit.limit_bytes or 0))
        lines.append(f"Give store= a directory on a larger disk, or free {lacking} on this one.")
        whole = (limit.limit_bytes or 0) + footprint.usage.disk.spared_bytes
        if footprint.exceeds(limit) and footprint.needed(limit) <= whole:
            most = min(size, whole) // MIB
            lines.append(f"To use the last tenth of the disk too, pass max_disk='{most}MiB'.")
    if any(getattr(spec, "capacity", None) for spec in footprint.layout.specs.values()):
        lines.append("Or leave capacity out, to keep as many rows as the disk holds.")
    return lines


def held_advice(held: Sequence[tuple[str | None, int]]) -> list[str]:
    """Names the large arenas that this process maps, as when a notebook's cell is run again."""
    largest = sorted(held, key=lambda arena: -arena[1])[:_MOST_HELD]
    return [
        f"This process still holds the arena {name!r} ({format_bytes(size)}). If that is an old "
        "one, close() it first, or replace it with if_exists='replace'."
        if name
        else f"This process still holds {format_bytes(size)} of a closed or unlinked arena. Close "
        "its handles, and finish with any slot that is still leased."
        for name, size in largest
        if size >= MIB
    ]


def remedies(
    footprint: Footprint,
    tight: Sequence[Limit],
    smaller: Smaller | None,
    directory: str,
    small_mount: Limit | None,
) -> list[str]:
    lines = []
    if smaller:
        buffer, vary, value = smaller
        line = f"Use {vary}={value:_} for {buffer!r}"
        if vary != "envs" and (envs := envs_of(footprint.layout.specs[buffer]) or 1) > 1:
            line += f" ({value // envs:_} steps of {envs:_} envs)"
        if footprint.usage.restoring is not None:
            line += " in restore(specs=...), which keeps the newest rows"
        lines.append(line + ".")
    sizes = {"memory": 0, "mount": 0}
    for limit in tight:
        size = size_for(footprint, limit)
        if limit.kind == "disk":
            lines += _disk_advice(footprint, limit, size)
            continue
        if limit.source == directory and (disk := disk_type(directory)):
            lines.append(
                f"{directory} is on a disk ({disk}). Choose a tmpfs with directory=, or free "
                f"{format_bytes(size - (limit.limit_bytes or 0))} on that disk."
            )
            continue
        if advice := _advice(limit, size):
            lines.append(advice)
        if limit.kind in sizes and limit.name not in ("host", COMMIT, NUMA):
            sizes[limit.kind] = max(size, sizes[limit.kind])
    if any(footprint.estimated(limit) and not footprint.exceeds(limit) for limit in tight):
        lines.append("If you know what the heaps will still grow by, give that as reserve=.")
    elif footprint.least_heap_bytes and sizes["memory"]:
        lines.append("If the writers are not each a process, give the number as processes=.")
    if sizes["memory"] and small_mount:
        sizes["mount"] = _mount_for_file(footprint, small_mount)
    if any(sizes.values()):
        lines.append("Give the job more room:")
        lines += settings_table(Room(sizes["memory"], sizes["mount"], directory))
    if sizes["memory"] and not is_absent("/.dockerenv"):
        memory = setting(sizes["memory"], "m", "g")  # Docker refuses more than its limit with swap
        lines.append(f"While it runs: docker update --memory={memory} --memory-swap={memory} NAME")
    if sizes["mount"]:
        lines.append("Choose another tmpfs with directory=. `shmbuf doctor` shows what fills this.")
    return lines


def _advice(limit: Limit, size: int) -> str:
    if limit.name == "host" and "microsoft" in (read_text("/proc/version") or "").lower():
        return (
            f"Under [wsl2] in %UserProfile%\\.wslconfig set memory={setting(size, 'MB', 'GB')}, "
            "then run `wsl --shutdown`."
        )
    if limit.name == "host":
        return f"Free memory on this machine, or use one with {format_bytes(size)}."
    if limit.name == NUMA:
        return f"Allow the job more NUMA nodes, in {limit.source}, or free memory on its own."
    if limit.name == RSS_SUM_AT_WORST:
        return "Ask the administrator for JobAcctGatherParams=UsePss, which counts a page once."
    if limit.name == FORBIDDEN:
        return 'Allow shmget, shmat and shmctl in the sandbox, or use backing="shm".'
    if limit.kind == "system_v":
        value = -(-size // mmap.PAGESIZE) if limit.name == "shmall" else size
        return f"Run `sysctl kernel.{limit.name}={value}`, or give it to Docker's --sysctl."
    if limit.name == COMMIT:
        return "Raise vm.overcommit_ratio, or set vm.overcommit_memory=0."
    if limit.kind in ("address_space", "file_size"):
        return f"Lift {limit.name}: run `{limit.source} unlimited` in the shell first."
    if "parent" in limit.name:
        return f"Raise the parent's limit, not this cgroup's own: {limit.source}."
    return ""
