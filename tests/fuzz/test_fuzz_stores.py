"""A damaged store gives a clear error or the right rows. With mended checksums, it may load."""

import json
import shutil
import struct
import zlib

import fuzzing
import pytest
from fuzzing import clear_error, each_case

import shmbuf
from shmbuf.format.extents import log_salt, read_index
from shmbuf.persistence.store.directory import peek
from shmbuf.persistence.store.inspection import inspect_store

OPTIONS = {"max_disk": "1MiB", "guard": False}
CASES = [5, pytest.param(600, marks=[pytest.mark.exhaustive, pytest.mark.timeout(900)])]
SPECS = fuzzing.KINDS["compressed"]


@pytest.fixture
def store(tmp_path):
    with shmbuf.allocate(None, SPECS, guard=False) as arena:
        fuzzing.fill(arena)  # which cannot wait for a disk
        arena.save(tmp_path / "snapshot")
    with shmbuf.restore(None, tmp_path / "snapshot", store=tmp_path / "sound", **OPTIONS) as arena:
        arena.replay("windows").sample(4)
        assert arena.checkpoint() == 1
        fuzzing._add_steps(arena.replay("windows", lane=1), 12)
    return tmp_path / "sound"


def copy_of(store):
    shutil.rmtree(copy := store.with_name("damaged"), ignore_errors=True)
    return shutil.copytree(store, copy)


def files_of(store, pattern="*"):
    return sorted(x for x in store.rglob(pattern) if x.is_file() and x.name != "lock")


def contents(store, resume):
    with shmbuf.allocate(None, SPECS, store=store, resume=resume, **OPTIONS) as arena:
        chunks = [chunk for key in ("plain", "windows") for chunk in arena.replay(key).export()]
        values = [(x.ids.tolist(), {name: x[name].tobytes() for name in x}) for x in chunks]
        return values, arena.weights().version, len(arena.ring())


@pytest.mark.parametrize("cases", CASES)
def test_any_damage_is_reported_and_never_read(store, cases):
    sound = {resume: contents(copy_of(store), resume) for resume in ("latest", 1)}

    def case(chance):
        path = chance.choice(files_of(copy := copy_of(store)))
        data, resume = path.read_bytes(), chance.choice(list(sound))
        at = chance.randrange(len(data))
        flipped = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        path.write_bytes(damaged := chance.choice((flipped, fuzzing.garbled(chance, data))))
        try:
            is_reported = bool(inspect_store(str(copy)).problems)
        except shmbuf.CorruptSegment:
            is_reported = True
        assert is_reported or damaged.startswith(data), path  # or else it is a torn tail
        try:
            assert contents(copy, resume) == sound[resume], path
        except shmbuf.CorruptSegment:
            assert is_reported

    each_case(cases, case)


def sealed(data):
    return data + struct.pack("<I", zlib.crc32(data))


def with_odd_word(chance, data, start, stop):
    size = chance.choice((2, 4, 8))
    at = chance.randrange(start, stop - size + 1, size)
    word = fuzzing.odd_word(chance, int.from_bytes(data[at : at + size], "little"))
    return data[:at] + (word % (1 << 8 * size)).to_bytes(size, "little") + data[at + size :]


def forge_manifest(chance, store):
    data = (store / "manifest").read_bytes()
    plain = json.loads(data[16:-4])
    specs = plain.pop("specs")  # the snapshot's fuzzing covers those
    body = fuzzing.garbled_description(chance, json.dumps(plain).encode())
    if body.startswith(b"{"):
        body = b'{"specs":' + json.dumps(specs).encode() + b"," + body[1:]
    (store / "manifest").write_bytes(sealed(data[:12] + struct.pack("<I", len(body)) + body))


def forge_head(chance, store):
    data = (path := chance.choice(files_of(store, "head"))).read_bytes()
    size = 88 + 48 * struct.unpack_from("<I", data, 28)[0]
    fixed, tails = data[:size], data[size + 4 :]
    if tails and chance.random() < 0.3:
        tails = with_odd_word(chance, tails, 0, 16)
        fixed = fixed[:80] + struct.pack("<Q", zlib.crc32(tails)) + fixed[88:]
    else:
        fixed = with_odd_word(chance, fixed, 32, size)
    path.write_bytes(sealed(fixed) + tails)


def forge_extent(chance, store):
    """Changes an entry of an index, or the first group of its extent."""
    manifest, path = peek(str(store)), chance.choice(files_of(store, "*.index"))
    index, segment = int(path.parent.name), int(path.stem)
    salt, envs = log_salt(manifest.id, index), list(SPECS.values())[index].envs_per_writer
    extents = read_index(data := path.read_bytes(), salt, segment, envs)
    number = chance.randrange(len(extents.lane))
    lane, offset = int(extents.lane[number]), int(extents.offset[number])
    start, stop = int(number and extents.index_end[number - 1]), int(extents.index_end[number])
    if chance.random() < 0.5:
        data = with_odd_word(chance, data, start + 8, stop)
        first, offset = struct.unpack_from("<QQ", data, start + 8)
        lane = first % 1024
    else:
        data = (path := path.with_suffix(".rows")).read_bytes()
        start, stop = offset, offset + 8 * struct.unpack_from("<I", data, offset + 4)[0]
        data = with_odd_word(chance, data, start + 8, chance.choice((start + 16, stop)))
    place = struct.pack("<IIQQ", salt, lane, segment, offset)
    checksum = struct.pack("<I", zlib.crc32(place + data[start + 4 : stop]))
    path.write_bytes(data[:start] + checksum + data[start + 4 :])


@pytest.mark.parametrize("cases", CASES)
def test_forged_files_give_only_clear_errors(store, cases):
    def case(chance):
        chance.choice((forge_manifest, forge_head, forge_extent))(chance, copy := copy_of(store))
        with clear_error():
            inspect_store(str(copy))
        resume = chance.choice(("latest", "latest", 1))
        with (
            clear_error(),
            shmbuf.allocate(None, SPECS, store=copy, resume=resume, **OPTIONS) as arena,
        ):
            fuzzing.use_in_any_order(chance, [*fuzzing.uses_of(arena), arena.checkpoint])

    each_case(cases, case)
