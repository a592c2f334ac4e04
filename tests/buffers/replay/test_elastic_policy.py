"""Which elastic buffer gives memory back, and how much."""

import dataclasses
import mmap
import os
import time

import numpy as np
import pytest
from elastic_kit import UNBOUNDED, let_grow, look, vise
from processes import eventually

import shmbuf
from shmbuf import Field, Limit, ReplaySpec, _native
from shmbuf.budget.growth import Cushion
from shmbuf.format import geometry, words
from shmbuf.format.layout import layout_of
from shmbuf.testing import pretend_limits

MIB, GIB = 1 << 20, 1 << 30
FIELDS = {"obs": Field(1022, "uint8")}
ELASTIC = ReplaySpec(FIELDS, 10**6, min_capacity=1000)
FLOORED = ReplaySpec(FIELDS, 10**6, max_bytes="1GiB")
ROWS = {"obs": np.ones((1024, 1022), np.uint8)}


def add(arena, key, mib):
    for _ in range(mib):
        arena.replay(key).add(ROWS)
        look(arena)


def mib(arena, key):
    return arena.stats()[key].reserved_bytes / MIB


@pytest.mark.parametrize(
    ("limit", "cushion"),
    [(1000 * MIB, 300 * MIB), (4 * GIB, GIB), (8 * GIB, GIB), (40 * GIB, 4 * GIB)],
)
def test_the_default_cushion_is_30_percent_up_to_a_gibibyte_or_else_a_tenth(limit, cushion):
    memory, mount = (Limit("", kind, "", limit) for kind in ("memory", "mount"))
    assert Cushion.parse(None).under(memory, [memory]) == cushion
    assert Cushion.parse(None).under(mount, [memory]) == limit // 10
    assert Cushion.parse("10%").under(memory, [memory]) == limit // 10


@pytest.mark.parametrize("order", [("demos", "online"), ("online", "demos", "online")])
def test_demonstrations_yield_neither_to_growth_nor_before_the_online_buffer(order):
    specs = {"online": ELASTIC, "demos": ELASTIC}
    with vise(stepped=True) as limit, shmbuf.allocate(None, specs, cushion="8MiB") as arena:
        limit.set(100 * MIB)
        started = time.monotonic()
        for key in order:
            add(arena, key, 60 if key == "demos" else 1)
        # A buffer counts as idle once the other has been written for as long again.
        time.sleep(time.monotonic() - started)
        add(arena, "online", 400)
        assert len(arena.replay("demos")) == 60 * 1024 and mib(arena, "online") > 25
        limit.set(80 * MIB)
        look(arena)
        assert len(arena.replay("demos")) == 60 * 1024 and mib(arena, "online") < 12
        limit.set(50 * MIB)
        look(arena)
        assert len(arena.replay("online")) < 2000 and 36 < mib(arena, "demos") < 42


