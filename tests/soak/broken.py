"""Breaks one protocol at a time in a copy of the package, and expects a check to say so.

Arguments choose the breakages whose names have those words.
"""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1] / "native"))

from private_build import (
    ROOT,
    compile_again,
    compile_extension,
    copy_project,
    edited,
    environment_for,
)

# The campaign stops at its first violation, so only a breakage that is missed takes this long.
_MOST_SECONDS = 180
# Only the peers that matter take part, so that they meet often.
_FEW_PEERS = (
    "aimed=True storage=private capacity=750 guard=quarantine guard_process=False mutable=0 "
    "samplers=0 pacing=False batches=None ring=None weights=False snapshots=False follower=False "
    "exchange=0 store=False check_continuity=True"
)
_STORED_ONCE = "episodes=True store_once=True"


class Breakage(NamedTuple):
    """An edit to whichever file has that text, and the Python command that must then fail."""

    old: str
    new: str
    command: tuple[str, ...]
    report: str  # a pattern in the command's output


def _campaign(count, pins, patience=30, each=100):
    options = f"--seconds {_MOST_SECONDS} --patience {patience} --each {each}"
    command = "tests/soak/campaign.py", *f"{options} --combine {_FEW_PEERS} {pins}".split()
    return command, rf"^{count} +[1-9][\d,]*$"


BREAKAGES = {
    "a reader of weights does not look at the stamp again": Breakage(
        "!pin->stamp || load_relaxed(&state->stamp) != pin->stamp",
        "!pin->stamp",
        # In the campaign, a reader seldom loses its copy in the middle of a read.
        ("-Pm", "pytest", "-qx", "tests/buffers/test_weights_pins.py", "-k", "a_save"),
        r"^FAILED \S+::test_a_save_gets_a_whole_version",
    ),
    "a sampler does not look at the floor again": Breakage(
        "keep_intact(reading, picks, count, good);",
        "true;",
        *_campaign("torn", "aimed=False episodes=False guard=None"),
    ),
    "a sampler does not scan what the guard has not reached": Breakage(
        "has_verdict ? SCAN_NEXT : SCAN_ROW | SCAN_NEXT",
        "SCAN_NEXT",
        *_campaign("bad values past quarantine", ""),
    ),
    "a pool's block is written before its last owner's floor is raised": Breakage(
        "__ATOMIC_ACQUIRE) == index /* [table] */\n               ?",
        "__ATOMIC_ACQUIRE) == index && false ?",
        _campaign("torn", "aimed=False storage=pooled writers=3")[0],
        # The lane soon claims more rows than the pool has, which the library itself refuses.
        r"^torn +[1-9][\d,]*$|CorruptSegment: a lane's counters",
    ),
    "a dead writer's block stays locked": Breakage(
        " || !byte_is_locked(pool->probe_descriptor, lock & TICKET_MASK)",
        "",
        *_campaign("lost blocks", "storage=pooled writers=3"),
    ),
    "blocks that hold rows are punched": Breakage(
        " pool_lock_bare(pool, ticket, end);",
        " (pool_lock_bare(pool, ticket, end) || pool_try_lock(pool, ticket, end));",
        *_campaign("torn", "storage=elastic"),
    ),
    "rows are evicted before they are on disk": Breakage(
        "return end <= evictable ||",
        "return true || end <= evictable ||",
        _campaign("torn", "store=True storage=pooled")[0],
        r"^(torn|acknowledged and lost|crashes and unexpected errors) +[1-9][\d,]*$",
    ),
    "a blocking ring drops rollouts": Breakage(
        "!ring->drop_oldest || ", "", *_campaign("acknowledged and lost", "ring=blocking")
    ),
    "a slot that is still viewed is freed": Breakage(
        "bool viewed = views->lease_capsules;",
        "bool viewed = false;",
        *_campaign("torn", "ring=blocking"),
    ),
    "a writer's slices outlive its block": Breakage(
        " && !views_detach(views)) {", " && false) {", *_campaign("torn", "ring=blocking")
    ),
    "a dead peer's slots are not freed": Breakage(
        "if (free_slots_of_the_dead(ring))",
        "if (false)",
        *_campaign(
            "hangs", "ring=blocking episodes=False writers=1 guard=None", patience=2, each=2000
        ),
    ),
    "a client takes any reply for its own": Breakage(
        "->answered) == id.number;",
        "->answered) != 0;",
        *_campaign("replies to another request", "exchange=3"),
    ),
    "a server does not look at a request's number again": Breakage(
        "if (is_posted(exchange, ids[i])) {",
        "if (true) {",
        # In the campaign, a client seldom gives up in the middle of the server's copy.
        ("-Pm", "pytest", "-qx", "tests/buffers/test_exchange.py", "-k", "gives_up"),
        r"^FAILED \S+::test_a_client_that_gives_up",
    ),
    "a client that missed its reply does not say so": Breakage(
        "client->follows ? ASKED_FOLLOWS : 0;",
        "ASKED_FOLLOWS;",
        *_campaign("states not reset", "exchange=3"),
    ),
    "pacing does not hold writers back": Breakage(
        "if excess <= 0 or", "if True or", *_campaign("out of pace", "aimed=False pacing=True")
    ),
    "pacing does not hold samplers back": Breakage(
        "pacing.tolerance) <= 0",
        "pacing.tolerance) <= 1e9",
        *_campaign("out of pace", "aimed=False pacing=True"),
    ),
    "a sequence's padding is not cleared": Breakage(
        "!real && c <", "false && c <", *_campaign("wrong sequences", "episodes=True")
    ),
    "a chunk's padding is not cleared": Breakage(
        "memset(to, 0, (reading->request->n_step - steps) * size);",
        "",
        *_campaign("wrong chunks", "episodes=True"),
    ),
    "a stored-once break goes unnoticed": Breakage(
        "!continues(&appender", "false && !continues(&appender", *_campaign("torn", _STORED_ONCE)
    ),
    "the row before a stored-once break keeps no next_obs": Breakage(
        "(link || invalid) && awaits_successor(before)",
        "false && awaits_successor(before)",
        *_campaign("acknowledged and lost", _STORED_ONCE),
    ),
    "a snapshot keeps what was overwritten while it was copied": Breakage(
        "if not still_whole():",
        "if False:",
        *_campaign("wrong or missing in snapshots", "aimed=False snapshots=True ring=dropping"),
    ),
    "an update is taken whatever its stamp": Breakage(
        "(stamp & ~UPDATE_IS_BAD) == update_stamp(storage, row) &&",
        "stamp &&",
        *_campaign("torn", "mutable=64"),
    ),
    "a rank does not list the priorities that it sets": Breakage(
        "store_release(&own->listed, listed + count);",
        "",
        *_campaign("wrong priorities", "samplers=3"),
    ),
    "a sampler ignores a halt": Breakage(
        "return load_relaxed(&log->words[HALTED]);",
        "return (void)log, false;",
        *_campaign("reads past a halt", "guard=halt"),
    ),
    "a final's offset is not bounded": Breakage(
        "return present ? storage->log + offset : NULL;",
        "return (void)present, storage->log + offset;",
        ("-Pm", "pytest", "-qx", "tests/fuzz", "-k", "live_arena and finals"),
        r"ended with status -11",
    ),
}


