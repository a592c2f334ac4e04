"""The memory that a Slurm job asked for, from its environment."""

from __future__ import annotations

import os
import re

from shmbuf.budget.limits.limit import Limit
from shmbuf.errors import SchemaError
from shmbuf.support.sizes import MIB, parse_size

_SLURM_REQUESTS = (
    ("SLURM_MEM_PER_NODE", ()),
    ("SLURM_MEM_PER_CPU", ("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE", "SLURM_CPUS_PER_TASK")),
    ("SLURM_MEM_PER_GPU", ("SLURM_GPUS_ON_NODE",)),
)


def slurm_limit(visible: list[Limit]) -> list[Limit]:
    """The job's request, unless a cgroup enforces it: a site may allow somewhat more."""
    request = _slurm_request()
    if request is None:
        return []
    source, cap = request
    if cap is None:
        return [Limit("slurm", "memory", source, known=False, note="cannot be made into a size")]
    enforced = any(limit.limit_bytes and limit.limit_bytes <= 2 * cap for limit in visible)
    # --mem=0 asks for the whole node.
    return [] if enforced or cap == 0 else [Limit("slurm", "memory", source, cap)]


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
