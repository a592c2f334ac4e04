import json
import mmap
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml

import shmbuf
from shmbuf import (
    BudgetExceeded,
    BudgetWarning,
    Field,
    ReplaySpec,
    SchemaError,
    WeightsSpec,
    largest_fit,
    plan,
)
from shmbuf.budget.admission import admit
from shmbuf.budget.limits import kernel_files
from shmbuf.budget.limits.machine import current_limits
from shmbuf.support.arguments import resolve_directory
from shmbuf.support.sizes import parse_size
from shmbuf.testing import pretend_limits

MIB, GIB = 1 << 20, 1 << 30
G1 = shmbuf.offpolicy(2048, 512, 98, 29, 101, 8192, 8)


def rows(gib, **options):
    return {"replay": ReplaySpec({"obs": Field(4094, "uint8")}, int(gib * GIB) // 4096, **options)}


def parts(judged):
    return {part["name"]: part["size_bytes"] for part in judged.to_dict()["memory"]}


def test_a_crowded_container_on_a_large_host_refuses_before_any_file_exists(tree, tmp_path):
    tree.container(64, heap=40)
    with pytest.raises(BudgetExceeded) as refused:
        admit(rows(30), directory=tmp_path)
    assert not os.listdir(tmp_path)
    assert re.search(r"cgroup +64.0 GiB +40.0 GiB +24.0 GiB +30.[2-5] GiB", str(refused.value))
    assert "/sys/fs/cgroup/memory.max" in str(refused.value)
    assert "above this container" in str(refused.value)
    assert pickle.loads(pickle.dumps(refused.value)).plan.to_dict() == refused.value.plan.to_dict()


def test_the_memory_limit_that_a_refusal_offers_then_passes(tree):
    tree.container(64, heap=40)
    report = str(plan(rows(30)))
    offered = re.search(r"--memory=(\d+)g", report)[1]
    assert f"#SBATCH --mem={offered}G" in report
    assert "--shm-size" not in report
    tree.container(int(offered), heap=40)
    assert plan(rows(30)).verdict == "ok"


@pytest.mark.parametrize(("holder", "verdict"), [("cache", "ok"), ("shmem", "refuse")])
def test_file_cache_is_headroom_and_shared_memory_is_not(tree, holder, verdict):
    tree.container(10, **{holder: 8})
    assert plan(rows(5)).verdict == verdict


def test_a_fit_that_needs_dirty_cache_written_out_warns(tree):
    tree.container(10, cache=8, dirty=6)
    assert plan(rows(3)).verdict == "ok"
    assert plan(rows(5)).verdict == "warn"
    assert "dirty file cache" in str(plan(rows(5)))


@pytest.mark.parametrize(
    ("gib", "verdict"), [(7.8, "ok"), (8, "warn"), (9.8, "warn"), (10, "refuse")]
)
def test_it_warns_above_four_fifths_and_refuses_beyond_the_whole(tree, gib, verdict):
    tree.container(10)
    assert plan(rows(gib)).verdict == verdict


def test_the_host_binds_under_a_generous_cgroup(tree):
    tree.container(64)
    tree.host(32, available=4)
    report = str(plan(rows(5)))
    assert "left under the host limit" in report
    assert "--memory=" not in report
    tree.write("/proc/version", "Linux version 5.15.1-microsoft-standard-WSL2")
    assert ".wslconfig" in str(plan(rows(5)))


def test_the_report_says_when_no_limit_is_visible_or_known(tree):
    assert "Nothing is known of the cgroup limit" in str(plan(rows(1)))
    tree.container()
    assert "no limit is visible" in str(plan(rows(1)))


def test_a_declared_cap_binds_and_is_named(tree, monkeypatch):
    tree.container(heap=1)
    assert plan(rows(3.5)).verdict == "ok"
    assert re.search(
        r"declared +4.00 GiB +1.00 GiB.*\n +memory_limit", str(plan(rows(3.5), memory_limit="4g"))
    )
    monkeypatch.setenv("SHMBUF_MEMORY_LIMIT", "4Gi")
    assert plan(rows(3.5)).verdict == "refuse"
    assert "SHMBUF_MEMORY_LIMIT" in str(plan(rows(3.5)))
    assert plan(rows(3.5), memory_limit="8g").verdict == "ok"
    assert plan(rows(3.5), memory_limit="8g", shm_size="1g", backing="shm").verdict == "refuse"
    monkeypatch.setenv("SHMBUF_MEMORY_LIMIT", "plenty")
    with pytest.raises(SchemaError, match="SHMBUF_MEMORY_LIMIT"):
        plan(rows(1))


def test_outside_a_container_a_declared_cap_counts_this_jobs_heap_and_mappings(
    tmp_path, monkeypatch
):
    def used():
        return next(x.used_bytes for x in current_limits(tmp_path) if x.name == "declared")

    monkeypatch.setattr("shmbuf.budget.limits.cgroup.Cgroup.job_level", None)
    monkeypatch.setattr("shmbuf.budget.limits.machine.job_processes", lambda: [os.getpid()])
    monkeypatch.setenv("SHMBUF_MEMORY_LIMIT", "1Ti")
    before = used()
    with open(tmp_path / "arena", "w+b") as file:
        file.truncate(8 * GIB)
        with mmap.mmap(file.fileno(), 0), mmap.mmap(file.fileno(), 0):
            assert before > MIB
            assert used() - before == pytest.approx(8 * GIB, rel=0.1)


def test_ten_processes_count_the_data_once_and_page_tables_each():
    one, ten = (plan(rows(1), processes=count) for count in (1, 10))
    assert parts(one)["arena file"] == parts(ten)["arena file"]
    assert parts(ten)["page tables"] == 10 * parts(one)["page tables"]
    assert one.memory_bytes < ten.memory_bytes < 1.055 * ten.segment_bytes


def test_the_footprint_has_the_guard_and_reserve_but_no_readers_copy_and_says_what_is_exact():
    specs = {**rows(1, writers=4), "policy": WeightsSpec({"w": Field(MIB)})}
    judged = plan(specs, guard=True, reserve="2GiB")
    assert "private staging" not in parts(judged)
    assert parts(judged)["reserve"] == 2 * GIB
    assert sum(parts(judged).values()) == judged.memory_bytes
    assert re.search(r"arena file .* exact\n", str(judged))
    assert re.search(r"guard process .* estimate\n", str(judged))
    assert json.loads(json.dumps(judged.to_dict()))["processes"] == 5


def test_another_machine_is_judged_without_reading_this_one(tree):
    tree.container(1)
    assert plan(G1, memory_limit="64Gi", shm_size="8g", elsewhere=True).verdict == "ok"
    partial = plan(G1, memory_limit="64Gi", elsewhere=True)
    assert [limit.known for limit in partial.limits] == [True, False]


def test_the_kubernetes_remedy_is_valid_yaml():
    report = str(plan(G1, memory_limit="1g", shm_size="64m", elsewhere=True))
    snippet = report[report.index("    Kubernetes") : report.index("    Slurm")]
    pod = yaml.safe_load("\n".join(line[16:] for line in snippet.splitlines()))
    size = pod["volumes"][0]["emptyDir"]["sizeLimit"]
    memory = pod["containers"][0]["resources"]["limits"]["memory"]
    assert plan(G1, memory_limit=memory, shm_size=size, elsewhere=True).verdict == "ok"


def test_a_mount_with_quotas_has_an_unknown_limit(tmp_path, monkeypatch):
    device = os.stat("/dev/shm").st_dev
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/mountinfo").write_text(
        f"1 1 {os.major(device)}:{os.minor(device)} / /dev/shm rw - tmpfs tmpfs rw,usrquota\n"
    )
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    assert [x.known for x in current_limits() if x.name == "quota"] == [False]


def test_tight_and_over_budget_each_warn_once_at_the_callers_line(monkeypatch):
    monkeypatch.setenv("SHMBUF_OVER_BUDGET", " Warn")
    for gib, words in ((0.9, "of the 1.00 GiB left"), (2, "Going on over budget")):
        with pretend_limits(memory_limit="1g", shm_size="9g"), pytest.warns(BudgetWarning) as seen:
            admit(rows(gib))
        (warning,) = (each for each in seen if each.category is BudgetWarning)
        assert warning.filename == __file__ and words in str(warning.message)
    with pretend_limits(memory_limit="1g", shm_size="9g"), pytest.raises(BudgetExceeded):
        admit(rows(2), over_budget="refuse")


def test_a_full_mount_refuses_even_at_the_callers_risk():
    with pretend_limits(shm_size="1g", shm_used="900m"), pytest.raises(BudgetExceeded):
        admit(rows(0.2), over_budget="warn", backing="shm")


@pytest.mark.parametrize(
    "options",
    [{"over_budget": "ignore"}, {"processes": 0}, {"reserve": "-1g"}, {"memory_limit": 0}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(SchemaError, match=next(iter(options))):
        admit(rows(0.001), **options)


def test_the_directory_is_the_argument_then_the_variable(monkeypatch, tmp_path):
    assert resolve_directory(None) == "/dev/shm"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHMBUF_DIR", "fast/")
    assert resolve_directory(None) == str(tmp_path / "fast")
    assert resolve_directory(tmp_path) == str(tmp_path)


def test_pretended_limits_nest_end_and_reach_children():
    def names():
        return [limit.source for limit in current_limits()].count("pretend_limits")

    child = "import shmbuf.adapter as b; print(b.current_limits()[0].headroom_bytes)"
    with pretend_limits(memory_limit="64g", memory_used="40g"):
        with pretend_limits(memory_limit="1g", shm_size="64m"):
            assert names() == 2
        assert int(subprocess.check_output([sys.executable, "-c", child])) == 24 * GIB
    assert names() == 0
    with pytest.raises(SchemaError, match="shm_size"), pretend_limits(memory_limit=1, shm_used=1):
        pass


def test_pretending_to_have_more_does_not_switch_off_the_real_check(tree):
    tree.container(1)
    with pretend_limits(memory_limit="64g"), pytest.raises(BudgetExceeded):
        admit(rows(2)).recheck(0)


ELSEWHERE = {"memory_limit": "4g", "shm_size": "8g", "elsewhere": True}


def share_taken(specs):
    judged = plan(specs, **ELSEWHERE)
    return judged.memory_bytes / judged.limits[0].headroom_bytes


@pytest.mark.parametrize("share", [0.25, 1])
def test_the_largest_capacity_fits_and_one_more_step_does_not(share):
    steps, rest = divmod(largest_fit(G1, share=share, **ELSEWHERE), 2048)
    at, past = (shmbuf.offpolicy(2048, n, 98, 29, 101, 8192, 8) for n in (steps, steps + 1))
    assert rest == 0
    assert share_taken(at) <= share < share_taken(past)


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda envs: shmbuf.offpolicy(envs, 512, 98, 29, 101, 8192, 8, writers=3), 3),
        (lambda envs: shmbuf.appo(envs, 24, 98, 29, 101), 1),
    ],
)
def test_the_largest_number_of_envs_from_specs_or_from_a_function(make, step):
    envs = largest_fit(make(24), vary="envs", **ELSEWHERE)
    assert share_taken(make(envs)) <= 0.75 < share_taken(make(envs + step))
    assert largest_fit(make, multiple_of=step, **ELSEWHERE) == envs


