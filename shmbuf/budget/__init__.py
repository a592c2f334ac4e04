"""Reads the memory limits, holds specs against them, and says what to do when they do not fit."""

from shmbuf.budget.admission import Admission, admit
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.machine import current_limits
from shmbuf.budget.planning import Plan, largest_fit, plan
from shmbuf.support.sizes import parse_size

__all__ = [
    "Admission",
    "Limit",
    "Plan",
    "admit",
    "current_limits",
    "largest_fit",
    "parse_size",
    "plan",
]
