"""An arena stores its table of regions, and shares its first bytes with every other format."""

import dataclasses
import gzip
import json
import os
from pathlib import Path

import golden_compressed
import golden_pool
import golden_updates
import numpy as np
import pytest

import shmbuf
from shmbuf import CorruptSegment, Priority, offpolicy
from shmbuf.format.header import Header, read_header
from shmbuf.format.layout import layout_of, stored_layout
from shmbuf.format.snapshot import RecordReader

SPECS = offpolicy(4, 100, 3, 2, 5, 8, 2, writers=2, store_once=True, priority=Priority())


def header_of(layout, change=lambda plain: None):
    plain = json.loads(layout.description)
    change(plain)
    description = json.dumps(plain, separators=(",", ":")).encode()
    return Header(False, layout.segment_bytes, 0, bytes(16), description)


def test_a_description_has_every_argument():
    described = json.loads(layout_of(SPECS).description)["specs"]["replay"]
    for kind, stored in [
        (shmbuf.ReplaySpec, described),
        (shmbuf.Episodes, described["episodes"]),
        (shmbuf.Priority, described["priority"]),
        (shmbuf.Field, described["fields"][0]),
    ]:
        assert stored.keys() >= {field.name for field in dataclasses.fields(kind)}


def test_an_attribute_of_a_users_subclass_is_not_stored():
    @dataclasses.dataclass(frozen=True)
    class Tagged(shmbuf.WeightsSpec):
        tag: int = 1

    plain, tagged = ({"w": kind({"w": shmbuf.Field()})} for kind in (shmbuf.WeightsSpec, Tagged))
    assert layout_of(tagged).description == layout_of(plain).description


def test_the_stored_table_gives_the_layout_back():
    layout = layout_of(SPECS)
    stored = stored_layout(header_of(layout))
    assert (stored.specs, stored.buffers) == (layout.specs, layout.buffers)
    assert stored.segment_bytes == layout.segment_bytes


def test_a_reader_follows_the_table_and_not_its_own_arithmetic():
    def move(plain):
        plain["buffers"]["batches"]["regions"]["slots"][0] += 1 << 20

    layout = layout_of(SPECS)
    moved = stored_layout(header_of(layout, move)).buffers["batches"].regions["slots"]
    assert moved.offset == layout.buffers["batches"].regions["slots"].offset + (1 << 20)


@pytest.mark.parametrize("change", [(-256, 0), (8, 0), (0, -1), (0.5, 0)])
def test_regions_that_overlap_or_are_too_small_are_refused(change):
    def spoil(plain):
        region = plain["buffers"]["replay"]["regions"]["verdicts"]
        region[:] = [value + by for value, by in zip(region, change, strict=True)]

    with pytest.raises(CorruptSegment):
        stored_layout(header_of(layout_of(SPECS), spoil))


def test_a_later_format_is_refused_but_can_be_collected(shm_dir):
    with shmbuf.allocate("now", SPECS), open(os.path.join(shm_dir, "shmbuf.now"), "rb") as file:
        later = read_header(file.fileno())._replace(version=99, description=b"?")
    with open(os.path.join(shm_dir, "shmbuf.later"), "wb") as file:
        file.write(later.encode())
    with pytest.raises(CorruptSegment, match=r"format 99.*upgrade shmbuf"):
        shmbuf.attach("later")
    assert shmbuf.collect_garbage() == ["later"]


def test_the_golden_pool_is_adopted_whole_and_goes_on(shm_dir):
    Path(shm_dir, "shmbuf.old").write_bytes(gzip.decompress(golden_pool.ARENA.read_bytes()))
    with shmbuf.allocate("old", golden_pool.SPECS, keep=True, if_exists="adopt") as arena:
        assert golden_pool.held(arena) == [[*range(1300, 2200)], [*range(300, 600)]]
        golden_pool.add(arena, 1, 600, 900)
        first, second = golden_pool.held(arena)
        assert first == [*range(int(first[0]), 2200)] and 1588 <= first[0] <= 1600
        assert second == [*range(300, 900)]


def test_the_golden_compressed_files_open_whole(shm_dir):
    Path(shm_dir, "shmbuf.old").write_bytes(gzip.decompress(golden_compressed.ARENA.read_bytes()))
    with shmbuf.allocate("old", golden_compressed.SPECS, keep=True, if_exists="adopt") as arena:
        golden_compressed.assert_filled(arena)
    with shmbuf.restore(None, golden_compressed.SNAPSHOT) as arena:
        golden_compressed.assert_filled(arena)


def test_the_golden_files_keep_updates_and_shared_priorities(shm_dir):
    Path(shm_dir, "shmbuf.old").write_bytes(gzip.decompress(golden_updates.ARENA.read_bytes()))
    with shmbuf.allocate("old", golden_updates.SPECS, keep=True, if_exists="adopt") as arena:
        golden_updates.assert_filled_and_goes_on(arena)
    with shmbuf.restore(None, golden_updates.SNAPSHOT) as arena:
        assert arena.specs == golden_updates.SPECS
        golden_updates.assert_filled_and_goes_on(arena)


def test_a_compressed_snapshot_that_passes_its_checksums_may_hold_anything(tmp_path, monkeypatch):
    monkeypatch.setattr(RecordReader, "_verify", lambda reader: reader._file.read(4))
    whole, random, refused = golden_compressed.SNAPSHOT.read_bytes(), np.random.default_rng(0), 0
    records = 16 + int.from_bytes(whole[12:16], "little")
    cases = round(60 * float(os.environ.get("SHMBUF_TEST_FUZZ", 0.25)))
    for _ in range(cases):
        damaged = np.frombuffer(whole, np.uint8).copy()
        places = random.integers(records, len(whole), random.choice([1, 3, 30]))
        damaged[places] = random.choice([0, 1, 128, 255, 77], len(places))
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            with shmbuf.restore(None, tmp_path / "damaged") as arena:
                list(arena.replay().export())
        except CorruptSegment:
            refused += 1
    assert refused > cases / 2
