"""A store's directory: opening it, making it, and going back to an earlier state of it.

Rows are committed by replacing a head. Everything else is committed by replacing the manifest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple, Self, TypeVar

from shmbuf.errors import CorruptSegment, NameTaken, NotFound, ShmbufError
from shmbuf.format.store import (
    CHECKPOINT_FILE,
    CHECKPOINTS,
    DRAFT_SUFFIX,
    HEAD,
    LOCK,
    LOG_FOLDER,
    MANIFEST,
    MOST_MANIFEST_BYTES,
    STORE_VERSION,
    Checkpoint,
    Fork,
    Manifest,
    NewerStore,
    StoredFile,
    decode_manifest,
    encode_manifest,
    is_log_file,
    is_manifest,
)
from shmbuf.persistence.store import lock
from shmbuf.persistence.store.folder import Folder, damaged, pieces
from shmbuf.persistence.store.log import Cut, Log
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import Specs
from shmbuf.support.disk_errors import explaining
from shmbuf.support.text import listing, printable

_VOLUME_FILES = {"lost+found"}
_Closable = TypeVar("_Closable", bound="StoreDirectory | BinaryIO")


class Point(NamedTuple):
    """A state of the store from which a run can resume."""

    number: int | None  # None for the latest
    # This has everything except the replay rows. For the latest state, the rows may be newer.
    checkpoint: Checkpoint | None
    cuts: Mapping[str, Cut]


def is_store(path: str) -> bool:
    """Whether that is a store's directory, even a damaged one."""
    try:
        return peek(path) is not None
    except NameTaken:
        return False
    except CorruptSegment:
        return True


def peek(path: str) -> Manifest | None:
    """Reads a store's manifest without its lock. Returns None where a new store could be made."""
    with explaining(path, "read"):
        try:
            root = Folder(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        with contextlib.closing(root):
            return _read_manifest(root)


def _read_manifest(root: Folder) -> Manifest | None:
    names = set(root.names()) - _VOLUME_FILES
    has_lock = LOCK in names and lock.is_ours(root)
    is_laid_out = has_lock and (CHECKPOINTS in names or any(map(LOG_FOLDER.fullmatch, names)))
    data = b""
    if is_laid_out or (MANIFEST in names and os.path.isfile(root.path_of(MANIFEST))):
        with root.read(MANIFEST) as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, MOST_MANIFEST_BYTES))
    if is_laid_out or is_manifest(data):
        try:
            return decode_manifest(data)
        except NewerStore as error:
            raise CorruptSegment(
                f"the store {printable(root.path)} has format {error.args[0]}, and this shmbuf "
                f"reads up to format {STORE_VERSION}; upgrade shmbuf"
            ) from None
        except CorruptSegment as error:
            raise damaged(root.path_of(MANIFEST), error) from None
    if others := names - ({LOCK, MANIFEST + DRAFT_SUFFIX} if has_lock else set()):
        raise NameTaken(
            f"{printable(root.path)} is not a store, and has other files in it: "
            f"{listing(sorted(others), 5)}. Give store= an empty or a new directory, such as "
            f"{printable(root.path_of('store'))}"
        )
    return None


def _make_directories(path: str) -> list[str]:
    """Makes a private directory and any missing parents, durably. Returns those that it made."""
    if os.path.isdir(path):
        return []
    parent = os.path.dirname(path)
    missing = [path]
    while not os.path.lexists(parent):
        missing.append(parent)
        parent = os.path.dirname(parent)
    os.makedirs(path, 0o700, exist_ok=True)
    return missing


def _sync_parents(path: str) -> None:
    """Makes a directory's name durable. Whoever made it may not have."""
    device = os.stat(path).st_dev
    while path != (path := os.path.dirname(path)) and os.stat(path).st_dev == device:
        with contextlib.suppress(PermissionError), contextlib.closing(Folder(path)) as parent:
            parent.sync()


