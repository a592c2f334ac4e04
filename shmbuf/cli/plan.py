"""``shmbuf plan``: will these buffers fit, here or on another machine?"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import click

from shmbuf.budget.backing import CHOICES
from shmbuf.budget.fit import DEFAULT_SHARE, envs_of, variable_for
from shmbuf.budget.heaps import typical_program
from shmbuf.budget.limits.declared import cap_bytes
from shmbuf.budget.limits.shared_memory import dead_arena_sizes
from shmbuf.budget.plan import Plan, largest_fit, plan
from shmbuf.budget.remedies import PLATFORMS, settings_table
from shmbuf.cli.common import directory_option, json_option, print_json
from shmbuf.cli.spec_file import STOCK_LAYOUTS, SpecFile, read_spec_file
from shmbuf.errors import BudgetExceeded, BudgetWarning, SchemaError
from shmbuf.spec.options import Priority
from shmbuf.spec.specs import Specs
from shmbuf.support.arguments import real_number
from shmbuf.support.sizes import parse_count, parse_number, parse_reserve, parse_size
from shmbuf.support.text import format_bytes, printable, suggestion

_Command = TypeVar("_Command", bound=Callable[..., Any])

_PLATFORMS = {name.lower(): lines_for for name, lines_for in PLATFORMS.items()}
_STOCK_COUNTS = {
    "num_envs": "Envs: over all writers (offpolicy), or in a slot (appo).",
    "obs_dim": "Floats in an observation.",
    "action_dim": "Floats in an action.",
    "critic_dim": "Floats in the critic's observation.  [default: 0]",
    "writers": "Actor processes.  [default: 1]",
    "replay_buffer_n": "offpolicy: steps kept of each env.  [default: as many as fit]",
    "min_capacity": "offpolicy: makes it elastic, with room for this many rows at least.",
    "batch_size": "offpolicy: rows in a minibatch.",
    "updates_per_step": "offpolicy: minibatches in a slot.  [default: 1]",
    "steps_per_env": "appo: steps in a rollout.",
    "num_slots": "appo: slots in the ring.  [default: 4]",
}
_STOCK_FLAGS = ("store_once", "pooled", "priority", "samplers", "max_bytes")
_STOCK_DEFAULTS = {"replay_buffer_n": None, "critic_dim": 0, "updates_per_step": 1}
_FOR_THE_MINIMUM = (
    "Settings are for an elastic buffer's minimum. Give the job as much more as it should grow by."
)


def _flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_share(text: str, name: str) -> float:
    share = parse_number(text.removesuffix("%"), name) / (100 if text.endswith("%") else 1)
    return real_number(f"{name}, such as 0.5 or 50%,", share, 0, 1, above=True)


def _as_typed(text: str, name: str) -> str:
    """Checks a limit but returns its text, so that the plan can say how it read the unit."""
    cap_bytes(text, name)
    return text


def _typed(
    name: str, metavar: str, parse: Callable[[str, str], object], text: str
) -> Callable[[_Command], _Command]:
    def read(context: click.Context, parameter: click.Parameter, value: str | None) -> object:
        try:
            return None if value is None else parse(value, _flag_name(name))
        except SchemaError as error:
            raise click.UsageError(str(error), context) from None

    return click.option(_flag_name(name), metavar=metavar, callback=read, help=text)


def _stock_options(function: _Command) -> _Command:
    for name, text in reversed(_STOCK_COUNTS.items()):
        function = _typed(name, "N", lambda value, flag: parse_count(value, flag, 0), text)(
            function
        )
    return function


@click.command()
@click.argument("source", metavar="offpolicy|appo|FILE")
@_stock_options
@click.option("--store-once", is_flag=True, default=None, help="offpolicy: no copy of next_obs.")
@click.option("--pooled/--no-pooled", default=None, help="offpolicy: writers share the rows.")
@click.option("--priority", is_flag=True, default=None, help="offpolicy: prioritized replay.")
@_typed("samplers", "N", parse_count, "offpolicy: learners that share one set of priorities.")
@_typed("max_bytes", "SIZE", parse_size, "offpolicy: makes it elastic, and no larger than this.")
@_typed("processes", "N", parse_count, "Processes that attach.  [default: writers and learners]")
@_typed("reserve", "SIZE", parse_reserve, "What their heaps will grow by.  [default: an estimate]")
@click.option(
    "--guard/--no-guard",
    default=None,
    help="Count a guard process.  [default: if a spec needs one]",
)
@click.option(
    "--backing",
    type=click.Choice(CHOICES),
    help="The file on the mount, or memory outside it.  [default: $SHMBUF_BACKING, or auto]",
)
@directory_option
@click.option("--store", metavar="PATH", help="Plan with a store in this directory.")
@_typed("max_disk", "SIZE", _as_typed, "The most that the store may take.")
@_typed("memory_limit", "SIZE", _as_typed, "Judge another machine, with this memory limit.")
@_typed("shm_size", "SIZE", _as_typed, "Judge another machine, with this /dev/shm.")
@click.option(
    "--largest",
    type=click.Choice(("capacity", "envs")),
    help="Find the largest that fits, and plan with it.",
)
@click.option("--buffer", metavar="KEY", help="Whose capacity or envs.  [default: the largest]")
@_typed("share", "SHARE", _parse_share, "Of the headroom, for --largest.  [default: 75%]")
@click.option(
    "--settings",
    type=click.Choice(tuple(_PLATFORMS), case_sensitive=False),
    help="Print only what a new job needs on this platform.",
)
@json_option
def command(
    source: str,
    largest: str | None,
    buffer: str | None,
    share: float | None,
    settings: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Check that buffers fit, without allocating them.

    Give a stock layout and its flags, or a TOML, YAML or JSON spec file (- reads standard input).
    Sizes such as 8g, 8Gi and 8GiB are binary, and 8GB is decimal. Counts may be written as 1e6,
    1_000_000 or 1M.

    \b
      shmbuf plan appo --num-envs 64 --steps-per-env 24 --obs-dim 9 --action-dim 3
      shmbuf plan run.toml --memory-limit 64Gi --shm-size 8g
      shmbuf plan run.toml --largest capacity --share 50%
    """
    if not largest and (buffer or share):
        raise click.UsageError("--buffer and --share go with --largest")
    given = {name: value for name, value in flags.items() if value is not None}
    stock = {name: given.pop(name) for name in (*_STOCK_COUNTS, *_STOCK_FLAGS) if name in given}
    elsewhere = "memory_limit" in given or "shm_size" in given
    answer = None
    try:
        specs, options = _described(source, stock, largest)
        # This process is not the trainer, so its own heap says nothing of the job's.
        options = {
            "reserve": typical_program(installed=True),
            **options,
            **given,
            "elsewhere": elsewhere,
        }
        if largest:
            specs, answer = _largest(specs, largest, buffer, share or DEFAULT_SHARE, options)
        judged = plan(specs, **options)
    except SchemaError as error:
        raise _WrongInput(str(error)) from None
    except BudgetExceeded as error:
        if not as_json:
            raise
        print_json({**error.plan.to_dict(), "verdict": "refuse", "largest": None})
        raise SystemExit(1) from None
    _show(judged, answer, settings, as_json, elsewhere)
    if not (elsewhere or settings) and (dead := sum(dead_arena_sizes(judged._directory))):
        note = f"Dead arenas hold {format_bytes(dead)}, which `allocate` or `shmbuf gc` will free."
        click.echo(f"\n{note}", err=True)
    # Settings are for a job that does not exist yet, so this machine's verdict does not matter.
    if judged.verdict == "refuse" and not settings:
        raise SystemExit(1)


