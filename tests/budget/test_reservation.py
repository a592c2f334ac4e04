"""Allocation on real mounts of a chosen size, with real neighbours and real signals."""

import os

import pytest

import shmbuf
from shmbuf.budget.admission import Admission

# Calls `act` between the first chunk and the second.
MIDWAY = """
    from shmbuf.budget.admission import Admission
    def midway(act, before_check=True):
        recheck = Admission.recheck
        def hooked(admission, reserved):
            if not reserved:
                return recheck(admission, reserved)
            Admission.recheck = recheck
            if not before_check:
                recheck(admission, reserved)
            act()
            if before_check:
                recheck(admission, reserved)
        Admission.recheck = hooked
    def fill(size):
        with open("/dev/shm/neighbour", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, size)
"""


def test_dockers_default_mount_refuses_and_the_size_it_names_passes(with_own_mounts):
    with_own_mounts("""
    import re, warnings
    warnings.simplefilter("error")
    def mount_as_told(specs):
        mount("size=64m")
        with pytest.raises(shmbuf.BudgetExceeded, match="emptyDir") as refused:
            shmbuf.allocate("run", specs)
        assert not os.listdir("/dev/shm")
        mount("size=" + re.search(r"--shm-size=(\\w+)", str(refused.value))[1])
        return shmbuf.plan(specs)
    assert mount_as_told(rows(1024 * MIB)).verdict == "ok"
    plan = mount_as_told(rows(100 * MIB))
    with shmbuf.allocate("run", rows(100 * MIB)):
        assert used() == plan.segment_bytes
    """)


def test_buffers_that_fit_only_singly_are_refused_with_a_capacity_that_succeeds(with_own_mounts):
    with_own_mounts("""
    import dataclasses, re, warnings
    warnings.simplefilter("error")
    mount("size=32m")
    replay = rows(20 * MIB)
    ring = {"rollouts": shmbuf.RingSpec({"obs": shmbuf.Field(MIB // 2)}, 4)}
    batches = {"batches": shmbuf.BatchSpec("replay", 4096)}
    for alone in (replay, ring, rows(MIB) | batches):
        assert shmbuf.plan(alone).verdict == "ok"
    with pytest.raises(shmbuf.BudgetExceeded) as refused:
        shmbuf.allocate("run", replay | ring | batches)
    capacity = int(re.search(r"capacity=(\\w+)", str(refused.value))[1])
    replay["replay"] = dataclasses.replace(replay["replay"], capacity=capacity)
    shmbuf.allocate("run", replay | ring | batches).close()

    whole = shmbuf.largest_fit(replay, share=1)
    with pytest.warns(shmbuf.BudgetWarning) as seen, shmbuf.allocate("run", rows(whole * 1024)):
        assert 31.7 * MIB < used() <= 32 * MIB  # a pool grows by whole blocks
    assert [warning.filename for warning in seen] == ["<string>"]
    """)


def test_a_mount_that_fills_meanwhile_rolls_back_and_one_that_fills_later_is_harmless(
    with_own_mounts,
):
    with_own_mounts(
        MIDWAY
        + """
    import numpy as np
    mount("size=128m")
    for before_check, cause in ((True, "took the room"), (False, "mount filled up")):
        midway(lambda: fill(40 * MIB), before_check)
        with pytest.raises(shmbuf.BudgetExceeded, match=cause) as refused:
            shmbuf.allocate("run", rows(96 * MIB))
        assert "88.0 MiB free in /dev/shm" in str(refused.value), str(refused.value)
        assert (os.listdir("/dev/shm"), used()) == (["neighbour"], 40 * MIB)
        os.unlink("/dev/shm/neighbour")

    with shmbuf.allocate("run", rows(32 * MIB)) as arena:
        fill(128 * MIB - used())
        for _ in range(32):
            arena.replay().add({"obs": np.ones((1024, 1022), np.uint8)})
        assert len(arena.replay()) == 32 * 1024
    """
    )


