"""``shmbuf demo``: runs small jobs, and narrates them."""

from __future__ import annotations

import logging
import os
import signal
import tempfile
from collections.abc import Callable
from typing import Any

import click

import shmbuf
from shmbuf import _native
from shmbuf.cli.common import directory_option, json_option, print_json
from shmbuf.cli.demo import elastic
from shmbuf.cli.demo.job import ACTORS, Job, learn_from_rollouts, learn_off_policy
from shmbuf.cli.demo.leaking_job import ROOM_BYTES
from shmbuf.cli.demo.pendulums import GRAVITY, GravityFit, Pendulums
from shmbuf.memory.names import Address
from shmbuf.support.text import format_bytes

_JOB = Job(Pendulums, envs=1024, steps=2000, rollouts=80)


@click.command()
@json_option
@directory_option
def command(as_json: bool, directory: str | None) -> None:
    """Run small actor-learner jobs from plan to clean-up, and check their results."""
    logging.getLogger("shmbuf").setLevel(logging.ERROR)  # the demo reports the NaN itself
    for number in (signal.SIGTERM, signal.SIGHUP):  # as on Ctrl-C, it removes its store first
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    report = _run(directory, (lambda text: None) if as_json else click.echo)
    if as_json:
        print_json(report)
    if failed := [check for check, passed in report["checks"].items() if not passed]:
        raise click.ClickException(f"the demo failed its checks: {', '.join(failed)}")


def _run(directory: str | None, say: Callable[[str], None]) -> dict[str, Any]:
    def heading(text: str) -> None:
        say(click.style(f"\n== {text}", bold=True))

    heading("A replay buffer yields memory, outlives a kill, and loses no row")
    elastic_checks, elastic_figures = _show_elastic(directory, say)

    processes = ACTORS + 1
    heading("The plan for a job with fixed buffers")
    plan = shmbuf.plan(_JOB.specs, processes=processes, guard=True, directory=directory)
    say(str(plan))

    heading("A job that is too large is refused before anything is mapped")
    refusal = _refusal(plan, directory)
    say(refusal or "It was not refused.")

    with tempfile.TemporaryDirectory(prefix="shmbuf-demo-") as dumps:
        guard = shmbuf.Guard(dump_dir=dumps)
        with shmbuf.allocate(
            None, _JOB.specs, guard=guard, processes=processes, directory=directory
        ) as arena:
            heading(
                f"{ACTORS} actors attach to {arena.name!r} and swing {_JOB.envs:,} pendulums each"
            )
            off_policy = learn_off_policy(arena, _JOB)
            say(_describe("double-buffered batches", off_policy.fit))
            on_policy = learn_from_rollouts(arena, _JOB)
            say(_describe("APPO rollouts", on_policy.fit))
            heading("Actor 0 wrote one NaN, at env {}, step {}".format(*_JOB.spoiled))
            events = arena.guard_events()
            for event in events:
                say(f"The guard found {event}")
            dumped = all(event.dump and event.dump.exists() for event in events)

    checks = {
        **elastic_checks,
        "too_large_refused": bool(refusal),
        "batches_right": off_policy.fit.is_right,
        "rollouts_right": on_policy.fit.is_right,
        "nan_named": [(event.env, event.step) for event in events] == [_JOB.spoiled] and dumped,
        "nothing_left": not os.path.lexists(Address(arena.directory, arena.name).path),
    }
    if checks["batches_right"]:
        say("It was kept from the learner, whose fit would otherwise be NaN.")
    heading(f"Throughput, simulation and learning included ({_native.choose_vectors()} kernels)")
    rates = {
        "replay_rows_in": off_policy.rows_written / off_policy.seconds,
        "replay_rows_out": off_policy.fit.rows / off_policy.seconds,
        "rollout_steps": on_policy.rows_written / on_policy.seconds,
    }
    for name, rate in rates.items():
        say(f"{name.replace('_', ' '):<16}{rate:>14,.0f} per second")
    if checks["nothing_left"]:
        say(f"Nothing is left in {arena.directory}.")
    return {
        "checks": checks,
        "per_second": rates,
        "plan": plan.to_dict(),
        "elastic": elastic_figures,
    }


def _show_elastic(
    directory: str | None, say: Callable[[str], None]
) -> tuple[dict[str, bool], dict[str, int] | None]:
    """Runs the scene, and returns its checks and figures. It has none if it cannot run here."""
    say(f"{ACTORS} actors fill a buffer that has a store and no capacity. Then the learner leaks.")
    try:
        run = elastic.run(directory)
    except elastic.CannotShow as reason:
        say(f"Left out. {reason}")
        return {}, None
    say("\n".join(elastic.timeline(run)))
    done = run.progress
    say(
        f"The job peaked at {format_bytes(run.peak_bytes)} of its {format_bytes(ROOM_BYTES)}. "
        f"With a fixed buffer it would have taken {format_bytes(run.peak_without_yielding)}."
    )
    if run.peak_bytes > ROOM_BYTES:
        say(
            "That is over the limit, so a real one would have killed it. The buffer shrank too "
            "late, as happens when a busy machine holds up the memory monitor. A larger cushion "
            "gives it more time."
        )
    say(
        f"It had added {done.rows_before_kill:,} rows when its checkpoint began, and resumed with "
        f"{done.rows_resumed:,}. In the end it read back {done.rows_read_back:,} of the "
        f"{done.rows_added:,} that both runs added."
    )
    say(_describe("that buffer", done.fit))
    return run.checks, {
        "limit_bytes": ROOM_BYTES,
        "rows_added": done.rows_added,
        "rows_read_back": done.rows_read_back,
        "peak_bytes": run.peak_bytes,
        "settled_bytes": run.settled_bytes,
        "peak_bytes_without_yielding": run.peak_without_yielding,
    }


def _refusal(plan: shmbuf.Plan, directory: str | None) -> str:
    """Asks for the G1 humanoid task, with enough steps to exceed this machine's memory."""
    rooms = [limit.headroom_bytes or 0 for limit in plan.limits if limit.kind == "memory"]
    envs, row_bytes = 2048, 1720
    steps = 1 << (2 * min(filter(None, rooms), default=1 << 40) // (envs * row_bytes)).bit_length()
    specs = shmbuf.offpolicy(envs, steps, 98, 29, 101, 8192, 8)
    try:
        shmbuf.allocate(None, specs, over_budget="refuse", directory=directory).close()
    except shmbuf.BudgetExceeded as error:
        return str(error)
    return ""


def _describe(source: str, fit: GravityFit) -> str:
    return (
        f"From {fit.rows:,} rows in {source}, the learner finds g = {fit.gravity:.4f} "
        f"(truly {GRAVITY}); no row is off by more than {fit.worst_error:.0e}."
    )
