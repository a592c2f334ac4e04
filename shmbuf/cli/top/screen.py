"""Draws a report for a terminal of 80 columns or more."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shmbuf.arena.memory_monitor import FALLING_SHARE, LOW_SHARE
from shmbuf.arena.stats import BufferStats
from shmbuf.budget.limits.limit import Limit
from shmbuf.cli.top.report import BufferReport, PeerReport, Report
from shmbuf.support.text import format_bytes, printable

_ABSENT = "-"
_MOST_LANES = 4  # in the live view: the slowest, and the fastest
_UNITS = {"replay": "rows", "ring": "slots", "batches": "slots", "exchange": "reqs"}
_SIDES = {
    "actors": "the actors",
    "learner": "the learner",
    "server": "the server",
    "sampling": "sampling",
    None: "none",
}
_LATE_DISK_SECONDS = 2.0
_SILENT_SECONDS = 1.0  # below this, the live view names no client


def draw(report: Report, *, most_lines: int | None = None, blocks: bool = True) -> RenderableType:
    """Lays out a report.

    With ``most_lines``, peers are left out to fit. Without ``blocks``, the bars are ASCII.
    """
    glyphs = "█░" if blocks else "#."
    heading = _heading(report)
    lanes = _lanes(report, glyphs, brief=most_lines is not None)
    taken = len(heading) + len(lanes) + len(report.buffers) + len(report.limits) + 7
    room = len(report.peers) if most_lines is None else max(2, most_lines - taken)
    return Group(
        *heading,
        "",
        _table(
            (
                "BUFFER",
                "FILL",
                "OF",
                "IN/s",
                "OUT/s",
                "OUT/IN",
                "DROPS",
                "WAIT IN/OUT",
                "LAG",
                "BAD",
            ),
            [_buffer_row(key, buffer, report) for key, buffer in report.buffers.items()],
            left=(0,),
        ),
        *lanes,
        "",
        *_peers(report.peers, room),
        "",
        _table(
            ("LIMIT", "", "USED", "OF", "HEADROOM"),
            [_limit_row(limit, glyphs) for limit in report.limits],
            left=(0, 1),
        ),
        _line(
            f"This job holds {format_bytes(report.arena_bytes + report.heaps_bytes)}: the arena's "
            f"{format_bytes(report.arena_bytes)}, and {format_bytes(report.heaps_bytes)} of heaps."
        ),
    )


def _line(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _heading(report: Report) -> list[Text]:
    guard, bottleneck = report.guard, report.bottleneck
    if guard.mode is None:
        state = ("no guard", "")
    elif guard.halted:
        state = ("HALTED by the guard", "bold red")
    elif guard.alive:
        state = (f"guard: {guard.mode}", "green")
    else:
        state = (f"guard: {guard.mode}, DEAD", "bold red")
    minutes, seconds = divmod(int(report.age_seconds), 60)
    lines = [
        _line(
            (printable(report.name), "bold"),
            f"   up {minutes // 60}:{minutes % 60:02}:{seconds:02}   ",
            state,
            f", restarted {guard.restarts}x" if guard.restarts else "",
        ),
        _line(
            "Bottleneck: ",
            (_SIDES[bottleneck.side], "bold yellow" if bottleneck.side else ""),
            f" ({printable(bottleneck.reason)})",
        ),
    ]
    if report.latest_finding:
        lines.append(_line("Latest bad: ", (report.latest_finding, "red")))
    if report.dump:
        lines.append(_line("Dump: ", printable(report.dump)))
    return lines


def _table(
    headings: Sequence[str], rows: Sequence[Sequence[str | Text]], left: tuple[int, ...]
) -> Table:
    """Makes a table in which only the first column shrinks, so no figure is cut short."""
    table = Table(box=None, padding=(0, 1), pad_edge=False, collapse_padding=True, expand=True)
    for index, heading in enumerate(headings):
        table.add_column(
            heading,
            header_style="bold cyan",
            justify="left" if index in left else "right",
            no_wrap=index > 0,
        )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _line(cell) for cell in row))
    return table


def _count(number: float | None) -> str:
    """Formats a count in at most five characters."""
    if number is None:
        return _ABSENT
    for suffix in ("", "k", "M", "G", "T", "P", "E"):  # noqa: B007
        if number < 999.5:
            break
        number /= 1000
    return f"{number:.{3 if number >= 1 else 2}g}{suffix}" if number >= 0.01 else "0"


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return _ABSENT
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3)
    if seconds < 0.0009995:
        unit, scale = "us", 1e6
    return f"{_count(seconds * scale)} {unit}"


def _size(count: int | None) -> str:
    return _ABSENT if count is None else format_bytes(count)


def _alarming(count: int, style: str) -> Text:
    return _line((_count(count), style if count else ""))


def _buffer_row(key: str, buffer: BufferReport, report: Report) -> list[str | Text]:
    totals = buffer.totals
    scanned = report.guard.mode is not None and totals.kind in ("replay", "ring")
    drops = totals.kind in ("ring", "exchange")
    lapped = "!" if totals.guard_missed else ""
    return [
        printable(key),
        f"{min(100, 100 * totals.held // totals.capacity)}%",
        f"{_count(totals.capacity)} {_UNITS[totals.kind]}" if totals.kind != "weights" else _ABSENT,
        _count(buffer.written_per_second),
        _count(buffer.read_per_second),
        _count(buffer.samples_per_insert),
        _alarming(totals.dropped + totals.stale, "yellow") if drops else _ABSENT,
        f"{buffer.writers_waiting:.0%} {buffer.readers_waiting:4.0%}",
        _line(_count(totals.guard_lag), (lapped, "bold yellow")) if scanned else _ABSENT,
        _alarming(totals.findings, "bold red") if report.guard.mode or totals.findings else _ABSENT,
    ]


def _lanes(report: Report, glyphs: str, brief: bool) -> list[Text]:
    """Lines on each buffer's memory if elastic, its lanes or clients, and its losses."""
    lines = []
    for key, buffer in report.buffers.items():
        totals = buffer.totals
        if totals.limited_by:
            lines.append(
                _line(
                    f"  {printable(key):.16} has {format_bytes(totals.reserved_bytes)}, gave back "
                    f"{format_bytes(totals.given_back_bytes)}, limited by {totals.limited_by}",
                    f", compressed {totals.compression_ratio:.1f}x"
                    * (totals.compression_ratio != 1),
                )
            )
        lines += _disk(key, totals)
        lanes = list(enumerate(totals.lanes)) if len(totals.lanes) > 1 else []
        if brief and len(lanes) > _MOST_LANES:
            ranked = sorted(lanes, key=lambda item: item[1].written)
            lanes = sorted(ranked[: _MOST_LANES - 1] + ranked[-1:], key=lambda item: item[0])
        for index, lane in lanes:
            filled = round(
                10 * lane.held / (max(totals.held, 1) if totals.limited_by else lane.capacity)
            )
            lines.append(
                _line(
                    f"  {printable(key):.16} lane {index:<4}",
                    glyphs[0] * filled,
                    (glyphs[1] * (10 - filled), "dim"),
                    f" {lane.held / max(totals.held, 1):4.0%} of held,",
                    f" {lane.written / max(totals.written, 1):4.0%} of added",
                    ("" if lane.has_writer else ", no writer", "yellow"),
                )
            )
        lines += _clients(key, totals, brief)
        losses = [
            f"{_count(rows)} {name.replace('_', ' ')}"
            for name in ("evicted_early", "unsampleable")
            if 100 * (rows := getattr(totals, name)) >= totals.capacity
        ]
        if losses:
            lines.append(_line((f"  {printable(key):.16} rows: {', '.join(losses)}", "yellow")))
        if totals.masked_envs:
            masked = f"{_count(totals.masked_envs)} envs masked in {_count(totals.read)} rollouts"
            lines.append(_line((f"  {printable(key):.16} has had {masked}", "yellow")))
    return lines


