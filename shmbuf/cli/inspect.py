"""``shmbuf inspect``: explains a NaN dump, or verifies a store."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from shmbuf.budget.limits.machine import least_headroom
from shmbuf.cli.common import json_option, print_json
from shmbuf.cli.inspect_store import show_store
from shmbuf.guard.diagnosis import diagnose
from shmbuf.guard.diagnosis_report import describe, plot
from shmbuf.guard.dump_reading import read_dump
from shmbuf.persistence.store.directory import is_store
from shmbuf.support.text import printable

# A field is widened to float64 to be worked on, so a dump may take only a part of the headroom.
_SHARE_OF_HEADROOM = 0.125


@click.command()
@click.argument("path", metavar="DUMP_OR_STORE", type=click.Path(path_type=Path))
@click.option("--env", type=int, help="The env to follow.  [default: the first to go bad]")
@click.option(
    "--plot",
    "picture",
    metavar="[FILE.png]",
    is_flag=False,
    flag_value="",
    help="Draw the magnitudes, to this file or else beside the dump.",
)
@json_option
def command(path: Path, env: int | None, picture: str | None, as_json: bool) -> None:
    """Say what in a NaN dump went bad first, or list and verify a store.

    A dump is a nan_dump_*.npz file, or a directory, which stands for its latest dump. For a store,
    it reads every byte, and exits with 1 if any file is damaged.
    """
    if is_store(store := os.path.realpath(path.expanduser())):
        if env is not None or picture is not None:
            raise click.UsageError("--env and --plot are for a dump, and this is a store")
        show_store(store, as_json)
        return
    if picture and not picture.lower().endswith(".png"):
        raise click.BadParameter(f"{picture!r} must end in .png", param_hint="--plot")
    dump = read_dump(path, _SHARE_OF_HEADROOM * least_headroom())
    diagnosis = diagnose(dump, env)
    if as_json:
        print_json(diagnosis.to_dict())
    else:
        click.echo(describe(diagnosis, blocks="utf" in (sys.stdout.encoding or "").lower()))
    if picture is not None:
        target = Path(picture).expanduser() if picture else dump.path.with_suffix(".png")
        plot(diagnosis, target)
        click.echo(f"\nPlot: {printable(target)}", err=as_json)
