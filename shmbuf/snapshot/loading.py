"""Reads a snapshot into an arena that has no name yet, trusting none of its numbers.

One pass checks every byte. A buffer whose spec is as saved is loaded on the way. Any other's
records, and a pool's, are only indexed, and it is converted afterwards.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from shmbuf.buffers.kinds import all_states
from shmbuf.buffers.replay.conversion import ReplayConversion
from shmbuf.buffers.replay.saved_rows import SavedReplay
from shmbuf.errors import CorruptSegment, NotFound, SchemaError
from shmbuf.format.description import decode_specs, encode_specs
from shmbuf.format.layout import layout_of
from shmbuf.format.snapshot import Record, RecordReader, require
from shmbuf.format.updates import samplers_of
from shmbuf.peers.session import Session
from shmbuf.snapshot.fields import added_fields, fill_values
from shmbuf.snapshot.slots import SavedSlots, SlotsConversion
from shmbuf.spec.foreign import to_mapping
from shmbuf.spec.specs import ReplaySpec, Specs, declared_fields, kind_of
from shmbuf.support.progress import progress
from shmbuf.support.text import listing, suggestion


class Index(Protocol):
    """Checks one buffer's records, and notes where they lie."""

    index_bytes: int

    def index(self, record: Record) -> None: ...
    def finish(self) -> None: ...
    @property
    def held(self) -> int: ...


class Conversion(Protocol):
    staging_bytes: int

    def load(self, state: Any, show: Callable[[float], None]) -> Iterable[str]:
        """Fills the buffer, and gives a sentence for each kind of loss."""


# For each kind of buffer that saves anything.
_CONVERTERS: dict[str, tuple[Callable[..., Index], Callable[..., Conversion]]] = {
    "replay": (SavedReplay, ReplayConversion),
    "ring": (SavedSlots, SlotsConversion),
    "weights": (SavedSlots, SlotsConversion),
}


@contextlib.contextmanager
def _naming(path: object) -> Iterator[None]:
    try:
        yield
    except (CorruptSegment, SchemaError) as error:
        raise CorruptSegment(f"cannot restore {path}: {error}. Use an earlier snapshot") from None


@contextlib.contextmanager
def open_snapshot(
    path: str | os.PathLike[str], specs: Specs | None, fill: object
) -> Iterator[Snapshot]:
    """Opens a snapshot. Raises `SchemaError` for what cannot be restored into ``specs``."""
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise NotFound(f"there is no snapshot file at {path}; pass the path given to Arena.save")
    with open(path, "rb") as file:
        with _naming(path):
            reader = RecordReader(file)
            saved = layout_of(decode_specs(reader.description)).specs
        yield Snapshot(
            path, reader, saved, saved if specs is None else layout_of(specs).specs, fill
        )


class Snapshot:
    def __init__(
        self, path: str, reader: RecordReader, saved: Specs, specs: Specs, fill: object
    ) -> None:
        self._path, self._reader, self._saved, self.specs = path, reader, saved, specs
        if not saved.keys() & specs.keys():
            raise SchemaError(
                f"cannot restore {path}: its buffers are {listing(saved)}, and specs= has only "
                f"{listing(specs)}. Give each buffer to be restored the key that it was saved with"
            )
        self._indexes = {
            key: _CONVERTERS[kind][0](spec, reader)
            for key, spec in saved.items()
            if (kind := kind_of(spec)) in _CONVERTERS and not self._loads_directly(key)
        }
        self._conversions: dict[str, Conversion] = {}
        fills = self._checked_fill(fill)
        for key in specs:
            try:
                self._prepare(key, fills.get(key))
            except SchemaError as error:
                raise SchemaError(f"cannot restore {key!r} from {path}: {error}") from None

    @property
    def staging_bytes(self) -> int:
        """The most heap that converting takes."""
        chunks = max((each.staging_bytes for each in self._conversions.values()), default=0)
        return chunks + sum(index.index_bytes for index in self._indexes.values())

    def _loads_directly(self, key: str) -> bool:
        """Whether the records can be copied straight into place.

        A pool's rows cannot, nor the leaves that several samplers share.
        """
        saved = self._saved[key]
        if key not in self.specs or (
            isinstance(saved, ReplaySpec) and (saved.pooled or samplers_of(saved) > 1)
        ):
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
        values = {} if fill is None else fill_values(spec.fields, fill)
        if key in self._indexes:
            saved: Any = self._saved[key]
            if kind_of(saved) != kind_of(spec):
                raise SchemaError(
                    f"it was saved as a {type(saved).__name__}, and specs= has a "
                    f"{type(spec).__name__}. Give the new buffer another key, to start it empty"
                )
            fills = added_fields(key, saved.fields, spec.fields, values)
            self._conversions[key] = _CONVERTERS[kind_of(spec)][1](self._indexes[key], spec, fills)

    def load_into(self, session: Session) -> None:
        states = {state.key: state for state in all_states(session)}
        direct = filter(self._loads_directly, self._saved)
        loaders = {key: loader for key in direct if (loader := states[key].loader())}
        keys, reader = dict(enumerate(self._saved)), self._reader
        with _naming(self._path):
            with progress("restoring", reader.size) as reader.show:
                for record in reader:
                    if (key := keys.get(record.buffer, "")) in loaders:
                        loaders[key].load(record, reader)
                    else:
                        require(key in self._indexes)
                        self._indexes[key].index(record)
            for loader in loaders.values():
                loader.finish()
            for key, index in self._indexes.items():
                index.finish()
                for loss in self._convert(key, states.get(key)):
                    logging.getLogger("shmbuf").warning("restored from %s, %s", self._path, loss)

    def _convert(self, key: str, state: Any) -> list[str]:
        if state is None:
            left_out = f"the arena lacks the saved buffer {key!r}, since specs= does not have it"
            return [left_out] if self._indexes[key].held else []
        size = state.layout.payload_bytes
        with progress("converting up to", size) as show:
            losses = self._conversions[key].load(state, lambda share: show(int(share * size)))
            return [f"{key!r} {loss}" for loss in losses]
