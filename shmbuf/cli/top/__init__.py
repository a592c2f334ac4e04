"""``shmbuf top``"""

from __future__ import annotations

import io
import math
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from shmbuf.cli.common import directory_option, json_option, print_json, timeout_option
from shmbuf.cli.top.report import Report
from shmbuf.cli.top.watcher import Watcher
from shmbuf.errors import Closed
from shmbuf.memory.names import Address, checked_name
from shmbuf.peers.arena_ref import open_live
from shmbuf.support.arguments import resolve_directory

if TYPE_CHECKING:
    from rich.console import RenderableType


@click.command()
@click.argument("name")
@click.option("--once", is_flag=True, help="Print one report and leave.")
@json_option
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 3600),
    default=1.0,
    show_default=True,
    help="Seconds that each report's rates cover.",
)
@timeout_option
@directory_option
def command(
    name: str, once: bool, as_json: bool, interval: float, timeout: float, directory: str | None
) -> None:
    """Watch a running job's buffers, peers and memory.

    It only reads, and exits when the job ends or at Ctrl-C. --json implies --once.
    """
    if math.isnan(interval):
        raise click.BadParameter("nan is not a number of seconds", param_hint="--interval")
    address = Address(resolve_directory(directory), checked_name(name))
    reports = _reports(Watcher(open_live(address, timeout, other_users=False)), interval)
    if as_json:
        print_json(next(reports).to_dict())
    elif once:
        _show(iter([next(reports)]), live=False)
    else:
        try:
            _show(reports, live=True)
        except KeyboardInterrupt:
            pass
        except Closed as ending:
            click.echo(f"Stopped: {ending}.")


def _reports(watcher: Watcher, interval: float) -> Iterator[Report]:
    while True:
        time.sleep(interval)
        yield watcher.report()


def _show(reports: Iterator[Report], live: bool) -> None:
    """Draws the reports in place on a terminal, or one after the other into a pipe or a file."""
    from rich.console import Console
    from rich.live import Live

    from shmbuf.cli.top.screen import draw

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # names and ellipses on an ASCII terminal
    console = Console(highlight=False)

    def drawn(report: Report, most_lines: int | None = None) -> RenderableType:
        return draw(report, most_lines=most_lines, blocks=not console.options.ascii_only)

    if live and console.is_terminal and not console.is_dumb_terminal:
        with Live("Measuring...", console=console, screen=True, auto_refresh=False) as screen:
            screen.refresh()
            for report in reports:
                screen.update(drawn(report, console.height), refresh=True)
    for report in reports:
        console.print(drawn(report))
        if live:
            console.print()
