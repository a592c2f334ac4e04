"""The settings of one run of the suite, and what it has found."""

import importlib
import importlib.util
import inspect
import os

import pytest

import shmbuf

# Of the tightest limit. The rest is for the contenders' outputs and for the checks.
SHARE_OF_BUDGET = 0.75
OURS = "shmbuf"
SMALL_PAGES = "shmbuf, no huge pages"
MEMCPY = "memcpy"
LIMIT = "bare C loop"


class Run:
    def __init__(self, full, scale, alone=False):
        self.full, self.scale, self.alone = full, scale, alone
        self.rounds = 9 if full else 5
        self.few_rounds = 5 if full else 2  # for turns that take long
        # For short turns. A virtual core's speed can halve for a second, as its sibling gets busy.
        self.many_rounds = 4 * self.rounds
        self.lines = []
        self.left_out = {}
        self.load_at_start = os.getloadavg()[0]

    def scaled(self, count, least=1):
        return max(least, int(count * self.scale))

    @property
    def turn_seconds(self):
        return max(0.03, (0.3 if self.full else 0.12) * self.scale)

    def available(self, peers):
        """Those of the peers that take part. They are imported now, so that `fit` counts them."""
        taking_part = []
        for peer in peers:
            if self.alone:
                self.left_out[peer.name] = "--alone"
            elif not (self.full or peer.quick):
                self.left_out.setdefault(peer.name, "only with --full")
            elif importlib.util.find_spec(peer.module) is None:
                self.left_out[peer.name] = f"{peer.module} is not installed"
            else:
                importlib.import_module(peer.module)
                taking_part.append(peer)
        return taking_part

    def fit(self, specs_for, wanted, *, copies, step=1):
        """``wanted``, or the largest number below it for which ``copies`` of the specs fit."""
        try:
            most = shmbuf.largest_fit(specs_for, share=SHARE_OF_BUDGET / copies, multiple_of=step)
        except shmbuf.BudgetExceeded:
            pytest.skip("too little memory, or too small a /dev/shm")
        return min(most, self.scaled(wanted // step) * step)


def needs(function, parameter):
    """Skips a case in a commit that lacks the option, which `against_commit` runs it in."""
    missing = parameter not in inspect.signature(function).parameters
    return pytest.mark.skipif(missing, reason=f"this commit has no {parameter}=")


def allocate(specs, *, huge_pages=True, **options):
    with pytest.MonkeyPatch.context() as patch:
        if not huge_pages:
            patch.setenv("SHMBUF_HUGE_PAGES", "0")
        return shmbuf.allocate(None, specs, **options)
