"""Options and output that several commands share."""

from __future__ import annotations

import json

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
directory_option = click.option(
    "--directory",
    metavar="DIR",
    help="The mount that holds the arenas.  [default: $SHMBUF_DIR, or /dev/shm]",
)


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2, allow_nan=False))
