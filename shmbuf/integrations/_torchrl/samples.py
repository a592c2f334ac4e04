"""Lays out n-step rows and slices as TorchRL's value estimators and losses expect them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import Batch, BatchSpec, ReplaySpec, SchemaError
from shmbuf.adapter import leaves, nest
from shmbuf.integrations._torchrl.order import END_FLAGS, Path

if TYPE_CHECKING:
    from numpy.typing import NDArray

STEPS = "steps_to_next_obs"
LOSS_MASK = ("collector", "mask")


def check_windows(spec: ReplaySpec, options: BatchSpec) -> None:
    """Refuses n-step rows or slices that would be wrong for the fields that TorchRL stores."""
    if options.n_step > 1 and STEPS in spec.fields:
        raise SchemaError(
            f"the field {STEPS!r} says that the rows hold n-step returns already. Leave out "
            "n_step, or store single steps without that field"
        )
    has_mask = any(
        path[0] == "mask" and _is_picked(path, options) for path, _ in leaves(spec.fields)
    )
    if options.along and has_mask:
        raise SchemaError(
            "with along, the key 'mask' marks the real steps, but a field has that name too; "
            "rename the field, or leave it out with fields="
        )
    if options.length and (unnamed := _unnamed_end_flags(spec)):
        remedy = "truncated='next/done'" if "next/done" in unnamed else f"truncated={unnamed[0]!r}"
        if spec.episodes and spec.episodes.truncated:
            remedy = remedy.replace("truncated=", "terminated=")
        raise SchemaError(
            f"the spec's Episodes do not name {unnamed[0]!r}, so a slice could run past the end of "
            f"an episode; pass {remedy} to Episodes"
        )


def end_flags(spec: ReplaySpec) -> list[str]:
    return ["/".join(path) for path, _ in leaves(spec.fields) if _is_end_flag(path)]


def _is_end_flag(path: Path) -> bool:
    return path[:-1] == ("next",) and path[-1] in END_FLAGS


def _unnamed_end_flags(spec: ReplaySpec) -> list[str]:
    """Lists the end flags that can end an episode although `Episodes` does not name them."""
    assert spec.episodes
    named = {spec.episodes.terminated, spec.episodes.truncated}
    if "next/done" in named or named == {"next/terminated", "next/truncated"}:
        return []
    return sorted(set(end_flags(spec)) - named)


def _is_in(path: Path, *groups: str | None) -> bool:
    name = "/".join(path)
    return any(f"{name}/".startswith(f"{group}/") for group in groups if group)


def _is_picked(path: Path, options: BatchSpec) -> bool:
    return not options.fields or _is_in(path, *options.fields)


def _is_reward(spec: ReplaySpec, path: Path) -> bool:
    """Whether the field is a reward. `Episodes` names only one, but agent groups have more."""
    assert spec.episodes
    if _is_in(path, spec.episodes.reward):
        return True
    is_named_so = path[0] == "next" and path[-1] == "reward"
    return is_named_so and not _is_in(path, *(spec.episodes.last_step or ()))


def _discounts_tell_steps(options: BatchSpec) -> bool:
    """Whether ``gamma ** k`` is a different float32 for each k, with a margin."""
    return options.gamma < 1 - 1e-5 and options.gamma**options.n_step > 1e-30


def needs_whole_windows(spec: ReplaySpec, options: BatchSpec) -> bool:
    """Whether `sum_windows` must make the n-step rows, because the buffer's own would be wrong."""
    if options.n_step == 1 or "next" not in spec.fields:
        return False
    assert spec.episodes
    rewards = (path for path, _ in leaves(spec.fields) if _is_reward(spec, path))
    return (
        not _discounts_tell_steps(options)
        or bool(_unnamed_end_flags(spec))
        or spec.episodes.last_step == ()  # which leaves most of "next" at the first step
        or not all(_is_in(path, spec.episodes.reward) for path in rewards)
    )


def steps_summed(batch: Batch, options: BatchSpec) -> NDArray[np.int64] | None:
    if options.n_step == 1 or batch.discounts is None or not 0 < options.gamma < 1:
        return None
    logarithms = np.log(np.maximum(batch.discounts, 1e-45), dtype=float)
    return np.asarray(np.rint(logarithms / math.log(options.gamma)), np.int64)


