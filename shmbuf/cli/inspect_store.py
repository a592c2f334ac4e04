"""``shmbuf inspect STORE``"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Any

import click

from shmbuf.cli.common import print_json
from shmbuf.persistence.store.inspection import Inspection, State, inspect_store
from shmbuf.spec.specs import kind_of
from shmbuf.support.text import aligned, format_bytes, printable

_LAST_PRINTABLE_TIME = 1 << 37


def show_store(path: str, as_json: bool) -> None:
    found = inspect_store(path)
    if as_json:
        print_json(_plain(found))
    else:
        click.echo("\n".join(_lines(found)))
    if found.problems or not found.manifest.whole:
        raise click.exceptions.Exit(1)


def _resume(state: State) -> int | str:
    return "latest" if state.number is None else state.number


def _plain(found: Inspection) -> dict[str, Any]:
    return {
        "path": found.path,
        "id": found.manifest.id,
        "owner": found.owner,
        "finished": found.manifest.whole,
        "buffers": {
            key: {"kind": kind_of(spec), "disk_bytes": found.log_bytes.get(key)}
            for key, spec in found.manifest.specs.items()
        },
        "checkpoints": [
            {
                "resume": _resume(state),
                "created": state.checkpoint.created if state.number and state.checkpoint else None,
                "rows": {key: cut.head.held for key, cut in state.cuts.items()},
                "dropped_rows": {key: cut.dropped_rows for key, cut in state.cuts.items()},
                "whole": not state.problems,
            }
            for state in found.states
        ],
        "verified_bytes": found.verified_bytes,
        "damaged": found.problems,
    }


def _lines(found: Inspection) -> Iterator[str]:
    yield f"Store {printable(found.path)}" + (f", in use by {found.owner}" if found.owner else "")
    if not found.manifest.whole:
        yield "It was never finished. Run the call that was making it again."
        return
    yield ""
    yield from aligned([("Buffer", "Kind", "Rows", "On disk"), *_buffers(found)], "<<>>")
    yield ""
    yield from aligned([("resume=", "Made", "Rows", "State"), *map(_state, found.states)], "<<<<")
    yield ""
    for path, problem in found.problems.items():
        yield printable(f"{os.path.relpath(path, found.path)}: {problem}")
    if not found.problems:
        yield f"Verified {format_bytes(found.verified_bytes)}, and found no damage."
    elif whole := [repr(_resume(state)) for state in found.states if not state.problems]:
        yield f"Put back copies of these files, or pass resume={' or '.join(whole)}."
    else:
        yield "Put back copies of these files. Without them, no checkpoint is whole."


def _buffers(found: Inspection) -> Iterator[tuple[str, ...]]:
    for key, spec in found.manifest.specs.items():
        cut, size = found.states[0].cuts.get(key), found.log_bytes.get(key)
        rows = f"{cut.head.held:,}" if cut else ""
        yield printable(key), kind_of(spec), rows, "" if size is None else format_bytes(size)


def _state(state: State) -> tuple[str, ...]:
    made = ""
    if state.number is not None and state.checkpoint:
        created = time.localtime(min(state.checkpoint.created, _LAST_PRINTABLE_TIME))
        made = time.strftime("%Y-%m-%d %H:%M:%S", created)
    rows = ", ".join(f"{printable(key)} {cut.head.held:,}" for key, cut in state.cuts.items())
    verdict = "DAMAGED" if state.problems else "whole"
    if dropped := sum(cut.dropped_rows for cut in state.cuts.values()):
        verdict += f", except for {dropped:,} rows that were dropped for lack of room"
    return str(_resume(state)), made, rows, verdict
