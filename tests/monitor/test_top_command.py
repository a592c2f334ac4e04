import contextlib
import gc
import io
import json
import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from click.testing import CliRunner
from processes import eventually, running
from rich.console import Console

import shmbuf
from shmbuf import BatchSpec, Field, Guard, Pacing, ReplaySpec, RingSpec, StepTracker, WeightsSpec
from shmbuf.cli import _shmbuf
from shmbuf.cli.top.screen import draw
from shmbuf.cli.top.watcher import Watcher
from shmbuf.format import words
from shmbuf.memory.names import Address
from shmbuf.memory.segment import Segment
from shmbuf.peers.job_limits import owners_limits
from shmbuf.testing import pretend_limits

MIB = 1 << 20
X = {"x": Field()}
SPECS = {
    "replay": ReplaySpec(X, 1000),
    "batches": BatchSpec("replay", 4),
    "ring": RingSpec(X, 3, when_full="drop_oldest"),
    "policy": WeightsSpec(X),
}


def watch(arena):
    return Watcher(Segment.open(Address(arena.directory, arena.name)))


def top(*arguments, status=0):
    result = CliRunner().invoke(_shmbuf, ["top", *arguments, "--interval", "0.1"])
    assert result.exit_code == status, result.output
    return result.output


def screen(report, **options):
    console = Console(width=80, file=io.StringIO())
    console.print(draw(report, **options))
    return console.file.getvalue().splitlines()


def row(lines, start):
    return next(line for line in lines if line.startswith(start)).split()


def publish(arena, count=1):
    for _ in range(count):
        with arena.ring().write(timeout=60):
            pass


def test_rates_cover_the_interval_and_totals_the_run():
    with shmbuf.allocate("run", SPECS) as arena:
        arena.replay().add({"x": np.zeros(150)})
        watcher = watch(arena)
        arena.replay().add({"x": np.zeros(100)})
        arena.replay().sample(400)
        publish(arena, 5)
        report = watcher.report()
        flat = arena.stats(flat=True)
    replay = report.buffers["replay"]
    assert replay.written_per_second * report.interval_seconds == pytest.approx(100)
    assert replay.read_per_second * report.interval_seconds == pytest.approx(400)
    assert (replay.samples_per_insert, replay.totals.held) == (4, 250)
    assert (report.bottleneck.side, report.bottleneck.reason) == (
        "learner",
        "40% of ring are dropped unread",
    )
    lines = screen(report)
    assert row(lines, "replay")[1:4] == ["25%", "1k", "rows"]
    assert row(lines, "ring")[7] == "2"
    assert (flat["replay/held"], flat["replay/samples_per_insert"]) == (250, 1.6)
    assert (flat["ring/dropped"], flat["guard/findings"]) == (2, 0)
    assert {type(value) for value in flat.values()} == {float}


def test_watching_changes_no_byte_and_adds_no_peer(shm_dir):
    with shmbuf.allocate("run", SPECS, keep=True) as arena:
        arena.replay().add({"x": np.zeros(10)})
        publish(arena)
    with open(f"{shm_dir}/shmbuf.run", "rb") as file:
        before = file.read()
        assert "nothing is being written or read" in top("run", "--once")
        assert json.loads(top("run", "--json"))["peers"] == []
        assert os.pread(file.fileno(), len(before), 0) == before


PACED = ReplaySpec(X, 100, pacing=Pacing(samples_per_insert=1, tolerance=2))


@pytest.mark.parametrize(
    ("specs", "work", "side"),
    [
        ({"ring": RingSpec(X, 2)}, lambda arena: publish(arena, 3), "learner"),
        ({"ring": RingSpec(X, 2)}, lambda arena: arena.ring().read(), "actors"),
        ({"r": PACED}, lambda a: [a.replay().add_one({"x": 0.0}) for _ in range(9)], "learner"),
        (SPECS, lambda arena: next(arena.batches()), "actors"),
        (SPECS, lambda arena: arena.weights().read(), "learner"),
    ],
)
def test_the_bottleneck_is_the_side_that_is_waited_for(specs, work, side):
    with shmbuf.allocate(None, specs) as arena, running(work, arena):
        watcher = watch(arena)
        # While a packer is only starting, it is rightly blamed for the learner's wait.
        eventually(lambda: time.sleep(0.15) or watcher.report().bottleneck.side == side)