def test_a_neighbour_whose_heap_grows_meanwhile_rolls_the_reservation_back(
    tree, tmp_path, monkeypatch
):
    recheck, seen = Admission.recheck, []

    def grow_then_recheck(admission, reserved):
        seen.append(reserved)
        tree.container(1, heap=0.85 if reserved else 0, shmem=reserved / 2**30)
        recheck(admission, reserved)

    tree.container(1)
    monkeypatch.setattr(Admission, "recheck", grow_then_recheck)
    with pytest.raises(shmbuf.BudgetExceeded, match="left under the cgroup limit"):
        specs = {"replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(256)}, 200_000)}
        shmbuf.allocate("run", specs, directory=tmp_path)
    assert 0 < seen[-1] <= 64 << 20
    assert not os.listdir(tmp_path)


def test_of_two_allocators_that_fit_only_singly_exactly_one_succeeds(with_own_mounts):
    with_own_mounts(
        MIDWAY
        + """
    import multiprocessing, time
    mount("size=160m")
    fork = multiprocessing.get_context("fork")
    together, outcomes = fork.Barrier(2), fork.SimpleQueue()
    def allocate():
        midway(lambda: time.sleep(0.3))
        together.wait()
        try:
            with shmbuf.allocate(None, rows(112 * MIB)):
                outcomes.put("allocated")
                together.wait()
        except shmbuf.BudgetExceeded as error:
            outcomes.put("stopped" if "reservation stopped" in str(error) else "refused")
            together.wait()
    racers = [fork.Process(target=allocate) for _ in range(2)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0, 0]
    assert sorted(outcomes.get() for _ in racers) == ["allocated", "refused"]
    assert not os.listdir("/dev/shm")
    """
    )


def test_an_allocator_waits_for_a_slow_one_but_not_for_a_stopped_one(with_own_mounts):
    with_own_mounts("""
    import fcntl
    from shmbuf.memory import reservation as reserve
    reserve._TURN_SECONDS, reserve._CHUNK_BYTES = 0.01, MIB
    mount("size=16m")
    fcntl.flock(os.open("/dev/shm", os.O_RDONLY), fcntl.LOCK_EX)
    slow, poll, rounds = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR), reserve.poll, []
    def grow_three_times(*arguments):
        rounds.append(None)
        os.posix_fallocate(slow, 0, min(3, len(rounds)) * MIB)
        return poll(*arguments)
    reserve.poll = grow_three_times
    shmbuf.allocate("run", rows(MIB)).close()
    assert len(rounds) == 4
    """)


def test_ctrl_c_or_a_kill_in_mid_reservation_leaves_nothing(with_own_mounts):
    with_own_mounts(
        MIDWAY
        + """
    import signal
    mount("size=128m")
    midway(lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as kept_as_a_notebook_would:
        shmbuf.allocate("run", rows(96 * MIB))
    assert (os.listdir("/dev/shm"), used()) == ([], 0)

    if not (child := os.fork()):
        midway(lambda: os.kill(os.getpid(), signal.SIGKILL))
        shmbuf.allocate("run", rows(96 * MIB))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert os.listdir("/dev/shm") == []
    until(lambda: used() == 0)  # a reader of the child's files in /proc delays that
    shmbuf.allocate("run", rows(96 * MIB)).close()
    """
    )


@pytest.mark.exhaustive
def test_a_long_allocation_shows_progress_on_a_terminal_only(with_own_mounts):
    done = with_own_mounts(
        MIDWAY
        + """
    import re, sys, time
    mount("size=256m")
    def allocate_slowly():
        midway(lambda: time.sleep(0.6))
        shmbuf.allocate("run", rows(160 * MIB)).close()
    allocate_slowly()
    screen, terminal = os.openpty()
    sys.stderr = open(terminal, "w")
    allocate_slowly()
    print("end", file=sys.stderr, flush=True)
    sys.stderr, shown = sys.__stderr__, b""
    while b"end" not in shown:
        shown += os.read(screen, 4096)
    assert re.search(rb"\\rshmbuf: \\w+ 16\\d.\\d MiB: \\d+%", shown), shown
    assert b"\\r\\x1b[Kend" in shown
    """
    )
    assert done.stderr == ""


def test_odd_mounts(with_own_mounts):
    with_own_mounts("""
    mount("size=0")
    [limit] = [limit for limit in shmbuf.plan(rows(MIB)).limits if limit.kind == "mount"]
    assert (limit.limit_bytes, limit.known) == (None, True)
    shmbuf.allocate("run", rows(8 * MIB)).close()

    mount("nr_inodes=1")
    with pytest.raises(shmbuf.BudgetExceeded, match="no inodes"):
        shmbuf.allocate("run", rows(MIB))

    mount("ro")
    with pytest.raises(shmbuf.ShmbufError, match="read-only.*directory="):
        shmbuf.allocate("run", rows(MIB))

    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev"], check=True)
    with pytest.raises(shmbuf.ShmbufError, match="/dev/shm does not exist.*directory="):
        shmbuf.allocate("run", rows(MIB))
    os.environ["SHMBUF_DIR"] = "/dev"
    with shmbuf.allocate("run", rows(MIB)), shmbuf.attach("run"):
        assert os.listdir("/dev") == ["shmbuf.run"]
    """)


def test_resource_limits_refuse_what_the_kernel_would_and_admit_the_rest(with_own_mounts):
    with_own_mounts("""
    import resource, warnings
    warnings.simplefilter("ignore")
    mount("size=256m")
    shmbuf.allocate("run", rows(MIB)).close()
    for name in ("RLIMIT_FSIZE", "RLIMIT_AS"):
        base = address_space() if name == "RLIMIT_AS" else 0
        resource.setrlimit(getattr(resource, name), (base + 64 * MIB, resource.RLIM_INFINITY))
        with pytest.raises(shmbuf.BudgetExceeded, match=f"Lift {name}"):
            shmbuf.allocate("run", rows(65 * MIB), over_budget="warn")
        shmbuf.allocate("run", rows(56 * MIB)).close()
        resource.setrlimit(getattr(resource, name), (resource.RLIM_INFINITY,) * 2)
    """)


def test_a_ring_that_is_admitted_under_an_address_space_limit_can_map_its_slots(with_own_mounts):
    with_own_mounts("""
    import resource, warnings
    warnings.simplefilter("ignore")
    mount("size=256m")
    def ring(size):
        return {"ring": shmbuf.RingSpec({"x": shmbuf.Field(size // 4, "uint8")}, slots=4)}
    shmbuf.allocate("run", ring(MIB)).close()
    cap = address_space() + 64 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))
    with pytest.raises(shmbuf.BudgetExceeded, match="Lift RLIMIT_AS"):
        shmbuf.allocate("run", ring(40 * MIB))
    with shmbuf.allocate("run", ring(24 * MIB)) as arena:
        for _ in range(4):
            with arena.ring().write(timeout=0):
                pass
    """)


def test_a_quota_error_is_a_refusal_that_names_the_quota(with_own_mounts):
    with_own_mounts(
        MIDWAY
        + """
    import errno
    mount("size=128m")
    def over_quota(*arguments):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    midway(lambda: setattr(os, "posix_fallocate", over_quota))
    with pytest.raises(shmbuf.BudgetExceeded, match="your quota") as refused:
        shmbuf.allocate("run", rows(96 * MIB))
    assert refused.value.plan.verdict == "refuse"
    assert used() == 0
    """
    )
