"""Reads a snapshot into an arena that has no name yet, trusting none of its numbers.

One pass checks every byte. A ring or weights whose spec is as saved is loaded on the way. Any other
buffer's records are only indexed, and it is converted afterwards.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from shmbuf.buffers.kinds import all_states
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.weights.state import WeightsState
from shmbuf.errors import CorruptSegment, NameTaken, NotFound, SchemaError
from shmbuf.format.description import encode_specs
from shmbuf.format.layout import layout_of
from shmbuf.format.snapshot import require
from shmbuf.peers.session import Session
from shmbuf.persistence.fields import added_fields, fill_values
from shmbuf.persistence.replay.conversion import ReplayConversion
from shmbuf.persistence.slots import LOADERS, SlotsConversion, warn_of_bad_weights
from shmbuf.persistence.survey import SnapshotFile, Source
from shmbuf.spec.foreign import to_mapping
from shmbuf.spec.specs import ReplaySpec, Specs, declared_fields, kind_of
from shmbuf.support.progress import progress
from shmbuf.support.text import listing, suggestion


class Conversion(Protocol):
    staging_bytes: int

    def load(self, state: Any) -> Iterator[int]:
        """Fills the buffer a part at a time, and yields the bytes of the rows added so far."""

    def losses(self) -> Iterable[str]:
        """Gives a sentence for each kind of loss."""


# For each kind of buffer that saves anything.
_CONVERSIONS: dict[str, Callable[..., Conversion]] = {
    "replay": ReplayConversion,
    "ring": SlotsConversion,
    "weights": SlotsConversion,
}


@contextlib.contextmanager
def _naming(path: object) -> Iterator[None]:
    try:
        yield
    except (CorruptSegment, SchemaError) as error:
        raise CorruptSegment(f"cannot restore {path}: {error}. Use an earlier snapshot") from None


@contextlib.contextmanager
def open_snapshot(
    path: str | os.PathLike[str],
    specs: Specs | None,
    fill: object,
    drop: object = (),
    pooled: bool = False,
) -> Iterator[Snapshot]:
    """Opens a snapshot. Raises `SchemaError` for what cannot be restored into ``specs``.

    With ``pooled`` and no ``specs``, the writers share each buffer, whether or not they did.
    """
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise NotFound(
            f"there is no snapshot file at {path}; pass the path given to Arena.save, or a store's"
        )
    with open(path, "rb", buffering=0) as file:
        with _naming(path):
            saved = SnapshotFile(file)
        if pooled and specs is None:
            kept = Snapshot(path, saved, 0, None, fill, drop).specs.items()
            specs = {
                k: replace(x, pooled=True) if isinstance(x, ReplaySpec) else x for k, x in kept
            }
        yield Snapshot(path, saved, os.fstat(file.fileno()).st_mtime_ns, specs, fill, drop)


def _checked_drop(drop: object) -> list[str]:
    keys = list(drop) if isinstance(drop, Iterable) and not isinstance(drop, str) else [None]
    if not all(isinstance(key, str) for key in keys):
        raise SchemaError(f"drop must be a list of keys such as ['demos'], got {drop!r:.200}")
    return list(map(str, keys))


class Snapshot:
    def __init__(
        self,
        path: str,
        file: Source,
        written_ns: int,
        specs: Specs | None,
        fill: object,
        drop: object,
    ) -> None:
        self._path, self._file, self._written_ns = path, file, written_ns
        self._saved, self.guard = file.specs, file.guard
        self.number, self.next_number = file.number, file.next_number
        self._held: dict[str, int] | None = None
        self._dropped = _checked_drop(drop)
        self.specs = specs = self._chosen_specs(specs)
        self._indexes = file.indexes(
            {key: spec for key, spec in self._saved.items() if not self._loads_directly(key)}
        )
        self._conversions: dict[str, Conversion] = {}
        fills = self._checked_fill(fill)
        for key in specs:
            try:
                self._prepare(key, fills.get(key))
            except SchemaError as error:
                raise SchemaError(f"cannot restore {key!r} from {path}: {error}") from None
        self._check_left_out()

    def _chosen_specs(self, given: Specs | None) -> Specs:
        """Returns the specs to restore into.

        Beside specs, ``drop`` may name a buffer that the snapshot lacks, so that one call restores
        both the old snapshot and the next.
        """
        path, saved, dropped = self._path, self._saved, self._dropped
        if given is None:
            if unknown := [key for key in dropped if key not in saved]:
                raise SchemaError(
                    f"drop= names {unknown[0]!r}, but the buffers of {path} are {listing(saved)}."
                    f"{suggestion(unknown[0], saved)}"
                )
            if not (rest := {key: spec for key, spec in saved.items() if key not in dropped}):
                raise SchemaError(f"drop= leaves no buffer of {path} to restore; use allocate")
            return layout_of(rest).specs
        specs = layout_of(given).specs
        if both := [key for key in dropped if key in specs]:
            raise SchemaError(
                f"{both[0]!r} is in both specs= and drop=. Leave it out of one, or give the new "
                "buffer another key, to start it empty"
            )
        if not saved.keys() & specs.keys():
            raise SchemaError(
                f"cannot restore {path}: its buffers are {listing(saved)}, and specs= has only "
                f"{listing(specs)}. Give each buffer to be restored the key that it was saved with"
            )
        return specs

    def _check_left_out(self) -> None:
        """Raises if ``specs`` leaves out a saved buffer with data, and ``drop`` does not name it.

        Rollouts and weights will be produced again, so they may be left out. But not if ``specs``
        has a new buffer of their kind, which suggests a misspelt key.
        """
        for key, spec in self._saved.items():
            if key in self.specs or key in self._dropped or key not in self._indexes:
                continue
            new = [
                k for k, s in self.specs.items() if k not in self._saved and type(s) is type(spec)
            ]
            if (new or isinstance(spec, ReplaySpec)) and self._has_data(key):
                adds = f", while it adds {listing(new)}" if new else ""
                raise SchemaError(
                    f"cannot restore {self._path}: it has data for the buffer {key!r}, which "
                    f"specs= leaves out{adds}. Use the key {key!r} in specs=, or pass "
                    f"drop={[*self._dropped, key]!r} to do without that data"
                )

    def _has_data(self, key: str) -> bool:
        if isinstance(self._saved[key], ReplaySpec) and (counts := self._file.row_counts()):
            return counts[key].held > 0 and counts[key].added > 0
        return self.verify()[key] > 0

    def verify(self) -> dict[str, int]:
        """Reads the whole file once more, to find any damage before it is loaded."""
        if self._held is None:
            with _naming(self._path):
                self._held = self._file.verify()
        return self._held

    def check_not_newer_than(self, kept: Session) -> None:
        """Refuses to adopt an arena that the run has left behind, as by moving to another node."""
        segment = kept.segment
        if self._written_ns < segment.header.created_ns:
            return
        for key, counts in (self._file.row_counts() or {}).items():
            if isinstance(self.specs.get(key), ReplaySpec):
                added = ReplayState(kept, key).storage.native.totals()[1]
                if added < counts.added:
                    raise NameTaken(
                        f"the kept arena {segment.address.name!r} is older than {self._path}: "
                        f"{key!r} has had {added:,} rows there, and {counts.added:,} in the "
                        "snapshot. Pass if_exists='replace' to use the snapshot, or adopt the "
                        "arena with allocate"
                    )

    @property
    def staging_bytes(self) -> int:
        """The most heap that converting takes."""
        chunks = max((each.staging_bytes for each in self._conversions.values()), default=0)
        return chunks + sum(index.index_bytes for index in self._indexes.values())

    def _loads_directly(self, key: str) -> bool:
        """Whether the records can be copied straight into place, which a replay's never can."""
        if key not in self.specs or isinstance(self._saved[key], ReplaySpec):
            return False
        # Specs that are equal may still have their fields in another order.
        return encode_specs({key: self._saved[key]}) == encode_specs({key: self.specs[key]})

    def _checked_fill(self, fill: object) -> dict[str, object]:
        if (fills := {} if fill is None else to_mapping(fill)) is None:
            raise SchemaError(
                f"fill must be a dict such as {{'replay': {{'cost': 0.0}}}}, got {fill!r:.200}"
            )
        known = [key for key, spec in self.specs.items() if declared_fields(spec)]
        for key in fills:
            if key not in known:
                raise SchemaError(
                    f"fill= names the buffer {key!r}, but those with fields are {listing(known)}."
                    f"{suggestion(key, known)} It takes the form {{buffer: {{field: value}}}}"
                )
        return dict(fills)

    def _prepare(self, key: str, fill: object) -> None:
        spec: Any = self.specs[key]
        values = {} if fill is None else fill_values(declared_fields(spec), fill)
        if key in self._indexes:
            saved: Any = self._saved[key]
            if kind_of(saved) != kind_of(spec):
                raise SchemaError(
                    f"it was saved as a {type(saved).__name__}, and specs= has a "
                    f"{type(spec).__name__}. Give the new buffer another key, to start it empty"
                )
            fills = added_fields(key, saved.fields, spec.fields, values)
            self._conversions[key] = _CONVERSIONS[kind_of(spec)](self._indexes[key], spec, fills)

    def load_into(self, session: Session) -> list[str]:
        """Fills a new arena. Returns a sentence for each kind of loss."""
        states = {state.key: state for state in all_states(session)}
        direct = filter(self._loads_directly, self._saved)
        loaders = {key: load for key in direct if (load := LOADERS.get(kind_of(self.specs[key])))}
        with _naming(self._path):
            for key, record, reader in self._file.records("restoring"):
                if key in loaders:
                    loaders[key](states[key], record, reader)
                else:
                    require(key in self._indexes)
                    self._indexes[key].index(record)
            for index in self._indexes.values():
                index.finish()
            self._convert(states)
        for state in states.values():
            if isinstance(state, WeightsState):
                warn_of_bad_weights(state)
        losses = [
            f"the arena lacks the saved buffer {key!r}, since specs= does not have it"
            for key, index in self._indexes.items()
            if index.held and key not in states and key not in self._dropped
        ]
        losses += [f"{key!r} {x}" for key, each in self._conversions.items() for x in each.losses()]
        return [f"restored from {self._path}, {loss}" for loss in losses]

    def _convert(self, states: dict[str, Any]) -> None:
        """Loads the buffers in turns of equal bytes, so that elastic ones share memory fairly."""
        turns = [
            zip(conversion.load(states[key]), itertools.repeat(key))
            for key, conversion in self._conversions.items()
        ]
        done = dict.fromkeys(self._conversions, 0)
        with progress("converting up to", self._file.size) as show:
            for done_bytes, key in heapq.merge(*turns):
                done[key] = done_bytes
                show(sum(done.values()))
