"""Times this checkout against any commit: ``python -m bench.against_commit --commit HEAD~``.

Both run this checkout's benchmarks, one file at a time and in turns, so that a drift in the
machine's speed reaches them alike. Other arguments go to pytest, such as ``-k ring``.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from bench import commits
from bench.report import markdown, quantity
from bench.run import OURS

ROOT = commits.ROOT
VERSIONS = ("earlier", "main")
_OPTIONS = ("--alone", "--rootdir=.")
_NO_TESTS_CHOSEN = 5
# Figures near zero have wild ratios, so a difference below these is none.
_NEGLIGIBLE = {"%": 0.002, "B": 256 << 10}


class Comparison(NamedTuple):
    """Each version's median in each round."""

    case: str
    unit: str
    earlier: list[float]
    main: list[float]

    def _costs(self, figures):
        return [1 / figure for figure in figures] if self.unit == "/s" else figures

    @property
    def ratio(self):
        """Main's time or memory over the earlier commit's."""
        before, after = (statistics.median(self._costs(f)) for f in (self.earlier, self.main))
        return after / before if before > 0 and after > 0 else None

    def verdict(self, tolerance):
        """A difference counts if it exceeds the tolerance, and no two rounds overlap."""
        before, after = self._costs(self.earlier), self._costs(self.main)
        for verdict, low, high in (("WORSE", before, after), ("better", after, before)):
            gap = statistics.median(high) - statistics.median(low)
            least = max(tolerance * statistics.median(low), _NEGLIGIBLE.get(self.unit, 0))
            if gap > least and min(high) > max(low):
                return verdict
        return "same"

    def row(self, tolerance):
        def spread(figures):
            low, high = (quantity(pick(figures), self.unit) for pick in (min, max))
            return f"{quantity(statistics.median(figures), self.unit)} ({low} to {high})"

        ratio = "" if self.ratio is None else f"{self.ratio:.2f}"
        return [self.case, spread(self.earlier), spread(self.main), ratio, self.verdict(tolerance)]


def run_file(folder, name, package, pytest_arguments):
    """Runs a copy of the file in a folder that has no shmbuf, so that ``package`` is imported."""
    (result := folder / "build" / "bench" / "quick.json").unlink(missing_ok=True)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"bench/{name}", *_OPTIONS, *pytest_arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(package)},
        capture_output=True,
        text=True,
    )
    record = json.loads(result.read_text()) if result.exists() else {"lines": []}
    if record["lines"] and record["package"] != str(package / "shmbuf"):
        sys.exit(f"{name} timed {record['package']}, and not the package in {package}")
    failed = done.returncode not in (0, _NO_TESTS_CHOSEN)
    return record["lines"], done.stdout + done.stderr if failed else ""


def measure(commit, rounds, pytest_arguments):
    """Returns the comparisons, and each version's failures by file."""
    try:
        packages = {"earlier": commits.build(commit), "main": ROOT}
    except commits.CommitUnavailable as error:
        sys.exit(str(error))
    figures, failures = defaultdict(lambda: defaultdict(list)), {v: {} for v in VERSIONS}
    with tempfile.TemporaryDirectory(prefix="shmbuf-bench-") as folder:
        shutil.copytree(ROOT / "bench", Path(folder, "bench"))
        for name in sorted(path.name for path in ROOT.glob("bench/test_*.py")):
            print(name, flush=True)
            for turn in range(rounds):
                for version in VERSIONS[:: -1 if turn % 2 else 1]:
                    if name in failures[version]:
                        continue
                    lines, failure = run_file(
                        Path(folder), name, packages[version], pytest_arguments
                    )
                    if failure:
                        failures[version][name] = failure
                    for line in lines:
                        median = line["figures"][OURS]["median"]
                        figures[line["case"], line["unit"]][version].append(median)
    return [
        Comparison(*key, *(each[v] for v in VERSIONS)) for key, each in figures.items()
    ], failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--commit", default=commits.LAST_RELEASE, help="the one to compare with")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each version")
    parser.add_argument("--tolerance", type=float, default=0.05, help="the share that is noise")
    options, pytest_arguments = parser.parse_known_args()
    if options.rounds < 3:
        parser.error("--rounds must be at least 3, or noise cannot be told from a difference")
    measured, failures = measure(options.commit, options.rounds, pytest_arguments)
    compared = [each for each in measured if each.earlier and each.main]
    header = ["Case", f"{options.commit} (range)", "Main (range)", "Main's cost over it", "Result"]
    text = [markdown(header, [each.row(options.tolerance) for each in compared])]
    if alone := [each.case for each in measured if each not in compared]:
        text.append(f"Measured in one version only: {'; '.join(alone)}.")
    text += [f"Failed in {v}: {', '.join(failures[v])}." for v in VERSIONS if failures[v]]
    (path := ROOT / "build" / "bench" / "against-commit.md").parent.mkdir(
        parents=True, exist_ok=True
    )
    path.write_text("\n\n".join(text) + "\n", encoding="utf-8")
    print(*failures["main"].values(), *text, f"Wrote {path.relative_to(ROOT)}", sep="\n\n")
    worse = any(each.verdict(options.tolerance) == "WORSE" for each in compared)
    return int(worse or bool(failures["main"]) or not compared)


if __name__ == "__main__":
    sys.exit(main())
