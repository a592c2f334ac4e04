"""Limits as the monitor and writers follow them, on the files of other machines."""

import gc
import os
import resource
import subprocess
import sys
from unittest import mock

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import eventually, run_to_end
from test_hidden_limits import beside_a_sibling, container_on_v1, strict_overcommit, two_nodes

import shmbuf
from shmbuf import Limit, ShmbufError
from shmbuf.arena import memory_monitor
from shmbuf.budget.limits.machine import Machine
from shmbuf.budget.limits.reader import LimitSource, native_reader
from shmbuf.format import words
from shmbuf.peers.job_limits import owners_limits
from shmbuf.testing import pretend_limits

MIB, GIB = 1 << 20, 1 << 30
TOP = "/sys/fs/cgroup"


class Owner:
    def __init__(self, memory_limit=None, on_mount=False, fixed_bytes=0):
        self.limits = memory_monitor.MonitoredLimits(
            "/dev/shm", on_mount=on_mount, memory_limit=memory_limit, fixed_bytes=fixed_bytes
        )
        self.reader = self.limits.new_reader()

    def refresh(self):
        self.reader = self.limits.new_reader() or self.reader

    def read(self, grown_bytes=0):
        return self.limits.describe(self.reader.read(grown_bytes))


def tightest(owner):
    """Returns the limit and the headroom by name. A usage that is unknown leaves none."""
    levels = [(0 if x.used_bytes is None else x.headroom_bytes, x) for x in owner.read()]
    levels = sorted((x for x in levels if x[1].known), key=lambda level: -level[0])
    return {limit.name: (limit.limit_bytes, headroom) for headroom, limit in levels}


@pytest.fixture
def searching_always(monkeypatch):
    monkeypatch.setattr(memory_monitor, "_SEARCH_PAUSE_SECONDS", (0, 0))


def full_of_dentries(tree):
    tree.container(8, heap=5, shmem=1)
    tree.write(f"{TOP}/memory.stat", f"active_file 0\ninactive_file 0\nshmem {GIB}\n"
               f"slab_reclaimable {3 * GIB}")  # fmt: skip


def slurm_job(tree):
    job = f"{TOP}/slurmstepd.scope/job_7"
    tree.member("0::/slurmstepd.scope/job_7/step_0", tree.v2_mount())
    tree.v2(job, heap=2, cache=3)
    tree.v2(f"{job}/step_0", heap=1)


@pytest.mark.parametrize(
    ("arrange", "names"),
    [
        (container_on_v1, {"cgroup", "hidden parent", "declared", "slurm", "host"}),
        (strict_overcommit, {"cgroup", "declared", "host", "commit"}),
        (full_of_dentries, {"cgroup", "declared", "host"}),
        (slurm_job, {"declared", "slurm", "host"}),
        (lambda tree: beside_a_sibling(tree, {"other": 3}), {"cgroup parent", "host"}),
        (lambda tree: two_nodes(tree, "1"), {"NUMA nodes", "host"}),
    ],
)
def test_the_monitor_follows_what_the_plan_reads(tree, monkeypatch, arrange, names):
    arrange(tree)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "5000" if "slurm" in names else "")
    declared = "9g" if "declared" in names else None
    planned = {
        x.name: (x.limit_bytes, x.headroom_bytes)
        for x in Machine(None).limits(declared)
        if x.name in names
    }
    assert tightest(Owner(declared)) == planned and planned.keys() == names
    for_writers = {source.limit.name for source in Machine(None).kernel_sources()}
    assert names - for_writers == names & {"declared", "slurm"}


@pytest.mark.parametrize("version", [1, 2])
def test_a_limit_that_is_set_lowered_or_lifted_shows_at_the_next_read(tree, version):
    top, write = (f"{TOP}/memory", tree.v1) if version == 1 else (TOP, tree.v2)
    mount = tree.v1_mount() if version == 1 else tree.v2_mount()
    tree.member("4:memory:/a" if version == 1 else "0::/a", mount)
    write(top)
    write(f"{top}/a")
    owner = Owner()
    for limit, expected in [(8, (8 * GIB, 5 * GIB)), (2, (2 * GIB, 0)), (None, None)]:
        write(top, limit, heap=2, shmem=1, cache=4)
        assert tightest(owner).get("cgroup parent") == expected


def test_a_limit_above_a_v1_container_that_is_set_later_shows(tree):
    tree.member("4:memory:/docker/a", tree.v1_mount("/docker/a"))
    tree.v1(f"{TOP}/memory", heap=1)
    owner = Owner()
    tree.v1(f"{TOP}/memory", heap=1, inherited=3)
    assert tightest(owner)["hidden parent"] == (3 * GIB, 2 * GIB)


DAMAGE = [b"", b"\n", b"\xff\xfe", b"-5\n", b"12 34\n", b"1e9\n", b"\0" * 9000, b"x" * 9000]


