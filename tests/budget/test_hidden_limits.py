"""Limits that `memory.max` and MemAvailable do not show. tests/kernel has those that it can."""

import os
import re

import pytest

import shmbuf
from shmbuf.budget.limits.machine import current_limits

MIB, GIB = 1 << 20, 1 << 30
TOP = "/sys/fs/cgroup"
NODES = "/sys/devices/system/node"


def rows(gib, **options):
    fields = {"obs": shmbuf.Field(4094, "uint8")}
    return {"replay": shmbuf.ReplaySpec(fields, int(gib * GIB) // 4096, **options)}


def headroom(name):
    return next((x.headroom_bytes / GIB for x in current_limits() if x.name == name), None)


def two_nodes(tree, allowed="0-1", policy="default"):
    """Each has 3 GiB free and 1 of cache, and keeps back a half."""
    tree.write(f"{NODES}/has_memory", "0-1")
    tree.write("/proc/self/status", f"Mems_allowed_list:\t{allowed}")
    tree.write("/proc/self/numa_maps", f"5600 {policy} file=/bin/python")
    sizes = {"MemTotal": 8, "MemFree": 3, "MemUsed": 5, "Active(file)": 1}
    pages, zones = GIB // os.sysconf("SC_PAGESIZE") // 4, ""
    for node in (0, 1):
        lines = [f"Node {node} {key}: {gib << 20} kB" for key, gib in sizes.items()]
        tree.write(f"{NODES}/node{node}/meminfo", "\n".join(lines))
        zones += f"Node {node}, zone Normal\n min {pages}\n low {pages}\n high {pages}\n"
        zones += f" managed {32 * pages}\n protection: (0, {pages})\n"
    tree.write("/proc/zoneinfo", zones)


@pytest.mark.parametrize(
    ("allowed", "policy", "cause"),
    [("1", "default", "cpuset.mems"), ("0-1", "bind:0", "numactl --membind")],
)
def test_a_job_bound_to_a_node_has_that_nodes_memory(tree, allowed, policy, cause):
    two_nodes(tree, allowed, policy)
    assert headroom("NUMA nodes") == 3.5
    report = str(shmbuf.plan(rows(4)))
    assert report.startswith("refuse") and f"more NUMA nodes, in {cause}" in report
    assert "--memory=" not in report


@pytest.mark.parametrize("policy", ["default", "prefer:0", "interleave:0", "bind:0-1"])
def test_a_preference_for_a_node_is_no_limit(tree, policy):
    two_nodes(tree, policy=policy)
    assert headroom("NUMA nodes") is None


def beside_a_sibling(tree, floors, options="rw"):
    tree.member("0::/pod/job", tree.v2_mount().removesuffix("rw") + options)
    tree.v2(f"{TOP}/pod", 10, heap=2, cache=6)
    tree.v2(f"{TOP}/pod/job", heap=1, cache=2)
    tree.v2(f"{TOP}/pod/other", heap=1, cache=4)
    for name, gib in floors.items():
        if "/" in name:
            tree.v2(f"{TOP}/pod/{name}", heap=1, cache=4)
        tree.write(f"{TOP}/pod/{name}/memory.min", gib * GIB)


@pytest.mark.parametrize(
    ("floors", "options", "gib"),
    [
        ({}, "rw", 8),
        ({"other": 1}, "rw", 8),  # its heap fills the floor
        ({"other": 3}, "rw", 6),
        ({"other": 9}, "rw", 4),
        ({"other": 3, "other/leaf": 0}, "rw", 8),
        ({"other": 3, "other/leaf": 0}, "rw,memory_recursiveprot", 6),
        ({"job": 5}, "rw", 8),  # the arena pushes our own cache out
        ({"job": 10}, "rw", 6),  # but not if we can never pass our floor
        ({"job": 8, "other": 3}, "rw", 4),
    ],
)
def test_cache_under_memory_min_is_not_headroom(tree, floors, options, gib):
    beside_a_sibling(tree, floors, options)
    assert headroom("cgroup parent") == gib


def test_half_of_the_kernels_caches_is_headroom_unless_tmpfs_may_pin_them(tree):
    tree.container(64, heap=44)
    tree.write(f"{TOP}/memory.stat", f"slab_reclaimable {4 * GIB}")
    assert headroom("cgroup") == 22
    tree.write(f"{TOP}/memory.stat", f"slab_reclaimable {2 * GIB}\nshmem {40 * GIB}")
    assert headroom("cgroup") == 20


@pytest.mark.parametrize(("dead", "gib"), [((3,), 9), ((4,), 6), ((4, 2, 1), 9)])
def test_a_dead_arena_frees_only_a_cgroup_that_can_hold_it(tree, monkeypatch, dead, gib):
    sizes = tuple(size * GIB for size in dead)
    monkeypatch.setattr("shmbuf.budget.limits.machine.dead_arena_sizes", lambda directory: sizes)
    tree.container(10, heap=1, shmem=3)
    [cgroup] = [limit for limit in shmbuf.plan(rows(1)).limits if limit.name == "cgroup"]
    assert cgroup.headroom_bytes == gib * GIB


def leave_in_the_pod(tree, gib):
    tree.write("/proc/sysvipc/shm", f"shmid uid rss\n5 {os.geteuid()} {gib * GIB}")


def test_what_an_earlier_container_left_counts_against_the_declared_limit(tree):
    tree.container(10, heap=1, shmem=1)
    leave_in_the_pod(tree, 6)
    report = str(shmbuf.plan(rows(4), memory_limit="10Gi"))
    assert report.startswith("refuse") and "earlier containers' shared memory is 5.00 GiB" in report
    assert shmbuf.plan(rows(2), memory_limit="10Gi").verdict == "ok"


def test_with_no_limit_declared_leftovers_warn_and_in_kubernetes_shrink_the_fit(tree, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    tree.container(10, heap=1)
    leave_in_the_pod(tree, 6)
    judged = shmbuf.plan(rows(4))
    assert judged.verdict == "warn" and "If a pod has" in judged.to_dict()["risks"][0]
    in_docker = shmbuf.largest_fit(rows(1))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    assert shmbuf.largest_fit(rows(1)) == pytest.approx(in_docker / 3, rel=0.01)


@pytest.mark.parametrize("limit", [None, 50])
def test_slurmds_cgroup_is_not_the_jobs(tree, monkeypatch, limit):
    tree.member("0::/system.slice/slurmd.service", tree.v2_mount())
    tree.v2(f"{TOP}/system.slice/slurmd.service", limit, heap=40)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "32768")
    assert shmbuf.plan(rows(0.004)).verdict == "ok"
    assert headroom("slurm") == 32


def test_all_steps_of_a_slurm_job_count(tree, monkeypatch):
    job = "/system.slice/slurmstepd.scope/job_7"
    tree.member(f"0::{job}/step_0/user/task_1", tree.v2_mount())
    tree.v2(TOP + job, heap=20)
    tree.v2(f"{TOP}{job}/step_0/user/task_1", heap=1)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "32768")
    assert headroom("slurm") == 12


@pytest.mark.parametrize(
    ("settings", "verdicts"),
    [
        ("JobAcctGatherParams=OverMemoryKill", ["ok", "warn", "refuse"]),
        ("jobacctgatherparams = UsePss,OverMemoryKill", ["ok", "ok", "ok"]),
        ("#JobAcctGatherParams=OverMemoryKill\nClusterName=a", ["ok", "ok", "ok"]),
        ("Include site.conf", ["ok", "warn", "warn"]),
        (None, ["ok", "warn", "warn"]),
    ],
)
def test_slurm_may_count_the_arena_once_for_each_process(tree, monkeypatch, settings, verdicts):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "10240")
    if settings:
        tree.write("/etc/slurm/slurm.conf", settings)
    plans = [shmbuf.plan(rows(gib, writers=3)) for gib in (2, 3, 6)]
    assert [judged.verdict for judged in plans] == verdicts
    assert ("OverMemoryKill" in str(plans[2])) == (verdicts[2] != "ok")


