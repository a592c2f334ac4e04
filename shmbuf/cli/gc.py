"""``shmbuf gc``: frees dead arenas."""

from __future__ import annotations

from collections import Counter

import click

from shmbuf.cli.common import (
    directory_option,
    existing_directory,
    json_option,
    other_users_option,
    print_json,
)
from shmbuf.errors import ShmbufError
from shmbuf.memory.collection import collect_garbage, survey
from shmbuf.support.text import format_bytes, listing, printable


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would be freed, and free nothing.")
@other_users_option
@json_option
@directory_option
def command(dry_run: bool, other_users: bool, as_json: bool, directory: str | None) -> None:
    """Free the arenas that killed runs left behind.

    One that has an owner or a peer, or was made with keep=True, is left alone.
    """
    directory = existing_directory(directory)
    files = survey(directory, other_users=other_users)
    dead = {file.name: file.size for file in files if file.state == "dead"}
    freed, stuck = dead, []
    if dry_run:
        files = [file for file in files if file.name not in dead]
    else:
        sizes = {file.name: file.size for file in files}
        removed = collect_garbage(directory=directory, other_users=other_users)
        freed = {name: sizes.get(name, 0) for name in removed}
        files = survey(directory, other_users=other_users)
        stuck = [file.name for file in files if file.state == "dead" and file.name in dead]
    if as_json:
        print_json(
            {
                "directory": directory,
                "dry_run": dry_run,
                "freed": [{"name": name, "bytes": size} for name, size in freed.items()],
                "freed_bytes": sum(freed.values()),
                "left": [{"name": file.name, "state": file.state} for file in files],
            }
        )
    else:
        verb = "Would free" if dry_run else "Freed"
        for name, size in freed.items():
            click.echo(f"{verb} {printable(name)} ({format_bytes(size)})")
        if len(freed) > 1:
            click.echo(f"{verb} {format_bytes(sum(freed.values()))} in all.")
        elif not dead and not freed:
            click.echo(f"No dead arenas in {printable(directory)}.")
        if left := Counter(file.state for file in files):
            counts = ", ".join(f"{count} {state}" for state, count in sorted(left.items()))
            click.echo(f"Left alone: {counts}. `shmbuf ls` shows them.")
    if stuck:
        raise ShmbufError(
            f"could not remove {listing(stuck)}; check that you may write to {directory}, and that "
            "no stopped process is in the midst of removing them"
        )
