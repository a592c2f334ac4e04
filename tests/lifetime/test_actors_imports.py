"""An actor loads only what it needs, since a job may start hundreds of them."""

import pytest
from lifetime_kit import SPECS, python, rows

import shmbuf

# Beyond NumPy and what it imports.
OTHER_PACKAGES = {
    *("atexit", "copy", "dataclasses", "errno", "fcntl", "json", "posix_ipc", "struct"),
    *("threading", "weakref", "zlib"),
}
NOT_FOR_ACTORS = (
    *("adapter", "budget", "cli", "compat", "guard", "integrations", "persistence"),
    *("arena.allocate", "arena.maintenance", "arena.stats"),
    *("buffers.batches.", "buffers.replay.export", "buffers.replay.losses", "arena.step_tracker"),
    *("format.dump", "format.snapshot", "memory.collection", "support.atomic_write"),
)


def test_an_actor_loads_no_module_of_the_owners_or_the_learners():
    with shmbuf.allocate("run", SPECS) as arena:
        arena.weights().publish({"x": rows(1)["x"][0]})
        run = python("""
            import numpy as np
            before = set(sys.modules)
            import shmbuf

            with shmbuf.attach("run") as arena:
                arena.replay().add({"x": np.ones((2, 4), "int64")})
                arena.replay().add({"x": [[1] * 4]})
                arena.weights().read_into({"x": np.empty(4, "int64")})
                with arena.ring().write() as slot:
                    slot["x"][:] = 1
            print(*set(sys.modules) - before)
        """)
        assert (len(arena.replay()), len(arena.ring())) == (3, 1), run.stderr
    loaded = run.stdout.split()
    ours = [name.removeprefix("shmbuf.") for name in loaded if name.startswith("shmbuf.")]
    others = {name.split(".")[0] for name in loaded if not name.startswith(("shmbuf", "_"))}
    assert "peers.session" in ours and [m for m in ours if m.startswith(NOT_FOR_ACTORS)] == []
    assert others - OTHER_PACKAGES == set()


def test_a_kind_is_loaded_at_first_use_and_its_findings_are_understood_before(tmp_path):
    fields = {"x": shmbuf.Field()}
    specs = {"replay": shmbuf.ReplaySpec(fields, 4), "ring": shmbuf.RingSpec(fields)}
    with shmbuf.allocate("run", specs, guard=shmbuf.Guard(mode="halt", dump_dir=tmp_path)) as arena:
        arena.replay().add({"x": [float("nan")]})
        with pytest.raises(shmbuf.BadValue):
            arena.replay().sample(1)
        run = python("""
            import shmbuf

            with shmbuf.attach("run") as arena:
                assert "shmbuf.buffers.ring" not in sys.modules
                ring = arena.ring()
                assert "shmbuf.buffers.replay" not in sys.modules
                try:
                    ring.read(timeout=0)
                except shmbuf.BadValue as error:
                    print(error)
        """)
    assert "nan in x of replay (env 0, step 0, writer 0)" in run.stdout, run.stderr