def test_under_over_memory_kill_the_fit_and_the_request_offered_allow_for_each(tree, monkeypatch):
    tree.write("/etc/slurm/slurm.conf", "JobAcctGatherParams=OverMemoryKill")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "10240")
    assert 7 * GIB < 4 * 4096 * shmbuf.largest_fit(rows(1, writers=3)) < 7.5 * GIB
    offered = re.search(r"--mem=(\d+)G", str(shmbuf.plan(rows(6, writers=3))))[1]
    monkeypatch.setenv("SLURM_MEM_PER_NODE", f"{offered}G")
    assert shmbuf.plan(rows(6, writers=3)).verdict == "ok"


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_size_that_kubernetes_reads_as_less_warns_where_that_would_not_fit(tree, elsewhere):
    def judged(gib, limit):
        return shmbuf.plan(rows(gib), memory_limit=limit, elsewhere=elsewhere)

    assert judged(30, "64G").verdict == "ok" and "64G is read as 64GiB" in str(judged(30, "64G"))
    assert not judged(55, "64G").to_dict()["risks"] and not judged(61, "64Gi").to_dict()["risks"]
    assert judged(61, "64G").verdict == "warn"
    assert "Kubernetes' decimal 64G, which is 59.6 GiB" in str(judged(61, "64G"))


@pytest.mark.parametrize("limit", [64000, "64000"])
def test_a_refusal_says_that_slurms_bare_number_is_in_mib(tree, limit):
    report = str(shmbuf.plan(rows(1), memory_limit=limit))
    assert report.startswith("refuse") and "write 64000MiB" in report


def container_on_v1(tree):
    tree.member("4:memory:/docker/a", tree.v1_mount("/docker/a"))
    tree.v1(f"{TOP}/memory", 16, heap=1, cache=2, inherited=12)
    leave_in_the_pod(tree, 2)


def strict_overcommit(tree):
    tree.container(8, high=6, heap=1, shmem=1, cache=2)
    tree.write("/proc/sys/vm/overcommit_memory", 2)
    sizes = "MemTotal: 9 kB\nMemFree: 4 kB\nCommitLimit: 5 kB\nCommitted_AS: 3 kB"
    tree.write("/proc/meminfo", sizes)