def test_a_learner_that_waits_for_a_fed_packer_is_bound_by_sampling():
    specs = {"replay": ReplaySpec({"x": Field(64)}, 100), "batches": BatchSpec("replay", 20_000)}
    with shmbuf.allocate(None, specs) as arena:
        arena.replay().add({"x": np.zeros((100, 64))})
        watcher, batches = watch(arena), arena.batches()
        found = eventually(
            lambda: [next(batches) for _ in range(9)] and watcher.report().bottleneck.side
        )
    assert found == "sampling"


def test_ten_attached_processes_count_the_data_once():
    size = 96 * MIB
    ready = multiprocessing.get_context("fork").Barrier(11)

    def touch_everything(arena):
        np.frombuffer(arena._ref.session().segment.mapping, np.uint8)[::4096].sum()
        ready.wait(60)
        signal.pause()

    gc.collect()  # or it might shrink this heap meanwhile, or make every child copy it
    inherited = np.ones(size, np.uint8)
    with (
        shmbuf.allocate(None, {"ring": RingSpec({"x": Field(size, "uint8")}, 1)}) as arena,
        shmbuf.attach(arena.name),
        contextlib.ExitStack() as children,
    ):
        alone = watch(arena).report()
        for _ in range(10):
            children.enter_context(running(touch_everything, arena))
        ready.wait(60)
        report = watch(arena).report()
    assert len(report.peers) == 12
    assert size <= report.arena_bytes == alone.arena_bytes < size + 4 * MIB
    assert inherited.nbytes < alone.heaps_bytes == alone.peers[0].memory_bytes
    assert alone.heaps_bytes * 0.9 < report.heaps_bytes < alone.heaps_bytes + 2 * size
    assert report.to_dict()["memory_bytes"] == report.arena_bytes + report.heaps_bytes
    short = screen(report, most_lines=18)
    assert len(short) <= 18
    assert any("more, 0 of them dead" in line for line in short)
    assert row(short, "owner")[1] == str(os.getpid())


def busy_actor(arena):
    tracker, replay = StepTracker(arena), arena.replay()
    while True:
        with tracker:
            replay.add_one({"x": 1.0})


def test_a_peer_shows_its_role_cpu_and_steps_and_then_its_death():
    with shmbuf.allocate(None, SPECS) as arena, running(busy_actor, arena) as actor:
        arena.replay().sample(1, timeout=60)
        watcher = watch(arena)

        def stepping():
            time.sleep(0.1)
            peers = watcher.report().peers
            return peers[1].steps_per_second and peers[1].cpu_percent and peers

        learner, peer = eventually(stepping)
        assert (learner.roles, learner.steps) == (("learner", "owner"), None)
        assert (peer.roles, peer.peer.pid) == (("actor",), actor.pid)
        assert 0 < peer.mean_step_seconds < 1
        assert MIB / 8 < peer.memory_bytes <= peer.peak_memory_bytes
        actor.kill()
        actor.join()
        assert row(screen(watcher.report()), "actor")[1:5] == [str(actor.pid), "DEAD", "-", "-"]


def test_a_pid_from_another_namespace_is_never_looked_up():
    with shmbuf.allocate(None, SPECS) as arena:
        arena._ref.session().entry[words.PEER_PID_NAMESPACE] = 1
        (peer,) = watch(arena).report().peers
        assert (peer.cpu_percent, peer.memory_bytes) == (None, None)
        own = StepTracker(arena).stats()
        (peer,) = watch(arena).report().peers
        assert (peer.cpu_percent, peer.memory_bytes) == (own.cpu_percent, own.memory_bytes)


def test_the_memory_limits_are_the_jobs_and_not_the_viewers():
    def job():
        with pretend_limits(memory_limit="8GiB", memory_used="6GiB"), shmbuf.allocate("run", SPECS):
            signal.pause()

    with running(job), shmbuf.attach("run", timeout=60) as arena:
        segment = arena._ref.session().segment
        eventually(lambda: any(limit.used_bytes for limit in owners_limits(segment)))
        limits = json.loads(top("run", "--json"))["limits"]
        assert (limits[0]["name"], limits[-1]["name"]) == ("cgroup", "mount")
        assert limits[0]["headroom_bytes"] == pytest.approx(2 << 30, rel=0.002)
        assert row(top("run", "--once").splitlines(), "cgroup")[-2:] == ["2.00", "GiB"]


