"""Reads the memory limits, holds specs against them, and says what to do when they do not fit."""

import importlib
from typing import TYPE_CHECKING

from shmbuf.support.forking import importing

# The writers of an elastic buffer read limits, and should not load the planner for that.
_ON_DEMAND = {
    "Admission": "shmbuf.budget.admission",
    "Limit": "shmbuf.budget.limits.limit",
}

if TYPE_CHECKING:
    from shmbuf.budget.admission import Admission
    from shmbuf.budget.limits.limit import Limit
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'shmbuf.budget' has no attribute {name!r}")
        with importing:
            globals()[name] = getattr(importlib.import_module(_ON_DEMAND[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = ["Admission", "Limit"]
