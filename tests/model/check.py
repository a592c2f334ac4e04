"""Has Spin search every state of the sound models, and find the fault in each broken one."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_BLOCKING = "SLOTS=2 WRITERS=2 READERS=1 ROLLOUTS=2 CRASHES=2"
_CONTENDED = "SLOTS=1 WRITERS=2 READERS=1 ROLLOUTS=3 CRASHES=2"
_TWO_READERS = "SLOTS=2 WRITERS=1 READERS=2 ROLLOUTS=3 CRASHES=1"
_DROPPING = "SLOTS=3 WRITERS=1 READERS=1 ROLLOUTS=5 CRASHES=1 DROP_OLDEST"
_GUARDED = "SLOTS=2 WRITERS=1 READERS=1 ROLLOUTS=3 CRASHES=1 DROP_OLDEST GUARDED"
_MASKING = "SLOTS=2 WRITERS=1 READERS=1 ROLLOUTS=3 CRASHES=1 GUARDED MASKING"
_POOL = "BLOCKS=2 FAST=3 SLOW=2 CRASHES=1"
_STOPS_ONLY = "BLOCKS=2 FAST=3 SLOW=2 CRASHES=0"

# Each sound model, with the macros that break it.
MODELS = {
    ("lane", "CAPACITY=2 LAST=4"): [
        "EVICT_AFTER_WRITING",
        "COMMIT_BEFORE_WRITING",
        "SUCCESSOR_LOWERS_THE_FLOOR",
        "RECHECK_BEFORE_COPYING",
        "RECHECK_BEFORE_VERDICT",
        "END_BEFORE_VERDICT",
        "READER_DOES_NOT_SCAN",
    ],
    ("pool", f"{_POOL} READER"): [
        "EVICT_AFTER_WRITING",
        "OWNER_BEFORE_EVICTING",
        "TABLE_AFTER_COMMITTING",
        "UNLOCK_BEFORE_WRITING",
        "UNLOCK_BEFORE_COMMITTING",
        "LIVE_HOLDERS_ARE_ROBBED",
        "DEAD_HOLDERS_STAY",
        "RESUME_IGNORES_THE_LAP",
        "LOSER_KEEPS_ITS_FLOOR",
        "LAST_OWNERS_NAME_STAYS",
        "EVICT_IGNORES_THE_TABLE",
        "RECHECK_BEFORE_COPYING",
    ],
    ("pool", f"{_POOL} TAKES_UP"): [
        "RESUME_IGNORES_THE_POSITION",
        "COUNT_AFTER_NAMING",
        "FINISH_IGNORES_THE_MARK",
    ],
    ("pool", "BLOCKS=2 FAST=1 SLOW=1 CRASHES=2 TAKES_UP"): ["RESUME_DOES_NOT_MARK"],
    ("pool", f"{_STOPS_ONLY} GUARD"): ["END_BEFORE_NOTE"],
    ("pool", f"{_STOPS_ONLY} SAMPLER"): ["UPDATE_UNCHECKED"],
    ("pool", f"{_STOPS_ONLY} MARKS"): ["LATE_MARK_STAYS"],
    ("tables", "FAST=3 SLOW=2 CRASHES=1"): [
        "FREE_IGNORES_THE_FLOOR",
        "FREE_IGNORES_THE_END",
        "STORE_FOR_SWAP",
        "DIRECTORY_IS_TRUSTED",
        "DEAD_WRITERS_PAGE_STAYS",
        "SHORT_DIRECTORIES",
    ],
    ("tables", "FAST=5 SLOW=1 CRASHES=0"): [],
    ("pending", "LAST=4 CRASHES=3"): [
        "ONE_COPY",
        "COMMIT_FIRST",
        "END_STAYS_WHILE_WRITING",
        "DROP_BEFORE_SETTLING",
    ],
    ("finals", "UNITS=2 LAST=3 CRASHES=2"): [
        "NAMES_STAY",
        "FLOOR_STAYS",
        "FLOOR_BEFORE_NAMES",
        "RAISE_IGNORES_THE_GENERATION",
    ],
    ("elastic", "BLOCKS=2 LEAST=1 ROOM=3 WRITERS=1 LAST=4 SHRINKS=2 CRASHES=1"): [
        "MARK_BEFORE_RESERVING",
        "MARK_WITHOUT_EVICTING",
        "NO_MINIMUM",
        "NO_WAIT_FOR_READERS",
        "ANNOUNCE_AFTER_PICKING",
        "PUNCH_WITHOUT_THE_LOCK",
        "PUNCH_WITHOUT_LOOKING_AGAIN",
    ],
    ("elastic", "BLOCKS=4 LEAST=2 ROOM=3 WRITERS=2 LAST=2 CRASHES=1"): ["LOOK_BEFORE_ANNOUNCING"],
    ("cache", "CELLS=2 UNITS=1 LAST=3 TAKINGS=1 CRASHES=0 READER"): [
        "PUNCH_BEFORE_EVICTING",
        "WRITTEN_BEFORE_THE_LOCATION",
        "DELETE_WHAT_IS_HELD",
        "READER_DOES_NOT_FALL_BACK",
        "READER_TRUSTS_THE_DISK",
    ],
    ("cache", "CELLS=3 UNITS=1 LAST=4 TAKINGS=1 CRASHES=1"): [
        "NO_STAMP",
        "CACHE_IGNORES_WRITTEN",
        "DROP_IGNORES_WRITTEN",
    ],
    ("cache", "CELLS=2 UNITS=1 LAST=3 TAKINGS=1 CRASHES=1 TAIL"): [
        "INDEX_IGNORES_WRITTEN",
        "TAIL_IS_WRITTEN",
        "SETTLE_BEFORE_THE_FINAL",
        "FLUSHER_DOES_NOT_LOOK_AGAIN",
    ],
    ("updates", "LAST=2 UPDATES=1 CRASHES=2"): [
        "STATE_BEFORE_COPYING",
        "STORE_FOR_SWAP",
        "NO_SECOND_LOOK",
        "LIVE_HOLDERS_ARE_ROBBED",
        "RECOVERY_DOES_NOT_COPY",
        "READER_IGNORES_THE_JOURNAL",
        "READER_IGNORES_THE_STAMP",
        "READER_DOES_NOT_LOOK_AGAIN",
    ],
    ("updates", "LAST=3 UPDATES=1 CRASHES=1 PUNCHES"): ["PUNCH_IGNORES_UPDATERS"],
    ("shared_leaves", "CELLS=2 LAST=2 ENTRIES=2 SETS=3 ROUNDS=3 CRASHES=1"): [
        "SWAP_BEFORE_LISTING",
        "FOLLOW_PAST_SETTLED",
        "LAPS_GO_UNNOTICED",
        "NO_LOOK_AFTER_FOLLOWING",
    ],
    ("shared_leaves", "CELLS=1 LAST=3 ENTRIES=2 SETS=3 CRASHES=1 BOTH_SET"): [
        "STORE_FOR_SWAP",
        "NO_LOOK_AT_THE_FLOOR",
        "LOOK_BEFORE_READING",
    ],
    ("weights", "PUBLISHERS=2 PUBLISHES=4 CRASHES=2"): [
        "NO_TURN",
        "NEWEST_IS_TAKEN",
        "DEAD_STAMP_STAYS",
        "CLEAR_AFTER_WRITING",
        "STAMP_BEFORE_WRITING",
        "RECHECK_BEFORE_COPYING",
        "READER_GIVES_UP",
    ],
    ("weights", "PUBLISHERS=1 PUBLISHES=4 CRASHES=1 GUARD"): [
        "READER_DOES_NOT_SCAN",
        "PREDECESSOR_IS_TAKEN",
    ],
    ("weights", "PUBLISHERS=1 PUBLISHES=6 CRASHES=1 SENIOR"): ["PINS_ARE_IGNORED"],
    ("tally", ""): ["ONE_TALLY", "TALLY_NOT_CLOSED"],
    ("ring", _BLOCKING): ["STORE_FOR_SWAP", "ONE_PASS"],
    ("ring", _CONTENDED): ["LIVE_HOLDERS_ARE_FREED", "DEAD_HOLDERS_STAY"],
    ("ring", _TWO_READERS): ["PUBLISH_BEFORE_WRITING"],
    ("ring", _DROPPING): [],
    ("ring", _GUARDED): ["VERDICT_WITHOUT_GENERATION", "GUARD_SCANS_UNPUBLISHED"],
    ("ring", _MASKING): ["ZERO_BEFORE_WITHDRAWING", "WITHDRAWAL_UNCHECKED"],
    ("ring_views", "SLOTS=3 READERS=2 ROLLOUTS=3 MOST_WITHHELD=1 CRASHES=1"): [
        "COUNT_BEFORE_SETTLING",
        "PUBLISH_BEFORE_DETACHING",
    ],
    ("ring_views", "SLOTS=3 READERS=1 ROLLOUTS=5 MOST_WITHHELD=1 CRASHES=2"): [
        "FREE_WHILE_VIEWED",
        "FREE_BEFORE_COPYING",
        "READ_COUNTED_AT_THE_LEASE",
        "WITHHELD_COUNTS_AS_LOST",
    ],
    ("ring_views", "SLOTS=3 READERS=1 ROLLOUTS=5 MOST_WITHHELD=1 CRASHES=0 BARRIER"): [
        "NO_UNBLOCKER"
    ],
    ("exchange", "ASKS=4 THREADS=1 CRASHES=2"): [
        "WRITE_BEFORE_RENUMBERING",
        "NUMBER_IS_REUSED",
        "POST_BEFORE_WRITING",
        "TIMEOUT_GOES_UNSAID",
        "SERVER_TRUSTS_THE_CLIENT",
        "COPY_IS_NOT_RECHECKED",
        "ANSWER_BEFORE_WRITING",
        "TAKEN_OUTLIVES_ITS_SERVER",
    ],
    ("exchange", "ASKS=3 THREADS=2 CRASHES=1"): ["THREADS_ANSWER_AT_ONCE", "LATE_REPLY_IS_WRITTEN"],
}


def search(model, macros, optimization):
    with tempfile.TemporaryDirectory(prefix="shmbuf-model-") as folder:
        source = Path(__file__).resolve().with_name(f"{model}.pml")
        for command in (
            ["spin", *(f"-D{macro}" for macro in macros.split()), "-a", source],
            ["cc", optimization, "-w", "-DSAFETY", "-DMEMLIM=1024", "-o", "pan", "pan.c"],
            ["./pan", "-m100000", "-w22", "-n"],
        ):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{command[0]} failed on {model} {macros}:\n{done.stdout}{done.stderr}")
        return done.stdout


def check(model, macros, fault):
    """Returns whether the outcome is the one wanted, and a line about it."""
    output = search(model, f"{macros} {fault}", "-O0" if fault else "-O1")
    if fault:
        found = re.search(r"pan:1: (assertion violated) .*\(at depth (\d+)\)", output)
        if found and "invalid array index" not in found[0]:
            return True, f"  {fault}: counterexample of {found[2]} steps"
        return False, f"  {fault}: NO COUNTEREXAMPLE\n{output}"
    name = f"{model} {macros}".strip()
    if "errors: 0" in output and not re.search("not completed|depth too small", output):
        states = int(float(re.search(r"(\S+) states, stored", output)[1]))
        return True, f"{name}: sound in all {states:,} states"
    return False, f"{name}: FAILED\n{output}"


def main():
    if not shutil.which("spin"):
        sys.exit("this needs Spin: apt install spin")
    chosen = {key: faults for key, faults in MODELS.items() if key[0] in (sys.argv[1:] or key)}
    if not chosen:
        sys.exit("usage: check.py " + " ".join(dict.fromkeys(f"[{key[0]}]" for key in MODELS)))
    cases = [(*model, fault) for model, faults in chosen.items() for fault in ("", *faults)]
    failures = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for passed, line in pool.map(lambda case: check(*case), cases):
            print(line, flush=True)
            failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
