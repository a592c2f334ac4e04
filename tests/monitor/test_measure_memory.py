"""What ``shmbuf measure`` counts. tests/kernel/measured_jobs.py holds it against the kernel."""

import random
import re
import subprocess

import pytest
from measure_kit import MIB, measured, program, run

import shmbuf
from shmbuf.cli.measure.allowance import Allowance
from shmbuf.cli.measure.meter import MOST_ENDED_PROCESSES, MOST_POINTS, Usage, UsageHistory

exhaustive = pytest.mark.exhaustive
ALLOCATE = """
        import shmbuf
        spec = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field(4096, "uint8")}, 16384, writers=2)}
"""


def near(size, mebibytes, above):
    return 0.97 * mebibytes * MIB <= size <= (mebibytes + above) * MIB


@pytest.mark.parametrize("backing", ["shm", pytest.param("anonymous", marks=exhaustive)])
@pytest.mark.exhaustive
def test_an_arena_counts_once_beside_each_heap(backing, shm_dir):
    report = measured(f"""{ALLOCATE}
        early = heap(40)
        hold()
        with shmbuf.allocate("run", spec, backing={backing!r}) as arena:
            def actor():
                replay, rows = arena.replay(), memoryview(bytes(MIB)).cast("B", (256, 4096))
                for _ in range(32):
                    replay.add({{"x": rows}})
                own = heap(30)
                os.write(readying, b".")
                os.read(end, 1)
            (ready, readying), (end, ending) = os.pipe(), os.pipe()
            actors = [child(actor), child(actor)]
            os.read(ready, 1), os.read(ready, 1)
            hold()
            os.write(ending, b"..")
            for pid in actors:
                assert os.waitpid(pid, 0)[1] == 0
    """)
    (arena,) = report["arenas"]
    assert arena["name"] == "run" and near(arena["size_bytes"], 64, 3)
    assert report["arena_bytes"] == arena["size_bytes"] and report["other_shared_bytes"] < MIB
    assert near(report["heap_bytes"], 40 + 2 * 30, 50)
    at_peak = [p for p in report["processes"] if p["bytes_at_peak"] is not None]
    assert report["heap_bytes"] == sum(p["bytes_at_peak"] for p in at_peak)
    names = [p["name"] for p in at_peak]
    assert "shmbuf's clean-up process" in names
    forks = [name.startswith("fork of python") for name in names if "clean-up" not in name]
    assert forks == [0, 1, 1]
    parts = ("arena", "other_shared", "heap", "library", "kernel")
    assert report["peak_bytes"] == sum(report[f"{part}_bytes"] for part in parts)
    assert near(report["reserve_bytes"], 2 * 30, 35)
    assert report["directory"] == shm_dir
    assert (report["mount_bytes"] > arena["size_bytes"]) == (backing == "shm")
    limits = {
        "memory_limit": report["memory_limit_bytes"],
        "shm_size": report["mount_bytes"] or "64m",
    }
    spec = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field(4096, "uint8")}, 16384, writers=2)}
    plan = shmbuf.plan(
        spec, reserve=report["reserve_bytes"], backing=backing, elsewhere=True, **limits
    )
    assert plan.verdict == "ok", str(plan)


@exhaustive
@pytest.mark.parametrize("backing", ["shm", "anonymous"])
@pytest.mark.parametrize("keep", [False, True])
def test_untouched_pages_count_for_as_long_as_the_arena_lives(backing, keep, monkeypatch):
    monkeypatch.setenv("SHMBUF_HUGE_PAGES", "0")
    try:
        report = measured(f"""{ALLOCATE}
        with shmbuf.allocate("run", spec, backing={backing!r}, keep={keep}):
            hold()
        later = heap(32)
        hold()
    """)
    finally:
        if keep:
            shmbuf.unlink("run")
    assert near(report["arena_bytes"], 64, 3)
    assert (report["heap_bytes"] > 40 * MIB) == keep


@exhaustive
def test_other_shared_memory_counts_by_its_pages_and_mapped_data_does_not(shm_dir, tmp_path):
    if subprocess.check_output(["stat", "-fc%T", tmp_path], text=True).strip() == "tmpfs":
        pytest.skip("the data has to be on a disk")
    report = measured(f"""
        os.posix_fallocate(os.memfd_create("never mapped"), 0, 16 * MIB)
        sparse = open("{shm_dir}/sparse", "w+b")
        sparse.truncate(1024 * MIB)
        os.posix_fallocate(sparse.fileno(), 0, 16 * MIB)
        views = [mmap.mmap(sparse.fileno(), 0), mmap.mmap(-1, 1024 * MIB)]
        views[1][: 16 * MIB : 4096] = bytes(4096)
        data = open("{tmp_path}/data", "w+b")
        data.truncate(200 * MIB)
        (mapped := mmap.mmap(data.fileno(), 0))[::4096]
        hold()
    """)
    assert near(report["other_shared_bytes"], 48, 4) and report["peak_bytes"] < 90 * MIB
    assert report["arenas"] == [] and report["reserve_bytes"] is None