def sum_windows(
    spec: ReplaySpec, windows: Batch, options: BatchSpec
) -> tuple[Batch, NDArray[np.int64]]:
    """Sums each sequence up to its first end flag. The rest of ``next`` is from its last step.

    Returns the n-step rows, and the number of steps in each.
    """
    assert spec.episodes and windows.mask is not None
    episodes, real, rows = spec.episodes, windows.mask.copy(), []
    for path, array in leaves(windows):
        if _is_end_flag(path) and array.size == real.size:
            real[:, 1:] &= array.reshape(real.shape)[:, :-1].cumsum(1) == 0
    steps, factors = real.sum(1), real * options.gamma ** np.arange(real.shape[1])
    of_last = ("next", episodes.terminated, episodes.truncated, *(episodes.next_of or ()))
    of_last += tuple(episodes.last_step or ())
    for path, array in leaves(windows):
        if not _is_picked(path, options):
            continue  # an end flag that was drawn only to end the sum
        if _is_in(path, *(options.along or ())):
            array[~real] = 0
            rows.append((path, array))
        elif _is_reward(spec, path):
            summed = np.einsum("bt,bt...->b...", factors, array.astype(float))
            rows.append((path, summed.astype(array.dtype)))
        elif path[0].startswith("next_") or _is_in(path, *of_last):
            rows.append((path, array[np.arange(len(steps)), steps - 1]))
        else:
            rows.append((path, array[:, 0].copy()))
    return Batch(
        nest(rows), windows.ids, windows.weights, mask=real if options.along else None
    ), steps


def with_mask_as_field(rows: Batch) -> Batch:
    """Makes the mask a field, since a TensorDict of n-step rows has no other place for it."""
    return Batch({**rows, "mask": rows.mask}, rows.ids, rows.weights)


def groups_with_time_axes(spec: ReplaySpec, options: BatchSpec) -> set[Path]:
    """Finds the groups with a member in ``along``. Its time axis comes before the group's axes."""
    paths = (path for path, _ in leaves(spec.fields) if _is_in(path, *(options.along or ())))
    return {path[:depth] for path in paths for depth in range(1, len(path))}


def needs_step_ids(spec: ReplaySpec) -> bool:
    """Whether slices need each step's id, for `Replay.update`."""
    return "step_ids" not in spec.fields and any(field.mutable for _, field in leaves(spec.fields))


def marked_slices(spec: ReplaySpec, slices: Batch, *, with_ids: bool) -> Batch:
    """Keeps the padding out of losses, returns and recurrent states, as `SliceSampler` does."""
    assert slices.mask is not None
    rows, real = dict(leaves(slices)), slices.mask
    stored = rows.get(LOSS_MASK)
    rows[LOSS_MASK] = real.copy() if stored is None else (stored != 0) & _like(real, stored)
    if "mask" not in spec.fields:
        rows["mask",] = real
    if with_ids:
        rows["step_ids",] = slices.step_ids
    if (is_init := rows.get(("is_init",))) is not None:
        is_init[np.arange(len(real)), real.argmax(1)] = True
    # A slice can stop in mid-episode, as at the newest step. GAE and TD(lambda) would go on into
    # the padding unless that step is truncated.
    if (done := rows.get(("next", "done"))) is not None:
        if ("next", "terminated") not in rows:  # or estimators would use "done" as termination
            rows["next", "terminated"] = done.copy()
        cut = np.zeros(real.shape, bool)
        cut[:, :-1] = real[:, :-1] > real[:, 1:]
        if np.count_nonzero(cut):
            cut &= ~done.reshape(*real.shape, -1).all(-1)
            done[cut] = True
            if (truncated := rows.get(("next", "truncated"))) is not None:
                truncated[cut] = True
    return Batch(nest(rows.items()), slices.ids, slices.weights, mask=real)


def _like(marks: NDArray[np.bool_], array: Any) -> NDArray[np.bool_]:
    """Adds axes to ``marks``, so that it broadcasts over each step's values in ``array``."""
    return marks.reshape(*marks.shape, *[1] * (array.ndim - marks.ndim))
