"""``if_exists="adopt"``: becoming the owner of a kept arena."""

from __future__ import annotations

from collections.abc import Iterator

from shmbuf.errors import CorruptSegment, NameTaken, NotFound, SchemaError
from shmbuf.guard.dumper import start_afresh
from shmbuf.guard.settings import write_settings
from shmbuf.memory.names import Address, OutOfReach
from shmbuf.memory.segment import Segment
from shmbuf.peers.session import Session
from shmbuf.spec.fields import leaves, path_name
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import Spec, Specs, declared_fields, field_arguments


def kept_arena(address: Address) -> Session | None:
    try:
        segment = Segment.open(address)
    except (NotFound, CorruptSegment) as error:
        if type(error) is OutOfReach:  # `free_name` raises the error for another user's file
            raise
        return None
    return Session(segment) if segment.header.kept else None


def check_same_specs(address: Address, held: Specs, wanted: Specs) -> None:
    if found := list(differences(held, wanted, "the arena")):
        raise SchemaError(
            f"the kept arena {address.name!r} was made from other specs: "
            f"{'; '.join(found[:5])}. Pass the same specs, or drop its data with "
            f"shmbuf.unlink({address.name!r})"
        )


def take_over(session: Session, guard: Guard | None) -> None:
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


def differences(held: Specs, wanted: Specs, holder: str) -> Iterator[str]:
    for key in {**held, **wanted}:
        if key not in held or key not in wanted:
            yield f"{key!r} is only in {holder if key in held else 'the specs given'}"
        elif held[key] != wanted[key]:
            ours, theirs = _settings(held[key]), _settings(wanted[key])
            for name in {**ours, **theirs}:
                if ours.get(name) != theirs.get(name):
                    yield f"{key!r} has {name} = {ours.get(name)}, not {theirs.get(name)}"


def _settings(spec: Spec) -> dict[str, object]:
    settings = {k: v for k, v in vars(spec).items() if k not in field_arguments(type(spec))}
    fields = {f"field {path_name(p)!r}": field for p, field in leaves(declared_fields(spec))}
    return {"kind": type(spec).__name__, **settings, **fields}
