"""Finds the fields that are others' next values, such as ``next_obs``, from their names."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shmbuf.spec.fields import Field, Path, path_name
from shmbuf.spec.naming import Name, Time, Words, is_not_observed, parse_name


class FieldTable:
    """A buffer's fields by number, and the fields and groups of fields by name."""

    def __init__(self, declared: Sequence[tuple[Path, Field]]) -> None:
        self.fields = [field for _, field in declared]
        self.paths = [path for path, _ in declared]
        self.groups: dict[str, dict[Path, int]] = {}  # a field is a group of one
        self.names: dict[str, Name] = {}
        for index, path in enumerate(self.paths):
            for depth in range(1, len(path) + 1):
                if (name := path_name(path[:depth])) not in self.groups:
                    self.groups[name], self.names[name] = {}, parse_name(path[:depth])
                self.groups[name][path[depth:]] = index

    def indices(self, names: Iterable[str | None]) -> set[int]:
        """Returns the indices of the fields under those names, ignoring None and unknown names."""
        return {index for name in names for index in self.groups.get(name or "", {}).values()}

    def form(self, name: str) -> frozenset[tuple[object, ...]]:
        members = self.groups[name].items()
        return frozenset((path, self.fields[i].shape, self.fields[i].dtype) for path, i in members)

    def is_in_observation(self, index: int) -> bool:
        path = self.paths[index]
        return any(self.names[path_name(path[:n])].is_observation for n in range(1, len(path)))

    def is_observed(self, index: int) -> bool:
        """Whether the field is an observation. Every member of an observation's group counts."""
        return self.is_in_observation(index) or not is_not_observed(self.paths[index])


class Pairs(NamedTuple):
    """Each maps a later field or group to the earlier one."""

    sure: dict[str, str]
    unclear: dict[str, str]


def guess_pairs(table: FieldTable, reserved: Iterable[str | None]) -> Pairs:
    """Pairs each next observation with its observation, by their names.

    ``reserved`` names the fields that have another role, such as the reward, and are never paired.
    """
    prefixed = {path[0] for path in table.paths if path[0].startswith("next_")}
    pairs = Pairs({name: name[5:] for name in sorted(prefixed) if name[5:] in table.groups}, {})
    taken = table.indices([*pairs.sure, *pairs.sure.values(), *reserved])
    by_stem: dict[Words, dict[str, Name]] = {}
    for name, parsed in table.names.items():
        by_stem.setdefault(parsed.loose_stem, {})[name] = parsed
    # The least ambiguous words are paired first. A group comes before its members, so it pairs as a
    # whole.
    rank = {time: place for place, time in enumerate(Time)}
    for later, parsed in sorted(table.names.items(), key=lambda item: rank[item[1].time]):
        own = table.indices([later])
        if taken & own or not parsed.stem:
            continue
        kin = {name: other for name, other in by_stem[parsed.loose_stem].items() if name != later}
        found, sure = _candidates(parsed, kin, has_third=(*parsed.loose_stem, "3") in by_stem)
        if not found or not all(map(table.is_observed, own)):
            continue
        earlier = table.indices(found[:1])
        is_free = len(found) == 1 and not taken & earlier
        if sure and is_free and table.form(later) == table.form(found[0]):
            pairs.sure[later] = found[0]
            taken |= own | earlier
        # A "next" name needs no pair: it comes from the last step.
        elif parsed.time is not Time.NEXT:
            pairs.unclear[later] = found[0]
            taken |= own
    return pairs


def _candidates(later: Name, kin: dict[str, Name], has_third: bool) -> tuple[list[str], bool]:
    """Returns the similarly named fields that ``later`` may follow, and whether that is certain."""

    def at(*times: Time) -> list[str]:
        found = [name for name, other in kin.items() if other.time in times]
        return [name for name in found if kin[name].stem == later.stem] or found

    present = at(Time.PRESENT)
    if later.time is Time.NEXT:
        return present, True
    if later.time is Time.LIKELY_NEXT:
        return present or at(Time.PREVIOUS), later.is_observation
    if later.time is Time.SECOND and present and later.is_observation:
        return present, not (at(Time.FIRST) or has_third)
    if not later.is_observation or at(Time.NEXT, Time.LIKELY_NEXT):
        return [], False
    if later.time is Time.PRESENT:
        return at(Time.PREVIOUS), False
    if later.time is Time.SECOND:
        return at(Time.FIRST), False
    return [name for name in at(Time.FIRST) if name.endswith("0")], False


def lookalike_pair(table: FieldTable) -> dict[str, str]:
    """Finds two fields that could be an observation and its next, if no name says so.

    They have the same shapes and dtypes, and either similar names or the names of observations.
    """
    first: dict[tuple[object, ...], str] = {}
    for name, parsed in table.names.items():
        if all(map(table.is_observed, table.groups[name].values())):
            likeness = () if parsed.mentions_observation else parsed.stem
            earlier = first.setdefault((likeness, table.form(name)), name)
            # Two members of one observation are not each other's next.
            if earlier != name and not any(
                map(table.is_in_observation, table.groups[name].values())
            ):
                return {name: earlier}
    return {}


def unpaired_next_observation(table: FieldTable, taken: set[int]) -> dict[str, str]:
    """A next observation that has found no pair, with a field of its shapes that it may follow.

    Until they are paired, nothing checks that a window's steps join up. ``taken`` has the numbers
    of the fields that do not come from a window's first step.
    """

    def shapes(name: str) -> set[tuple[object, ...]]:
        return {member[:2] for member in table.form(name)}

    for later, parsed in table.names.items():
        if parsed.time is Time.NEXT and parsed.is_observation:
            found = [
                name
                for name, members in table.groups.items()
                if shapes(name) == shapes(later)
                and taken.isdisjoint(members.values())
                and all(table.is_observed(i) and table.fields[i].nbytes for i in members.values())
            ]
            if found:
                return {later: max(found, key=lambda name: table.names[name].is_observation)}
    return {}
