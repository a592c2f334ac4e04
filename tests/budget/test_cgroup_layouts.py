"""Every way in which a memory cgroup is laid out, each as a tree of files."""

import os
import random

import pytest

from shmbuf.budget.limits.machine import current_limits

GIB = 1 << 30
TOP = "/sys/fs/cgroup"
V1 = f"{TOP}/memory"


def memory_limits():
    return [x for x in current_limits() if x.kind == "memory" and x.name != "host"]


def headrooms():
    return {x.source: x.headroom_bytes / GIB for x in memory_limits()}


def assert_unknown(reason):
    [limit] = memory_limits()
    assert (limit.known, limit.limit_bytes, limit.headroom_bytes) == (False, None, None)
    assert reason in limit.note


def test_a_hybrid_host_has_memory_on_v1(tree):
    mounts = [tree.v2_mount(point=f"{TOP}/unified"), tree.v1_mount("/", f"{TOP}/cpu", "cpu")]
    tree.member("0::/a/b\n5:name=memory_x:/c\n4:hugetlb,memory:/a/b", *mounts, tree.v1_mount())
    tree.v2(f"{TOP}/unified/a/b", 1)
    tree.v1(f"{V1}/a", 8, heap=2, shmem=1, cache=4)
    tree.v1(f"{V1}/a/b", heap=1, inherited=8)
    assert headrooms() == {f"{V1}/a/memory.limit_in_bytes": 5}


def test_siblings_make_a_larger_parent_the_tighter_limit(tree):
    tree.member("0::/user.slice/x.scope", tree.v2_mount())
    tree.v2(f"{TOP}/user.slice", 16, heap=15)
    tree.v2(f"{TOP}/user.slice/x.scope", 8, heap=1)
    assert headrooms() == {
        f"{TOP}/user.slice/x.scope/memory.max": 7,
        f"{TOP}/user.slice/memory.max": 1,
    }


@pytest.mark.parametrize("child", ["", "/sub"])
def test_docker_on_v1_mounts_its_own_cgroup(tree, child):
    tree.member(f"4:memory:/docker/ID{child}", tree.v1_mount("/docker/ID"))
    tree.v1(f"{V1}/sub", inherited=4)
    tree.v1(V1, 4, heap=1)
    assert headrooms() == {f"{V1}/memory.limit_in_bytes": 3}


def test_docker_on_v2_has_a_namespace(tree):
    tree.container(4, heap=1, cache=2)
    assert headrooms() == {f"{TOP}/memory.max": 3}


def test_v1_gives_away_a_hidden_parent(tree):
    tree.member("4:memory:/kubepods/pod/ID", tree.v1_mount("/kubepods/pod/ID"))
    tree.v1(V1, heap=1, inherited=6)
    assert headrooms() == {f"{V1}/memory.stat": 5}


def test_a_privileged_pod_sees_the_whole_tree_and_colons_in_names(tree):
    path = "/kubepods.slice/pod1.slice:cri-containerd:abc"
    tree.member(f"0::{path}", tree.v2_mount())
    tree.v2(f"{TOP}/kubepods.slice")
    tree.v2(TOP + path, 2)
    assert headrooms() == {f"{TOP}{path}/memory.max": 2}


def test_escapes_are_decoded_once_in_mountinfo_and_never_in_the_path(tree):
    windows = r"9 1 0:5 / /mnt/c rw - 9p C:\134Program\040Files rw,path=C:\Program Files - x"
    mount = tree.v2_mount(r"/a\134040b", r"/my\040cgroup")
    tree.member("0::/a\\040b/x\\x2dy\udcff", "junk", windows, mount)
    tree.v2("/my cgroup/x\\x2dy\udcff", 3)
    assert list(headrooms().values()) == [3]


def test_a_mount_root_matches_by_whole_components(tree):
    tree.member("0::/foo/job", tree.v2_mount("/fo", "/wrong"), tree.v2_mount("/foo"))
    tree.v2("/wrong/o/job", 1)
    tree.v2(f"{TOP}/job", 3)
    assert headrooms() == {f"{TOP}/job/memory.max": 3}


def test_of_two_mounts_the_one_that_shows_more_ancestors_wins(tree):
    tree.member(
        "0::/a/b", tree.v2_mount("/a/b"), tree.v2_mount("/", "/gone"), tree.v2_mount("/", "/all")
    )
    tree.v2(TOP)
    tree.v2("/all/a", 2)
    tree.v2("/all/a/b")
    assert headrooms() == {"/all/a/memory.max": 2}


