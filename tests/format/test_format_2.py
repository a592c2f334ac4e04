"""Format 2 stores its table of regions, and shares its first bytes with every other format."""

import dataclasses
import gzip
import json
import os
from pathlib import Path

import golden_pool
import pytest

import shmbuf
from shmbuf import CorruptSegment, Priority, offpolicy
from shmbuf.format.header import Header, read_header
from shmbuf.format.layout import layout_of, stored_layout

SPECS = offpolicy(4, 100, 3, 2, 5, 8, 2, writers=2, store_once=True, priority=Priority())


def header_of(layout, change=lambda plain: None):
    plain = json.loads(layout.description)
    change(plain)
    description = json.dumps(plain, separators=(",", ":")).encode()
    return Header(False, layout.segment_bytes, 0, bytes(16), description, layout.version)


def test_what_uses_nothing_new_stays_format_1():
    assert layout_of(SPECS).version == 1


def test_the_stored_table_gives_the_layout_back():
    layout = layout_of(SPECS, least_version=2)
    stored = stored_layout(header_of(layout))
    assert (stored.version, stored.specs, stored.buffers) == (2, layout.specs, layout.buffers)
    assert stored.segment_bytes == layout.segment_bytes


def test_a_reader_follows_the_table_and_not_its_own_arithmetic():
    def move(plain):
        plain["buffers"]["batches"]["regions"]["slots"][0] += 1 << 20

    layout = layout_of(SPECS, least_version=2)
    moved = stored_layout(header_of(layout, move)).buffers["batches"].regions["slots"]
    assert moved.offset == layout.buffers["batches"].regions["slots"].offset + (1 << 20)


@pytest.mark.parametrize("change", [(-256, 0), (8, 0), (0, -1), (0.5, 0)])
def test_regions_that_overlap_or_are_too_small_are_refused(change):
    def spoil(plain):
        region = plain["buffers"]["replay"]["regions"]["verdicts"]
        region[:] = [value + by for value, by in zip(region, change, strict=True)]

    with pytest.raises(CorruptSegment):
        stored_layout(header_of(layout_of(SPECS, least_version=2), spoil))


def test_a_later_format_is_refused_but_can_be_collected(shm_dir):
    with shmbuf.allocate("now", SPECS), open(os.path.join(shm_dir, "shmbuf.now"), "rb") as file:
        later = dataclasses.replace(read_header(file.fileno()), version=99, description=b"?")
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
        assert golden_pool.held(arena) == [[*range(1600, 2200)], [*range(300, 900)]]