class StoreDirectory:
    """An open store. Its methods raise `DiskError` for what the disk refuses.

    ``path`` must be absolute, with no ``~`` and no symbolic link.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.root = Folder(path)
        self.manifest: Manifest | None = None
        # Earlier manifests that may still be the one on the disk, since a sync has failed.
        self.unsettled: list[Manifest] = []
        self._lock = lock.StoreLock(self.root)
        self._made: list[str] = []
        self._arena = ""
        self._logs: dict[str, Log] = {}
        self._checkpoints: Folder | None = None

    @classmethod
    def own(cls, path: str, arena: str) -> Self:
        """Takes a store's lock for the arena of that name. A new store has no manifest yet."""
        with explaining(path):
            peek(path)  # so that a directory of other files gets no lock
            made = _make_directories(path)
            with _closed_on_error(store := cls(path)):
                store._made, store._arena = made, arena
                store._lock.take_as_owner()
                store.manifest = _read_manifest(store.root)
                if store.manifest:
                    store.root.finish_replacing(MANIFEST)
                    store._lock.sign(arena)
        return store

    @classmethod
    def read(cls, path: str, *, beside_owner: bool = False) -> Self:
        """Opens a store without ever writing to it, and keeps owners out until `close`.

        With ``beside_owner`` it takes no lock, and files may vanish at any time.
        """
        with explaining(path, "read"):
            if not is_store(path):
                raise NotFound(f"there is no store at {printable(path)}")
            with _closed_on_error(store := cls(path)):
                if not beside_owner:
                    store._lock.take_as_reader()
                store.manifest = _read_manifest(store.root)
        return store

    def close(self) -> None:
        for folder in (*(log.folder for log in self._logs.values()), self._checkpoints, self.root):
            if folder:
                folder.close()
        self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def current(self) -> Manifest:
        """The manifest, of a store that has one."""
        assert self.manifest
        return self.manifest

    def log(self, key: str) -> Log:
        if key not in self._logs:
            self._logs[key] = Log(self.root, self.current, key)
        return self._logs[key]

    @property
    def checkpoints(self) -> Folder:
        self._checkpoints = self._checkpoints or self.root.folder(CHECKPOINTS)
        return self._checkpoints

    @property
    def has_data(self) -> bool:
        """Whether it has any checkpoint, or has ever had a row."""
        if not (self.manifest and self.manifest.whole):
            return False
        return bool(self.manifest.checkpoints) or any(
            lane.end for cut in self.point(None).cuts.values() for lane in cut.head.lanes
        )

    def point(self, number: int | None) -> Point:
        """Finds the checkpoint of that number or, for None, the latest state. Changes nothing."""
        manifest = self.current
        if number is not None and number not in manifest.numbers:
            kept = " and ".join(map(str, manifest.numbers))
            raise NotFound(
                f"the store {printable(self.path)} has no checkpoint {number}. "
                + (f"It keeps the newest two, and has {kept}. " if kept else "It has none. ")
                + f'Pass {"one that it has, or " * bool(kept)}resume="latest"'
            )
        cuts = {key: self.cut(key, number) for key in manifest.replays}
        return Point(number, manifest.latest if number is None else manifest.find(number), cuts)

    def cut(self, key: str, number: int | None) -> Cut:
        """Finds one replay buffer's part of `point`."""
        number = self.current.going_back_to if number is None else number
        with explaining(self.path, "read"):
            log = self.log(key)
            if number is None:
                return log.cut(log.folder, HEAD)
            self.open_file(head := self.current.find(number).heads[key]).close()
            return log.cut(self.checkpoints, head.name)

    def open_file(self, stored: StoredFile) -> BinaryIO:
        """Verifies one of a checkpoint's files, and returns it open."""
        with (
            explaining(self.path, "read"),
            _closed_on_error(self.checkpoints.read(stored.name)) as file,
        ):
            path, checksum = self.checkpoints.path_of(stored.name), 0
            if (size := os.fstat(file.fileno()).st_size) != stored.size:
                raise damaged(path, f"it has {size:,} bytes, and should have {stored.size:,}")
            for piece in pieces(file):
                checksum = zlib.crc32(piece, checksum)
            if checksum != stored.checksum:
                raise damaged(path, "its checksum is wrong")
        return file

    def write_manifest(self, manifest: Manifest) -> None:
        with explaining(self.path):
            self.root.write_draft(MANIFEST, [encode_manifest(manifest)])
            self.unsettled.append(manifest)
            self.root.put_in_place(MANIFEST)
        self.manifest = manifest
        self.unsettled.clear()

    def create(self, specs: Specs, guard: Guard | None, *, whole: bool = True) -> None:
        """Makes the store empty, with a new id.

        With ``whole=False``, the store cannot be resumed until it has a checkpoint. The manifest is
        written first, so that the other files are never there without one.
        """
        next_number = self.manifest.next_number if self.manifest else 1
        manifest = Manifest(os.urandom(16).hex(), dict(specs), guard, False, next_number)
        with explaining(self.path):
            _sync_parents(self.path)
            self.root.sync()  # the lock file is what shows that a draft manifest is ours
            self.write_manifest(manifest)
            self._lock.sign(self._arena)
            self._remove_contents()
            self._checkpoints = self.root.folder(CHECKPOINTS, make=True)
            for key in manifest.replays:
                self._logs[key] = Log(self.root, manifest, key, make=True)
                self._logs[key].start_empty()
            self.root.sync()
            if whole:
                self.write_manifest(dataclasses.replace(manifest, whole=True))

    def go_back(self, point: Point, specs: Specs, guard: Guard | None) -> None:
        """Begins a new epoch at that point, and discards what came after it."""
        old, number = self.current, point.number
        lanes = {
            key: tuple((lane.end, lane.invalid_ever) for lane in cut.head.lanes)
            for key, cut in point.cuts.items()
        }
        kept = (
            each
            for each in old.checkpoints
            if number is None or (each.number is not None and each.number <= number)
        )
        manifest = dataclasses.replace(
            old,
            specs=dict(specs),
            guard=guard,
            checkpoints=tuple(kept),
            forks=(*old.forks, Fork(number, lanes)),
            going_back_to=old.going_back_to if number is None else number,
        )
        self.write_manifest(manifest)
        with explaining(self.path):
            if manifest.going_back_to is not None:
                for key, cut in point.cuts.items():
                    self.log(key).make_head(cut)
                self.write_manifest(dataclasses.replace(manifest, going_back_to=None))

    def remove_unnamed_files(self) -> None:
        """Removes the files under ``checkpoints/`` that no checkpoint needs."""
        manifests = (self.current, *self.unsettled)
        named = {x.name for m in manifests for each in m.checkpoints for x in each.all_files}
        for name in self.checkpoints.names():
            if name not in named and CHECKPOINT_FILE.fullmatch(name):
                self.checkpoints.remove(name)

    def discard(self) -> None:
        """Removes the store's own files, and any directory that `own` made, and closes it."""
        with contextlib.suppress(OSError, ShmbufError), self:
            if self.manifest and self.manifest.whole:
                self.write_manifest(dataclasses.replace(self.manifest, whole=False))
            self._remove_contents()
            for name in (MANIFEST + DRAFT_SUFFIX, LOCK):
                self.root.remove(name)
            self.root.sync()  # only the manifest shows that the rest is a store's
            self.root.remove(MANIFEST)
            self.close()
            for path in self._made:
                os.rmdir(path)

    def _remove_contents(self) -> None:
        self._logs.clear()
        self._checkpoints = None
        for name in self.root.names():
            is_log = LOG_FOLDER.fullmatch(name)
            if not (is_log or name == CHECKPOINTS) or not os.path.isdir(self.root.path_of(name)):
                continue
            with contextlib.closing(self.root.folder(name)) as folder:
                for file in folder.names():
                    if is_log_file(file) if is_log else CHECKPOINT_FILE.fullmatch(file):
                        folder.remove(file)
            try:
                os.rmdir(name, dir_fd=self.root.descriptor)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.ENOTDIR, errno.EBUSY):
                    raise


@contextlib.contextmanager
def _closed_on_error(thing: _Closable) -> Iterator[_Closable]:
    try:
        yield thing
    except BaseException:
        thing.close()
        raise