def test_a_new_namespace_over_an_old_mount_is_searched(tree):
    tree.member("0::/", tree.v2_mount("/../.."))
    for name, pids in (("other", f"{os.getpid()}0"), ("ours", f"1\n{os.getpid()}")):
        tree.v2(f"{TOP}/slice/{name}", len(name))
        tree.write(f"{TOP}/slice/{name}/cgroup.procs", pids)
    assert headrooms() == {f"{TOP}/slice/ours/memory.max": 4}
    tree.write(f"{TOP}/slice/ours/cgroup.procs", "")
    assert_unknown("outside")


@pytest.mark.parametrize(
    ("path", "root"), [("/../sub2", "/"), ("/garden/bad/ID", "/garden/good/ID")]
)
def test_a_process_moved_out_of_view_has_an_unknown_limit(tree, path, root):
    tree.member(f"0::{path}", tree.v2_mount(root))
    tree.v2(TOP, 4)
    tree.v2("/sys/fs/sub2", 4)
    assert_unknown("outside")


def test_slurm_on_v1_limits_the_job_and_the_step(tree):
    job = f"{V1}/slurm/uid_7/job_9"
    tree.member("4:memory:/slurm/uid_7/job_9/step_0/task_0", tree.v1_mount())
    tree.v1(job, 4, heap=2)
    tree.v1(f"{job}/step_0", 4, heap=1)
    tree.v1(f"{job}/step_0/task_0", heap=1, inherited=4)
    assert list(headrooms().values()) == [3, 2]


def test_slurm_on_v2_has_no_limit_on_the_leaf(tree, monkeypatch):
    job = "/system.slice/slurmstepd.scope/s5K1KKYAYG5D00"
    tree.member(f"0::{job}/step_0/user/task_0", tree.v2_mount())
    tree.v2(TOP + job, 4, heap=1)
    tree.v2(f"{TOP}{job}/step_0/user/task_0", heap=1)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4000")
    assert headrooms() == {f"{TOP}{job}/memory.max": 3}


@pytest.mark.parametrize(
    ("variables", "gib"),
    [
        ({"SLURM_MEM_PER_NODE": "4096"}, 4),
        ({"SLURM_MEM_PER_NODE": "4G"}, 4),
        ({"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "6"}, 6),
        ({"SLURM_MEM_PER_CPU": "1024", "SLURM_JOB_CPUS_PER_NODE": "3(x2)"}, 3),
        ({"SLURM_MEM_PER_GPU": "8192", "SLURM_GPUS_ON_NODE": "2"}, 16),
    ],
)
@pytest.mark.parametrize("node_limit", [None, 500])
def test_with_parents_hidden_slurms_variables_stand_in(
    tree, monkeypatch, variables, gib, node_limit
):
    tree.container(node_limit, heap=1)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert headrooms_of("slurm") == [(gib - 1) * GIB]


def headrooms_of(name):
    return [limit.headroom_bytes for limit in current_limits() if limit.name == name]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("SLURM_MEM_PER_NODE", "0", []),
        ("SLURM_MEM_PER_NODE", "x", [None]),
        ("SLURM_MEM_PER_CPU", "9", [None]),
    ],
)
def test_slurm_variables_that_give_no_size(tree, monkeypatch, name, value, expected):
    tree.container()
    monkeypatch.setenv(name, value)
    assert headrooms_of("slurm") == expected


def test_memory_high_binds_when_it_is_lower(tree):
    tree.container(8, high=6, heap=1)
    assert headrooms() == {f"{TOP}/memory.high": 5}


def test_what_is_swapped_out_counts_against_the_v1_limit_on_memory_and_swap(tree):
    tree.member("4:memory:/", tree.v1_mount())
    tree.v1(V1, 8, heap=1)
    tree.write(f"{V1}/memory.memsw.limit_in_bytes", 8 * GIB)
    tree.write(f"{V1}/memory.memsw.usage_in_bytes", 3 * GIB)
    assert headrooms() == {f"{V1}/memory.memsw.limit_in_bytes": 5}


