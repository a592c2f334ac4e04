"""``shmbuf guard``: the guard process, whether an owner or a user starts it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import signal
from typing import Any

import click

from shmbuf.cli.common import directory_option, timeout_option
from shmbuf.errors import NotFound, ShmbufError
from shmbuf.guard.event_log import EventLog
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.settings import read_settings, write_settings
from shmbuf.memory.names import Address, checked_name
from shmbuf.peers.arena_ref import open_live
from shmbuf.peers.session import Session
from shmbuf.spec.guard import MODES, Guard
from shmbuf.support.arguments import resolve_directory

# The guard runs at a low priority. That is safe, since readers scan whatever it has not reached.
_NICENESS = 10


@click.command()
@click.argument("name")
@click.option("--mode", type=click.Choice(MODES), help="[default: the arena's, or quarantine]")
@click.option("--dump-dir", metavar="DIR", help="Where the first finding is dumped.")
@click.option("--history", type=click.IntRange(1), help="Steps in the dump.  [default: 100]")
@click.option("--max-envs-to-dump", type=click.IntRange(1), help="[default: 5]")
@click.option("--model-file", metavar="FILE", help="A file to copy beside the dump.")
@timeout_option
@click.option("--quiet", is_flag=True, help="Print no findings, and leave quietly if not needed.")
@click.option("--uuid", hidden=True, help="From an owner: guard that arena alone, as it was told.")
@directory_option
def command(
    name: str, timeout: float, quiet: bool, uuid: str | None, directory: str | None, **chosen: Any
) -> None:
    """Scan an arena for NaN, Inf and out-of-bound values.

    Runs until it is interrupted or no other peer is left. If the arena had no guard before, it has
    none afterwards.
    """
    stop_signals: list[int] = []
    address = Address(resolve_directory(directory), checked_name(name))
    try:
        session = Session(open_live(address, timeout, other_users=False))
    except NotFound:
        if quiet:
            return
        raise
    if uuid not in (None, session.segment.header.uuid.hex()):
        return  # its owner died while this process was starting, and the name is a later run's
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: stop_signals.append(number))
    with contextlib.closing(session):
        session.join()
        scanner = Scanner(session)
        if not session.become_guard():
            if quiet:
                return
            raise ShmbufError(f"arena {name!r} already has a live guard; `shmbuf top` shows it")
        before = read_settings(session.segment)
        if uuid and before is None:
            return  # an owner who wants no guard has adopted the arena meanwhile
        changes = {option: value for option, value in chosen.items() if value is not None}
        guard = dataclasses.replace(before or Guard(), **changes)
        events = EventLog(session)
        if guard != before:
            write_settings(session.segment, guard)
        if not quiet:
            logging.basicConfig(format="%(asctime)s %(message)s")
            click.echo(f"Guarding {name} in mode {guard.mode}. Ctrl-C stops it.")
        os.nice(_NICENESS)
        try:
            scanner.run(lambda: bool(stop_signals), (lambda: None) if quiet else events.catch_up)
            if not quiet:
                events.catch_up(last=True)
        finally:
            if guard != before and read_settings(session.segment) == guard:
                write_settings(session.segment, before)
