"""Trains both examples on three seeds, kills an actor in each run, and prints a table."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
ACTOR_STARTED = r"started an actor, pid (\d+)"
EVALUATED = r"updates (\d+)  rows (\d+)  return (\S+)"


class Run:
    """An example in a process group of its own, all of which ends with the ``with`` block."""

    def __init__(self, example, folder, *arguments, launcher=()):
        self.output = ""
        self.process = subprocess.Popen(
            [*launcher, sys.executable, EXAMPLES / f"{example}.py", *map(str, arguments)],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdout.close()

    def wait_for(self, pattern):
        """Reads on to the next line that matches, and returns its groups."""
        for line in self.process.stdout:
            self.output += line
            if match := re.search(pattern, line):
                return match.groups()
        raise RuntimeError(f"the example ended without printing {pattern!r}:\n{self.output}")

    def finish(self):
        self.output += self.process.stdout.read()
        return self.process.wait()

    @property
    def actors(self):
        """The pids of all that were started so far."""
        return [int(pid) for pid in re.findall(ACTOR_STARTED, self.output)]

    @property
    def last_evaluation(self):
        updates, rows, mean_return = re.findall(EVALUATED, self.output)[-1]
        return int(updates), int(rows), float(mean_return)


def measure(example, seed):
    """Prints one row, and returns whether the run replaced its actor and reached its target."""
    name = f"bench-trainers-{os.getpid()}"
    arguments = ["--seed", seed, *(["--name", name] if example == "sac" else [])]
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Run(example, folder, *arguments) as run:
        run.wait_for(EVALUATED)
        with contextlib.suppress(ProcessLookupError):
            os.kill(run.actors[0], signal.SIGKILL)
        reached = run.finish() == 0
    updates, rows, mean_return = run.last_evaluation
    replaced = len(run.actors) == 3
    print(
        f"| {example.upper()} | {seed} | {mean_return:.0f} | {updates:,} | {rows:,} | "
        f"{time.monotonic() - started:.0f} | {'yes' if replaced else 'no'} |",
        flush=True,
    )
    if not (reached and replaced):
        print(run.output, file=sys.stderr)
    return reached and replaced


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    print("| Example | Seed | Return | Updates | Env steps | Seconds | Actor replaced |")
    print("|---|---|---|---|---|---|---|", flush=True)
    passed = [measure(example, seed) for example in ("sac", "appo") for seed in seeds]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
