"""Becoming an arena's owner, by allocating it, restoring it, or adopting it."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, Unpack

from shmbuf.arena.adoption import check_same_specs, kept_arena, take_over
from shmbuf.arena.handle import Arena
from shmbuf.arena.maintenance import MaintenanceThread
from shmbuf.arena.memory_monitor import MemoryMonitor
from shmbuf.arena.opening import Opening
from shmbuf.arena.options import CheckedOptions, Options, check_options, checked_resume
from shmbuf.arena.replacement import Predecessor
from shmbuf.budget.admission import Admission, admit
from shmbuf.budget.limits.disk import store_path
from shmbuf.budget.limits.limit import Held, Limit
from shmbuf.budget.plan import warn_caller
from shmbuf.buffers.replay.storage import require_lz4
from shmbuf.errors import SchemaError
from shmbuf.format import words
from shmbuf.guard.settings import read_settings, write_settings
from shmbuf.memory.collection import collect_garbage, free_name
from shmbuf.memory.draft import draft
from shmbuf.memory.names import Address, checked_name, unique_name
from shmbuf.memory.reservation import allocators_turn, why_pages_stay
from shmbuf.memory.segment import Segment
from shmbuf.peers.arena_ref import ArenaRef, closed_on_failure
from shmbuf.peers.session import Session
from shmbuf.spec.cross_checks import checked_specs
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import ReplaySpec, Specs, is_compressed, is_elastic
from shmbuf.support.locks import importing
from shmbuf.support.text import logger

if TYPE_CHECKING:
    from shmbuf.arena.storing import StoreOpening
    from shmbuf.arena.upgrade import Upgrade
    from shmbuf.persistence.loading import Snapshot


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
    cushion: int | str | None = None,
    on_low_memory: Callable[[Limit], object] | None = None,
    store: str | os.PathLike[str] | None = None,
    resume: SupportsIndex | Literal["latest"] | None = None,
    max_disk: int | str | None = None,
) -> Arena:
    """Checks that the buffers fit into the job's memory, and creates an arena that holds them.

    The memory is reserved at once, so that writing to it cannot kill the job later. Only elastic
    buffers and compressed fields grow afterwards. This process becomes the arena's owner. If the
    arena only just fits, this gives a `BudgetWarning`.

    Args:
        name: The name by which other processes attach. None makes a unique name.
        specs: A dict with a spec for each buffer, under a key of your choice.
        guard: A `Guard`, True for ``Guard()``, or False for no guard. By default an adopted or
            resumed arena keeps the guard that it had. Any other arena gets one if a field has a
            ``bound`` or a ring has ``on_bad="mask"``.
        over_budget: What to do if the arena would exceed a memory limit. ``"refuse"`` raises.
            ``"warn"`` goes on, at the risk that the kernel kills the job. The default is
            ``SHMBUF_OVER_BUDGET``, or else ``"refuse"``.
        processes: How many processes will attach, this one included. The default is the specs'
            writers and learners.
        reserve: How much more memory the job's processes will need for themselves, such as for
            models and envs, including the processes that have not started yet. By default it is
            estimated, as `plan` explains.
        memory_limit: A limit on the job's memory that the kernel does not show, such as a
            Kubernetes pod's. The default is ``SHMBUF_MEMORY_LIMIT``.
        keep: Whether the arena stays in memory after its owner has ended, until `unlink` removes
            it. A restarted learner can then adopt it. It needs a ``name``.
        if_exists: What to do if the name is taken. ``"fail"`` raises. ``"adopt"`` takes over a kept
            arena with its data, and that arena stays kept. ``"replace"`` discards the old arena, if
            this process owns it, or if it is kept and no process is attached.
        directory: The tmpfs for the arena's file. The default is ``SHMBUF_DIR``, or ``/dev/shm``.
        backing: Where the memory comes from. ``"shm"`` is a file in ``directory``. ``"anonymous"``
            is System V memory, which the size of that mount does not limit. ``"auto"`` takes the
            file unless the mount has too little room. The default is ``SHMBUF_BACKING``, or else
            ``"shm"`` if you give a ``directory`` and ``"auto"`` if not.
        cushion: The memory that elastic buffers leave free for the rest of the job. It is a size,
            or a share of the smallest limit, such as ``"10%"``. The default is 30% of that limit up
            to 1 GiB, or a tenth of it if that is more.
        on_low_memory: A function to call when half of the cushion is gone and elastic buffers have
            already dropped all the rows that they can. It gets the `Limit` that is running out, and
            runs on a thread of its own. It is not called again until memory has recovered.
        store: A directory on a disk. Replay rows are appended to it in the background, and
            `Arena.checkpoint` saves the rest there. Memory then holds only the newest rows, and
            older ones are sampled from disk.
        resume: How to go on from a store that has data. ``"latest"`` goes on from all that it has,
            or starts empty if it has nothing. A number from `Arena.checkpoint` goes back to that
            checkpoint, and deletes what came later. By default a store that has data is refused.
        max_disk: The largest size that the store may reach. By default it leaves a tenth of its
            file system free.

    Returns:
        The arena. Use it in a ``with`` block, or call its ``close``. It also closes once nothing
        refers to it or to any of its handles.

    Raises:
        BudgetExceeded: The arena or its store does not fit. The message says what would.
        NameTaken: Another arena has that name, and cannot be adopted or replaced. Or the store is
            in use, has other files in it, or has data and no ``resume`` was given.
        NotFound: ``directory`` does not exist, or the store has no checkpoint of that number.
        CorruptSegment: A file of the store is damaged or missing.
        SchemaError: A spec or an option is invalid, or the specs are not those of the kept arena or
            the store.

    Example:
        >>> specs = {"replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(17)}, capacity=10_000)}
        >>> with shmbuf.allocate("run7", specs) as arena:
        ...     replay = arena.replay()
        ...     replay.add({"obs": np.zeros((100, 17))})
        ...     replay.sample(32)["obs"].shape
        (32, 17)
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
        store=store,
        resume=resume,
        max_disk=max_disk,
    )
    return _create_or_adopt(name, specs, options)


