"""Reads the memory that a Slurm job asked for, and how the site holds the job to it."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from shmbuf.budget.limits import kernel_files
from shmbuf.budget.limits.kernel_files import numbers_in, read_text
from shmbuf.errors import SchemaError
from shmbuf.support.sizes import MIB, parse_size

# The names of limits on the sum of the processes' RSS, which counts shared pages in each.
RSS_SUM, RSS_SUM_AT_WORST = "slurm RSS", "slurm RSS at worst"

_CONFIG_FILES = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",
)
_MOST_CONFIG_FILES = 256
_MEMORY = re.compile(r"SLURM_MEM_PER_(NODE|CPU|GPU)((?:_HET|_PACK)_GROUP_\d+)?")


class Request(NamedTuple):
    """One reading of the job's memory on this node. Its size is None if it cannot be worked out."""

    source: str
    size_bytes: int | None
    per: str = "node"  # or "cpu" or "gpu", as in sbatch's flag
    units: int = 1  # how many of those


def slurm_requests() -> list[Request]:
    """Returns each reading that the variables allow, the largest last.

    There can be several, since a job inherits the variables of the job that submitted it. Each
    component of a heterogeneous job has its own, with a suffix, and the plain ones are the first's.
    """
    found = [
        m for name in os.environ if (m := _MEMORY.fullmatch(name)) and os.environ[name].strip()
    ]
    components = [m for m in found if m[2]]
    here = [m for m in components if _has_this_node(_variable("JOB_NODELIST" + m[2]))]
    if "SLURM_HET_SIZE" in os.environ or "SLURM_PACK_SIZE" in os.environ or here:
        found = here or components or found
    requests = [request for m in found for request in _readings(m[0], m[1].lower(), m[2] or "")]
    return sorted(requests, key=lambda x: (x.size_bytes is None, x.size_bytes == 0, x.size_bytes))


def _variable(name: str) -> str:
    return os.environ.get(f"SLURM_{name}", "").strip()


def _count(name: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,6}", text := _variable(name)) else 0


def _has_this_node(nodes: str) -> bool:
    """Looks in a list such as "gpu[01-04,07],login1"."""
    node = os.environ.get("SLURMD_NODENAME", "")
    for prefix, numbers, suffix in re.findall(r"([^,\[]+)(?:\[([^]]*)\]([^,]*))?", nodes):
        own = re.fullmatch(f"{re.escape(prefix)}([0-9]{{0,9}}){re.escape(suffix)}", node)
        if own and (int(own[1]) in numbers_in(numbers) if own[1] else not numbers):
            return True
    return False


def _readings(name: str, per: str, suffix: str) -> Iterator[Request]:
    text = os.environ[name].strip()
    try:
        each = parse_size(text) * (MIB if text.isdigit() else 1)
    except SchemaError:
        yield Request(name, None, per)
        return
    counts = {1} if per == "node" else _cpus(suffix) if per == "cpu" else {_count("GPUS_ON_NODE")}
    for count in counts:
        source = name if per == "node" or not count else f"{name} x {count}"
        yield Request(source, each * count if count else None, per, count)


def _cpus(suffix: str) -> set[int]:
    """The numbers of CPUs for which this node may have given memory. 0 is unknown."""
    # A list such as "4(x2),8" does not say which entry is this node's.
    text = _variable("JOB_CPUS_PER_NODE" + suffix)
    listed = {int(count) for count in re.findall(r"(?:^|,)([0-9]{1,6})\b", text)}
    own = _count("CPUS_ON_NODE")
    counts = {own} if own and (not suffix or own in listed or not listed) else listed or {0}
    if not (threads := _count("THREADS_PER_CORE" + suffix)):
        return counts
    # The job has whole cores, and only the threads that it may use get memory. A site may count
    # cores as its CPUs, so it is never fewer than the tasks asked for.
    tasks = _count("NTASKS_PER_NODE" + suffix) or -(
        -_count("NTASKS" + suffix) // (_count("JOB_NUM_NODES" + suffix) or 1)
    )
    asked = max(1, tasks) * (_count("CPUS_PER_TASK" + suffix) or 1)
    core = numbers_in(read_text("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list") or "")
    if not core:
        return counts | {min(count, asked) for count in counts}
    return {min(count, max(asked, count * threads // len(core))) for count in counts}


def over_memory_kill() -> Literal["rss", "cgroup", "other", "unknown"]:
    """Tells by which count the site kills a job that is over its request.

    "rss" is the sum of the processes' RSS. "cgroup" is the cgroup's usage, which on v2 has the file
    cache. "other" means that it does not kill, or counts each page once and no cache.
    """
    paths = filter(None, (os.environ.get("SLURM_CONF"), *_CONFIG_FILES))
    if not (main := next(filter(read_text, paths), None)):
        return "unknown"
    settings: dict[str, str] = {}
    is_whole = _read_config(main, os.path.dirname(main), settings, set())
    options, plugin = settings.get("jobacctgatherparams"), settings.get("jobacctgathertype", "")
    if options is None and not is_whole:
        return "unknown"
    options = options or ""
    kills = "overmemorykill" in options or settings.get("memlimitenforce") == "yes"
    if not kills or plugin.endswith("none"):
        return "other"
    if "cgroup" in plugin:
        return "other" if "no_file_cache" in options else "cgroup"
    if "usepss" in options or "noshare" in options:  # Slurm too looks for parts of the text
        return "other"
    return "rss" if is_whole or plugin else "unknown"


def _read_config(path: str, folder: str, settings: dict[str, str], seen: set[str]) -> bool:
    """Adds a file's settings, of which the last counts. Returns whether all of it could be read."""
    if path in seen or len(seen) > _MOST_CONFIG_FILES or (text := read_text(path)) is None:
        return False
    seen.add(path)
    is_whole = True
    for line in re.sub(r"\\[ \t]*\n", "", re.sub(r"(?<!\\)#.*", "", text)).split("\n"):
        if include := re.match(r"\s*include\s+([^\s\0]+)", line, re.IGNORECASE):
            name = os.path.join(folder, include[1].replace("%c", settings.get("clustername", "%c")))
            for each in sorted(glob.glob(kernel_files.ROOT + name)) or [name]:
                is_whole &= _read_config(
                    each.removeprefix(kernel_files.ROOT), folder, settings, seen
                )
        for key, value in re.findall(r'\b(\w+)\s*=\s*("[^"]*"|\S*)', line.lower()):
            settings[key] = value.strip('"')
    return is_whole