def test_findings_and_a_dead_guard_show_and_long_odd_names_keep_to_80_columns(tmp_path):
    key = "[bold]\x1b[2J" + "long" * 40
    guard = Guard(dump_dir=tmp_path)
    with shmbuf.allocate("run", {key: ReplaySpec(X, 10)}, guard=guard, keep=True) as arena:
        arena.replay().add({"x": np.array([np.nan, 1, np.inf])})
        eventually(lambda: len(arena.guard_events()) == 2)
        eventually(lambda: arena.guard_events()[0].dump)
    report = json.loads(top("run", "--json"))
    assert (report["buffers"][key]["findings"], report["guard"]["alive"]) == (2, False)
    assert os.path.dirname(report["dump"]) == str(tmp_path)
    lines = screen(watch(arena).report())
    assert "guard: quarantine, DEAD" in lines[0]
    assert lines[2].startswith("Latest bad: inf in x")
    assert max(map(len, lines)) <= 80
    assert "\x1b" not in "".join(lines)
    assert row(lines, "[bold]")[1:] == [
        "30%",
        "10",
        "rows",
        "0",
        "0",
        "-",
        "-",
        "0%",
        "0%",
        "0",
        "2",
    ]


def test_an_ascii_terminal_gets_a_report_too():
    with shmbuf.allocate("run", {"long" * 40: ReplaySpec(X, 10)}):
        arguments = ["top", "run", "--once", "--interval", "0.1"]
        result = CliRunner(charset="ascii").invoke(_shmbuf, arguments)
    assert result.exit_code == 0
    assert "HEADROOM" in result.output


def test_a_wrong_name_lists_the_arenas_there():
    with shmbuf.allocate("run1", SPECS):
        assert "run1" in top("run2", "--once", status=1)


@pytest.mark.parametrize("ending", ["closed", "killed", "interrupted"])
@pytest.mark.exhaustive
def test_the_live_view_leaves_with_the_job_and_restores_the_terminal(ending):
    def job():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with shmbuf.allocate("run", SPECS):
            allocated.value = True
            while True:
                time.sleep(0.05)  # `pause` would miss a signal that came just before it

    allocated = multiprocessing.get_context("fork").RawValue("b")
    command = [sys.executable, "-m", "shmbuf", "top", "run", "--interval=0.1", "--timeout=60"]
    with running(job) as owner:
        ours, theirs = pty.openpty()
        environment = {**os.environ, "TERM": "xterm"}
        viewer = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)
        try:
            shown = b""
            while b"HEADROOM" not in shown:
                shown += os.read(ours, 4096)
            eventually(lambda: allocated.value)
            if ending == "interrupted":
                viewer.send_signal(signal.SIGINT)
            else:
                os.kill(owner.pid, signal.SIGTERM if ending == "closed" else signal.SIGKILL)
            with contextlib.suppress(OSError):  # which is how a terminal's end of file comes
                while chunk := os.read(ours, 4096):
                    shown += chunk
            assert viewer.wait(30) == (ending == "killed")
        finally:
            viewer.kill()
            viewer.wait()
            os.close(ours)
    _, restored, last_words = shown.partition(b"\x1b[?1049l")
    assert restored
    assert {"closed": b"has closed it", "killed": b"died", "interrupted": b""}[ending] in last_words
    assert b"Traceback" not in shown


def test_each_lane_and_the_rows_lost_are_shown():
    spec = shmbuf.ReplaySpec({"x": shmbuf.Field()}, 200, writers=2)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        arena.replay().add({"x": np.zeros(150)}, valid=np.arange(150) >= 50)
        shown, report = top(arena.name, "--once"), json.loads(top(arena.name, "--json"))
    assert "100% of held, 100% of added" in shown and "0% of added, no writer" in shown
    assert "replay rows: 50 unsampleable" in shown
    assert [lane["held"] for lane in report["buffers"]["replay"]["lanes"]] == [100, 0]