@pytest.mark.parametrize(("writers", "envs"), [(1, 1), (64, 1024), (1000, 4)])
def test_a_pools_capacity_moves_by_one_writers_step(writers, envs):
    def pool(capacity):
        return rows(capacity * 4096 / GIB, writers=writers, envs_per_writer=envs, pooled=True)

    options = {**ELSEWHERE, "processes": 2}
    fit = largest_fit(pool(1 << 20), **options)
    at, past = (plan(pool(capacity), **options) for capacity in (fit, int(1.01 * fit)))
    assert at.memory_bytes <= 0.75 * at.limits[0].headroom_bytes < past.memory_bytes
    assert fit % envs == 0 and (writers == 1 or fit % (writers * envs))
    assert plan(pool(1 << 20), **options).to_dict()["suggestion"]["value"] == fit


def test_a_pools_plan_is_its_files_size(shm_dir):
    specs = rows(0.01, writers=7, envs_per_writer=3, pooled=True, priority=shmbuf.Priority())
    with shmbuf.allocate("pool", specs, directory=shm_dir):
        assert os.path.getsize(f"{shm_dir}/shmbuf.pool") == plan(specs).segment_bytes


def test_a_search_with_no_sound_answer_says_why():
    with pytest.raises(BudgetExceeded, match="even the smallest value, 2,048"):
        largest_fit(G1, shm_size="64m", elsewhere=True)
    with pytest.raises(BudgetExceeded, match="smallest value, 1,000,000"):
        largest_fit(rows(4, min_size=10**6), **ELSEWHERE)
    for writers in (3, 4):
        with pytest.raises(SchemaError, match="multiple_of"):
            largest_fit(
                lambda n, w=writers: shmbuf.offpolicy(n, 9, 9, 9, 9, 9, 9, writers=w), **ELSEWHERE
            )
    with pytest.raises(SchemaError, match="no limit is known"):
        largest_fit(G1, elsewhere=True)
    with pytest.raises(SchemaError, match="Did you mean 'replay'"):
        largest_fit(G1, buffer="repaly")
    with pytest.raises(SchemaError, match="every value"):
        largest_fit(lambda n: G1, **ELSEWHERE)


