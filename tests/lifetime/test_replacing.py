"""``if_exists="replace"`` and ``shmbuf rm``."""

import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from lifetime_kit import SPECS, held, holding, in_container, killed_after, rows
from processes import run_to_end

import shmbuf
from shmbuf.cli import _shmbuf
from shmbuf.testing import pretend_limits

OTHER_SPECS = {"replay": shmbuf.ReplaySpec(SPECS["replay"].fields, 128)}


def with_a_row(**options):
    arena = shmbuf.allocate("run", SPECS, **options)
    arena.replay().add(rows(1))
    return arena


def assert_intact():
    with shmbuf.attach("run") as arena:
        assert held(arena.replay()) == [1]


def replace(specs=OTHER_SPECS, **options):
    return shmbuf.allocate("run", specs, if_exists="replace", **options)


def rm(*arguments, status=0):
    result = CliRunner().invoke(_shmbuf, ["rm", *arguments])
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize("keep", [False, True])
def test_a_cell_that_is_run_again_is_told_the_cure_which_works(keep, shm_dir):
    old = with_a_row(keep=keep)
    old_replay, old_peer = old.replay(), shmbuf.attach("run")
    with pytest.raises(shmbuf.NameTaken, match=r"this very process.*if_exists='replace'"):
        shmbuf.allocate("run", SPECS)
    with replace():
        assert old.closed and old_peer.closed
        with pytest.raises(shmbuf.Closed):
            old_replay.add(rows(2))
        old.close()
        with shmbuf.attach("run") as new:
            assert (new.specs, len(new.replay())) == (OTHER_SPECS, 0)
    assert os.listdir(shm_dir) == []


@pytest.mark.parametrize("state", ["absent", "dead", "kept"])
def test_a_name_that_nobody_uses_is_taken(state, shm_dir):
    if state != "absent":
        killed_after(lambda: with_a_row(keep=state == "kept"))
    with replace() as arena:
        assert len(arena.replay()) == 0
    assert os.listdir(shm_dir) == []


@pytest.mark.parametrize("keep", [False, True])
def test_another_processes_arena_is_never_taken(keep):
    def in_forked_child():
        with pytest.raises(shmbuf.NameTaken, match="live owner; use another name"):
            replace()

    with with_a_row(keep=keep):
        run_to_end(in_forked_child)
        assert_intact()
    with holding(lambda: replace(keep=keep)), shmbuf.attach("run"):
        in_forked_child()


def test_a_kept_arena_with_a_peer_stays():
    with_a_row(keep=True).close()
    with holding(lambda: shmbuf.attach("run")):
        with pytest.raises(shmbuf.NameTaken, match="processes are attached"):
            replace()
        assert "processes are attached" in rm("run", status=1).stderr
    assert_intact()


@pytest.mark.parametrize("kept", [False, True])
def test_a_replacement_that_fails_costs_nothing(kept, tmp_path):
    old = with_a_row(keep=kept)
    old.save(snapshot := tmp_path / "snapshot")
    if kept:
        old.close()
    for bad in ({"specs": {}}, {"reserve": "lots"}, {"over_budget": "no"}, {"backing": "disk"}):
        with pytest.raises(shmbuf.SchemaError):
            replace(**bad)
    with pretend_limits(memory_limit="1Mi"), pytest.raises(MemoryError, match="not replaced"):
        replace()
    whole = snapshot.read_bytes()
    snapshot.write_bytes(whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:])
    with pytest.raises(shmbuf.CorruptSegment):
        shmbuf.restore("run", snapshot, if_exists="replace")
    assert_intact()

    snapshot.write_bytes(whole)
    shmbuf.attach("run").replay().add(rows(2))
    with shmbuf.restore("run", snapshot, if_exists="replace") as restored:
        assert held(restored.replay()) == [1]


