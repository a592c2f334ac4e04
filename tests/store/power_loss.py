"""A model of a disk that keeps only what POSIX promises, fed by the journal of disk_shim.c.

A file's writes and a directory's changes of names are pending until that file or directory is
synced. When the power goes, any subset of them may have reached the disk, and a write may be torn.
A sync that fails loses the pending writes for good, though they can still be read.
"""

import os
from pathlib import Path

from disk_shim import Call

SECTOR = 512


class File:
    def __init__(self):
        self.durable, self.pending = b"", []

    def after(self, changes):
        data = bytearray(self.durable)
        for offset, written in changes:
            data += bytes(max(0, offset - len(data)))
            data[offset : None if written is None else offset + len(written)] = written or b""
        return bytes(data)

    def lose_writes(self):
        self.pending = [(at, data and bytes(len(data))) for at, data in self.pending]

    def image(self, choose):
        kept = (choose.write(*change) for change in self.pending)
        return self.after(change for change in kept if change)


class Directory:
    def __init__(self):
        self.durable, self.pending, self.live = {}, [], {}

    def change(self, entries):
        """The entries, of which None removes a name, reach the disk together or not at all."""
        self.pending.append(entries)
        self.live = self.after(self.pending)

    def after(self, changes):
        entries = dict(self.durable)
        for change in changes:
            entries |= change
        return {name: node for name, node in entries.items() if node}

    def image(self, choose):
        kept = [change for change in self.pending if choose.name(change is self.pending[-1])]
        return tuple((name, node.image(choose)) for name, node in sorted(self.after(kept).items()))


class Disk:
    def __init__(self, root):
        self._root, self.top = Path(root), Directory()

    def _find(self, path):
        node = self.top
        for part in Path(path).relative_to(self._root).parts:
            node = node.live[part]
        return node

    def apply(self, change):
        parent, name = os.path.split(change.path)
        if change.call in (Call.CREATE, Call.MKDIR):
            self._find(parent).change({name: File() if change.call == Call.CREATE else Directory()})
        elif change.call == Call.REMOVE:
            self._find(parent).change({name: None})
        elif change.call == Call.RENAME:
            self._find(parent).change({name: None, change.data.decode(): self._find(change.path)})
        elif change.call in (Call.WRITE, Call.TRUNCATE):
            written = change.data if change.call == Call.WRITE else None
            self._find(change.path).pending.append((change.number, written))
        elif change.call == Call.SYNC:
            node = self._find(change.path)
            if not change.number:
                node.durable, node.pending = node.after(node.pending), []
            elif isinstance(node, File):
                node.lose_writes()


class Survivors:
    """Chooses what reaches the disk. Each argument is a probability."""

    def __init__(self, chance, names, writes, last_name=None, tears=0.0):
        self._random, self._names, self._writes, self._tears = chance, names, writes, tears
        self._last_name = names if last_name is None else last_name

    def name(self, is_last):
        return self._random.random() < (self._last_name if is_last else self._names)

    def write(self, offset, data):
        if self._random.random() >= self._writes:
            return None
        if data and self._random.random() < self._tears:
            data = bytearray(
                data[: self._random.choice([None, self._random.randint(1, len(data))])]
            )
            start = max(0, (offset + self._random.randrange(len(data))) // SECTOR * SECTOR - offset)
            size = len(data[start : start + SECTOR])
            data[start : start + size] = self._random.choice([bytes, self._random.randbytes])(size)
        return offset, data


def ways_to_lose_power(chance, at_random):
    return [
        Survivors(chance, names=0, writes=0),
        Survivors(chance, names=1, writes=1),  # as after a kill
        Survivors(chance, names=1, writes=0),
        Survivors(chance, names=0, writes=1),
        Survivors(chance, names=0, writes=1, last_name=1),
        *(Survivors(chance, names=0.6, writes=0.7, tears=0.5) for _ in range(at_random)),
    ]


def write_image(image, path):
    os.mkdir(path)
    for name, contents in image:
        if isinstance(contents, bytes):
            Path(path, name).write_bytes(contents)
        else:
            write_image(contents, Path(path, name))
