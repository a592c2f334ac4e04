"""Becoming an arena's owner, by allocating or adopting it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Literal, TypedDict

from shmbuf.arena.handle import Arena
from shmbuf.arena.maintenance import MaintenanceThread
from shmbuf.arena.memory_watch import MemoryWatch
from shmbuf.arena.replacement import Predecessor
from shmbuf.budget import Admission, admit
from shmbuf.budget.backing import check_can_keep, checked_backing
from shmbuf.budget.growth import Cushion
from shmbuf.budget.limits.limit import Held, Limit
from shmbuf.budget.planning import warn_caller
from shmbuf.buffers.replay.lz4 import require_lz4
from shmbuf.errors import CorruptSegment, NameTaken, NotFound, SchemaError
from shmbuf.format import words
from shmbuf.format.layout import layout_of
from shmbuf.guard.dumper import start_afresh
from shmbuf.guard.settings import Guard, write_settings
from shmbuf.memory.collection import collect_garbage, free_name
from shmbuf.memory.draft import draft
from shmbuf.memory.names import Address, OutOfReach, checked_name, unique_name
from shmbuf.memory.reservation import allocators_turn, why_pages_stay
from shmbuf.memory.segment import Segment
from shmbuf.peers.arena_ref import ArenaRef, closed_on_failure
from shmbuf.peers.session import Session
from shmbuf.spec.fields import leaves, path_name
from shmbuf.spec.specs import Spec, Specs, declared_fields, is_compressed, is_elastic
from shmbuf.support.arguments import flag, one_of
from shmbuf.support.directory import resolve_directory


class Options(TypedDict, total=False):
    guard: Guard | bool | None
    over_budget: Literal["refuse", "warn"] | None
    processes: int | None
    reserve: int | str | None
    memory_limit: int | str | None
    keep: bool
    if_exists: Literal["fail", "adopt", "replace"]
    directory: str | os.PathLike[str] | None
    backing: Literal["shm", "anonymous", "auto"] | None
    cushion: int | str
    on_low_memory: Callable[[Limit], object] | None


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
    if_exists: Literal["fail", "adopt", "replace"] = "fail",
    directory: str | os.PathLike[str] | None = None,
    backing: Literal["shm", "anonymous", "auto"] | None = None,
    cushion: int | str = "10%",
    on_low_memory: Callable[[Limit], object] | None = None,
) -> Arena:
    """Plans, reserves every page, and returns the arena with this process as its owner.

    ``name=None`` makes a unique name. ``processes``, ``reserve`` and ``memory_limit`` are those of
    `plan`. ``over_budget`` defaults to ``SHMBUF_OVER_BUDGET``, or ``"refuse"``. An arena made with
    ``keep`` outlives its owner until `unlink`, and ``if_exists="adopt"`` takes such a one over;
    it stays kept. ``if_exists="replace"`` gives up an arena of that name that this process owns,
    or a kept one with no peers. The arena is closed when the last of its handles is dropped.

    ``backing`` defaults to ``SHMBUF_BACKING``, or ``"shm"``, a file on the mount. ``"anonymous"``
    is memory that the mount's size does not limit, and ``"auto"`` takes it where the mount has
    too little room.

    ``cushion`` is the headroom that elastic buffers leave free: a size, or a share of the smallest
    limit. ``on_low_memory`` gets that `Limit` when half of it is gone and nothing is left to give
    back, once until memory recovers. It is called on a thread of its own.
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
        backing=backing,
        cushion=cushion,
        on_low_memory=on_low_memory,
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
    if_exists = one_of("if_exists", options.get("if_exists", "fail"), ("fail", "adopt", "replace"))
    backing = checked_backing(options.get("backing"))
    cushion, on_low_memory = (
        Cushion.parse(options.get("cushion", "10%")),
        options.get("on_low_memory"),
    )
    if not (on_low_memory is None or callable(on_low_memory)):
        raise SchemaError(
            f"on_low_memory must be a function of a Limit, got {on_low_memory!r:.200}"
        )
    watched = on_low_memory is not None or any(map(is_elastic, layout.specs.values()))
    memory_limit = options.get("memory_limit")
    if any(map(is_compressed, layout.specs.values())):
        require_lz4()

    def watch(session: Session) -> list[Callable[[], None]]:
        """Starts the watch if there is a use for one, and returns its chores."""
        if not watched:
            return []
        made = session.part(
            MemoryWatch, lambda: MemoryWatch(session, cushion, on_low_memory, memory_limit)
        )
        made.start()
        return [made.gauges.refresh]

    def admit_it(freeing: Held | None = None, quiet: bool = False) -> Admission:
        admission = admit(
            layout.specs,
            over_budget=options.get("over_budget"),
            processes=options.get("processes"),
            reserve=options.get("reserve"),
            memory_limit=memory_limit,
            guard=guard,
            directory=directory,
            restoring=restoring,
            backing=backing,
            freeing=freeing,
            quiet=quiet,
            cushion=cushion if watched else None,
        )
        if keep and admission.layout.backing == "anonymous":
            check_can_keep()
        return admission

    with contextlib.ExitStack() as on_failure:
        if if_exists == "adopt" and (session := _kept_arena(address, layout.specs)):
            ref = on_failure.enter_context(closed_on_failure(ArenaRef.of(session)))
            _take_over(session, guard)
            chores = watch(session)
        else:
            old = Predecessor.at(address) if if_exists == "replace" else None
            if old is None:
                free_name(address)
            with contextlib.ExitStack() as drafting:
                with allocators_turn(directory):
                    collect_garbage(directory=directory)
                    admission = old.admit_successor(admit_it) if old else admit_it()
                    made = drafting.enter_context(draft(address, keep, admission))
                    session = Session(made.segment)
                    ref = drafting.enter_context(closed_on_failure(ArenaRef.of(session)))
                    session.lock_as_owner()  # or a draft with a name could be collected
                    made.reserve()
                    session.join()
                    session.become_owner()
                write_settings(session.segment, guard)
                _check_giving_back(session.segment)
                chores = watch(session)
                fill(session)
                on_failure.enter_context(closed_on_failure(ref))
                if old:
                    old.remove()
                made.publish()
        session.part(
            MaintenanceThread,
            lambda: MaintenanceThread(session, guard is not None, memory_limit, chores),
        ).start()
    return Arena(ref)


def _check_giving_back(segment: Segment) -> None:
    if reason := why_pages_stay(segment):
        segment.control[words.PAGES_STAY] = 1
        warn_caller(
            f"Memory cannot be given back here ({reason}), so elastic buffers stay at their "
            "min_capacity. Raise that, or use another backing= or a directory= on a tmpfs."
        )


def _kept_arena(address: Address, specs: Specs) -> Session | None:
    try:
        segment = Segment.open(address)
    except (NotFound, CorruptSegment) as error:
        if type(error) is OutOfReach:  # another user's file is for `free_name` to explain
            raise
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
    if not session.segment.address.names(session.segment.descriptor):
        raise NameTaken(
            f"{session.segment.address.path} was removed while it was being adopted; try again"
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
    if declared := declared_fields(spec):
        del settings["fields"]
    fields = {f"field {path_name(p)!r}": field for p, field in leaves(declared)}
    return {"kind": type(spec).__name__, **settings, **fields}