def sources_in(folder):
    return [path for path in (folder / "shmbuf").rglob("*") if path.suffix in (".py", ".c", ".h")]


@contextlib.contextmanager
def _broken(folder, breakage):
    source, text = edited(sources_in(folder), breakage.old, breakage.new)
    built = (*(folder / "shmbuf").rglob("*.so"), *folder.rglob("*.o"))
    kept = {path: path.read_bytes() for path in (source, *built)}
    source.write_text(text)
    if source.suffix == ".c":
        compile_again(folder, source)
    elif source.suffix == ".h":
        compile_extension(folder)
    yield
    for path, content in kept.items():
        path.unlink()
        path.write_bytes(content)


def is_caught(name, folder):
    breakage = BREAKAGES[name]
    with _broken(folder, breakage):
        start = time.monotonic()
        done = subprocess.run(
            [sys.executable, *breakage.command],
            cwd=ROOT,
            env=environment_for(folder, PYTHONDONTWRITEBYTECODE="1", SHMBUF_TEST_FUZZ="1"),
            capture_output=True,
            text=True,
        )
        seconds = time.monotonic() - start
    output = done.stdout + done.stderr
    if done.returncode and (found := re.search(breakage.report, output, re.MULTILINE)):
        print(f"{name}: {' '.join(found[0].split())} after {seconds:.0f} s", flush=True)
        return True
    print(f"{name}: NOT CAUGHT\n{output}", flush=True)
    return False


def main():
    if not (chosen := [name for name in BREAKAGES if all(word in name for word in sys.argv[1:])]):
        sys.exit("no breakage has those words; they are:\n" + "\n".join(BREAKAGES))
    compile_extension(folder := copy_project("broken-on-purpose"))
    return int(sum(not is_caught(name, folder) for name in chosen) > 0)


if __name__ == "__main__":
    sys.exit(main())
