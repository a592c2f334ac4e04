"""Pickles a `ShmReplayBuffer` with its rows, and loads the pickles of every release.

The rows are pickled as large integers, because a pickler and an unpickler hold on to all the bytes
and arrays that pass through them. That would need memory for a second copy of the buffer.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shmbuf import CorruptSegment, Field, ReplaySpec
from shmbuf.adapter import leaves, nest
from shmbuf.integrations._internals import within_memory_limit
from shmbuf.integrations._row_stream import RunReader, SavedRun, records
from shmbuf.integrations._sb3.home import Home
from shmbuf.integrations._sb3.model import file_being_saved, model_loading_buffer, return_settings
from shmbuf.integrations._sb3.options import Options
from shmbuf.integrations._sb3.steps import Steps, continues

_VERSION = 3
_PIECE_BYTES = 4096


def reduced(kind: type, attributes: Any, steps: Steps) -> tuple[Any, ...]:
    """Returns a buffer's ``__reduce__``."""
    state = {
        "attributes": attributes,
        "options": vars(steps.options) | {"on_low_memory": None},
        "axes": steps.stack and steps.stack.axes,
        "newest": steps.newest,
        "has_rows": steps.count > 0,
    }
    return _loaded, (_Contents(kind, state, steps),)


@dataclasses.dataclass
class _Contents:
    """Pickles as a `_Loader` and the rows to feed it."""

    kind: type
    state: dict[str, Any]
    steps: Steps

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loader, (_VERSION, self.kind, self.state), None, self._pieces()

    def _pieces(self) -> Iterator[int]:
        if self.steps.count:
            stream = records(self.steps.spec(), self.steps.runs())
            if (file := file_being_saved()) is not None:
                stream = within_memory_limit(file, stream)
            for record in stream:
                for start in range(0, len(record), _PIECE_BYTES):
                    yield int.from_bytes(b"\1" + record[start : start + _PIECE_BYTES])


class _Loader:
    """Rebuilds the buffer. The unpickler appends the rows to it, as it would to a list.

    Saved pickles refer to this class and to `_loaded` by name, so neither can be renamed.
    """

    def __init__(self, version: int, kind: Any, state: dict[str, Any]) -> None:
        if version > _VERSION:
            raise CorruptSegment("this replay buffer was saved by a newer shmbuf; upgrade it")
        self._state = state = state if version == _VERSION else _upgraded(state)
        self.buffer = buffer = kind.__new__(kind)
        buffer.__setstate__(state["attributes"])
        options = Options(**state["options"])
        saved = self._new_steps(options)
        spec = saved.spec() if version == _VERSION else _old_spec(saved.spec(), buffer.n_steps)
        asked = _follow_model(buffer)
        self._steps = self._new_steps(options.overridden_by(asked), bool(asked.get("store")))
        # A store must not keep the first part of a file that turns out to be cut short.
        self._give_up = weakref.finalize(self, self._steps.discard)
        self._takes_apart = bool(self._steps.stack and not saved.stack)
        self._previous: dict[str, Any] | None = None
        self._reader = RunReader(spec, self._take)

    def _new_steps(self, options: Options, takes_store: bool = False) -> Steps:
        home = Home(options.store, claim="loading" if takes_store else "copy")
        steps = Steps(self.buffer, options, home, from_file=True)
        if steps.stack and self._state["axes"]:
            steps.stack.axes = dict(self._state["axes"])
        return steps

    def append(self, piece: int) -> None:
        try:
            self._reader.feed(piece.to_bytes((piece.bit_length() + 7) // 8)[1:])
        except BaseException:
            self._give_up()  # now, since a traceback may keep this loader
            raise

    def extend(self, pieces: Iterable[int]) -> None:
        for piece in pieces:
            self.append(piece)

    def _take(self, run: SavedRun) -> None:
        steps = self._steps
        if not self._takes_apart:
            rows = run.rows if "follows" in run.rows else self._upgraded_rows(run)
            steps.append(rows, run.valid, after_break=run.after_break)
            return
        for start in range(0, len(run.valid), steps.n_envs):
            step = slice(start, start + steps.n_envs)
            steps.add(_sliced(run.rows, step), run.valid[step], loading=True)

    def _upgraded_rows(self, run: SavedRun) -> dict[str, Any]:
        """Rows of versions 1 and 2 lack ``follows``, and their stacks are padded with zeros."""
        rows = {name: value for name, value in run.rows.items() if name != "next_position"}
        n_envs, follows = self._steps.n_envs, np.zeros(len(run.valid), bool)
        if self._previous is not None and not run.after_break:
            follows[:n_envs] = continues(self._previous, _sliced(rows, slice(n_envs)))
        if len(follows) > n_envs:
            earlier, later = _sliced(rows, slice(-n_envs)), _sliced(rows, slice(n_envs, None))
            follows[n_envs:] = continues(earlier, later)
        self._previous = _sliced(rows, slice(-n_envs, None))
        padding = {"repeats": np.zeros_like(follows)} if self._steps.stack else {}
        return {**rows, **padding, "follows": follows}

    def finish(self) -> Any:
        steps = self._steps
        if self._state["has_rows"]:
            self._reader.finish()
            steps.newest = self._state["newest"]
        replaced = getattr(model_loading_buffer(), "replay_buffer", None)
        steps.finish_loading(getattr(replaced, "_steps", None))
        self._give_up.detach()
        vars(self.buffer).update(_steps=steps, _cursor=(self.buffer.pos, self.buffer.full))
        return self.buffer


def _loaded(loader: _Loader) -> Any:
    return loader.finish()


def _sliced(rows: Mapping[str, Any], part: slice) -> dict[str, Any]:
    return nest((path, array[part]) for path, array in leaves(rows))


def _follow_model(buffer: Any) -> Mapping[str, Any]:
    """Gives the buffer the loading model's n_steps and gamma. Returns that model's keywords."""
    if (model := model_loading_buffer()) is None:
        return {}
    asked = model.replay_buffer_kwargs
    n_steps = asked.get("n_steps", None if getattr(model, "n_steps", 1) > 1 else buffer.n_steps)
    buffer.n_steps, buffer.gamma = return_settings(model, n_steps, asked.get("gamma"))
    if "handle_timeout_termination" in asked:
        buffer.handle_timeout_termination = asked["handle_timeout_termination"]
    return asked


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """The state of versions 1 and 2 is the buffer's attributes, with the options among them."""
    attributes = dict(old)
    options = dict(attributes.pop("_plan_options"))
    for field in dataclasses.fields(Options):
        if f"_{field.name}" in attributes:
            options[field.name] = attributes.pop(f"_{field.name}")
    state = {"attributes": attributes, "options": options, "axes": None, "newest": None}
    return state | {"has_rows": old["full"] or old["pos"] > 0}


def _old_spec(spec: ReplaySpec, n_steps: int) -> ReplaySpec:
    fields = {name: f for name, f in spec.fields.items() if name not in ("follows", "repeats")}
    if n_steps > 1:
        fields["next_position"] = Field(dtype="int64")
    return ReplaySpec(fields, spec.capacity, envs_per_writer=spec.envs_per_writer, pooled=True)
