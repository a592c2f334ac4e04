"""A reader of stores, written from docs/formats.md with only NumPy and the standard library."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np

INVALID, CUT, ENDS, BREAKS = 1, 2, 8, 32


def padded(size, multiple=8):
    return -(-size // multiple) * multiple


def unsealed(data):
    if zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise ValueError("wrong checksum")
    return data[:-4]


def read_manifest(store):
    data = unsealed((Path(store) / "manifest").read_bytes())
    assert struct.unpack_from("<8sII", data) == (b"\x89shmstor", 1, len(data) - 16)
    return json.loads(data[16:])


def lz4_block(data):
    out, at = bytearray(), 0

    def length(short):
        nonlocal at
        more = short == 15
        while more:
            short, more, at = short + data[at], data[at] == 255, at + 1
        return short

    while True:
        token, at = data[at], at + 1
        literals = length(token >> 4)
        out += data[at : (at := at + literals)]
        if at == len(data):
            return bytes(out)
        distance, at = data[at] | data[at + 1] << 8, at + 2
        for _ in range(length(token & 15) + 4):
            out.append(out[-distance])


def decompressed(file, offset, size):
    stored, distance = struct.unpack_from("<II", file, offset)
    data = file[offset + 16 : offset + 16 + stored]
    value = np.frombuffer(data if stored == size else lz4_block(data), np.uint8)
    return value ^ decompressed(file, offset - distance, size) if distance else value


class Records:
    """The layout of one replay buffer's rows and finals."""

    def __init__(self, spec):
        fields = {"/".join(field["path"]): field for field in spec["fields"]}
        self.types = {
            name: np.dtype((field["dtype"].replace("bfloat", "uint"), tuple(field["shape"])))
            for name, field in fields.items()
        }
        episodes, self.sources = spec["episodes"] or {}, {}
        if episodes.get("store_once"):
            tops = {name.split("/")[0] for name in fields}
            pairs = episodes["next_of"] or {f"next_{top}": top for top in tops}
            self.sources = {
                name: source + name.removeprefix(later)
                for later, source in pairs.items()
                for name in fields
                if f"{name}/".startswith(f"{later}/")
            }
        asked = {name for name, field in fields.items() if field["compress"]}
        for pair in self.sources.items():
            asked |= set(pair) if asked & set(pair) else set()
        self.compressed = {
            name
            for name in asked
            if self.types[name].itemsize >= 64 and name != episodes.get("reward")
        }
        self.row = self._packed([name for name in fields if name not in self.sources])
        self.final = self._packed([name for name in fields if name in self.sources])

    def _packed(self, names):
        types = {n: np.dtype("<u8") if n in self.compressed else self.types[n] for n in names}
        ordered = np.dtype(sorted(types.items(), key=lambda item: -item[1].base.itemsize))
        widest = max((each.base.itemsize for each in types.values()), default=1)
        form = {"names": ordered.names, "formats": [ordered[name] for name in ordered.names]}
        return np.dtype({**form, "itemsize": padded(ordered.itemsize, widest)})

    def values(self, record_type, file, offset):
        record = np.frombuffer(file, record_type, 1, offset)[0]
        values = {name: record[name] for name in record_type.names}
        for name in self.compressed & values.keys():
            plain = decompressed(file, int(values[name]) % (1 << 48), self.types[name].itemsize)
            values[name] = np.frombuffer(plain, self.types[name])[0]
        return values


