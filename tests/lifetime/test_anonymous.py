"""``backing="anonymous"``, under a 64 MiB mount and in an IPC namespace of each test's own."""

import platform
from pathlib import Path

import pytest
from lifetime_kit import SPECS, in_container

import shmbuf
from shmbuf.budget.limits.kernel_files import read_number

# Makes these calls fail with EPERM in this process, as a sandbox's seccomp profile would.
_FORBID = """
        import ctypes, platform, struct
        def forbid(*calls):
            numbers = {"x86_64": (29, 30, 31), "aarch64": (194, 196, 195)}[platform.machine()]
            numbers = dict(zip(("shmget", "shmat", "shmctl"), numbers))
            steps = [(0x20, 0, 0, 0)]
            for call in calls:
                steps += [(0x15, 0, 1, numbers[call]), (0x06, 0, 0, 0x50001)]
            steps.append((0x06, 0, 0, 0x7FFF0000))
            code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in steps))
            program = struct.pack("HP", len(steps), ctypes.addressof(code))
            assert ctypes.CDLL(None).prctl(22, 2, program, 0, 0) == 0
"""


@pytest.mark.parametrize("size", [100, pytest.param(1024, marks=pytest.mark.exhaustive)])
def test_an_arena_larger_than_the_mount_serves_peers_the_guard_and_the_tools(size, tmp_path):
    in_container(f"""
        specs = sized({size} * MIB) | {{"floats": SPECS["ring"]}}
        with pytest.raises(shmbuf.BudgetExceeded, match='Remedies\\n  Pass backing="auto"'):
            shmbuf.allocate("run", specs, backing="shm")
        plan = shmbuf.plan(specs)
        assert plan.verdict == "ok"
        guard = shmbuf.Guard(dump_dir={str(tmp_path)!r})
        with shmbuf.allocate("run", specs, guard=guard) as arena:
            assert arena.backing == "anonymous"
            (resident,) = segments().values()
            assert used_bytes("/dev/shm") < MIB
            assert resident + used_bytes("/dev/shm") >= plan.segment_bytes
            result = python('''
                import numpy as np, shmbuf
                with shmbuf.attach("run") as arena:
                    for _ in range({size}):
                        arena.replay().add({{"x": np.full((1024, 1024), 7, "u1")}})
            ''')
            assert result.returncode == 0, result.stderr
            assert len(arena.replay()) == {size} * 1024
            assert (arena.replay().sample(5000)["x"] == 7).all()
            assert list(segments().values()) == [resident]
            eventually(lambda: any(peer.guard and peer.alive for peer in arena.peers()))
            (row,) = command("ls")["arenas"]
            assert (row["backing"], row["bytes"]) == ("anonymous", plan.segment_bytes)
            assert row["owner_pid"] == os.getpid()
            assert command("top", "run", "--interval", "0.1")["arena_bytes"] == plan.segment_bytes
        assert os.listdir("/dev/shm") == []
        eventually(lambda: not segments())
    """)


def test_auto_the_variable_and_restore_choose_as_told(tmp_path):
    in_container(f"""
        snapshot = {str(tmp_path / "snapshot")!r}
        with shmbuf.allocate("run", SPECS, backing="auto") as arena:
            assert (arena.backing, segments()) == ("shm", {{}})
        os.environ["SHMBUF_BACKING"] = "anonymous"
        with shmbuf.allocate("run", SPECS) as arena:
            assert arena.backing == "anonymous"
            arena.replay().add(rows(1, 2))
            arena.save(snapshot)
        for backing, chosen in ((None, "anonymous"), ("shm", "shm")):
            with shmbuf.restore("run", snapshot, backing=backing) as arena:
                assert (arena.backing, held(arena.replay())) == (chosen, [1, 2])

        sizes = {{"memory_limit": "1Gi", "reserve": 0}}
        in_mount = shmbuf.largest_fit(sized(MIB), backing="shm", **sizes)
        beyond = shmbuf.largest_fit(sized(MIB), backing="auto", **sizes)
        assert in_mount < 48 * 1024 < 600 * 1024 < beyond < 768 * 1024
        with pytest.raises(shmbuf.BudgetExceeded, match="declared") as refused:
            shmbuf.allocate("run", sized(1024 * MIB), **sizes)
        assert "backing=" not in str(refused.value)
        with pytest.raises(shmbuf.BudgetExceeded) as refused:
            shmbuf.allocate("run", sized(1024 * MIB), backing="shm", **sizes)
        assert "backing=" not in str(refused.value)
        assert (segments(), os.listdir("/dev/shm")) == ({{}}, [])
    """)