def restore(
    name: str | None,
    path: str | os.PathLike[str],
    *,
    specs: Specs | None = None,
    fill: Mapping[str, Mapping[str, Any]] | None = None,
    drop: Iterable[str] = (),
    **options: Unpack[Options],
) -> Arena:
    """Allocates a new arena, and fills it from a snapshot or a store.

    No other process can attach until all the data has been read and checked. If the options make
    this call adopt a kept arena, or resume a ``store`` that has data, then that newer data is used
    instead of what ``path`` has.

    Args:
        name: The new arena's name, as for `allocate`.
        path: A snapshot that `Arena.save` wrote, or a store's directory. It is only read.
        specs: Other specs to convert the data to, such as a larger capacity. Buffers are matched by
            key, and fields by name. Each buffer gets the newest of its saved rows that fit. The
            default is the saved specs.
        fill: A value for each field that ``specs`` adds, as in ``{"replay": {"cost": 0.0}}``.
        drop: The keys of the saved buffers that ``specs`` leaves out on purpose.
        **options: The options of `allocate`. By default the arena gets the guard that the saved one
            had. ``resume`` applies to ``store`` if that has data. Otherwise it chooses the
            checkpoint to read from a store at ``path``.

    Returns:
        The arena, with this process as its owner.

    Raises:
        NotFound: There is no snapshot or store at ``path``.
        CorruptSegment: The snapshot or the store is damaged, or the file is not a snapshot.
        SchemaError: The data cannot be converted to ``specs``, or they leave out a buffer that has
            rows and that ``drop`` does not name.
        NameTaken: As for `allocate`, or the kept arena to be adopted is older than the snapshot.
        BudgetExceeded: The arena does not fit.

    Example:
        >>> specs = {"replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(17)}, 10_000)}
        >>> with shmbuf.allocate("run7", specs) as arena:
        ...     arena.replay().add({"obs": np.zeros((100, 17))})
        ...     arena.save("run7.snapshot")
        >>> with shmbuf.restore("run7", "run7.snapshot") as arena:
        ...     len(arena.replay())
        100
    """
    with importing:
        from shmbuf.arena.sources import open_source, stored_specs

    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"restore() got an unexpected keyword argument {min(unknown)!r}")
    resume, store = checked_resume(options.get("resume")), options.get("store")
    if resume and store is not None and (held := stored_specs(store_path(store))):
        return _create_or_adopt(name, held if specs is None else specs, options)
    with open_source(path, specs, fill, drop, options) as snapshot:
        if store is None and os.path.isdir(os.path.expanduser(path)):
            options["resume"] = None  # it has chosen what to read
        return _create_or_adopt(name, snapshot.specs, options, snapshot)


def check_resume(name: str, specs: Specs, options: Options) -> None:
    """Raises what `allocate` would for a numbered ``resume``, and leaves the store as it is."""
    with importing:
        from shmbuf.arena.storing import ResumeTrial, TrialPassed

    with contextlib.suppress(TrialPassed):
        _create_or_adopt(name, specs, options, store_opening=ResumeTrial)
    gc.collect()  # or the trial's memory could count against the real arena


def _create_or_adopt(
    name: str | None,
    specs: Specs,
    given: Options,
    snapshot: Snapshot | None = None,
    store_opening: type[StoreOpening] | None = None,
) -> Arena:
    """The body of `allocate` and `restore`. A new arena is filled from ``snapshot``."""
    specs = checked_specs(specs)
    options = check_options(given, specs)
    if name is None and options.keep:
        raise SchemaError(
            "keep=True needs a name: after a crash nobody would know a generated one, and the "
            "arena would hold its memory for ever. Pass a name in place of None"
        )
    address = Address(options.directory, unique_name() if name is None else checked_name(name))
    if any(map(is_compressed, specs.values())):
        require_lz4()
    if options.store is None:
        return _become_owner(address, options, Opening(specs, snapshot))
    with importing:
        from shmbuf.arena.storing import StoreOpening

    kind = store_opening or StoreOpening
    with kind(options.store, address, specs, options, snapshot) as opening:
        opening.open()
        return _become_owner(address, options, opening)


