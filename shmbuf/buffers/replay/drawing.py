"""Drawing a batch or whole episodes, with all the checks and waits that Python has to make."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import compress
from typing import Any, TypeVar

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.sampler import Options
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.errors import SchemaError
from shmbuf.format import words
from shmbuf.spec.fields import for_each_step, leaves, nest, path_name
from shmbuf.spec.specs import check_pacing
from shmbuf.support.arguments import real_number
from shmbuf.support.deadline import Deadline

_Result = TypeVar("_Result")


def draw_batch(
    state: ReplayState,
    batch_size: int,
    seed: int,
    options: Options,
    beta: float | None,
    out: Mapping[str, Any] | None,
    timeout: float | None,
    is_repeat: bool,
) -> Batch:
    """Draws rows or sequences. ``is_repeat`` says that this batch size has passed every check."""
    native, arrays = state.storage.native, out._fields if type(out) is Batch else out

    def attempt(checked_peers: bool = True) -> tuple[Any, ...] | int:
        nonlocal arrays
        result = native.sample(batch_size, seed, options, beta, arrays, checked_peers, timeout)
        if result == _native.NEEDS_CONVERSION:
            arrays = _checked_outputs(state, out, batch_size, options)
            result = native.sample(batch_size, seed, options, beta, arrays, checked_peers, timeout)
        return result

    if is_repeat and (drawn := state.sampler.draw_at_once(attempt, batch_size)):
        return Batch(*drawn)
    deadline = Deadline(timeout)
    beta = None if beta is None else real_number("beta", beta, 0, 1)
    check_pacing(state.spec, batch_size)
    if out is not None and not state.sampler.reached_min_size:
        arrays = _checked_outputs(state, out, batch_size, options)  # before any wait
    if options.by_priority:
        state.sampler.own_priorities()
    return Batch(*_draw(state, attempt, batch_size, deadline, options))


def draw_episodes(
    state: ReplayState, min_steps: int, seeds: Iterator[int], timeout: float | None
) -> list[Batch]:
    """Draws whole episodes, until they have ``min_steps`` steps together."""
    state.sampler.check_sampling(n_step=1, sequences=True, beta=None)
    check_pacing(state.spec, min_steps)
    storage, deadline = state.storage, Deadline(timeout)
    episodes: list[Batch] = []

    def attempt() -> list[Batch] | int:
        state.sampler.check_continuity(whole_episodes=True)
        steps = sum(len(episode.ids) for episode in episodes)
        while steps < min_steps:
            chosen = storage.native.choose_episodes(next(seeds), min_steps - steps, deadline.left)
            if isinstance(chosen, int):
                return chosen
            for _ in chosen[1:]:  # the native call has used one seed for each episode
                next(seeds)
            for first_id, length in chosen:
                episode = storage.fetch(storage.episode_ids(first_id, length), None, deadline)
                if len(episode.ids) < length:
                    return _native.OVERTAKEN
                episodes.append(episode)
                steps += length
        state.control.add(words.DELIVERED, steps)
        return episodes

    return _draw(state, attempt, min_steps, deadline)


def _draw(
    state: ReplayState,
    attempt: Callable[[], _Result | int],
    rows: int,
    deadline: Deadline,
    options: Options | None = None,
) -> _Result:
    try:
        return state.sampler.draw(attempt, rows, deadline, options=options)
    finally:
        state.tell_of_findings()


def _checked_outputs(
    state: ReplayState, out: object, count: int, options: Options
) -> dict[str, Any]:
    leading = (count, options.burn_in + options.length) if options.length else (count,)
    fields, arrays = dict(leaves(state.storage.sampled_fields(options.picked))), []
    for column in compress(state.storage.form.columns, options.along or b""):
        fields[column.path] = for_each_step(column.sampled, options.n_step)
    try:
        given = list(values.matched(nest(fields.items()), out))
    except SchemaError as error:
        raise SchemaError(f"out must have the fields that fields= picks, or all: {error}") from None
    for path, field, value in given:
        if not (array := values.destination(path, field, value, leading)).flags.carray:
            raise SchemaError(f"out[{path_name(path)!r}] must be C-contiguous and aligned")
        arrays.append((path, array))
    return nest(arrays)