@pytest.mark.parametrize("call", [shmbuf.plan, lambda *a, **k: shmbuf.allocate("run", *a, **k)])
def test_a_bad_backing_is_named(call, monkeypatch):
    for bad in ("memfd", "", True):
        with pytest.raises(shmbuf.SchemaError, match=r"backing must be.*'anonymous'"):
            call(SPECS, backing=bad)
    monkeypatch.setenv("SHMBUF_BACKING", "anonymus")
    with pytest.raises(shmbuf.SchemaError, match="SHMBUF_BACKING"):
        call(SPECS)


def test_the_memory_lasts_as_long_as_any_peer_and_stays_out_of_core_dumps():
    in_container("""
        import re
        arena = shmbuf.allocate("run", SPECS, backing="anonymous")
        smaps = Path("/proc/self/smaps").read_text()
        flags = re.findall(r" /(?:SYSV|dev/shm/).*?VmFlags:(.*?)\\n", smaps, re.S)
        assert len(flags) == 2 and all(" dd " in each for each in flags)
        put(arena.ring(), 5)
        with holding(lambda: arena.replay().add(rows(1))):
            assert held(arena.replay()) == [1]
            with arena.ring().read() as slot:
                array = slot["x"]
            arena.close()
            assert len(segments()) == 1
        eventually(lambda: not segments())
        assert array.tolist() == [5] * 4

        killed_after(lambda: shmbuf.allocate("run", sized(8 * MIB), backing="anonymous"))
        eventually(lambda: not segments())
        assert command("gc")["freed_bytes"] < MIB
    """)


def test_a_kept_arena_keeps_its_memory_until_it_is_removed_by_us_or_by_logind():
    in_container("""
        def keep(**options):
            return shmbuf.allocate("run", SPECS, keep=True, if_exists="adopt", **options)

        def keep_a_row():
            (arena := keep(backing="anonymous")).replay().add(rows(1))
            return arena

        killed_after(keep_a_row)
        assert shmbuf.collect_garbage() == []
        with keep() as arena:
            assert (arena.backing, held(arena.replay())) == ("anonymous", [1])
            shmbuf.unlink("run")
            assert held(arena.replay()) == [1]
        assert segments() == {}

        keep_a_row().close()
        command("rm", "run")
        assert segments() == {}

        keep_a_row().close()
        subprocess.run(["ipcrm", "-m", str(*segments())], check=True)
        with pytest.raises(shmbuf.NotFound, match="RemoveIPC"):
            shmbuf.attach("run")
        assert command("ls")["arenas"][0]["state"] == "dead"
        with keep() as arena:
            assert len(arena.replay()) == 0
    """)


def test_another_ipc_namespace_is_told_why_and_its_own_segments_are_spared():
    """The stranger's segments have the very keys, ids and sizes of ours."""
    in_container("""
        from shmbuf.memory.collection import survey
        live = shmbuf.allocate("live", SPECS, backing="anonymous")
        shmbuf.allocate("kept", SPECS, backing="anonymous", keep=True).close()
        def die_in_mid_allocation():
            without_cleanup()
            shmbuf.memory.draft.Draft.publish = lambda draft: os._exit(0)
            shmbuf.allocate("lost", SPECS, backing="anonymous", keep=True)
        from processes import run_to_end
        run_to_end(die_in_mid_allocation)
        result = python('''
            import glob, os, pytest, shmbuf
            from lifetime_kit import *
            from shmbuf import _native
            from shmbuf.format.header import read_header
            paths = glob.glob("/dev/shm/*")
            records = [read_header(os.open(path, os.O_RDONLY)).anonymous for path in paths]
            for record in sorted(records, key=lambda record: record.id):
                assert _native.shm_get(record.key, record.size) == record.id
            for name in ("live", "kept"):
                with pytest.raises(shmbuf.NotFound, match="another IPC namespace"):
                    shmbuf.attach(name, timeout=None)
            with pytest.raises(shmbuf.NotFound, match="another IPC namespace"):
                shmbuf.allocate("kept", SPECS, keep=True, if_exists="adopt")
            assert [a["in_other_ipc_namespace"] for a in command("ls")["arenas"]] == [True] * 2
            assert shmbuf.collect_garbage() == []
            assert glob.glob("/dev/shm/*") == paths
            shmbuf.unlink("kept")
            assert len(segments()) == 3
        ''', "unshare", "--ipc")
        assert result.returncode == 0, result.stderr
        assert len(segments()) == 3
        subprocess.run(result.stderr.split("`")[1].split(), check=True)
        shmbuf.collect_garbage()
        assert (len(segments()), os.listdir("/dev/shm")) == (1, ["shmbuf.live"])
    """)