@pytest.mark.parametrize("damage", DAMAGE, ids=range(len(DAMAGE)))
@pytest.mark.parametrize(
    ("file", "left"), [("memory.max", 0), ("memory.current", 0), ("memory.stat", 2 * GIB)]
)
def test_a_damaged_file_never_looks_like_room(tree, file, left, damage):
    tree.container(8, heap=2, cache=4)
    owner = Owner()
    assert tightest(owner)["cgroup"] == (8 * GIB, 6 * GIB)
    tree.write(f"{TOP}/{file}", damage)
    assert tightest(owner)["cgroup"] == (8 * GIB, left)
    tree.container(8, heap=2, cache=4)
    assert tightest(owner)["cgroup"] == (8 * GIB, 6 * GIB)


def test_a_number_too_big_for_a_word_does_not_wrap_around(tree):
    tree.container(8, heap=7)
    owner = Owner()
    tree.write(f"{TOP}/memory.stat", f"active_file {2**64 + 5 * GIB}\ninactive_file 0")
    assert tightest(owner)["cgroup"] == (8 * GIB, GIB)
    tree.write(f"{TOP}/memory.current", 2**64 + 1)
    assert tightest(owner)["cgroup"] == (8 * GIB, 0)


def test_a_file_that_was_missing_is_read_once_it_is_there(tree):
    tree.container(8, heap=2)
    (tree.root / TOP[1:] / "memory.current").unlink()
    owner = Owner()
    assert tightest(owner)["cgroup"] == (8 * GIB, 0)
    tree.container(8, heap=2)
    assert tightest(owner)["cgroup"] == (8 * GIB, 6 * GIB)


def test_any_text_gives_a_headroom_within_the_limit(tree):
    tree.container(8, heap=2)
    owner = Owner()
    words = ["active_file", "inactive_file", "shmem", " ", ":", "\n", " kB", "9" * 11, "max", "\0"]

    @settings(max_examples=30)
    @given(st.sampled_from(["max", "current", "stat"]), st.lists(st.sampled_from(words)))
    def check(file, parts):
        tree.write(f"{TOP}/memory.{file}", "".join(parts).encode())
        assert all(left <= limit < 1 << 62 for limit, left in tightest(owner).values())

    check()


def test_every_level_of_a_deep_tree_is_read(tree):
    tree.member("0::" + "/a" * 40, tree.v2_mount())
    for depth in range(41):
        tree.v2(TOP + "/a" * depth, 10 + depth, heap=1)
    assert sorted(x.headroom_bytes // GIB for x in Owner().read()) == [*range(9, 50), 690]


def test_more_limits_than_the_reader_holds_are_refused():
    with pytest.raises(ShmbufError, match="too many cgroups"):
        native_reader([LimitSource(Limit("a", "memory", "", 1))] * 1000, "/")


def test_a_running_monitor_follows_a_move_to_another_cgroup(tree, searching_always):
    for size in (4, 6):
        tree.v2(f"{TOP}/{size}", size, heap=1)
    tree.member("0::/4", tree.v2_mount())
    specs = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field()}, 8)}
    with shmbuf.allocate(None, specs) as arena:
        segment = arena._ref.session().segment

        def caps():
            return [x.limit_bytes for x in owners_limits(segment)]

        eventually(lambda: 4 * GIB in caps())
        tree.member("0::/6", tree.v2_mount())
        eventually(lambda: 6 * GIB in caps() and 4 * GIB not in caps())


def test_a_pretence_counts_the_arena_and_outlasts_its_block():
    with pretend_limits(memory_limit="100MiB", memory_used="10MiB", shm_size="50MiB"):
        owner = Owner("80MiB", on_mount=True, fixed_bytes=MIB)

    def stated():
        owner.refresh()
        limits = owner.read(20 * MIB)
        pretended = [x for x in limits if x.source in ("pretend_limits", "memory_limit")]
        assert {"host", "mount"} <= {x.name for x in limits if x not in pretended}
        return {x.name: (x.limit_bytes / MIB, x.headroom_bytes / MIB) for x in pretended}

    assert stated() == {"cgroup": (100, 69), "declared": (80, 49), "mount": (50, 29)}
    with pretend_limits(memory_limit="60MiB", memory_used="10MiB"):
        assert stated() == {"cgroup": (60, 29), "declared": (80, 49), "mount": (50, 29)}


