"""Kills, stops, interrupts, forks and restarts the peers of an arena, and counts what breaks.

Each few hundred faults have a random combination of features to themselves. The seed fixes the
choices, but not the scheduler's.
"""

import argparse
import ctypes
import gc
import importlib
import itertools
import logging
import os
import pkgutil
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).resolve().parents[1]))

from cast import Stage
from combination import Combination
from hangs import Hang
from roles import FIGURES, VIOLATIONS
from rounds import FAULTS, AimedCampaign, Campaign, name_of

_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PACKAGES = ("arena", "budget", "buffers", "format", "guard", "memory", "peers", "persistence")


class Results:
    """The sums over all combinations."""

    def __init__(self):
        self.faults, self.figures, self.must_be_zero = Counter(), Counter(), Counter()

    def run(self, combination, seed, options):
        """Returns whether it passed."""
        hangs, last_fault = 0, "kill"
        with (
            tempfile.TemporaryDirectory(prefix="shmbuf-soak-", dir="/dev/shm") as directory,
            tempfile.TemporaryDirectory(prefix="shmbuf-soak-", dir="/dev/shm") as scratch,
            tempfile.TemporaryDirectory(prefix="shmbuf-soak-") as disk,
        ):
            os.environ["SHMBUF_DIR"] = directory
            kind = AimedCampaign if combination.aimed else Campaign
            campaign = kind(seed, directory, Stage(combination, scratch, disk), options.patience)
            try:
                campaign.run(options.each)
                last_fault = "kill" if combination.store and seed % 2 else "restart"
            except Hang as hang:
                print(hang)
                hangs = 1
            finally:
                bytes_left = campaign.end(last_fault)
        wrong = {label: campaign.total(name) for name, label in VIOLATIONS.items()} | {
            "lost blocks": campaign.lost_blocks,
            "hangs": hangs,
            "bytes left": bytes_left,
        }
        wrong[VIOLATIONS["errors"]] += campaign.crashes
        for part in campaign.cast:
            for name in VIOLATIONS:
                if count := getattr(campaign.tally(part), name):
                    print(f"{name_of(part)}: {name} {count:,}")
        self.faults.update(campaign.faults)
        self.figures.update({"combinations": 1, "waits prolonged by starvation": campaign.starved})
        self.figures.update({label: campaign.total(name) for name, label in FIGURES.items()})
        self.must_be_zero.update(wrong)
        return not any(wrong.values())

    def report(self):
        print(f"\n{'':24}" + "".join(f"{fault:>11}" for fault in FAULTS))
        for name in sorted({name for name, _ in self.faults}):
            print(f"{name:24}" + "".join(f"{self.faults[name, f]:>11,}" for f in FAULTS))
        for group in ({"faults": self.faults.total(), **self.figures}, self.must_be_zero):
            print("\n" + "\n".join(f"{name:32}{count:>16,}" for name, count in group.items()))


def run_combinations(options, results):
    """The combinations have consecutive seeds, so that any can be run again as the first."""
    started = reported = time.monotonic()
    for seed in itertools.count(options.seed):
        combination = Combination.drawn(random.Random(seed), dict(options.combine))
        if not results.run(combination, seed, options):
            print(f"This combination failed: --seed {seed} --combine {combination}")
            if not options.keep_going:
                return
        faults, now = results.faults.total(), time.monotonic()
        if now - started >= options.seconds if options.seconds else faults >= options.faults:
            return
        if now - reported > 30:
            reported = now
            print(f"{faults:,} faults in {results.figures['combinations']:,} combinations")


def _warm_up():
    """So that no successor spends its time on imports and page faults."""
    for package in _PACKAGES:
        path = importlib.import_module(f"shmbuf.{package}").__path__
        for module in pkgutil.walk_packages(path, f"shmbuf.{package}."):
            importlib.import_module(module.name)
    for name in ("numpy.ma", "fractions", "lz4.block"):  # which are imported at their first use
        importlib.import_module(name)
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):  # or each large array has new pages
        ctypes.CDLL(None).mallopt(option, 16 << 20)
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=10_000, help="at least this many")
    parser.add_argument("--seconds", type=float, help="run this long, whatever the faults")
    parser.add_argument("--patience", type=float, default=30, help="seconds that make a hang")
    parser.add_argument(
        "--combine",
        nargs="+",
        default=[],
        type=Combination.parse_pin,
        metavar="FEATURE=VALUE",
        help=f"pin these features, as in: {Combination()}",
    )
    parser.add_argument("--each", type=int, default=400, help="the faults of one combination")
    parser.add_argument("--keep-going", action="store_true", help="after one has failed")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("shmbuf").setLevel(logging.ERROR)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _warm_up()
    started, results = time.monotonic(), Results()
    run_combinations(options, results)
    results.report()
    failed = any(results.must_be_zero.values())
    seconds = time.monotonic() - started
    print(f"\n{'FAILED' if failed else 'passed'} with seed {options.seed} in {seconds:.0f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