def test_demonstrations_do_not_yield_to_a_buffer_in_another_arena():
    with (
        vise(stepped=True) as limit,
        shmbuf.allocate(None, {"demos": ELASTIC}, cushion="8MiB") as arena,
    ):
        add(arena, "demos", 60)
        # As it is when the other has grown as far as it may.
        limit.set(arena.stats()["demos"].reserved_bytes + 8 * MIB + MIB // 2)
        look(arena)
        assert len(arena.replay()) == 60 * 1024


def test_an_idle_buffer_soon_restores_a_cushion_that_is_a_little_short():
    with vise() as limit, shmbuf.allocate(None, {"demos": ELASTIC}, cushion="32MiB") as arena:
        for _ in range(40):
            arena.replay().add(ROWS)
        before = mib(arena, "demos")
        limit.set(int(before + 31) * MIB)
        eventually(lambda: mib(arena, "demos") < before - 1)


@pytest.mark.parametrize(("sizes", "floors"), [((60, 60), (10, 10)), ((3, 60), (3, 17))])
def test_buffers_without_a_minimum_share_a_tenth_of_the_planned_headroom(sizes, floors):
    specs = {"a": FLOORED, "b": FLOORED, "stated": ELASTIC}
    with (
        vise(stepped=True, floor=True) as limit,
        pretend_limits(memory_limit="300MiB", memory_used="100MiB"),
        shmbuf.allocate(None, specs, cushion=0) as arena,
    ):
        assert mib(arena, "a") < 2
        for key, size in zip(specs, (*sizes, 20), strict=True):
            add(arena, key, size)
        limit.set(0)
        look(arena)
        assert (mib(arena, "a"), mib(arena, "b")) == pytest.approx(floors, abs=1)
        assert mib(arena, "a") + mib(arena, "b") >= 20 and len(arena.replay("stated")) < 2000


def test_a_buffer_reaches_its_floor_where_the_cushion_would_leave_it_no_room():
    with (
        pretend_limits(memory_limit="1000MiB", memory_used="800MiB"),
        shmbuf.allocate(None, {"replay": FLOORED}) as arena,
    ):
        for _ in range(40):
            arena.replay().add(ROWS)
        assert 19 < mib(arena, "replay") <= 20


def test_an_adopted_arena_has_its_floor_too():
    options = {"keep": True, "if_exists": "adopt"}
    with pretend_limits(memory_limit="200MiB"):
        try:
            with shmbuf.allocate("kept", {"replay": FLOORED}, **options) as arena:
                for _ in range(100):
                    arena.replay().add(ROWS)
            with (
                shmbuf.allocate("kept", {"replay": FLOORED}, **options) as arena,
                pretend_limits(memory_limit="200MiB", memory_used="200MiB"),
            ):
                eventually(lambda: mib(arena, "replay") < 21)
                assert mib(arena, "replay") >= 20
        finally:
            shmbuf.unlink("kept")


def test_elastic_buffers_make_the_room_that_a_writer_asks_for(monkeypatch):
    promised = dataclasses.replace(ELASTIC, capacity=10**6 + 1)
    monitor = _native.MemoryMonitor

    def with_one_that_never_yields(reader, buffers, *others):
        return monitor(reader, [buffers[0], (buffers[1][0], False, False)], *others)

    monkeypatch.setattr(_native, "MemoryMonitor", with_one_that_never_yields)
    specs = {"elastic": ELASTIC, "promised": promised}
    with vise(stepped=True) as limit, shmbuf.allocate(None, specs, cushion=0) as arena:
        limit.set(60 * MIB)
        add(arena, "promised", 10)
        add(arena, "elastic", 60)
        control = arena.replay("promised")._state().control
        control[words.ROOM_WANTED] = 20 * MIB
        look(arena)
        assert control[words.ROOM_WANTED] == 0
        for _ in range(19):
            arena.replay("promised").add(ROWS)
        limit.set(0)
        look(arena)
        assert len(arena.replay("promised")) == 29 * 1024


def test_a_compressed_buffer_stays_level_and_gives_back_only_what_is_missing():
    spec = ReplaySpec({"obs": Field(8000, "uint8", compress=True)}, 10**6, min_capacity=100)
    rows = {"obs": np.random.default_rng(0).integers(0, 255, (100, 8000), np.uint8)}
    with vise(stepped=True) as limit, shmbuf.allocate(None, {"r": spec}, cushion=0) as arena:
        for size in (100, 95, 50):
            limit.set(size * MIB)
            held = []
            for _ in range(300):
                arena.replay().add(rows)
                look(arena)
                held.append(len(arena.replay()))
            assert min(held[140 * (size == 100) :]) > 0.88 * size * MIB / 8000


def test_cycles_of_shrinking_and_growing_reuse_the_same_addresses():
    """Every process keeps page tables for all the addresses that it has ever touched."""
    with vise(stepped=True) as limit, shmbuf.allocate(None, {"r": ELASTIC}, cushion=0) as arena:
        replay = arena.replay()
        blocks = replay._state().storage.region("blocks").view(np.uint64).reshape(-1, 8)
        for _ in range(4):
            limit.set(UNBOUNDED)
            let_grow(replay)
            for _ in range(200):
                if mib(arena, "r") < 40:
                    replay.add(ROWS)
            assert mib(arena, "r") >= 40
            limit.set(8 * MIB)
            look(arena)
        used = np.count_nonzero(blocks[:, words.UNIT_OWNER] | blocks[:, words.BLOCK_RETIREMENTS])
        assert used * replay._state().storage.geometry.block_rows < 43 * 1024


@pytest.mark.parametrize(("room", "most"), [(32 * GIB, 9 * MIB), (1024 * GIB, 24 * MIB)])
def test_many_writers_reserve_little_for_what_a_buffer_could_grow_to(room, most):
    spec = ReplaySpec({"obs": Field(17)}, 10**12, writers=100, min_capacity=10_000)
    assert layout_of({"r": spec}, room_bytes=room).least_bytes < most


@pytest.mark.parametrize("more", [{}, {"priority": shmbuf.Priority()}], ids=["plain", "priority"])
def test_nobody_touches_the_headers_of_blocks_that_were_never_needed(more, monkeypatch):
    """A touch would take a page that was not reserved, which on a full mount is SIGBUS."""
    monkeypatch.setattr(geometry, "_SMALL_TABLES_BYTES", 0)
    monkeypatch.setattr(geometry, "_block_steps", lambda *sizes: 1)
    spec = dataclasses.replace(ELASTIC, writers=2, min_capacity=100, **more)
    with (
        vise(stepped=True) as limit,
        shmbuf.allocate(None, {"r": spec}, cushion=0, backing="shm") as arena,
    ):
        lanes, state = [arena.replay(lane=n) for n in (0, 1)], arena.replay()._state()
        let_grow(lanes[0])

        def unreserved(name):
            """How many of the region's bytes lie in holes of the file."""
            offset, size = state.layout.regions[name]
            with open(f"/proc/self/fd/{state.segment.descriptor}", "rb") as file:
                last_page = (offset + size) // mmap.PAGESIZE * mmap.PAGESIZE - mmap.PAGESIZE
                pages = range(last_page, offset, -mmap.PAGESIZE)
                holes = (page for page in pages if file.seek(page, os.SEEK_HOLE) == page)
                return mmap.PAGESIZE * sum(1 for _ in holes)

        for replay in lanes * 4:
            replay.add(ROWS)
        assert len(lanes[0]) == 8 * 1024
        limit.set(4 * MIB)
        look(arena)
        for replay in lanes * 8:  # so that the cursor goes round
            replay.add(ROWS)
        assert len(lanes[0]) < 8 * 1024 and (lanes[0].sample(256)["obs"] == 1).all()
        opened, regions = state.control[words.OPEN_BLOCKS], state.layout.regions
        assert 8 * 1024 < opened < 12 * 1024
        rest = state.storage.geometry.blocks - opened
        assert unreserved("blocks") >= 0.9 * words.BLOCK_BYTES * rest
        assert unreserved("tables") >= 0.4 * regions["tables"].size
