"""Becoming an arena's owner, by allocating or adopting it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Literal, TypedDict

from shmbuf.arena.handle import Arena
from shmbuf.arena.maintenance import MaintenanceThread
from shmbuf.budget import admit
from shmbuf.errors import CorruptSegment, NameTaken, NotFound, SchemaError
from shmbuf.format.layout import layout_of
from shmbuf.guard.dumper import start_afresh
from shmbuf.guard.settings import Guard, write_settings
from shmbuf.memory.collection import collect_garbage, free_name
from shmbuf.memory.names import Address, checked_name, unique_name
from shmbuf.memory.reservation import allocators_turn, draft
from shmbuf.memory.segment import Segment
from shmbuf.peers.arena_ref import ArenaRef, closed_on_failure
from shmbuf.peers.session import Session
from shmbuf.spec.fields import leaves, path_name
from shmbuf.spec.specs import Spec, Specs
from shmbuf.support.arguments import flag, one_of
from shmbuf.support.directory import resolve_directory


class Options(TypedDict, total=False):
    guard: Guard | bool | None
    over_budget: Literal["refuse", "warn"] | None
    processes: int | None
    reserve: int | str | None
    memory_limit: int | str | None
    keep: bool
    if_exists: Literal["fail", "adopt"]
    directory: str | os.PathLike[str] | None


def allocate(
    name: str | None,
    specs: Specs,
    *,
    guard: Guard | bool | None = None,
    over_budget: Literal["refuse", "warn"] | None = None,
    processes: int | None = None,
    reserve: int | str | None = None,
    memory_limit: int | str | None = None,
    keep: bool = False,
    if_exists: Literal["fail", "adopt"] = "fail",
    directory: str | os.PathLike[str] | None = None,
) -> Arena:
    """Plans, reserves every page, and returns the arena with this process as its owner.

    ``name=None`` makes a unique name. ``processes``, ``reserve`` and ``memory_limit`` are those of
    `plan`. ``over_budget`` defaults to ``SHMBUF_OVER_BUDGET``, or ``"refuse"``. An arena made with
    ``keep`` outlives its owner until `unlink`, and ``if_exists="adopt"`` takes such a one over;
    it stays kept. The arena is closed when the last of its handles is dropped.
    """
    options = Options(
        guard=guard,
        over_budget=over_budget,
        processes=processes,
        reserve=reserve,
        memory_limit=memory_limit,
        keep=keep,
        if_exists=if_exists,
        directory=directory,
    )
    return own(name, specs, lambda session: None, options)


def own(
    name: str | None,
    specs: Specs,
    fill: Callable[[Session], None],
    options: Options,
    restoring: int | None = None,
) -> Arena:
    """Allocates or adopts. ``fill`` runs on a new arena, before anybody can attach to it."""
    directory = resolve_directory(options.get("directory"))
    address = Address(directory, unique_name() if name is None else checked_name(name))
    layout, guard = layout_of(specs), options.get("guard")
    keep = flag("keep", options.get("keep", False))
    if isinstance(guard, bool):
        guard = Guard() if guard else None
    if not isinstance(guard, Guard | None):
        raise SchemaError(f"guard must be shmbuf.Guard(...) or None, got {guard!r}")
    adopt = one_of("if_exists", options.get("if_exists", "fail"), ("fail", "adopt")) == "adopt"
    with contextlib.ExitStack() as on_failure:
        if adopt and (session := _kept_arena(address, layout.specs)):
            ref = on_failure.enter_context(closed_on_failure(ArenaRef.of(session)))
            _take_over(session, guard)
        else:
            free_name(address)
            with contextlib.ExitStack() as drafting:
                with allocators_turn(directory):
                    collect_garbage(directory=directory)
                    admission = admit(
                        layout.specs,
                        over_budget=options.get("over_budget"),
                        processes=options.get("processes"),
                        reserve=options.get("reserve"),
                        memory_limit=options.get("memory_limit"),
                        guard=guard,
                        restoring=restoring,
                        directory=directory,
                    )
                    made = drafting.enter_context(draft(address, layout, keep, admission))
                    session = Session(made.segment)
                    ref = drafting.enter_context(closed_on_failure(ArenaRef.of(session)))
                    session.lock_as_owner()  # or a draft with a name could be collected
                    made.reserve()
                    session.join()
                    session.become_owner()
                write_settings(session.segment, guard)
                fill(session)
                on_failure.enter_context(closed_on_failure(ref))
                made.publish()
        memory_limit = options.get("memory_limit")
        session.part(
            MaintenanceThread, lambda: MaintenanceThread(session, guard is not None, memory_limit)
        ).start()
    return Arena(ref)


def _kept_arena(address: Address, specs: Specs) -> Session | None:
    try:
        segment = Segment.open(address)
    except (NotFound, CorruptSegment):
        return None
    if not segment.header.kept:
        return None
    if differences := list(_differences(segment.layout.specs, specs)):
        raise SchemaError(
            f"the kept arena {address.name!r} was made from other specs: "
            f"{'; '.join(differences[:5])}. Pass the same specs, or drop its data with "
            f"shmbuf.unlink({address.name!r})"
        )
    return Session(segment)


def _take_over(session: Session, guard: Guard | None) -> None:
    session.join()
    if not session.become_owner():
        raise NameTaken(
            f"{session.segment.address.path} has a live owner, so it cannot be adopted; "
            "end that process, or attach instead"
        )
    start_afresh(session.segment)
    write_settings(session.segment, guard)


def _differences(held: Specs, wanted: Specs) -> Iterator[str]:
    for key in {**held, **wanted}:
        if key not in held or key not in wanted:
            yield f"{key!r} is only in {'the arena' if key in held else 'the specs given'}"
        elif held[key] != wanted[key]:
            ours, theirs = _settings(held[key]), _settings(wanted[key])
            for name in {**ours, **theirs}:
                if ours.get(name) != theirs.get(name):
                    yield f"{key!r} has {name} = {ours.get(name)}, not {theirs.get(name)}"


def _settings(spec: Spec) -> dict[str, object]:
    settings = dict(vars(spec))
    fields = {f"field {path_name(p)!r}": field for p, field in leaves(settings.pop("fields", {}))}
    return {"kind": type(spec).__name__, **settings, **fields}