def test_specs_come_from_an_example_transition():
    example = {
        "obs": {"pixels": np.zeros((8, 8), np.uint8)},
        "reward": 1.0,
        "done": False,
        "act": 2,
    }
    fields = shmbuf.fields_like(example)
    assert fields == {
        "obs": {"pixels": Field((8, 8), "uint8")},
        "reward": Field(),
        "done": Field(dtype="bool"),
        "act": Field(dtype="int64"),
    }
    assert plan({"replay": ReplaySpec(fields, 100)}).payload_bytes == 100 * (64 + 4 + 1 + 8)
    assert shmbuf.fields_like({"obs": np.zeros((5, 3))}, batched=True) == {
        "obs": Field(3, "float64")
    }
    with pytest.raises(SchemaError, match="'note'"):
        shmbuf.fields_like({"note": "text"})


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (
            8 * GIB,
            ["8g", "8G", "8Gi", "8GiB", " 8 gib ", "8\xa0Gi", "8192m", "8,192 MiB", 8.0 * GIB],
        ),
        (8 * 10**9, ["8 GB", "8gb", "8e9", "8_000_000_000", "8,000,000,000 bytes", np.int64(8e9)]),
        (3 * GIB // 2, ["1.5g", "1.5 GiB", "+1536Mi"]),
        (9 * GIB // 8, ["1.125GiB", "1,152 MiB", 9 * GIB / 8 + 0.5]),
        (0, ["0", 0, "0 B"]),
    ],
)
def test_sizes_are_read_as_people_type_them(size, spellings):
    assert [parse_size(text) for text in spellings] == [size] * len(spellings)


@pytest.mark.parametrize(
    "size",
    [
        "",
        "g",
        "1,5g",
        "0,500g",
        "1,500GB",
        "4.096 MiB",
        "1.000g",
        "500.000",
        "1.5",
        1.5,
        "8 gigs",
        "1.2.3",
        "-1",
        "nan",
        "1e999",
        "9" * 5000,
        float("inf"),
        True,
        None,
    ],
    ids=lambda size: repr(size)[:12],
)
def test_what_is_not_a_size_is_refused(size):
    with pytest.raises(SchemaError, match="reserve"):
        parse_size(size, "reserve")
