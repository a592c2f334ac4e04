"""A reader written from docs/formats.md, with only NumPy and the standard library."""

import gzip
import io
import json
import struct
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

TESTS = Path(__file__).parents[1]
SNAPSHOT = (TESTS / "snapshot" / "format-1.snapshot").read_bytes()
INVALID, CUT, ENDS = 1, 2, 8


def padded(size, multiple):
    return -(-size // multiple) * multiple


def typed_fields(spec):
    return {
        "/".join(f["path"]): np.dtype((f["dtype"].replace("bfloat", "uint"), tuple(f["shape"])))
        for f in spec["fields"]
    }


def record_type(fields, field_alignment, alignment):
    offsets, end = [], 0
    for dtype in fields.values():
        offsets.append(end := padded(end, field_alignment))
        end += dtype.itemsize
    form = {"names": list(fields), "formats": list(fields.values()), "offsets": offsets}
    return np.dtype({**form, "itemsize": padded(end, alignment)})


def packed(fields):
    ordered = dict(sorted(fields.items(), key=lambda item: -item[1].base.itemsize))
    return record_type(ordered, 1, max((t.base.itemsize for t in fields.values()), default=1))


def slot_type(spec):
    return record_type(typed_fields(spec), 64, 256)


def sources_of(spec):
    """Maps each stored-once field to the field that it follows."""
    episodes, names = spec["episodes"], typed_fields(spec)
    if not (episodes and episodes["store_once"]):
        return {}
    tops = {name.split("/")[0] for name in names}
    pairs = episodes["next_of"] or {f"next_{top}": top for top in tops}
    return {
        name: source + name.removeprefix(later)
        for later, source in pairs.items()
        for name in names
        if f"{name}/".startswith(f"{later}/")
    }


def row_and_final_types(spec):
    fields, sources = typed_fields(spec), sources_of(spec)
    return [packed({n: t for n, t in fields.items() if (n in sources) == x}) for x in (False, True)]


class Snapshot:
    """``rows`` has each replay buffer's by (lane, position), and ``slots`` the other buffers'."""

    def __init__(self, data):
        self._file, self._crc = io.BytesIO(data), 0
        self.rows, self.slots = defaultdict(dict), defaultdict(list)
        magic, version, length = struct.unpack("<8sII", self._take(16))
        assert magic == b"\x89shmsnap" and version in (1, 2, 3)
        self.specs = json.loads(self._take(length))
        kind = None
        while kind != 0:
            self._check()
            kind, index, *numbers = struct.unpack("<II4Q", self._take(40))
            key, spec = list(self.specs.items())[index]
            if kind == 1:
                self._read_rows(key, spec, *numbers)
            elif kind in (4, 5):
                self.slots[key].append((numbers[0], self._array(slot_type(spec), 1)[0]))
        self._check()
        assert numbers[0] == len(data) == self._file.tell()
        for key in self.rows:
            self._borrow_next_fields(self.rows[key], self.specs[key])

    def _take(self, size):
        data = self._file.read(size)
        self._crc = zlib.crc32(data, self._crc)
        return data

    def _array(self, dtype, count):
        return np.frombuffer(self._take(np.dtype(dtype).itemsize * count), dtype)

    def _check(self):
        if self._file.read(4) != struct.pack("<I", self._crc):
            raise ValueError("wrong checksum")

    def _read_rows(self, key, spec, lane, first, count, age):
        row_type, final_type = row_and_final_types(spec)
        columns = {"flags": self._array("u1", count), "age": np.full(count, age)}
        stored = self._array(row_type, count)
        columns |= {name: stored[name] for name in row_type.names}
        if spec["priority"]:
            columns |= {name: self._array("<f4", count) for name in ("first_priority", "leaf")}
        if final_type.names:
            self._array("<u4", count)
        for i in range(count):
            row = self.rows[key][lane, first + i] = {n: c[i].tolist() for n, c in columns.items()}
            if final_type.names and row["flags"] & (ENDS | INVALID) == ENDS:
                (final,) = self._array(final_type, 1)
                row |= {name: final[name].tolist() for name in final_type.names}

    @staticmethod
    def _borrow_next_fields(rows, spec):
        for (lane, position), row in rows.items():
            after = rows.get((lane, position + spec["envs_per_writer"]))
            if after and not after["flags"] & (INVALID | CUT):
                for name, source in sources_of(spec).items():
                    row.setdefault(name, after[source])


def test_it_reads_the_golden_snapshot():
    """The values are those that tests/snapshot/golden_run.py added."""
    snapshot = Snapshot(SNAPSHOT)
    rows = snapshot.rows["replay"]
    steps = {(0, t): t for t in range(3, 9)} | {(1, t): 20 + t for t in range(3)}
    assert rows.keys() == steps.keys()
    for place, t in steps.items():
        row = rows[place]
        assert (row["obs/pixels"], row["reward"], row["terminated"]) == ([t, t], t, t == 5)
        assert row["first_priority"] == t + 1
        unusual = {5: [99, 99], 8: None, 22: None}
        assert row.get("next_obs/pixels") == unusual.get(t, [t + 1, t + 1])
    assert rows[0, 4]["leaf"] == 40
    rollouts = [(version, slot["x"].tolist()) for version, slot in snapshot.slots["ring"]]
    assert rollouts == [(version, [[version] * 3] * 2) for version in (2, 3)]
    ((version, weights),) = snapshot.slots["policy"]
    assert (version, weights["w"].tolist()) == (3, [3, 0.5, -1])


def test_it_reads_the_golden_snapshot_of_a_pool():
    """The values are those that tests/snapshot/golden_pooled_run.py added."""
    snapshot = Snapshot((TESTS / "snapshot" / "format-2.snapshot").read_bytes())
    assert snapshot.specs["replay"]["pooled"]
    rows = snapshot.rows["replay"]
    oldest_first = sorted(rows, key=lambda place: (rows[place]["age"], place))
    assert [rows[place]["obs"] for place in oldest_first] == [2, 3, 20, 21, 4, 5, 6, 22, 7, 8]
    for (lane, position), row in rows.items():
        obs = 20 * lane + position
        assert (row["obs"], row["flags"] & INVALID, row["done"]) == (obs, obs == 3, obs == 5)
        assert obs == 3 or row.get("next_obs") == {5: 99, 8: None, 22: None}.get(obs, obs + 1)
    assert (rows[0, 4]["first_priority"], rows[0, 4]["leaf"]) == (5, 40)


def test_it_notices_damage():
    damaged = bytearray(SNAPSHOT)
    damaged[-100] ^= 1
    with pytest.raises(ValueError, match="checksum"):
        Snapshot(damaged)


def test_it_finds_the_same_rows_in_the_golden_arena():
    data = gzip.decompress((TESTS / "snapshot" / "format-1.arena.gz").read_bytes())
    magic, version, _, size, length, crc = struct.unpack_from("<8sIIQ24xI8xI", data)
    assert (magic, version, size) == (b"\x89shmbuf\n", 1, len(data))
    assert crc == zlib.crc32(data[:60] + data[64 : 64 + length])
    spec = json.loads(data[64 : 64 + length])["replay"]
    row_type, final_type = row_and_final_types(spec)
    writers, envs = spec["writers"], spec["envs_per_writer"]
    lane_rows = spec["capacity"] // writers // envs * envs
    count, expected = lane_rows * writers, lane_rows // spec["episodes"]["mean_length"] + envs
    finals = writers * min(lane_rows, max(expected, 4 * envs, 2**20 // final_type.itemsize))
    assert count <= 16  # so the tree has one level
    before_lanes = [64 + length, 512, 262_144, 65_728, 16_384, 16_384, 512, 8 * writers, 8192]
    then = [256 * writers, count, count, 4 * count, 4 * 16, 4 * count, 8 * finals]
    then.append(finals * final_type.itemsize)
    lanes_at = sum(padded(size, 256) for size in before_lanes)
    rows = np.frombuffer(data, row_type, count, lanes_at + sum(padded(size, 256) for size in then))
    rewards = {}
    for lane in range(writers):
        claimed, committed = struct.unpack_from("<Q56xQ", data, lanes_at + 256 * lane)
        for position in range(max(0, claimed - lane_rows), committed):
            rewards[lane, position] = rows["reward"][lane * lane_rows + position % lane_rows]
    assert rewards == {at: row["reward"] for at, row in Snapshot(SNAPSHOT).rows["replay"].items()}


def test_it_reads_the_golden_row_stream():
    file = io.BytesIO((TESTS / "integrations/golden/torchrl_rows_v1/rows.shmbuf").read_bytes())
    bodies = []
    while head := file.read(12):
        length, crc = struct.unpack("<QI", head)
        bodies.append(file.read(length))
        assert zlib.crc32(bodies[-1]) == crc
    first, *runs, last = bodies
    fields = typed_fields(json.loads(first.removeprefix(b"shmbuf rows 1\n"))["replay"])
    assert runs and not last
    for run in runs:
        _, count, _ = struct.unpack_from("<IQB", run)
        assert len(run) == 13 + count * (1 + sum(dtype.itemsize for dtype in fields.values()))