def read_rows(store, key, checkpoint=None):
    """Returns a replay buffer's rows as they were added, by (lane, position).

    Each is a dict of its fields, its ``flags`` and its ``first_priority``.
    """
    store, manifest = Path(store), read_manifest(store)
    index, spec = list(manifest["specs"]).index(key), manifest["specs"][key]
    folder, records, envs = store / str(index), Records(spec), spec["envs_per_writer"]
    path = folder / "head"
    for each in manifest["checkpoints"]:
        if each["heads"] and each["number"] == (checkpoint or manifest["going_back_to"]):
            path = store / "checkpoints" / each["heads"][key][0]
    data, size = path.read_bytes(), 88 + 48 * spec["writers"] + 4
    head, tails = unsealed(data[:size]), data[size:]
    assert head[:24] == b"\x89shmhead" + bytes.fromhex(manifest["id"])
    last, _, index_bytes, *_, tails_checksum = struct.unpack_from("<7Q", head, 32)
    assert zlib.crc32(tails) == tails_checksum
    lanes = list(struct.iter_unpack("<6Q", head[88:]))

    dropped = max((int(file.stem) for file in folder.glob("*.dropped")), default=-1)
    needed = {n for floor, written, _, _, a, b in lanes if floor < written for n in range(a, b + 1)}
    salt, rows = zlib.crc32(f"{manifest['id']}/{index}".encode()), {}
    for segment in sorted(number for number in needed if number > dropped):
        entries = (folder / f"{segment}.index").read_bytes()
        entries = entries[:index_bytes] if segment == last else entries
        file = (folder / f"{segment}.rows").read_bytes()
        rows |= _segment_rows(records, envs, salt, segment, entries, file)
    for lane, (_, written, end, *_) in enumerate(lanes):
        if end > written:
            parts = {"flags": np.dtype("u1")}
            parts |= {"first_priority": np.dtype("<f4")} if spec["priority"] else {}
            for name, dtype in (parts | records.types).items():
                for env, value in enumerate(np.frombuffer(tails, dtype, envs)):
                    rows.setdefault((lane, written + env), {"first_priority": -1})[name] = value
                tails = tails[envs * dtype.itemsize :]

    rows = {(lane, at): row for (lane, at), row in rows.items() if at >= lanes[lane][0]}
    for (lane, position), row in rows.items():
        after = rows.get((lane, position + envs))
        if after and not after["flags"] & (INVALID | CUT):
            for name, source in records.sources.items():
                row.setdefault(name, after[source])
    return rows


def _verified(data, *place):
    if zlib.crc32(struct.pack("<IIQQ", *place) + data[4:]) != struct.unpack_from("<I", data)[0]:
        raise ValueError("wrong checksum")
    return data


def _segment_rows(records, envs, salt, segment, entries, file):
    rows = {}
    while entries:
        _, size, first, offset, count, groups, priorities, flagged = struct.unpack_from(
            "<IIQQ4I", entries
        )
        start, lane = divmod(first, 1024)
        entry, entries = _verified(entries[:size], salt, lane, segment, offset), entries[size:]
        at = 40 + 8 * groups
        first_priorities = (
            np.frombuffer(entry, "<f4", priorities, at) if priorities else [-1] * count
        )
        at += 4 * priorities
        if 4 * flagged < count:
            flags, listed = np.zeros(count, np.uint8), np.frombuffer(entry, "<u4", flagged, at)
            flags[listed >> 8] = listed & 255
        else:
            flags = np.frombuffer(entry, np.uint8, count, at)
        for _ in range(groups):
            _, words, low, steps, width = struct.unpack_from("<IIIHH", file, offset)
            _verified(file[offset : offset + 8 * words], salt, lane, segment, offset)
            base = (low - start) % (1 << 32)
            places = [base + env + step * envs for env in range(width) for step in range(steps)]
            at = offset + 16
            for number, place in enumerate(places):
                row = records.values(records.row, file, at + number * records.row.itemsize)
                row |= {"flags": flags[place], "first_priority": first_priorities[place]}
                rows[lane, start + place] = row
            if records.sources:
                at += padded(len(places) * records.row.itemsize)
                (finals,) = struct.unpack_from("<H", file, at)
                owners = struct.unpack_from(f"<{finals}H", file, at + 2)
                at += padded(2 + 2 * finals)
                for owner in owners:
                    rows[lane, start + places[owner]] |= records.values(records.final, file, at)
                    at += padded(records.final.itemsize)
            offset += 8 * words
    return rows
