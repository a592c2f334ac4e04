"""Slurm, logind and NUMA, with the variables and files that each platform's source makes."""

import os
import pwd
import re

import pytest

import shmbuf
from shmbuf.budget.limits.logind import remove_ipc_risk
from shmbuf.budget.limits.machine import current_limits
from shmbuf.budget.limits.slurm import over_memory_kill

GIB = 1 << 30
TOP = "/sys/fs/cgroup"
JOB = "/system.slice/slurmstepd.scope/job_8"


def rows(gib):
    return {"replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(4094, "uint8")}, (gib * GIB) >> 12)}


def verdicts(*sizes):
    return [shmbuf.plan(rows(gib), reserve=0).verdict for gib in sizes]


def slurm(name="slurm"):
    return next((x.headroom_bytes / GIB for x in current_limits() if x.name == name), None)


@pytest.fixture
def job(tree, monkeypatch):
    """Starts a job with these variables, in a cgroup with that limit."""
    tree.write("/etc/slurm/slurm.conf", "ClusterName=a")

    def start(variables, limit=None, **usage):
        tree.member(f"0::{JOB}/step_0/user/task_0", tree.v2_mount())
        tree.v2(TOP + JOB, limit, **usage)
        tree.v2(f"{TOP}{JOB}/step_0/user/task_0", **usage)
        for name, value in (each.split("=") for each in variables.split()):
            monkeypatch.setenv(name if name.startswith("SLURMD") else f"SLURM_{name}", value)

    return start


HETEROGENEOUS = (
    "HET_SIZE=2 MEM_PER_NODE_HET_GROUP_0=4096 JOB_NODELIST_HET_GROUP_0=cpu1,gpu1 "
    "MEM_PER_CPU_HET_GROUP_1=8192 JOB_CPUS_PER_NODE_HET_GROUP_1=8(x3) "
    "JOB_NODELIST_HET_GROUP_1=gpu[09-10,12]"
)
INHERITED = "MEM_PER_NODE=4096 MEM_PER_CPU=8192 CPUS_ON_NODE=8"


@pytest.mark.parametrize("plain", ["", "MEM_PER_NODE=4096"])
@pytest.mark.parametrize(("node", "gib"), [("gpu1", 4), ("gpu10", 64), ("gpu12", 64), ("x", 64)])
def test_a_component_has_its_own_request(job, plain, node, gib):
    job(f"{HETEROGENEOUS} {plain} SLURMD_NODENAME={node}")
    assert slurm() == gib


@pytest.mark.parametrize("variables", [HETEROGENEOUS, INHERITED, "MEM_PER_NODE=4096"])
@pytest.mark.parametrize("config", ["ClusterName=a", "JobAcctGatherParams=OverMemoryKill"])
def test_the_jobs_cgroup_beats_its_variables(tree, job, variables, config):
    job(variables, 64)
    tree.write("/etc/slurm/slurm.conf", config)
    assert verdicts(16, 65) == ["ok", "refuse"]


@pytest.mark.parametrize(
    "variables",
    [
        INHERITED,
        "MEM_PER_NODE=65536 MEM_PER_CPU=512 CPUS_ON_NODE=8",
        "MEM_PER_CPU=1024 JOB_CPUS_PER_NODE=4(x2),64",
        HETEROGENEOUS,
    ],
)
def test_a_request_that_is_uncertain_only_warns(job, variables):
    job(variables)
    assert verdicts(2, 16, 65) == ["ok", "warn", "refuse"]
    assert "If this job's own request is SLURM_MEM_PER_" in str(shmbuf.plan(rows(16)))


def test_the_cpus_of_one_task_are_not_those_of_the_job(job):
    job("MEM_PER_CPU=1024 CPUS_PER_TASK=2 NTASKS=16")
    assert verdicts(16) == ["ok"]


@pytest.mark.parametrize(
    ("variables", "siblings", "gib"),
    [
        ("CPUS_ON_NODE=16 THREADS_PER_CORE=1 CPUS_PER_TASK=8", "0,64", 8),
        ("CPUS_ON_NODE=16 THREADS_PER_CORE=2", "0-3", 8),
        ("CPUS_ON_NODE=16 THREADS_PER_CORE=1", "0", 16),
        ("CPUS_ON_NODE=16", "0,64", 16),
        # The site counts cores as its CPUs.
        ("CPUS_ON_NODE=8 THREADS_PER_CORE=1 CPUS_PER_TASK=4 NTASKS=2", "0,64", 8),
    ],
)
def test_only_the_threads_that_may_be_used_get_memory(tree, job, variables, siblings, gib):
    tree.write("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list", siblings)
    job(f"MEM_PER_CPU=1024 {variables}")
    assert slurm() == gib


@pytest.mark.parametrize(
    ("options", "limit", "gib"),
    [
        ("OverMemoryKill", None, 3),
        ("OverMemoryKill,UsePss", 11, 3),
        ("OverMemoryKill", 10, None),  # the kernel drops the cache first
        ("OverMemoryKill,no_file_cache", None, 9),
        ("UsePss", None, 9),
    ],
)
def test_over_memory_kill_by_cgroup_counts_the_file_cache(tree, job, options, limit, gib):
    job("MEM_PER_NODE=10240", limit, heap=1, cache=6)
    config = f"JobAcctGatherType=jobacct_gather/cgroup\nJobAcctGatherParams={options}"
    tree.write("/etc/slurm/slurm.conf", config)
    assert (slurm(), slurm("slurm RSS")) == (gib, None)


KILL = "JobAcctGatherParams=OverMemoryKill"


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (f"{KILL},NoShare", "other"),
        (f"{KILL},\\ # and\nUsePss", "other"),
        ('JobAcctGatherParams="OverMemoryKill, UsePss"', "other"),
        (f"{KILL}\nJobAcctGatherType=jobacct_gather/none", "other"),
        (f"{KILL}\nInclude conf.d/Site.conf", "cgroup"),
        (f"{KILL}\ninclude /etc/slurm/conf.d/*.conf", "cgroup"),
        (f"{KILL}\nInclude unreadable.conf", "unknown"),
        ("ClusterName=Big\nInclude %c.conf", "rss"),
        ("Include big.conf\nJobAcctGatherParams=UsePss", "other"),
        ("Include slurm.conf", "unknown"),
    ],
)
def test_slurm_conf_is_read_as_slurm_reads_it(tree, config, count):
    tree.write("/etc/slurm/slurm.conf", config)
    tree.write("/etc/slurm/conf.d/Site.conf", "JobAcctGatherType=jobacct_gather/cgroup")
    tree.write("/etc/slurm/big.conf", KILL)
    assert over_memory_kill() == count


