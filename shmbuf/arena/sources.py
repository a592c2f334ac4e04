"""Opens what `restore` reads: a snapshot, or a store.

A store is read through a temporary arena, which holds only the index of its rows and never gets a
name. That way `restore` reads the rows on disk with the same code as sampling does.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from shmbuf.arena.options import CheckedOptions, Options, check_options, checked_resume
from shmbuf.arena.storing import check_whole
from shmbuf.budget.admission import Admission, check_directory
from shmbuf.budget.limits.disk import Disk, store_path
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.machine import Machine
from shmbuf.budget.plan import footprint_of, plan_here
from shmbuf.errors import BudgetExceeded, NotFound, SchemaError
from shmbuf.format.store import MANIFEST
from shmbuf.memory.draft import draft
from shmbuf.memory.names import Address, unique_name
from shmbuf.memory.segment import StoreNote
from shmbuf.peers.arena_ref import ArenaRef
from shmbuf.peers.session import Session
from shmbuf.persistence.checkpoint.resuming import load_point
from shmbuf.persistence.checkpoint.source import StoreSource
from shmbuf.persistence.loading import Snapshot, open_snapshot
from shmbuf.persistence.store.directory import Point, StoreDirectory, is_store
from shmbuf.spec.fields import Field
from shmbuf.spec.specs import ReplaySpec, Spec, Specs, WeightsSpec, least_rows
from shmbuf.support.text import printable

# Stands in for the other kinds of buffer, so that each replay buffer keeps its number in the arena.
_PLACEHOLDER = WeightsSpec({"unused": Field()})


def stored_specs(path: str) -> Specs | None:
    """Returns the specs of the store at that path, if it has data."""
    if not is_store(path):
        return None
    with StoreDirectory.read(path, beside_owner=True) as directory:
        return directory.current.specs if directory.has_data else None


@contextlib.contextmanager
def open_source(
    path: str | os.PathLike[str], specs: Specs | None, fill: object, drop: object, options: Options
) -> Iterator[Snapshot]:
    """Raises `SchemaError` for what cannot be restored into ``specs``."""
    store = options.get("store")
    is_directory = os.path.isdir(os.path.expanduser(path))
    with (
        _open_store(store_path(path), specs, fill, drop, options)
        if is_directory
        else open_snapshot(path, specs, fill, drop, pooled=store is not None)
    ) as source:
        yield source


@contextlib.contextmanager
def _open_store(
    path: str, specs: Specs | None, fill: object, drop: object, options: Options
) -> Iterator[Snapshot]:
    if (store := options.get("store")) is not None and store_path(store) == path:
        raise SchemaError(
            f"restore cannot write to {printable(path)} while it reads that store. Give store= a "
            "new directory, or go on with this one by allocate(store=, resume=)"
        )
    resume = checked_resume(options.get("resume"))
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(StoreDirectory.read(path))
        check_whole(directory)
        if not directory.current.whole:
            raise NotFound(f"the store {printable(path)} was never finished, and has no data")
        point = directory.point(resume if isinstance(resume, int) else None)
        checked = check_options({**options, "resume": None}, directory.current.specs)
        session = stack.enter_context(_reading_arena(directory, point, checked))
        source = stack.enter_context(contextlib.closing(StoreSource(directory, point, session)))
        written_ns = os.stat(directory.root.path_of(MANIFEST)).st_mtime_ns
        yield Snapshot(path, source, written_ns, specs, fill, drop)


def _reading_spec(spec: Spec, point: Point, key: str) -> Spec:
    if not isinstance(spec, ReplaySpec):
        return _PLACEHOLDER
    least = least_rows(replace(spec, capacity=None, min_capacity=None, max_bytes=None))
    capacity = max(least, point.cuts[key].head.held, spec.min_size)
    return replace(spec, capacity=capacity, min_capacity=None, max_bytes=None)


@contextlib.contextmanager
def _reading_arena(
    directory: StoreDirectory, point: Point, options: CheckedOptions
) -> Iterator[Session]:
    manifest, path = directory.current, directory.path
    specs = {key: _reading_spec(spec, point, key) for key, spec in manifest.specs.items()}
    # With no room on the disk, the plan sets no memory aside for rows that are yet to be written.
    footprint = footprint_of(specs, 1, 0, False, Disk(path, Limit("disk", "disk", path, 0, 0)))
    check_directory((machine := Machine(options.directory)).directory)
    plan = plan_here(footprint, machine, options.memory_limit, None, options.backing)
    admission = Admission(plan, machine, options.over_budget == "warn")
    if any(limit.kind != "disk" and admission._refuses(limit) for limit in plan.limits):
        raise BudgetExceeded(
            f"The index of the store {printable(path)} does not fit.\n{plan}", plan
        )
    with draft(Address(options.directory, unique_name()), False, admission) as made:
        session = Session(made.segment)
        with contextlib.closing(ArenaRef.of(session)):
            session.lock_as_owner()  # or another allocator could take the draft for dead
            made.reserve()
            session.join()
            note = StoreNote(path, manifest.id, manifest.epoch)
            made.segment.write_note("store_note", note._asdict())
            load_point(directory, point, session, only_replays=True)
            yield session
