"""``shmbuf inspect``"""

from __future__ import annotations

import sys
from pathlib import Path

import click

from shmbuf.budget.limits.machine import least_headroom
from shmbuf.cli.common import json_option, print_json
from shmbuf.guard.diagnosis import diagnose
from shmbuf.guard.diagnosis_report import describe, plot
from shmbuf.guard.dump_reading import read_dump
from shmbuf.support.text import printable

# A field is widened to float64 to be worked on, so a dump may take only a part of the headroom.
_SHARE_OF_HEADROOM = 0.125


@click.command()
@click.argument("path", metavar="DUMP", type=click.Path(path_type=Path))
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
    """Say what in a NaN dump went bad first, and what grew before it.

    DUMP is a nan_dump_*.npz file, or the directory whose latest dump is meant.
    """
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