def _disk(key: str, totals: BufferStats) -> list[Text]:
    """Lines on where a stored buffer's rows are, and on how far the disk lags."""
    if not (totals.disk_bytes or totals.rows_in_memory or totals.disk_error):
        return []
    name, is_late = f"  {printable(key):.16}", totals.disk_lag_seconds > _LATE_DISK_SECONDS
    rows = _line(
        f"{name} rows: {_count(totals.rows_in_memory)} in memory, {_count(totals.rows_on_disk)} "
        f"on disk in {format_bytes(totals.disk_bytes)}, ",
        (f"lag {_seconds(totals.disk_lag_seconds)}", "yellow" if is_late else ""),
    )
    error = _line((f"{name} cannot be written: {printable(totals.disk_error)}", "bold red"))
    return [rows, error] if totals.disk_error else [rows]


def _clients(key: str, totals: BufferStats, brief: bool) -> list[Text]:
    """Lines on how long an exchange's clients have been silent, the longest first."""
    ranked = sorted(
        (
            (seconds, client)
            for client, seconds in enumerate(totals.silent_seconds)
            if seconds is not None and (seconds >= _SILENT_SECONDS or not brief)
        ),
        reverse=True,
    )
    return [
        _line(
            f"  {printable(key):.16} client {client:<4} pid {totals.client_pids[client]}, ",
            (f"silent for {_seconds(seconds)}", "yellow" if seconds >= _SILENT_SECONDS else ""),
        )
        for seconds, client in (ranked[:_MOST_LANES] if brief else ranked)
    ]


