"""A damaged snapshot is refused and leaves nothing. One whose checksums were mended may load."""

import os
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import fuzzing
import pytest
from fuzzing import SPECS, clear_error, each_case

import shmbuf
from shmbuf import Priority
from shmbuf.format.snapshot import Kind, Record

PREAMBLE = struct.Struct("<8sII")
RECORD = struct.Struct("<IIQQQQ")


POOLED_SPECS = fuzzing.KINDS["pooled"]


@pytest.fixture
def snapshot(tmp_path, request):
    with shmbuf.allocate(None, getattr(request, "param", SPECS), guard=False) as arena:
        fuzzing.fill(arena)
        arena.replay("windows").sample(4)
        arena.save(tmp_path / "sound")
    return (tmp_path / "sound").read_bytes()


def unsealed(snapshot):
    """The preamble and each record, found by the checksums that follow them, but not the last."""
    pieces, start, at, checksum = [], 0, 0, 0
    while at < len(snapshot):
        checksum, at = zlib.crc32(snapshot[at : at + 1], checksum), at + 1
        if snapshot[at : at + 4] == struct.pack("<I", checksum):
            pieces.append(snapshot[start:at])
            start = at = at + 4
    return pieces[:-1]


def sealed(pieces):
    size = sum(len(piece) + 4 for piece in pieces) + RECORD.size + 4
    snapshot, checksum = b"", 0
    for piece in (*pieces, RECORD.pack(*Record(Kind.END, first=size))):
        checksum = zlib.crc32(piece, checksum)
        snapshot += piece + struct.pack("<I", checksum)
    return snapshot


def test_any_damage_is_refused(shm_dir, snapshot, tmp_path):
    def case(chance):
        at = chance.randrange(len(snapshot))
        flipped = snapshot[:at] + bytes([snapshot[at] ^ 1 << at % 8]) + snapshot[at + 1 :]
        damaged = chance.choice((flipped, fuzzing.garbled(chance, snapshot)))
        if damaged != snapshot:
            (tmp_path / "damaged").write_bytes(damaged)
            with pytest.raises(shmbuf.CorruptSegment):
                shmbuf.restore(None, tmp_path / "damaged", guard=False)
            assert os.listdir(shm_dir) == []

    each_case(80, case)


def altered(chance, pieces):
    pieces, at = list(pieces), chance.randrange(1, len(pieces))
    numbers, parts = list(RECORD.unpack_from(pieces[at])), bytearray(pieces[at][RECORD.size :])
    if (way := chance.random()) < 0.15:
        pieces[at : at + chance.randint(0, 1)] = chance.sample(pieces[1:], chance.randint(0, 1))
        return pieces
    if way < 0.4 and parts:
        for _ in range(chance.choice((1, 4, 30))):
            parts[chance.randrange(len(parts))] = chance.choice((0, 1, 8, 0x7F, 0xFF))
    else:
        which = chance.randrange(len(numbers))
        numbers[which] = (
            fuzzing.odd_word(chance, numbers[which]) if which > 1 else chance.randrange(7)
        )
    pieces[at] = RECORD.pack(*numbers) + parts
    return pieces


OTHER_SPECS = SPECS | {
    "plain": replace(SPECS["plain"], capacity=12, writers=2),
    "windows": replace(
        SPECS["windows"], capacity=60, envs_per_writer=3, priority=Priority(alpha=1)
    ),
    "ring": replace(SPECS["ring"], slots=4),
}


@pytest.mark.parametrize(
    ("snapshot", "specs"),
    [
        pytest.param(SPECS, None, id="as saved"),
        pytest.param(POOLED_SPECS, None, id="pooled", marks=pytest.mark.exhaustive),
        pytest.param(fuzzing.KINDS["elastic"], None, id="elastic", marks=pytest.mark.exhaustive),
        pytest.param(
            fuzzing.KINDS["compressed"], None, id="compressed", marks=pytest.mark.exhaustive
        ),
        pytest.param(fuzzing.KINDS["updated"], None, id="updated", marks=pytest.mark.exhaustive),
        pytest.param(SPECS, OTHER_SPECS, id="converted", marks=pytest.mark.exhaustive),
        pytest.param(
            POOLED_SPECS, OTHER_SPECS, id="pooled, converted", marks=pytest.mark.exhaustive
        ),
    ],
    indirect=["snapshot"],
)
def test_records_with_valid_checksums(shm_dir, snapshot, tmp_path, specs):
    pieces, path = unsealed(snapshot), Path(tmp_path, "altered")
    assert sealed(pieces) == snapshot

    def case(chance):
        path.write_bytes(sealed(altered(chance, pieces)))
        with clear_error(), shmbuf.restore(None, path, specs=specs, guard=False) as arena:
            fuzzing.use_in_any_order(chance, fuzzing.uses_of(arena))
        assert os.listdir(shm_dir) == []

    each_case(100, case)


def test_description_with_a_valid_checksum(shm_dir, snapshot, tmp_path):
    first, *records = unsealed(snapshot)
    magic, version, _ = PREAMBLE.unpack_from(first)

    def case(chance):
        description = fuzzing.garbled_description(chance, first[PREAMBLE.size :])
        preamble = PREAMBLE.pack(magic, version, len(description)) + description
        (tmp_path / "altered").write_bytes(sealed([preamble, *records]))
        # A sound description may ask for any size, and it is the budget that refuses it.
        with clear_error(), shmbuf.restore(None, tmp_path / "altered", guard=False) as arena:
            arena.stats()
        assert os.listdir(shm_dir) == []

    each_case(60, case)