@pytest.mark.exhaustive
def test_a_key_that_a_stranger_has_taken_since_is_left_alone():
    in_container("""
        from shmbuf import _native
        from shmbuf.memory.collection import survey
        shmbuf.allocate("run", SPECS, backing="anonymous", keep=True).close()
        record = survey()[0].header.anonymous
        _native.shm_remove(record.id)
        strangers = _native.shm_get(record.key, record.size)
        shmbuf.unlink("run")
        assert list(segments()) == [strangers]
    """)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="numbers its calls")
@pytest.mark.exhaustive
def test_a_platform_that_forbids_system_v_is_named_and_nothing_is_left():
    in_container(
        _FORBID
        + """
        from processes import run_to_end
        def without(call):
            forbid(call)
            with pytest.raises(shmbuf.ShmbufError, match="forbids System V"):
                shmbuf.allocate("run", SPECS, backing="anonymous", keep=True, over_budget="warn")
            assert (len(segments()), os.listdir("/dev/shm")) == (1, ["shmbuf.kept"])
            assert shmbuf.allocate("run", SPECS, backing="auto").backing == "shm"
            assert shmbuf.collect_garbage() == []
            if call != "shmget":
                with pytest.raises(shmbuf.NotFound, match="may not attach"):
                    shmbuf.attach("kept", timeout=None)
            for backing in ("shm", "auto") if call != "shmat" else ():
                with pytest.raises(shmbuf.BudgetExceeded, match="--shm-size") as refused:
                    shmbuf.allocate("run", sized(100 * MIB), backing=backing)
                assert 'backing="auto"' not in str(refused.value)

        shmbuf.allocate("kept", SPECS, backing="anonymous", keep=True).close()
        for call in ("shmget", "shmat", "shmctl"):
            run_to_end(without, call)
    """
    )


@pytest.mark.parametrize("name", ["kernel/shmmni", "vm/overcommit_memory"])
def test_the_kernels_own_settings_can_be_read(name):
    """The test below stands plain files in for them, which take a read of any size."""
    assert read_number(f"/proc/sys/{name}") == int(Path("/proc/sys", name).read_text())


@pytest.mark.exhaustive
def test_the_kernels_settings_for_system_v_refuse_by_name(tmp_path):
    in_container(f"""
        @contextlib.contextmanager
        def setting(name, value):
            Path({str(tmp_path)!r}, name).write_text(str(value))
            target = f"/proc/sys/kernel/{{name}}"
            subprocess.run(["mount", "--bind", f"{tmp_path}/{{name}}", target], check=True)
            yield
            subprocess.run(["umount", target], check=True)

        def allocate(size, name=None, **options):
            return shmbuf.allocate(name, sized(size * MIB), backing="anonymous", **options)

        with setting("shmmax", 32 * MIB):
            with pytest.raises(shmbuf.BudgetExceeded, match="sysctl kernel.shmmax="):
                allocate(33, over_budget="warn")
            with allocate(20), allocate(20):
                assert 'backing="auto"' not in str(shmbuf.plan(sized(100 * MIB), backing="shm"))
        with setting("shmall", 32 * MIB // os.sysconf("SC_PAGESIZE")), allocate(20):
            with pytest.raises(shmbuf.BudgetExceeded, match="sysctl kernel.shmall="):
                allocate(20)
        with setting("shm_rmid_forced", 1), allocate(1):
            with pytest.raises(shmbuf.ShmbufError, match="shm_rmid_forced"):
                allocate(1, "kept", keep=True)
        assert (segments(), os.listdir("/dev/shm")) == ({{}}, [])
    """)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backing", ["shm", "anonymous"])
def test_only_the_ranges_asked_for_get_memory_with_or_without_the_newer_calls(backing):
    in_container(f"""
        from shmbuf.budget.admission import admit
        from shmbuf.format.regions import Region
        from shmbuf.memory import draft, reservation
        from shmbuf.memory.names import Address
        ranges = [Region(0, MIB), Region(3 * MIB, 6 * MIB), Region(20 * MIB, 65536)]
        admission = admit(sized(40 * MIB), backing={backing!r})
        for populate, collapse, no_name in ((23, 25, draft.O_TMPFILE), (-1, -1, os.O_DIRECTORY)):
            reservation.MADV_POPULATE_WRITE, reservation.MADV_COLLAPSE = populate, collapse
            draft.O_TMPFILE = no_name
            with draft.draft(Address("/dev/shm", "run"), True, admission) as made:
                reservation.reserve(made.segment, ranges, admission)
                taken = sum(segments().values()) + used_bytes("/dev/shm")
                assert 0 <= taken - (7 * MIB + 65536) <= 65536, taken
                assert np.frombuffer(made.segment.mapping, "u1").ctypes.data % (2 * MIB) == 0
                made.reserve()
                made.publish()
            del made
            assert os.listdir("/dev/shm") == ["shmbuf.run"]
            shmbuf.unlink("run")
            assert segments() == {{}}
    """)