def _peers(peers: Sequence[PeerReport], room: int) -> list[RenderableType]:
    shown, rest = list(peers), []
    if len(peers) > room:
        # The owner and the learner, then the dead, then whoever has the most memory.
        ranked = sorted(
            peers,
            key=lambda p: (p.roles in ((), ("actor",)), p.peer.alive, -(p.memory_bytes or 0)),
        )
        shown, rest = sorted(ranked[: room - 1], key=lambda p: p.peer.ticket), ranked[room - 1 :]
    table = _table(
        ("PEER", "PID", "STATE", "CPU", "HEAP", "PEAK", "STEPS/s", "LAST", "MEAN"),
        [_peer_row(peer) for peer in shown],
        left=(0, 2),
    )
    dead = sum(not peer.peer.alive for peer in rest)
    more = _line((f"and {len(rest)} more, {dead} of them dead; --once lists them all", "dim"))
    return [table, more] if rest else [table]


def _peer_row(report: PeerReport) -> list[str | Text]:
    return [
        ", ".join(report.roles) or "attached",
        str(report.peer.pid),
        _line(("alive", "green") if report.peer.alive else ("DEAD", "bold red")),
        _ABSENT if report.cpu_percent is None else f"{report.cpu_percent:.0f}%",
        _size(report.memory_bytes),
        _size(report.peak_memory_bytes),
        _count(report.steps_per_second),
        _seconds(report.last_step_seconds),
        _seconds(report.mean_step_seconds),
    ]


def _limit_row(limit: Limit, glyphs: str) -> list[str | Text]:
    cap, left = limit.limit_bytes or 1, limit.headroom_bytes or 0
    style = "red" if left < LOW_SHARE * cap else "yellow" if left < FALLING_SHARE * cap else "green"
    if limit.kind == "mount":  # the arena's pages are reserved, so a full mount cannot hurt it
        style = "green"
    filled = round(20 * (cap - left) / cap)
    return [
        printable(limit.name),
        _line((glyphs[0] * filled, style), (glyphs[1] * (20 - filled), "dim")),
        _size(limit.used_bytes),
        _size(cap),
        _line((_size(left), style)),
    ]
