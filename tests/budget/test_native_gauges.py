"""The native gauges against the plan's readings, on the files of other machines."""

import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_hidden_limits import beside_a_sibling, container_on_v1, strict_overcommit, two_nodes

from shmbuf import ShmbufError, _native
from shmbuf.budget import native_gauges
from shmbuf.budget.limits.machine import Machine
from shmbuf.budget.native_gauges import OwnersGauges, writers_gauges
from shmbuf.testing import pretend_limits

MIB, GIB = 1 << 20, 1 << 30
TOP = "/sys/fs/cgroup"


def owners(directory="/dev/shm", memory_limit=None, on_mount=False, fixed_bytes=0):
    return OwnersGauges(
        directory, on_mount=on_mount, memory_limit=memory_limit, fixed_bytes=fixed_bytes
    )


def writers():
    return writers_gauges("/dev/shm", on_mount=False)


def tightest(native, elastic_bytes=0):
    """Returns the limit and the headroom by name."""
    levels = sorted(native.read(elastic_bytes), key=lambda level: -level[2])
    return {name: (limit, headroom) for name, limit, headroom, _, _ in levels}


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
def test_they_read_what_the_plan_reads(tree, monkeypatch, arrange, names):
    arrange(tree)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "5000" if "slurm" in names else "")
    declared = "9g" if "declared" in names else None
    planned = {
        x.name: (x.limit_bytes, x.headroom_bytes)
        for x in Machine(None).limits(declared)
        if x.name in names
    }
    native = owners(memory_limit=declared).native
    assert tightest(native) == planned and planned.keys() == names
    stated = {name for name, *_, is_stated in native.read(0) if is_stated}
    assert stated == names & {"declared", "slurm"}
    assert tightest(writers()).keys() == names - stated


@pytest.mark.parametrize("version", [1, 2])
def test_a_limit_that_is_set_lowered_or_lifted_shows_at_the_next_read(tree, version):
    top, write = (f"{TOP}/memory", tree.v1) if version == 1 else (TOP, tree.v2)
    mount = tree.v1_mount() if version == 1 else tree.v2_mount()
    tree.member("4:memory:/a" if version == 1 else "0::/a", mount)
    write(top)
    write(f"{top}/a")
    native = writers()
    for limit, expected in [(8, (8 * GIB, 5 * GIB)), (2, (2 * GIB, 0)), (None, None)]:
        write(top, limit, heap=2, shmem=1, cache=4)
        assert tightest(native).get("cgroup parent") == expected


def test_a_limit_above_a_v1_container_that_is_set_later_shows(tree):
    tree.member("4:memory:/docker/a", tree.v1_mount("/docker/a"))
    tree.v1(f"{TOP}/memory", heap=1)
    both = [writers(), owners().native]
    tree.v1(f"{TOP}/memory", heap=1, inherited=3)
    assert [tightest(each)["hidden parent"] for each in both] == [(3 * GIB, 2 * GIB)] * 2


DAMAGE = [b"", b"\n", b"\xff\xfe", b"-5\n", b"12 34\n", b"1e9\n", b"\0" * 9000, b"x" * 9000]


@pytest.mark.parametrize("damage", DAMAGE, ids=range(len(DAMAGE)))
@pytest.mark.parametrize(
    ("file", "left"), [("memory.max", 0), ("memory.current", 0), ("memory.stat", 2 * GIB)]
)
def test_a_damaged_file_never_looks_like_room(tree, file, left, damage):
    tree.container(8, heap=2, cache=4)
    native = writers()
    assert tightest(native)["cgroup"] == (8 * GIB, 6 * GIB)
    tree.write(f"{TOP}/{file}", damage)
    assert tightest(native)["cgroup"] == (8 * GIB, left)
    tree.container(8, heap=2, cache=4)
    assert tightest(native)["cgroup"] == (8 * GIB, 6 * GIB)


def test_a_number_too_big_for_a_word_does_not_wrap_around(tree):
    tree.container(8, heap=7)
    native = writers()
    tree.write(f"{TOP}/memory.stat", f"active_file {2**64 + 5 * GIB}\ninactive_file 0")
    assert tightest(native)["cgroup"] == (8 * GIB, GIB)
    tree.write(f"{TOP}/memory.current", 2**64 + 1)
    assert tightest(native)["cgroup"] == (8 * GIB, 0)


def test_a_file_that_was_missing_is_read_once_it_is_there(tree):
    tree.container(8, heap=2)
    (tree.root / TOP[1:] / "memory.current").unlink()
    native = writers()
    assert tightest(native)["cgroup"] == (8 * GIB, 0)
    tree.container(8, heap=2)
    assert tightest(native)["cgroup"] == (8 * GIB, 6 * GIB)


def test_any_text_gives_a_headroom_within_the_limit(tree):
    tree.container(8, heap=2)
    native = writers()
    words = ["active_file", "inactive_file", "shmem", " ", ":", "\n", " kB", "9" * 11, "max", "\0"]

    @settings(max_examples=30)
    @given(st.sampled_from(["max", "current", "stat"]), st.lists(st.sampled_from(words)))
    def check(file, parts):
        tree.write(f"{TOP}/memory.{file}", "".join(parts).encode())
        assert all(headroom <= limit < 1 << 62 for _, limit, headroom, _, _ in native.read(0))

    check()


