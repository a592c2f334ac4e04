"""Reads the memory that a Slurm job asked for, and how the site holds the job to it."""

from __future__ import annotations

import os
import re

from shmbuf.budget.limits.kernel_files import read_text
from shmbuf.budget.limits.limit import Limit
from shmbuf.errors import SchemaError
from shmbuf.support.sizes import MIB, parse_size

# The names of limits on the sum of the processes' RSS, which counts shared pages in each.
RSS_SUM, RSS_SUM_AT_WORST = "slurm RSS", "slurm RSS at worst"

_CONFIG_FILES = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",
)
_SLURM_REQUESTS = (
    ("SLURM_MEM_PER_NODE", ()),
    ("SLURM_MEM_PER_CPU", ("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE", "SLURM_CPUS_PER_TASK")),
    ("SLURM_MEM_PER_GPU", ("SLURM_GPUS_ON_NODE",)),
)


def slurm_limit(own_cgroups: list[Limit]) -> list[Limit]:
    """Returns the job's request, unless its own cgroup enforces it: a site may allow some more."""
    request = _slurm_request()
    if request is None:
        return []
    source, cap = request
    if cap is None:
        return [Limit("slurm", "memory", source, known=False, note="cannot be made into a size")]
    enforced = any(limit.limit_bytes and limit.limit_bytes <= 2 * cap for limit in own_cgroups)
    # --mem=0 asks for the whole node.
    if enforced or cap == 0:
        return []
    return [Limit("slurm", "memory", source, cap, note="Slurm's bare numbers are in MiB")]


def adds_up_rss() -> bool | None:
    """Tells whether the site kills a job by the sum of its RSS; None if slurm.conf does not say."""
    paths = filter(None, (os.environ.get("SLURM_CONF"), *_CONFIG_FILES))
    if not (text := next(filter(None, map(read_text, paths)), None)):
        return None
    text = re.sub(r"#.*", "", text).lower()
    settings = dict(re.findall(r"(\w+)[ \t]*=[ \t]*(\S+)", text))
    options = set(settings.get("jobacctgatherparams", "").strip('"').split(","))
    if options & {"usepss", "noshared"} or "cgroup" in settings.get("jobacctgathertype", ""):
        return False
    if "overmemorykill" in options or settings.get("memlimitenforce") == "yes":
        return True
    elsewhere = "jobacctgatherparams" not in settings and re.search(r"^\s*include\s", text, re.M)
    return None if elsewhere else False


def _slurm_request() -> tuple[str, int | None] | None:
    for variable, counters in _SLURM_REQUESTS:
        if not (text := os.environ.get(variable, "").strip()):
            continue
        try:
            each = parse_size(text) * (MIB if text.isdigit() else 1)
        except SchemaError:
            return variable, None
        if not counters:
            return variable, each
        for counter in counters:
            # A list such as "4(x2),8" does not say which entry is this node's, unless it has one.
            if count := re.fullmatch(r"([0-9]{1,6})(\(x\d+\))?", os.environ.get(counter, "")):
                return f"{variable} x {counter}", each * int(count[1])
        return variable, None
    return None
