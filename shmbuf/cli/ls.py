"""``shmbuf ls``"""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass, replace

import click

from shmbuf.cli.common import (
    directory_option,
    existing_directory,
    json_option,
    other_users_option,
    print_json,
    user_name,
)
from shmbuf.errors import ShmbufError
from shmbuf.format import words
from shmbuf.memory import system_v
from shmbuf.memory.collection import ArenaFile, survey
from shmbuf.memory.names import Address
from shmbuf.memory.segment import Segment
from shmbuf.peers import peer_table
from shmbuf.support.text import aligned, format_bytes, printable

_ADVICE = {
    "dead": "dead: no process uses it. `shmbuf gc` frees it, and so does the next allocation.",
    "orphaned": "orphaned: its owner is gone. It is freed when its last peer leaves.",
    "kept": "kept: it waits for an owner to adopt it. `shmbuf rm NAME` frees it.",
    "foreign": "foreign: another user's, or not an arena that this shmbuf reads. It is left alone.",
}


@dataclass(frozen=True)
class _Row:
    """``owner_pid`` is as the owner sees it. What cannot be known is None."""

    name: str
    state: str
    bytes: int
    user: str
    backing: str | None = None
    keep: bool | None = None
    peers: int | None = None
    owner_pid: int | None = None
    owner_in_other_namespace: bool = False
    in_other_ipc_namespace: bool = False
    store: str | None = None


def _row(directory: str, file: ArenaFile, other_users: bool) -> _Row:
    """Describes one arena. It does not join it, so that listing does not keep it alive."""
    if (header := file.header) is None:
        return _Row(file.name, file.state, file.size, user_name(file.uid))
    backing = "anonymous" if header.anonymous else "shm"
    known = file.name, file.state, file.size, user_name(file.uid), backing
    with contextlib.suppress(OSError, ShmbufError):
        segment = Segment.open(Address(directory, file.name), other_users=other_users)
        entries = peer_table.by_ticket(segment)
        live = {ticket: entry for ticket, entry in entries.items() if segment.is_alive(ticket)}
        owner = live.get(segment.control[words.OWNER_TICKET]) if file.state == "live" else None
        store = note.path if (note := segment.store) else None
        row = _Row(*known, segment.header.kept, len(live), store=store)
        if owner is None:
            return row
        elsewhere = owner[words.PEER_PID_NAMESPACE] != peer_table.pid_namespace()
        return replace(row, owner_pid=owner[words.PEER_PID], owner_in_other_namespace=elsewhere)
    apart = header.anonymous is not None and not system_v.is_here(header.anonymous)
    peers = 0 if file.state == "dead" else None
    return _Row(*known, header.kept, peers, in_other_ipc_namespace=apart)


def _cells(row: _Row) -> tuple[str, ...]:
    owner = "-" if row.owner_pid is None else f"pid {row.owner_pid}"
    if row.in_other_ipc_namespace:
        owner = "in another IPC namespace"
    return (
        printable(row.name),
        "live, keep" if row.state == "live" and row.keep else row.state,
        format_bytes(row.bytes) + (" anonymous" if row.backing == "anonymous" else ""),
        printable(row.user),
        "-" if row.peers is None else str(row.peers),
        owner + (" of another PID namespace" if row.owner_in_other_namespace else ""),
        printable(row.store or "-"),
    )


@click.command()
@other_users_option
@json_option
@directory_option
def command(other_users: bool, as_json: bool, directory: str | None) -> None:
    """List arenas, with their state, size, live peers, owner and store."""
    directory = existing_directory(directory)
    rows = [_row(directory, f, other_users) for f in survey(directory, other_users=other_users)]
    if as_json:
        print_json({"directory": directory, "arenas": [asdict(row) for row in rows]})
    elif not rows:
        click.echo(f"No arenas in {printable(directory)}.")
    else:
        table = [("NAME", "STATE", "SIZE", "USER", "PEERS", "OWNER", "STORE"), *map(_cells, rows)]
        if not any(row.store for row in rows):
            table = [cells[:-1] for cells in table]
        click.echo("\n".join(aligned(table, "<" * len(table[0]))))
        states = {row.state for row in rows}
        if advice := [text for state, text in _ADVICE.items() if state in states]:
            click.echo("\n" + "\n".join(advice))
