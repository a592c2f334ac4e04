"""Breaks one protocol at a time in a copy of the package, and expects the campaign to say so."""

import re
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "native"))

from private_build import compile_extension, copy_project, environment_for

# What is broken: the file, the edit, and the count that must then be above zero.
BREAKAGES = {
    "a reader of weights does not look at the stamp again": (
        "buffers/weights.py",
        ("if self.is_whole(version):", "if True:"),
        "torn",
    ),
    "a sampler does not look at the claim again": (
        "_native/sample.c",
        ("keep_intact(reading, picks, count, good);", ""),
        "torn",
    ),
    "a sampler does not scan what the guard has not reached": (
        "_native/window.c",
        ("scan && !row_is_clean(store, lane, position, cell)", "false"),
        "bad values past quarantine",
    ),
    "a blocking ring drops rollouts": (
        "_native/ring.c",
        ("!ring->drop_oldest || ", ""),
        "acknowledged and lost",
    ),
    "a dead peer's slots are not freed": (
        "_native/ring.c",
        ("if (free_slots_of_the_dead(ring))", "if (false)"),
        "hangs",
    ),
}


def is_caught(breakage):
    name, (old, new), count_name = BREAKAGES[breakage]
    folder = copy_project("broken-on-purpose")
    if old not in (text := (source := folder / "shmbuf" / name).read_text()):
        sys.exit(f"{name} no longer has {old!r}; update BREAKAGES")
    source.write_text(text.replace(old, new))
    compile_extension(folder)
    command = [sys.executable, Path(__file__).with_name("campaign.py"), "--seconds", "60"]
    output = subprocess.run(command, env=environment_for(folder), capture_output=True, text=True)
    counts = dict(re.findall(r"^(\w[a-z ]*?) +([\d,]+)$", output.stdout, re.MULTILINE))
    caught = counts.get(count_name, "0") != "0"
    outcome = f"{count_name} {counts[count_name]} after {counts['faults']} faults" if caught else ""
    print(f"{breakage}: {outcome or 'NOT CAUGHT' + output.stdout + output.stderr}", flush=True)
    return caught


if __name__ == "__main__":
    sys.exit(sum(not is_caught(breakage) for breakage in BREAKAGES) > 0)
