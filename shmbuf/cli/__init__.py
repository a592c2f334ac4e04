"""The ``shmbuf`` command. Each subcommand is the ``command`` of the module with its name."""

from __future__ import annotations

import importlib
from typing import Any

import click

from shmbuf import __version__
from shmbuf.errors import BudgetExceeded, ShmbufError
from shmbuf.support.text import printable

_COMMANDS = ("demo", "plan", "measure", "doctor", "ls", "top", "gc", "rm", "guard", "inspect")


class _Commands(click.Group):
    """Imports only the command that runs, which keeps the guard process small."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"shmbuf.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ShmbufError, OSError) as error:
            # Only a BudgetExceeded is meant to have several lines. In any other message, a line
            # break is part of a name, and is escaped.
            lines = str(error).split("\n") if isinstance(error, BudgetExceeded) else [error]
            raise click.ClickException("\n".join(map(printable, lines))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def _shmbuf() -> None:
    """Shared memory for async actor-learner RL trainers.

    Exits with 1 after a refusal or a failure, and with 2 after wrong arguments.
    """


def main() -> None:
    _shmbuf(prog_name="shmbuf")