def test_the_mount_is_read_as_it_fills_and_is_resized(with_own_mounts):
    with_own_mounts("""
        from shmbuf.budget.limits.host import mount_source
        from shmbuf.budget.limits.reader import native_reader
        def level(reader):
            return [(x[1] / MIB, x[2] / MIB) for x in reader.read(0)]
        mount("size=8m")
        reader = native_reader([mount_source("/dev/shm")], "/dev/shm")
        assert level(reader) == [(8, 0)]
        with open("/dev/shm/other", "wb") as file:
            file.write(bytes(3 * MIB))
        assert level(reader) == [(8, 3)]
        subprocess.run(["mount", "--options-mode=ignore", "-o", "remount,size=4m", "/dev/shm"])
        assert level(reader) == [(4, 3)]
        mount("size=0")
        assert level(native_reader([mount_source("/dev/shm")], "/dev/shm")) == []
    """)


def test_a_writer_loads_no_planner_and_can_lose_its_descriptors():
    script = """if True:
        import os, sys
        from shmbuf.budget.limits.machine import writers_reader
        reader = writers_reader("/dev/shm", on_mount=False)
        assert "shmbuf.budget.plan" not in sys.modules
        before = [level[:2] for level in reader.read(0)]
        os.closerange(3, 1000)
        assert before == [level[:2] for level in reader.read(0) if level[2] >= 0] != []
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("spare", [0, 1, 2])
def test_running_out_of_descriptors_changes_no_limit(tree, searching_always, spare):
    tree.container(8, heap=2)
    run_to_end(run_out_of_descriptors, spare)


def run_out_of_descriptors(spare):
    gc.disable()  # so that in this process, which has no other thread, nothing closes a file
    owner, limits = Owner("7g"), resource.getrlimit(resource.RLIMIT_NOFILE)
    before = tightest(owner)
    free = [os.dup(0) for _ in range(spare + 1)]
    for descriptor in free:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (free[-1], limits[1]))
    try:
        with pretend_limits(memory_limit="100g"), pytest.raises(OSError, match="Too many open"):
            owner.refresh()
        during = tightest(owner)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    owner.refresh()
    assert tightest(owner) == during == before and before.keys() == {"cgroup", "declared", "host"}


def room_to_grow(mib_added=0):
    """Returns the MiB by which the monitor lets a buffer grow, and the rows that it holds."""
    spec = shmbuf.ReplaySpec({"x": shmbuf.Field(1022, "uint8")}, 10**7, min_capacity=10)
    with shmbuf.allocate(None, {"replay": spec}, cushion="64MiB") as arena:
        for _ in range(mib_added):
            arena.replay().add({"x": np.ones((1024, 1022), np.uint8)})
        return arena.replay()._state().control[words.ROOM] / MIB, len(arena.replay())


@pytest.mark.parametrize("where", ["v2", "v1", "host"])
def test_what_is_swapped_out_stops_growth_but_refuses_no_plan(tree, where):
    """These files stand still, as they do when all that a buffer adds is swapped out."""
    if where == "v2":
        tree.container(1, heap=0.9)
        tree.write(f"{TOP}/memory.swap.current", GIB)
    elif where == "v1":
        tree.member("4:memory:/", tree.v1_mount())
        tree.v1(f"{TOP}/memory", 1, heap=0.9)
        tree.write(f"{TOP}/memory/memory.stat", f"total_swap {GIB}")
    else:
        sizes = {"MemTotal": 1024, "MemAvailable": 102, "SwapTotal": 2048, "SwapFree": 1024}
        tree.write("/proc/meminfo", "\n".join(f"{k}: {mib << 10} kB" for k, mib in sizes.items()))
    assert 34 * 1024 < room_to_grow(60)[1] < 39 * 1024


def test_growth_leaves_room_for_the_lag_of_the_figure_for_the_cache(tree, monkeypatch):
    tree.container(1, heap=0.5, cache=0.25)
    monkeypatch.setattr("shmbuf.budget.limits.reader.COUNTERS_LAG_BYTES", 2 * MIB)
    before = room_to_grow()[0]
    monkeypatch.setattr("shmbuf.budget.limits.reader.COUNTERS_LAG_BYTES", 12 * MIB)  # 48 CPUs
    assert before - room_to_grow()[0] == pytest.approx(10, abs=0.5)


def test_an_arena_that_cannot_grow_keeps_none_of_the_limits_files_open(tree):
    def open_in_tree():
        return [x for x in psutil.Process().open_files() if x.path.startswith(str(tree.root))]

    tree.container(8, heap=2)
    with shmbuf.allocate(None, {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field()}, 8)}):
        eventually(lambda: not open_in_tree())


def test_the_last_call_still_comes_after_a_search_for_limits_has_failed(tree, monkeypatch):
    tree.container(8, heap=2)
    specs, calls = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field()}, 8)}, []
    with shmbuf.allocate(None, specs, on_low_memory=calls.append):
        failing = mock.Mock(side_effect=shmbuf.SchemaError("not a size"))
        monkeypatch.setattr(memory_monitor.MonitoredLimits, "new_reader", failing)
        eventually(lambda: failing.called)
        tree.write(f"{TOP}/memory.current", 8 * GIB)
        eventually(lambda: calls)