def _become_owner(address: Address, options: CheckedOptions, opening: Opening) -> Arena:
    if options.if_exists == "adopt" and (session := kept_arena(address)):
        if opening.may_adopt(session.segment):
            check_same_specs(address, session.segment.layout.specs, opening.specs)
            return _adopt(session, options.remembering(read_settings(session.segment)), opening)
        options = replace(options, if_exists="replace", keep=True)
        del session  # or it would keep the old arena's memory in use
    opening.choose_point()
    if options.if_exists == "adopt" and not opening.resumes:
        with importing:
            from shmbuf.arena.upgrade import upgrade_at

        with upgrade_at(address, opening.specs, opening.snapshot) as upgrade:
            if upgrade:
                backing = "anonymous" if upgrade.header.anonymous else options.backing
                options = replace(options.remembering(upgrade.guard), keep=True, backing=backing)
                opening.snapshot = upgrade.contents
                return _create(address, options, opening, upgrade)
    return _create(address, options.remembering(opening.guard), opening)


def _adopt(session: Session, options: CheckedOptions, opening: Opening) -> Arena:
    with closed_on_failure(ArenaRef.of(session)) as ref:
        if opening.snapshot:
            opening.snapshot.check_not_newer_than(session)
        take_over(session, options.guard)
        _start_memory_monitor(session, options)
        opening.adopt(session)
        _start_maintenance(session, options)
    return Arena(ref)


def _create(
    address: Address, options: CheckedOptions, opening: Opening, upgrade: Upgrade | None = None
) -> Arena:
    """Makes a new arena. It gets its name last, so no peer can attach before it is complete."""
    old = Predecessor.at(address) if options.if_exists == "replace" else None
    if not (old or upgrade):
        free_name(address)
    admit_new = functools.partial(_admit, options, opening)
    # After a failure the arena is closed before its draft is discarded. It is also closed if
    # something fails once the draft has become the arena.
    with contextlib.ExitStack() as on_failure:
        with contextlib.ExitStack() as drafting:
            with allocators_turn(options.directory):
                collect_garbage(directory=options.directory)
                admission = old.admit_successor(admit_new, opening.snapshot) if old else admit_new()
                opening.lock()
                made = drafting.enter_context(
                    draft(address, options.keep, admission, upgrade.header if upgrade else None)
                )
                session = Session(made.segment)
                ref = drafting.enter_context(closed_on_failure(ArenaRef.of(session)))
                session.lock_as_owner()  # or another allocator could take the draft for dead
                made.reserve()
                session.join()
                session.become_owner()
            write_settings(session.segment, options.guard)
            _check_giving_back(session.segment)
            opening.bind(session.segment)
            _start_memory_monitor(session, options, admission.plan.limits)
            losses = opening.fill(session, admission)
            on_failure.enter_context(closed_on_failure(ref))
            if old:
                old.remove()
            if upgrade:
                upgrade.finish(made, session, losses)
            else:
                made.publish()
        opening.start(session, admission)
        for loss in losses:
            logger().warning("%s", loss)
        _start_maintenance(session, options)
    return Arena(ref)


def _admit(
    options: CheckedOptions, opening: Opening, freeing: Held | None = None, quiet: bool = False
) -> Admission:
    specs, snapshot = opening.specs, opening.snapshot
    return admit(
        specs,
        over_budget=options.over_budget,
        processes=options.processes,
        reserve=options.reserve,
        memory_limit=options.memory_limit,
        guard=options.guard is not None,
        directory=options.directory,
        restoring=snapshot.staging_bytes if snapshot else None,
        backing=options.backing,
        keep=options.keep,
        freeing=freeing,
        quiet=quiet,
        cushion=options.cushion if _uses_cushion(specs, options) else None,
        store=options.store,
        max_disk=options.max_disk,
        resumed_rows=opening.resumed_rows,
    )


def _uses_cushion(specs: Specs, options: CheckedOptions) -> bool:
    replays = [spec for spec in specs.values() if isinstance(spec, ReplaySpec)]
    yields = any(map(is_elastic, replays)) or bool(options.store and replays)
    return yields or options.on_low_memory is not None


def _start_memory_monitor(
    session: Session, options: CheckedOptions, planned: Sequence[Limit] | None = None
) -> None:
    settings = options.cushion, options.on_low_memory, options.memory_limit
    session.part(MemoryMonitor, lambda: MemoryMonitor(session, *settings, planned)).start()


def _start_maintenance(session: Session, options: CheckedOptions) -> None:
    guarded = options.guard is not None
    session.part(MaintenanceThread, lambda: MaintenanceThread(session, guarded)).start()


def _check_giving_back(segment: Segment) -> None:
    if reason := why_pages_stay(segment):
        segment.control[words.PAGES_STAY] = 1
        warn_caller(
            f"Memory cannot be given back here ({reason}), so elastic buffers stay at their "
            "min_capacity. Raise that, or use another backing= or a directory= on a tmpfs."
        )
