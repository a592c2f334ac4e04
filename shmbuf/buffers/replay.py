"""The replay buffer, as its writers and readers use it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.end import FindingHook, Handle
from shmbuf.buffers.replay_end import Options, ReplayEnd, seeds
from shmbuf.errors import SchemaError
from shmbuf.segment.link import Link
from shmbuf.spec.arguments import whole_number
from shmbuf.spec.fields import leaves, nest
from shmbuf.spec.specs import ReplaySpec, check_pacing, check_sampling

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_EXPORT_CHUNK_BYTES = 16 << 20


class Replay(Handle, _native.Adder):
    """A replay buffer, from `Arena.replay`. Its first `add` claims a lane."""

    def __init__(
        self, link: Link, key: str, on_finding: FindingHook, lane: int | None, seed: int | None
    ) -> None:
        super().__init__(link, key, on_finding)
        self._wanted_lane = lane
        self._seeds = seeds(seed)
        # The native objects, once calls may go straight to them. They refuse when they need
        # attention: after a fork, after closing, and ten times a second.
        self._writer = None
        self._store: _native.Store | None = None
        self._last_options: tuple[tuple[Any, ...], Options] | None = None
        self._seeded_in = link.process

    def _arguments(self) -> tuple[Any, ...]:
        return self._wanted_lane, None

    def _end(self) -> ReplayEnd:
        if self._seeded_in is not self._link.process:
            # A forked child must not repeat its parent's random numbers.
            self._seeded_in, self._seeds = self._link.process, seeds(None)
        return ReplayEnd.of(self._link.member(), self._key)

    @property
    def spec(self) -> ReplaySpec:
        return self._end().spec

    def __len__(self) -> int:
        """The valid rows held."""
        return self._end().store.totals()[0]

    def __bool__(self) -> bool:
        return True

    @property
    def added(self) -> int:
        """The valid rows ever added, by all writers."""
        return self._end().store.totals()[1]

    def _add(
        self,
        rows: object,
        *,
        valid: object = None,
        priority: object = None,
        timeout: float | None = None,
    ) -> None:
        self._add_with_care(rows, valid, priority, False, timeout)

    def _add_one(
        self,
        row: object,
        *,
        valid: object = True,
        priority: object = None,
        timeout: float | None = None,
    ) -> None:
        self._add_with_care(row, [valid], priority, True, timeout)

    # `add` and `add_one` pass on what they decline, and a wrong call should be told their names.
    _add.__qualname__, _add_one.__qualname__ = "Replay.add", "Replay.add_one"

    def _add_with_care(
        self, rows: object, valid: object, priority: object, single: bool, timeout: float | None
    ) -> None:
        end = self._end()
        checked, count = _checked_rows(end.spec, rows, single)
        if valid is not None:
            valid = np.ascontiguousarray(
                values.per_row("valid", valid, count, "b", spread=True), bool
            )
        if priority is not None:
            _require_priorities(end.spec)
            priority = values.priorities("priority", priority, count)
        end.member.check_owner()
        writer = end.writer(self._wanted_lane)[1]
        end.wait_to_add(timeout)
        if outcome := writer.add(checked, valid, priority, single):
            end.member.check_open()
            end.raise_if_broken(outcome)
            raise SchemaError("another thread reshaped the rows while they were being added")
        if end.spec.pacing:
            end.wake("readers")
        else:
            self._writer = writer

    def break_episodes(self) -> None:
        """Says that this writer's envs were reset without an end flag. No window will span that."""
        self._end().writer(self._wanted_lane)[1].cut()

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        beta: float | None = None,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draws rows with replacement, once the buffer holds ``min_size``.

        With ``n_step``, the reward is the discounted sum over up to that many steps, and the
        ``next_*`` fields and end flags are the last step's. ``out`` takes arrays to fill, such as
        an earlier batch.
        """
        return self._sample(batch_size, (n_step, gamma, beta, None, 0), out, timeout)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        beta: float | None = None,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draws runs of one env's steps, shaped ``(batch_size, burn_in + length, ...)``.

        The drawn row, which ``ids`` names, is at index ``burn_in``. Steps outside its episode are
        zero, and false in ``mask``.
        """
        return self._sample(
            batch_size, (1, 1.0, beta, whole_number("length", length), burn_in), out, timeout
        )

    def _sample(
        self,
        batch_size: int,
        way: tuple[Any, ...],
        out: Mapping[str, Any] | None,
        timeout: float | None,
    ) -> Batch:
        last = self._last_options
        if last is None or last[0] != way:
            last = self._last_options = way, self._end().options(*way)
        # One seed for each call, whichever path it takes, so that timing cannot change the draws.
        options, store, stream = last[1], self._store, self._seeds
        seed = next(stream)
        if store is not None and out is None:
            result = store.sample(batch_size, seed, options, None, False)
            if not isinstance(result, int):
                return Batch(*result)
        end, batch_size = self._end(), whole_number("batch_size", batch_size)
        check_pacing(end.spec, batch_size)
        arrays = None if out is None else _checked_outputs(end, out, batch_size, options)
        if end.spec.priority:
            end.own_priorities()
        if self._seeds is not stream:
            seed = next(self._seeds)
        drawn = self._draw(
            end,
            lambda: end.store.sample(batch_size, seed, options, arrays, True),
            batch_size,
            timeout,
        )
        self._store = None if end.spec.pacing else end.store
        return Batch(*drawn)

    def _draw(self, end: ReplayEnd, attempt: Any, rows: int, timeout: float | None) -> Any:
        try:
            return end.draw(attempt, rows, timeout)
        finally:
            self._on_finding(end.member)

    def sample_episodes(self, min_steps: int, *, timeout: float | None = None) -> list[Batch]:
        """Draws whole episodes, each as likely as any other, until they hold ``min_steps``."""
        end, min_steps = self._end(), whole_number("min_steps", min_steps)
        check_sampling(end.spec, n_step=1, sequences=True, beta=None)
        check_pacing(end.spec, min_steps)

        def attempt() -> list[Batch] | int:
            episodes, steps = [], 0
            while steps < min_steps:
                if isinstance(chosen := end.store.choose_episode(next(self._seeds)), int):
                    return chosen
                stride = end.spec.envs_per_writer * end.spec.writers
                episode, found = _fetch(end, chosen[0] + stride * np.arange(chosen[1]))
                if not found.all():
                    return _native.OVERTAKEN
                episodes.append(episode)
                steps += chosen[1]
            end.control.add(_native.DELIVERED, steps)
            return episodes

        episodes: list[Batch] = self._draw(end, attempt, min_steps, timeout)
        return episodes

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Sets priorities to the magnitudes given, such as TD errors.

        Returns how many came too late, because their rows have been overwritten.
        """
        end = self._end()
        _require_priorities(end.spec)
        end.own_priorities()
        late = end.store.update_priorities(ids, priorities) if type(ids) is np.ndarray else None
        if late is None:
            ids = values.row_ids(ids)
            checked = values.priorities("priorities", priorities, len(ids))
            late = end.store.update_priorities(ids, checked)
        return late or 0

    def get(self, ids: ArrayLike) -> Batch:
        """The rows with those ids that can still be sampled; ``ids`` in the result tells which."""
        end = self._end()
        end.check_not_halted()
        return _found_only(*_fetch(end, values.row_ids(ids)))

    def export(self, *, chunk_rows: int | None = None) -> Iterator[Batch]:
        """The rows that can be sampled, lane by lane and oldest first, in chunks of up to 16 MiB.

        Writers may go on. A row that they overwrite before it is reached is left out.
        """
        end = self._end()
        step_bytes = sum(column.sampled.nbytes for column in end.form.columns)
        default = max(1, _EXPORT_CHUNK_BYTES // (step_bytes + 8))
        size = default if chunk_rows is None else whole_number("chunk_rows", chunk_rows)
        return self._chunks([end.lane(lane)[:2] for lane in range(end.spec.writers)], size)

    def _chunks(self, spans: list[tuple[int, int]], size: int) -> Iterator[Batch]:
        for lane, (oldest, stop) in enumerate(spans):
            for start in range(oldest, stop, size):
                ids = np.arange(start, min(start + size, stop)) * len(spans) + lane
                if len((chunk := _found_only(*_fetch(self._end(), ids))).ids):
                    yield chunk


def _require_priorities(spec: ReplaySpec) -> None:
    if spec.priority is None:
        raise SchemaError("this buffer has no priorities: pass priority=Priority() to its spec")


def _checked_rows(spec: ReplaySpec, rows: object, single: bool) -> tuple[dict[str, Any], int]:
    given = list(values.matched(spec.fields, rows))
    leading: tuple[int, ...] = ()
    if not single:
        path, field, value = given[0]
        first = values.as_array(f"field {path[-1]!r}", value)
        if first.shape == field.shape:
            raise SchemaError(
                f"field {path[-1]!r}: expected shape {('rows', *field.shape)}, got {first.shape}. "
                "add takes rows along axis 0; for a single row use add_one"
            )
        leading = first.shape[:1] or (1,)
    checked = nest((path, values.converted(path, f, value, leading)) for path, f, value in given)
    count = leading[0] if leading else 1
    if single and spec.envs_per_writer > 1:
        raise SchemaError(
            f"add_one needs envs_per_writer=1, and this buffer has {spec.envs_per_writer}; "
            "add a row for each env with add"
        )
    if count % spec.envs_per_writer:
        raise SchemaError(
            f"expected whole steps, a multiple of envs_per_writer={spec.envs_per_writer} rows, got "
            f"{count}; mark the rows to leave out with valid="
        )
    return checked, count


def _checked_outputs(
    end: ReplayEnd, out: object, count: int, options: Options
) -> tuple[NDArray[Any], ...]:
    leading = (count, options.burn_in + options.length) if options.length else (count,)
    given = zip(end.form.columns, values.matched(end.spec.fields, out), strict=True)
    arrays = tuple(values.destination(c.path, c.sampled, match[2], leading) for c, match in given)
    for column, array in zip(end.form.columns, arrays, strict=True):
        if not array.flags.carray:
            raise SchemaError(f"out[{column.name!r}] must be C-contiguous and aligned")
    return arrays


def _fetch(end: ReplayEnd, ids: NDArray[np.int64]) -> tuple[Batch, NDArray[np.bool_]]:
    if isinstance(result := end.store.fetch(ids), int):
        end.raise_if_broken(result)
        raise AssertionError(f"fetch gave outcome {result}")
    return Batch(result[0], ids), result[1]


def _found_only(batch: Batch, found: NDArray[np.bool_]) -> Batch:
    if found.all():
        return batch
    return Batch(nest((path, array[found]) for path, array in leaves(batch)), batch.ids[found])