def test_of_more_limits_than_fit_the_tightest_are_kept(tree):
    tree.member("0::" + "/a" * 40, tree.v2_mount())
    for depth in range(41):
        tree.v2(TOP + "/a" * depth, 10 + depth, heap=1)
    assert sorted(level[2] // GIB for level in writers().read(0)) == list(range(9, 41))


def test_more_gauges_than_the_table_holds_are_refused():
    with pytest.raises(ShmbufError, match="too many cgroups"):
        _native.Gauges().configure("/", [("a", 1, 0, 0, False, False, ())] * 1000)


def test_a_refresh_follows_a_move_to_another_cgroup_beside_readers(tree, monkeypatch):
    monkeypatch.setattr(native_gauges, "_LEAST_SECONDS_BETWEEN_SURVEYS", 0)
    monkeypatch.setattr(native_gauges, "_SURVEYS_SHARE_OF_A_CORE", 1e9)
    for size in (4, 6):
        tree.v2(f"{TOP}/{size}", size, heap=1)
    tree.member("0::/4", tree.v2_mount())
    gauges, done = owners(), threading.Event()
    descriptors = len(os.listdir("/proc/self/fd"))

    def read():
        while not done.is_set():
            assert tightest(gauges.native)["cgroup"] in [(4 * GIB, 3 * GIB), (6 * GIB, 5 * GIB)]

    def move(size):
        tree.member(f"0::/{size}", tree.v2_mount())
        gauges.refresh()
        assert tightest(gauges.native)["cgroup"][0] == size * GIB

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read)
        try:
            for size in (6, 4) * 10:
                move(size)
        finally:
            done.set()
    reader.result()
    move(6)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_pretence_counts_the_arena_and_outlasts_its_block():
    with pretend_limits(memory_limit="100MiB", memory_used="10MiB", shm_size="50MiB"):
        gauges = owners(memory_limit="80MiB", on_mount=True, fixed_bytes=MIB)

    def stated():
        gauges.refresh()
        levels = gauges.native.read(20 * MIB)
        assert {"host", "mount"} <= {name for name, *_, is_stated in levels if not is_stated}
        return {x[0]: (x[1] / MIB, x[2] / MIB, x[3]) for x in levels if x[4]}

    others = {"declared": (80, 49, False), "mount": (50, 29, True)}
    assert stated() == {"cgroup": (100, 69, False), **others}
    with pretend_limits(memory_limit="60MiB", memory_used="10MiB"):
        assert stated() == {"cgroup": (60, 29, False), **others}


def test_the_mount_is_read_as_it_fills_and_is_resized(with_own_mounts):
    with_own_mounts("""
        from shmbuf.budget.native_gauges import writers_gauges
        mount("size=8m")
        native = writers_gauges("/dev/shm", on_mount=True)
        def level():
            return [(x[1] / MIB, x[2] / MIB) for x in native.read(0) if x[3]]
        assert level() == [(8, 8)]
        with open("/dev/shm/other", "wb") as file:
            file.write(bytes(3 * MIB))
        assert level() == [(8, 5)]
        subprocess.run(["mount", "--options-mode=ignore", "-o", "remount,size=4m", "/dev/shm"])
        assert level() == [(4, 1)]
        mount("size=0")
        assert not any(x[3] for x in writers_gauges("/dev/shm", on_mount=True).read(0))
    """)


def test_a_mount_that_cannot_be_read_has_no_room(tmp_path):
    assert tightest(writers_gauges(str(tmp_path / "gone"), on_mount=True))["mount"] == (0, 0)


def test_a_writer_loads_no_planner_and_can_lose_its_descriptors():
    script = """if True:
        import os, sys
        from shmbuf.budget.native_gauges import writers_gauges
        native = writers_gauges("/dev/shm", on_mount=False)
        assert not [m for m in sys.modules if m.endswith(("job_usage", "budget.planning"))]
        before = [level[:2] for level in native.read(0)]
        os.closerange(3, 1000)
        assert before == [level[:2] for level in native.read(0) if level[2]] != []
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("spare", [0, 1, 2])
def test_running_out_of_descriptors_changes_no_gauge(tree, monkeypatch, spare):
    monkeypatch.setattr(native_gauges, "_LEAST_SECONDS_BETWEEN_SURVEYS", 0)
    monkeypatch.setattr(native_gauges, "_SURVEYS_SHARE_OF_A_CORE", 1e9)
    tree.container(8, heap=2)
    gauges, limits = owners(memory_limit="7g"), resource.getrlimit(resource.RLIMIT_NOFILE)
    before = tightest(gauges.native)
    free = [os.dup(0) for _ in range(spare + 1)]
    for descriptor in free:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (free[-1], limits[1]))
    try:
        gauges.refresh()
        with pretend_limits(memory_limit="100g"):  # which needs a new table
            gauges.refresh()
        during = tightest(gauges.native)
        with pytest.raises(OSError, match="Too many open files"):
            writers()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert during == before and before.keys() == {"cgroup", "declared", "host"}