@pytest.mark.parametrize("per", ["cpu", "gpu"])
def test_the_request_offered_is_of_the_kind_in_use(job, per):
    name = f"MEM_PER_{per.upper()}"
    job(f"{name}=1024 CPUS_ON_NODE=4 GPUS_ON_NODE=4")
    offered = re.search(rf"#SBATCH --mem-per-{per}=(\w+)\n", str(shmbuf.plan(rows(16))))[1]
    job(f"{name}={offered}")
    assert verdicts(16) == ["ok"]
    job("MEM_PER_NODE=1024")
    assert f"in place of --mem-per-{per}" in str(shmbuf.plan(rows(64)))


def test_a_running_container_is_given_swap_with_its_memory(tree):
    tree.container(4)
    tree.write("/.dockerenv", "")
    assert re.search(r"docker update --memory=(\w+) --memory-swap=\1 ", str(shmbuf.plan(rows(8))))


@pytest.mark.parametrize(
    ("policy", "own", "in_file", "anonymous"),
    [
        ("bind:0", "default", 1, None),
        ("bind:0", "bind:1", 1, 5),
        ("interleave:0-1", "bind:1", None, 5),
        ("bind=relative:0", "default", None, None),
    ],
)
def test_the_mounts_policy_binds_only_its_files(tree, policy, own, in_file, anonymous):
    device = os.stat("/dev/shm").st_dev
    mount = f"1 0 {os.major(device)}:{os.minor(device)} / /dev/shm rw - tmpfs x rw,mpol={policy}"
    tree.member("0::/", mount)
    tree.write("/sys/devices/system/node/has_memory", "0-1")
    tree.write("/proc/self/numa_maps", f"5600 {own} file=/bin/python")
    for node, gib in enumerate([1, 5]):
        lines = f"Node {node} MemTotal: {8 << 20} kB\nNode {node} MemFree: {gib << 20} kB"
        tree.write(f"/sys/devices/system/node/node{node}/meminfo", lines)
    for backing, gib in (("shm", in_file), ("anonymous", anonymous)):
        limits = shmbuf.plan(rows(2), backing=backing).limits
        assert next((x.headroom_bytes / GIB for x in limits if "NUMA" in x.name), None) == gib
    assert verdicts(2) == ["ok"]


@pytest.mark.parametrize(
    ("text", "at_risk"),
    [
        ("RemoveIPC=no", True),
        ("[login]\nRemoveIPC=no", True),
        ("[Login]\n[Other]\nRemoveIPC=no", True),
        ("[Login]\nRemoveIPC=no # for the trainers", True),
        ("[Login]\nKillExcludeUsers=root \\\nRemoveIPC=no", True),
        ("[Login]\nRemoveIPC=No\nRemoveIPC=perhaps", False),
        ("[Login]\n# not continued \\\n  RemoveIPC=\\\n; a comment\n off", False),
    ],
)
def test_logind_conf_is_read_as_systemd_reads_it(tree, text, at_risk):
    tree.write("/run/systemd/system/unit", "")
    tree.write("/etc/systemd/logind.conf", "[Login]")
    tree.write("/etc/systemd/logind.conf.d/site.conf", text)
    assert remove_ipc_risk("/dev/shm", 1000).at_risk == at_risk


def test_the_runtime_directory_goes_at_logout_unless_the_user_lingers(tree, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: pwd.struct_passwd([f"u{uid}", *"......"]))
    tree.write("/run/systemd/system/unit", "")
    places = [("/dev/shm", 1000), ("/run/user/1000/arenas", 1000), ("/run/user/0", 0)]

    def at_risk():
        return [remove_ipc_risk(*place).at_risk for place in places]

    tree.write("/etc/systemd/logind.conf", "[Login]\nRemoveIPC=no")
    assert at_risk() == [False, True, True]
    tree.write("/etc/systemd/logind.conf", "[Login]")
    tree.write("/var/lib/systemd/linger/u1000", "")
    assert at_risk() == [False, False, True]
