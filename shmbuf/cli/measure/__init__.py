"""``shmbuf measure``: runs a job, and finds the peak of its memory from /proc alone."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import click

from shmbuf.cli.common import json_option
from shmbuf.cli.measure.job import CannotStart, Job
from shmbuf.cli.measure.report import check_can_plot, describe, facts_of, plot
from shmbuf.support.text import printable

_STDOUT, _STDERR = 1, 2


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND [ARGUMENT]...", nargs=-1, required=True)
@click.option(
    "--plot",
    "picture",
    metavar="[FILE.png]",
    is_flag=False,
    flag_value="shmbuf-measure.png",
    help="Draw the memory over time, to this file or else shmbuf-measure.png.",
)
@json_option
def command(words: tuple[str, ...], picture: str | None, as_json: bool) -> None:
    """Run a job, and report its peak memory and the settings that it needs.

    It follows every process that the job starts, passes signals on, and exits with the job's
    status. With --json, the job's standard output goes to standard error.
    """
    if picture is not None and not picture.lower().endswith(".png"):
        raise click.BadParameter(f"{picture!r} must end in .png", param_hint="--plot")
    target = Path(os.path.expanduser(picture)).absolute() if picture else None
    if target:
        check_can_plot(target)
    try:
        job = Job(words, stdout=_STDERR if as_json else None)
    except CannotStart as error:
        _tell(f"Error: {printable(error)}")
        sys.exit(error.exit_status)
    with job:
        job.follow(_tell_of_orphans)
        facts, status = facts_of(job), job.exit_status
        text = json.dumps(facts, indent=2) if as_json else f"\n{describe(facts)}"
        if not _write(_STDOUT, text):  # as when Ctrl-C has ended a `tee` that reads it
            _tell(text)
        if target:
            try:
                plot(facts, target)
                _write(_STDERR if as_json else _STDOUT, f"\nPlot: {printable(target)}")
            except (OSError, ImportError) as error:
                _tell(f"Error: cannot write the plot: {printable(error)}")
                status = status or 1
    # A shell stops its loop only if we die of SIGINT too.
    if job.interrupted and job.return_code == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(status)


def _write(descriptor: int, text: str) -> bool:
    """Prints a text, and returns whether that worked.

    It never raises, so that we still exit with the job's status if the terminal has hung up.
    """
    with contextlib.suppress(OSError):
        with open(descriptor, "w", errors="backslashreplace", closefd=False) as stream:
            print(text, file=stream)
        return True
    return False


def _tell(text: str) -> None:
    _write(_STDERR, text)


def _tell_of_orphans(count: int) -> None:
    _tell(
        f"shmbuf measure: the command has ended, and {count} process(es) that it started are still "
        "being measured. Ctrl-C or SIGTERM goes to them too, and then you get the report."
    )
