"""Options and output that several commands share."""

from __future__ import annotations

import json
import os
import pwd

import click

from shmbuf.errors import NotFound
from shmbuf.support.arguments import resolve_directory

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
directory_option = click.option(
    "--directory",
    metavar="DIR",
    help="The mount that holds the arenas.  [default: $SHMBUF_DIR, or /dev/shm]",
)
other_users_option = click.option(
    "--other-users", is_flag=True, help="Open other users' arenas too, which takes root."
)
timeout_option = click.option(
    "--timeout", type=click.FloatRange(0), default=0, help="Seconds to wait for the arena."
)


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2, allow_nan=False))


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def existing_directory(directory: str | None) -> str:
    if not os.path.isdir(resolved := resolve_directory(directory)):
        raise NotFound(
            f"{resolved} is not a directory; give --directory the mount that holds the arenas"
        )
    os.listdir(resolved)  # so that an unreadable directory does not look empty
    return resolved
