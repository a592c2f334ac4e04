"""``shmbuf rm``: removes arenas by name."""

from __future__ import annotations

import click

from shmbuf.cli.common import (
    directory_option,
    existing_directory,
    json_option,
    other_users_option,
    print_json,
)
from shmbuf.errors import SchemaError, ShmbufError
from shmbuf.memory.collection import remove_if_unused, survey
from shmbuf.memory.names import Address, checked_name
from shmbuf.support.text import format_bytes, listing, printable, suggestion


@click.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@other_users_option
@json_option
@directory_option
def command(
    names: tuple[str, ...], other_users: bool, as_json: bool, directory: str | None
) -> None:
    """Remove kept or dead arenas, and their data.

    One that has an owner or a peer is left alone, and the exit status is then 1.
    """
    try:
        names = tuple(dict.fromkeys(map(checked_name, names)))
    except SchemaError as error:
        raise click.UsageError(str(error).replace("directory=", "--directory")) from None
    directory = existing_directory(directory)
    sizes = {file.name: file.size for file in survey(directory, other_users=other_users)}
    removed, problems = {}, {}
    for name in names:
        if name not in sizes:
            problems[name] = (
                f"no arena {name!r} in {directory}. Arenas there: {listing(sizes)}."
                f"{suggestion(name, sizes)}"
            )
            continue
        try:
            remove_if_unused(Address(directory, name), other_users=other_users)
            removed[name] = sizes[name]
        except ShmbufError as error:
            problems[name] = str(error)
    if as_json:
        print_json(
            {
                "directory": directory,
                "removed": [{"name": name, "bytes": size} for name, size in removed.items()],
                "left": [{"name": name, "reason": text} for name, text in problems.items()],
            }
        )
    else:
        for name, size in removed.items():
            click.echo(f"Removed {name} ({format_bytes(size)})")
    for text in problems.values():
        click.echo(f"Error: {printable(text)}", err=True)
    if problems:
        raise SystemExit(1)