class _WrongInput(click.ClickException):
    exit_code = 2

    def format_message(self) -> str:
        return printable(self.message)


def _described(source: str, stock: dict[str, Any], largest: str | None) -> SpecFile:
    if source in STOCK_LAYOUTS:
        return SpecFile(_stock_specs(source, stock, largest), {})
    try:
        described = read_spec_file(source)
    except OSError as error:
        hint = suggestion(source, STOCK_LAYOUTS)
        raise SchemaError(f"cannot read {source}: {error.strerror}.{hint}") from None
    if stock:
        raise click.UsageError(f"{_flag_name(next(iter(stock)))} is for a stock layout, not a file")
    return described


def _stock_specs(name: str, given: dict[str, Any], largest: str | None) -> Specs:
    parameters = inspect.signature(STOCK_LAYOUTS[name]).parameters
    taken = {*parameters, *(["samplers"] if "priority" in parameters else [])}
    if foreign := [_flag_name(option) for option in given if option not in taken]:
        raise click.UsageError(f"{name} takes no {', '.join(foreign)}")
    defaults = dict(_STOCK_DEFAULTS)
    # What is being searched for need not be given.
    if largest == "capacity" and not given.keys() & {"min_capacity", "max_bytes"}:
        defaults["replay_buffer_n"] = 2
    elif largest == "envs":
        defaults["num_envs"] = given.get("writers", 1)
    arguments: dict[str, Any] = {k: v for k, v in defaults.items() if k in parameters} | given
    if (samplers := arguments.pop("samplers", None)) or arguments.get("priority"):
        arguments["priority"] = Priority(samplers=samplers or 1)
    required = [
        key for key, parameter in parameters.items() if parameter.default is parameter.empty
    ]
    if missing := [_flag_name(key) for key in required if key not in arguments]:
        raise click.UsageError(f"{name} needs {', '.join(missing)}")
    return STOCK_LAYOUTS[name](**arguments)


def _largest(
    specs: Specs, vary: Any, buffer: str | None, share: float, options: dict[str, Any]
) -> tuple[Specs, dict[str, Any]]:
    # The plan that follows says the same as the warning.
    with warnings.catch_warnings(action="ignore", category=BudgetWarning):
        value = largest_fit(specs, vary=vary, buffer=buffer, share=share, **options)
    variable = variable_for(specs, vary, buffer, "store" in options)
    specs = variable.specs_for(value)
    answer = {"buffer": variable.buffer, "vary": variable.vary, "value": value, "share": share}
    if vary == "capacity":
        answer["steps_per_env"] = value // (envs_of(specs[variable.buffer]) or 1)
    return specs, answer


def _show(
    judged: Plan,
    answer: dict[str, Any] | None,
    platform: str | None,
    as_json: bool,
    elsewhere: bool,
) -> None:
    room = judged._room()
    if as_json:
        names = [platform] if platform else _PLATFORMS
        settings = {name: "\n".join(_PLATFORMS[name](room)) for name in names}
        print_json({**judged.to_dict(), "settings": settings, "largest": answer})
    elif platform:
        click.echo("\n".join(_PLATFORMS[platform](room)))
    else:
        if answer:
            click.echo(_answer_line(answer) + "\n")
        click.echo(str(judged))
        if elsewhere and judged.verdict == "ok":
            click.echo("\n".join(["", "Enough for this job", *settings_table(room)]))
    if judged._footprint.elastic and not as_json and (platform or elsewhere):
        click.echo(_FOR_THE_MINIMUM, err=True)


def _answer_line(answer: dict[str, Any]) -> str:
    steps = answer.get("steps_per_env", answer["value"])
    each = f" ({steps:_} steps of each env)" if steps != answer["value"] else ""
    return (
        f"{answer['vary']}={answer['value']:_}{each} is the most for {answer['buffer']!r} "
        f"in {answer['share']:.0%} of the headroom."
    )
