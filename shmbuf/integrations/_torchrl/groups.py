"""The batch sizes of nested TensorDicts, such as a group of agents, which a spec does not hold."""

from __future__ import annotations

from tensordict import TensorDictBase

from shmbuf import ReplaySpec
from shmbuf.adapter import leaves
from shmbuf.integrations._torchrl.order import END_FLAGS, Path

# Each group that has batch axes after those of the rows, with outer groups first.
GroupShapes = dict[Path, tuple[int, ...]]


def as_path(key: str | Path) -> Path:
    return (key,) if isinstance(key, str) else key


def group_shapes(spec: ReplaySpec, rows: TensorDictBase) -> GroupShapes:
    """Reads the groups' batch sizes from rows that are being added."""
    groups = ((key, value) for key, value in rows.items(True) if hasattr(value, "batch_size"))
    return _that_fit(spec, {as_path(key): tuple(g.batch_size[rows.ndim :]) for key, g in groups})


def guess_group_shapes(spec: ReplaySpec) -> GroupShapes:
    """Guesses the groups' batch sizes from the spec, in a process that adds no rows.

    By TorchRL's convention, a group of agents has a reward or an end flag for each agent, or is
    called "agents". It has the same axes under "next".
    """
    shapes = {path: field.shape for path, field in leaves(spec.fields)}
    found = {path[:-1]: shape[:1] for path, shape in shapes.items() if path[-2:-1] == ("agents",)}
    for path, shape in shapes.items():
        group = path[1:-1] if path[0] == "next" else path[:-1]
        if group and path[-1] in ("reward", *END_FLAGS) and len(shape) > 1:
            found[group] = found["next", *group] = shape[:-1]
    return _that_fit(spec, found)


def _that_fit(spec: ReplaySpec, shapes: GroupShapes) -> GroupShapes:
    """Keeps a group's batch size only if the sampled shape of each of its fields begins with it.

    A stacked field is sampled with its frames as the first axis.
    """
    stacks = (spec.episodes and spec.episodes.stack) or {}
    stacked = [f"{name.removeprefix('next/')}/" for name in stacks]

    def fits(group: Path) -> bool:
        members = [(p, f) for p, f in leaves(spec.fields) if p[: len(group)] == group]
        names = (f"{'/'.join(path).removeprefix('next/')}/" for path, _ in members)
        return not any(name.startswith(tuple(stacked)) for name in names) and all(
            field.shape[: len(shapes[group])] == shapes[group] for _, field in members
        )

    return {
        group: shapes[group] for group in sorted(shapes, key=len) if shapes[group] and fits(group)
    }