@exhaustive
@pytest.mark.parametrize("written", [0, 40])
def test_what_forks_share_counts_once_until_they_write_to_it(written):
    report = measured(f"""
        shared = heap(80)
        def worker():
            time.sleep(0.3)
            shared[: {written} * MIB : 4096] = bytes({written} * 256)
            hold()
        for pid in [child(worker) for _ in range(4)]:
            os.waitpid(pid, 0)
    """)
    assert near(report["heap_bytes"], 80 + 4 * written, 20)


@exhaustive
def test_short_lived_children_invent_no_peak_and_leave_a_bounded_report():
    report = measured("""
        shared = heap(100)
        for _ in range(12):
            for pid in [child(lambda: time.sleep(0.3)) for _ in range(40)]:
                subprocess.run(["true"])
                os.waitpid(pid, 0)
    """)
    assert near(report["heap_bytes"], 100, 60)
    assert report["processes_seen"] > 40
    assert len(report["processes"]) <= 2 * (MOST_ENDED_PROCESSES + 42)


@exhaustive
@pytest.mark.parametrize("then", ["hold()", "pass", "os.kill(os.getpid(), 9)"])
def test_a_spike_between_two_samples_counts(then):
    """The command is stopped meanwhile, so that no sample can see it."""
    source = f"""
        hold()
        command = os.getppid()
        subprocess.Popen(["sh", "-c", f"sleep 1; kill -CONT {{command}}"])
        os.kill(command, signal.SIGSTOP)
        heap(100)
        {then}
    """
    assert near(measured(source, 137 if "kill" in then else 0)["heap_bytes"], 100, 12)


@exhaustive
def test_orphans_are_followed_after_the_command_and_strangers_are_not():
    with subprocess.Popen(program("own = heap(100); time.sleep(60)")) as stranger:
        try:
            source = """
                def orphan():
                    os.setsid()
                    time.sleep(0.5)
                    own = heap(60)
                    hold()
                child(lambda: child(orphan))
                sys.exit(3)
            """
            report = measured(source, 3)
        finally:
            stranger.kill()
    assert near(report["heap_bytes"], 60, 15) and report["still_running"] == []


@exhaustive
def test_what_a_hundred_forks_copy_is_found_within_seconds():
    report = measured("""
        shared, (end, ending) = heap(64), os.pipe()
        def worker():
            shared[: 2 * MIB : 4096] = bytes(512)
            os.read(end, 1)
        for _ in range(100):
            child(worker)
        time.sleep(8)
        os.write(ending, bytes(100))
    """)
    assert near(report["heap_bytes"], 64 + 100 * 2, 150) and report["notes"] == []


@exhaustive
def test_hundreds_of_processes_take_a_few_lines():
    done = run("--", "sh", "-c", "for n in $(seq 300); do sleep 8 & done; wait")
    counts = re.findall(r"(\d+) x  sleep 8", done.stdout)
    assert counts == ["300"] and len(done.stdout.splitlines()) < 30


def test_the_timeline_of_a_week_is_short_and_keeps_its_spikes():
    timeline, draw = UsageHistory(), random.Random(0)
    for second in range(0, 7 * 86400, 20):
        timeline.add(Usage(second, heap_bytes={1000: 900, 500_000: 800}.get(second, draw.random())))
    assert MOST_POINTS // 4 < len(timeline.points) <= MOST_POINTS
    spikes = [(point.seconds, point.heap_bytes) for point in timeline.points if point.total_bytes]
    assert spikes == [(1000, 900), (500_000, 800)]


@pytest.mark.parametrize("cost", [0.0001, 0.5])
def test_an_allowance_keeps_work_to_its_share(cost, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    allowance = Allowance(0.01, 0.02)
    now[0] = idle = 1e5  # which saves up no more than a burst
    while now[0] < idle + 2000 * cost / 0.01:
        allowance.spend(cost)
        now[0] += allowance.seconds_in_debt()
    assert allowance.spent == pytest.approx(0.02 + 0.01 * (now[0] - idle), rel=0.01)


@exhaustive
def test_a_last_spike_counts_although_the_command_has_a_large_parent():
    ballast = b"x" * (200 << 20)  # which the command's own ru_maxrss inherits
    test_a_spike_between_two_samples_counts("pass")
    del ballast
