"""A damaged arena gives a result or one of shmbuf's errors."""

import os
import struct
import zlib
from pathlib import Path

import fuzzing
import numpy as np
import pytest
from elastic_kit import vise
from fuzzing import KINDS, SPECS, clear_error, each_case

import shmbuf
from shmbuf.arena.memory_monitor import MemoryMonitor
from shmbuf.budget.growth import Cushion
from shmbuf.format.header import HEADER_BYTES, read_header
from shmbuf.format.layout import layout_of
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.settings import write_settings
from shmbuf.memory.collection import survey
from shmbuf.spec.specs import is_elastic

LAYOUT = layout_of(SPECS)
each_kind = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.exhaustive] * ("and" in kind)) for kind in KINDS]
)


@pytest.fixture
def kind():
    return "fixed"


@pytest.fixture
def image(shm_dir, tmp_path, kind):
    """The bytes of a kept arena in use, under quarantine, whose guard has caught up."""
    with shmbuf.allocate("sound", KINDS[kind], keep=True, guard=False) as arena:
        member = arena._ref.session()
        write_settings(member.segment, shmbuf.Guard(dump_dir=tmp_path, history=4))
        fuzzing.fill(arena)
        arena.replay("windows").sample(4)
        Scanner(member).scan_round()
        return Path(shm_dir, "shmbuf.sound").read_bytes()


def lay_out(shm_dir, content):
    path = Path(shm_dir, "shmbuf.fuzzed")
    path.unlink(missing_ok=True)
    path.touch(0o600)
    path.write_bytes(content)
    return path


@each_kind
def test_undamaged_arena_serves_every_use(shm_dir, image):
    lay_out(shm_dir, image)
    with shmbuf.attach("fuzzed") as arena:
        timeouts = 0
        for use in fuzzing.uses_of(arena):
            try:
                use()
            except shmbuf.Timeout:
                timeouts += 1
    assert timeouts <= 1  # the double buffer's first slot may not be filled yet


def test_any_damage_to_the_header_or_the_size_is_refused(shm_dir, image):
    described = HEADER_BYTES + len(LAYOUT.description)

    def case(chance):
        cut = chance.choice((HEADER_BYTES, described))
        damaged = chance.choice(
            (
                fuzzing.garbled(chance, image[:cut]).ljust(cut)[:cut] + image[cut:],
                image[: chance.randrange(chance.choice((cut, len(image))))],
                image + bytes(chance.randint(1, 8192)),
            )
        )
        if damaged != image:
            path = lay_out(shm_dir, damaged)
            with pytest.raises(shmbuf.CorruptSegment):
                shmbuf.attach("fuzzed")
            assert len(survey()) == 2 and shmbuf.collect_garbage() == [] and path.exists()

    each_case(100, case)


def test_header_with_a_valid_checksum(shm_dir, image):
    def case(chance):
        fields = bytearray(image[: HEADER_BYTES - 4])
        at = chance.randrange(8, len(fields) - 8, 4)
        struct.pack_into(
            "<Q", fields, at, fuzzing.odd_word(chance, *struct.unpack_from("<Q", fields, at))
        )
        length = struct.unpack_from("<I", fields, 48)[0]
        checksum = zlib.crc32(fields + image[HEADER_BYTES:][:length])
        lay_out(shm_dir, fields + struct.pack("<I", checksum) + image[HEADER_BYTES:])
        with clear_error(), shmbuf.attach("fuzzed") as arena:
            assert arena.stats()["plain"].held > 0

    each_case(40, case)


@each_kind
def test_description_with_a_valid_checksum(shm_dir, image, kind):
    with open(lay_out(shm_dir, image), "rb") as file:
        header = read_header(file.fileno())

    def case(chance):
        description = fuzzing.garbled_description(chance, header.description)
        start = header._replace(description=description).encode()
        lay_out(shm_dir, start + image[len(start) :])
        with clear_error(), shmbuf.attach("fuzzed") as arena:
            arena.stats()
            for key, spec in arena.specs.items():
                if isinstance(spec, shmbuf.ReplaySpec):
                    arena.replay(key).sample(4, timeout=0)

    each_case(300 if kind == "fixed" else 60, case)