def test_a_v1_parent_without_hierarchy_caps_no_child(tree):
    tree.member("4:memory:/a/b", tree.v1_mount())
    tree.v1(f"{V1}/a", 1)
    tree.write(f"{V1}/a/memory.use_hierarchy", 0)
    tree.v1(f"{V1}/a/b", 4)
    assert list(headrooms().values()) == [4]


def test_gvisor_has_no_memory_stat_so_nothing_is_reclaimable(tree):
    tree.member("1:memory:/", tree.v1_mount())
    tree.write(f"{V1}/memory.limit_in_bytes", 2**63 - 1)
    tree.write(f"{V1}/memory.usage_in_bytes", GIB)
    tree.host(4, available=3)
    assert (headrooms_of("cgroup"), headrooms_of("host")) == ([None], [3 * GIB])
    tree.write(f"{V1}/memory.limit_in_bytes", 2 * GIB)
    assert headrooms_of("cgroup") == [GIB]


@pytest.mark.parametrize(
    "marker", ["max", "-1", 9223372036854771712, 9223372036854710272, 2**64 - 1]
)
def test_unlimited_markers_are_no_limit(tree, marker):
    tree.container()
    tree.write(f"{TOP}/memory.max", marker)
    [limit] = memory_limits()
    assert (limit.known, limit.limit_bytes, limit.note) == (True, None, "no limit is visible")


@pytest.mark.parametrize("garbage", [b"", b"lots\n", b"\xff\x00", b"1 2\n", b"-5\n", b"9" * 5000])
def test_a_garbled_limit_is_unknown(tree, garbage):
    tree.container()
    tree.write(f"{TOP}/memory.max", garbage)
    assert_unknown("cannot be read")


def test_a_limit_whose_file_gives_an_error_is_unknown(tree):
    tree.container(4)
    (file := tree.root / TOP[1:] / "memory.max").unlink()
    file.mkdir()
    assert_unknown("cannot be read")


def test_without_proc_or_a_cgroup_mount_the_limit_is_unknown(tree):
    assert_unknown("cannot be read")
    tree.member("0::/")
    assert_unknown("is mounted")


def test_a_limit_without_its_usage_is_still_a_ceiling(tree):
    tree.container(4, heap=1)
    tree.write(f"{TOP}/memory.current", "?")
    [limit] = memory_limits()
    assert (limit.headroom_bytes, limit.used_bytes) == (4 * GIB, None)


def test_strict_overcommit_is_a_limit(tree):
    tree.write("/proc/sys/vm/overcommit_memory", 2)
    tree.write(
        "/proc/meminfo", "MemTotal: 9 kB\nMemFree: 4 kB\nCommitLimit: 5 kB\nCommitted_AS: 3 kB"
    )
    assert (headrooms_of("commit"), headrooms_of("host")) == ([2048], [4096])


def test_no_damage_to_any_file_crashes_or_gives_an_impossible_figure(tree):
    chance = random.Random(3)
    tree.member("0::/a\n4:memory:/a", tree.v2_mount(), tree.v1_mount())
    for path in ("", "/a"):
        tree.v1(V1 + path, 4, heap=1, cache=2)
        tree.v2(TOP + path, 4, heap=1, cache=2)
    files = sorted(path for path in tree.root.rglob("*") if path.is_file())
    for _ in range(400):
        file = chance.choice(files)
        sound = file.read_bytes()
        cut = chance.randrange(len(sound))
        junk = bytes(chance.choices(b"\0\n :-/\\.99\xff", k=chance.randrange(12)))
        file.write_bytes(sound[:cut] + junk + sound[cut + chance.randrange(9) :])
        for limit in current_limits():
            assert limit.limit_bytes is None or 0 <= limit.headroom_bytes <= limit.limit_bytes
        file.write_bytes(sound)


@pytest.mark.parametrize(("kernel_mib", "freed_mib"), [(0, 0), (20, 10), (500, 32)])
def test_v1_counts_half_of_the_buffer_heads_of_dirty_cache_as_room(tree, kernel_mib, freed_mib):
    tree.member("4:memory:/", tree.v1_mount())
    tree.v1(V1, 8, heap=1, cache=3)
    tree.write(f"{V1}/memory.stat", f"total_inactive_file {3 * GIB}\ntotal_dirty {2560 << 20}")
    tree.write(f"{V1}/memory.kmem.usage_in_bytes", kernel_mib << 20)
    (limit,) = (each for each in current_limits() if each.name == "cgroup")
    assert limit.used_bytes == GIB - (freed_mib << 20)