@pytest.mark.exhaustive
def test_on_a_mount_that_fits_one_the_old_arena_goes_first_and_only_if_that_helps():
    in_container("""
        import multiprocessing, time
        def act(arena):
            with contextlib.suppress(shmbuf.Closed):
                while True:
                    arena.replay().add_one({"x": np.ones(1024, "u1")})
                    time.sleep(0.01)
            time.sleep(0.2)
        def replace(size, **options):
            options = {"backing": "shm", "if_exists": "replace", **options}
            return shmbuf.allocate("run", sized(size), **options)

        old = replace(40 * MIB)
        actor = multiprocessing.get_context("fork").Process(target=act, args=(old,))
        actor.start()
        with pytest.raises(shmbuf.BudgetExceeded, match="64.0 MiB free"):
            replace(70 * MIB)
        old.replay().sample(1, timeout=30)
        new = replace(45 * MIB, backing="auto", keep=True)
        assert (old.closed, new.backing) == (True, "shm")
        actor.join()
        new.close()

        last = replace(40 * MIB, guard=True)
        replace(40 * MIB).close()
        assert last.closed
        eventually(lambda: used_bytes("/dev/shm") == 0)
    """)


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.exhaustive
def test_on_a_mount_that_fits_one_a_damaged_snapshot_leaves_the_old_arena(kept, tmp_path):
    in_container(f"""
        path, options = {str(tmp_path / "snapshot")!r}, {{"backing": "shm", "keep": {kept}}}
        old = shmbuf.allocate("run", sized(40 * MIB), **options)
        old.replay().add({{"x": np.ones((1000, 1024), "u1")}})
        old.save(path)
        if {kept}:
            old.close()
        def flip_a_bit():
            with open(path, "r+b") as file:
                os.pwrite(file.fileno(), bytes([file.read()[500_000] ^ 1]), 500_000)

        flip_a_bit()
        with pytest.raises(shmbuf.CorruptSegment):
            shmbuf.restore("run", path, if_exists="replace", **options)
        with shmbuf.attach("run") as same:
            assert len(same.replay()) == 1000
        flip_a_bit()
        with shmbuf.restore("run", path, if_exists="replace", **options) as new:
            assert old.closed and len(new.replay()) == 1000
    """)


@pytest.mark.parametrize(
    "backing", ["anonymous", pytest.param("shm", marks=pytest.mark.exhaustive)]
)
def test_a_notebooks_old_handles_and_arrays_hold_no_memory_and_a_leased_slot_is_named(backing):
    in_container(f"""
        import warnings
        from shmbuf.arena import replacement
        from shmbuf.budget.limits.machine import Machine
        warnings.simplefilter("ignore")
        specs = SPECS | {{"big": sized(40 * MIB)["replay"], "steps": shmbuf.BatchSpec("replay", 1)}}
        used = next(x.used_bytes for x in Machine(None).limits("1Gi") if x.name == "declared")
        def cell():
            options = {{"memory_limit": used + 75 * MIB, "backing": {backing!r}}}
            return shmbuf.allocate("run", specs, if_exists="replace", **options)

        variables = []
        for _ in range(2):
            arena = cell()
            replay, ring, weights = arena.replay("replay"), arena.ring(), arena.weights()
            replay.add(rows(1))
            put(ring, 1)
            weights.publish({{"x": np.ones(4, int)}})
            batches = arena.batches(copy=True)
            variables += [arena, replay, ring, weights, batches, next(batches), replay.sample(1)]
        with ring.read() as slot:
            view = slot["x"]
        arena = cell()
        put(arena.ring(), 2)
        with arena.ring().read():
            replacement._PEERS_SECONDS = 0.1
            with pytest.raises(MemoryError, match=r"(?s)holds 4\\d.* of a closed.*'run' is gone"):
                cell()
        cell()
        assert view.tolist() == [1] * 4
    """)


def test_rm_removes_the_kept_and_the_dead_and_says_why_not_the_rest(shm_dir):
    size = shmbuf.plan(SPECS).segment_bytes
    for name in ("kept", "other"):
        shmbuf.allocate(name, SPECS, keep=True).close()
    Path(shm_dir, "shmbuf.foreign").write_text("notes")
    with with_a_row(keep=True):
        killed_after(lambda: shmbuf.allocate("dead", SPECS))
        assert rm("dead").output.startswith("Removed dead (")
        result = rm("run", "foreign", "kept", "kept", "othre", "--json", status=1)
        assert_intact()
    report = json.loads(result.stdout)
    assert report["removed"] == [{"name": "kept", "bytes": size}]
    reasons = [each["reason"] for each in report["left"]]
    for text, reason in zip(("live owner", "not a shmbuf", "mean 'other'"), reasons, strict=True):
        assert text in reason and reason in result.stderr
    assert sorted(os.listdir(shm_dir)) == ["shmbuf.foreign", "shmbuf.other", "shmbuf.run"]


@pytest.mark.parametrize("arguments", [[], ["../run"], ["run", "\x1b[31m"]])
def test_rm_removes_nothing_when_it_is_called_wrongly(arguments):
    with_a_row(keep=True).close()
    assert "\x1b" not in rm(*arguments, status=2).output
    assert_intact()