def regions(kind, target):
    layout = layout_of(KINDS[kind])
    groups = [layout.regions, *(buffer.regions for buffer in layout.buffers.values())]
    found = (group.get(name) for group in groups for name in TARGETS[target])
    return [region for region in found if region and region.size]


TARGETS = {
    "control words": ("control",),
    "lane counters": ("lanes",),
    "slot states": ("states",),
    "rosters and peers": ("writers", "readers", "peers"),
    "priorities": ("tree", "first_priorities"),
    "flags and verdicts": ("flags", "verdicts"),
    "finals": ("pending", "log_blocks", "final_offsets"),
    "findings and notes": ("findings", "guard_note", "dump_note"),
    "blocks": ("blocks", "tables"),
    "marks of memory": ("reserved_blocks", "reserved_log_blocks"),
    "log": ("log_blocks", "log"),
    "updates": ("updates",),
    "journals": ("journals",),
    "samplers": ("samplers",),
    "shared leaves and their logs": ("shared_leaves", "priority_logs"),
    "rows": ("rows",),  # which refer to their compressed values
}
ONLY_FOR = {
    "slot states": "fixed",
    "findings and notes": "fixed",
    "rosters and peers": "fixed",
    "rows": "compressed",
}
CASES = [
    (kind, target)
    for kind in KINDS
    for target in TARGETS
    if ONLY_FOR.get(target, kind) == kind and regions(kind, target)
]


def take_all_memory_back(arena):
    with vise() as limit:
        limit.set(0)
        MemoryMonitor(arena._ref.session(), Cushion(), None, None).native.look()


def damage(chance, memory, region):
    """Words that are in use are likelier to be hit than their padding."""
    if chance.random() < 0.2:
        noise = chance.choice((chance.randbytes(region.size), b"\xff" * region.size))
        memory[region.offset :][: region.size] = np.frombuffer(noise, np.uint8)
        return
    words = memory[region.offset :][: region.size // 8 * 8].view(np.uint64)
    for _ in range(chance.randint(1, 4)):
        used = np.flatnonzero(words).tolist()
        at = chance.choice(used if used and chance.random() < 0.5 else range(min(len(words), 64)))
        words[at] = fuzzing.odd_word(chance, int(words[at]))


def _marked(kind, target):
    quick = kind == "fixed" or (kind, target) in (("updated", "journals"), ("updated", "samplers"))
    return pytest.param(kind, target, marks=[pytest.mark.exhaustive] * (not quick))


@pytest.mark.parametrize(("kind", "target"), [_marked(*case) for case in CASES])
def test_damage_to_a_live_arena(shm_dir, image, tmp_path, kind, target):
    targets = regions(kind, target)

    def case(chance):
        memory = np.memmap(lay_out(shm_dir, image), np.uint8)
        region = chance.choice(targets)
        if before_attaching := chance.random() < 0.3:
            damage(chance, memory, region)
        with clear_error(), shmbuf.attach("fuzzed") as arena:
            uses = fuzzing.uses_of(arena)
            uses.append(Scanner(arena._ref.session()).scan_round)
            if is_elastic(KINDS[kind]["plain"]):
                uses.append(lambda: take_all_memory_back(arena))
            if chance.random() < 0.3:
                uses.append(lambda: arena.save(os.path.join(shm_dir, "snapshot"), timeout=0))
            if not before_attaching:
                fuzzing.use_in_any_order(chance, chance.sample(uses, 5))
                damage(chance, memory, region)
            fuzzing.use_in_any_order(chance, uses)

    each_case(60 if target in ("control words", "lane counters") else 25, case)
