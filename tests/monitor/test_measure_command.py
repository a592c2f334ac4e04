"""A job under ``shmbuf measure`` behaves as it does alone."""

import fcntl
import json
import os
import pty
import signal
import subprocess
import sys
import termios

import psutil
import pytest
from click.testing import CliRunner
from measure_kit import MEASURE, program, run, started
from processes import eventually

from shmbuf.cli.measure import command

exhaustive = pytest.mark.exhaustive
# It exits with the number of signals that it got, long enough after the first for a second to come.
COUNTING = """
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers := [2, 10, 15])
    {first}
    print(os.getpid(), flush=True)
    count = bool(signal.sigwait(numbers))
    while signal.sigtimedwait(numbers, 1):
        count += 1
    sys.exit(40 + count)
"""


def test_json_is_alone_on_standard_output_and_the_job_keeps_its_input_and_status():
    done = run("--json", "sh", "-c", 'cat; echo "$0"; exit 7', "--json", input="typed\n")
    assert (done.returncode, done.stderr) == (7, "typed\n--json\n")
    report = json.loads(done.stdout)
    assert (report["exit_status"], report["signal"]) == (7, None)
    assert isinstance(report["peak_bytes"], int)


@exhaustive
def test_a_killed_job_gets_a_report_a_plot_and_its_name_spelled_out(tmp_path):
    source = "own = heap(64); print('mine'); sys.stdout.flush(); hold(); os.kill(os.getpid(), 9)"
    renamed = ["bash", "-c", 'exec -a "$0" sleep 1', "\x1b[2J\n\udcff$x$"]
    source = f"subprocess.Popen({renamed!r}); {source}"
    done = run("--plot", "--", *program(source), cwd=tmp_path)
    assert done.returncode == 137 and done.stdout.startswith(
        "mine\n\nThe job was killed by SIGKILL"
    )
    assert "\\x1b[2J\\n" in done.stdout and "\x1b" not in done.stdout
    assert "--memory=" in done.stdout and "a whole run may need more" in done.stdout
    assert (tmp_path / "shmbuf-measure.png").read_bytes().startswith(b"\x89PNG")


@exhaustive
@pytest.mark.parametrize(
    ("text", "mode", "status", "words"),
    [
        (None, 0, 127, "no such command"),
        ("#!/bin/sh", 0o644, 126, "chmod +x"),
        ("print()", 0o755, 126, "interpreter first"),
        ("#!/no/such/python", 0o755, 126, "#! line is missing"),
    ],
)
def test_a_command_that_cannot_start_leaves_nothing(text, mode, status, words, tmp_path):
    path = tmp_path / "train\x1b"
    if text:
        path.write_text(text + "\n")
        path.chmod(mode)
    done = run("--json", "--plot", tmp_path / "plot.png", "--", path)
    assert (done.returncode, done.stdout) == (status, "") and words in done.stderr
    assert done.stderr.count("\n") == 1 and "\x1b" not in done.stderr
    assert os.listdir(tmp_path) == [path.name] * bool(text)


@pytest.mark.parametrize(
    ("name", "words"),
    [("no/plot.png", "cannot write the plot"), ("plot", "end in .png"), ("plot.png", "matplotlib")],
)
def test_a_plot_that_cannot_be_made_is_refused_before_the_job(name, words, tmp_path, monkeypatch):
    if words == "matplotlib":
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr("shmbuf.cli.measure.Job", lambda *_, **__: pytest.fail("it was started"))
    result = CliRunner().invoke(command, ["--plot", str(tmp_path / name), "--", "true"])
    assert result.exit_code and words in f"{result.output}{result.exception}"
    assert os.listdir(tmp_path) == []


def to_each_process(pid, number):
    """As Slurm and systemd send it."""
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        process.send_signal(number)


@exhaustive
@pytest.mark.parametrize(
    ("send", "number", "first"),
    [
        (os.kill, signal.SIGTERM, ""),
        (os.kill, signal.SIGINT, ""),
        (os.kill, signal.SIGUSR1, ""),
        (os.killpg, signal.SIGTERM, ""),
        (os.killpg, signal.SIGTERM, "os.setpgid(0, 0)"),
        (to_each_process, signal.SIGTERM, ""),
    ],
)
def test_a_signal_reaches_the_job_once(send, number, first):
    with started(COUNTING.format(first=first)) as (measure, _):
        send(measure.pid, number)
        assert json.load(measure.stdout)["exit_status"] == measure.wait() == 41


@pytest.mark.parametrize("handled", [True, pytest.param(False, marks=exhaustive)])
def test_a_job_reads_its_terminal_and_gets_ctrl_c_once(handled):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"typed\n")
    source = COUNTING.format(first="assert input() == 'typed'")
    with started(
        source if handled else "print(input(), flush=True); time.sleep(60)",
        stdin=terminal,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as (measure, _):
        os.write(keyboard, b"\x03")
        ending = json.load(measure.stdout)["exit_status"], measure.wait()
    os.close(keyboard)
    os.close(terminal)
    assert ending == ((41, 41) if handled else (130, -signal.SIGINT))


@exhaustive
def test_ignored_signals_and_open_descriptors_are_inherited():
    reading, writing = os.pipe()
    source = f"os.write({writing}, repr(signal.getsignal(signal.SIGHUP)).encode())"
    subprocess.run(["nohup", *MEASURE, *program(source)], pass_fds=[writing], capture_output=True)
    os.close(writing)
    with open(reading) as pipe:
        assert "SIG_IGN" in pipe.read()


@exhaustive
def test_killing_the_command_kills_the_job():
    with started("print(flush=True); time.sleep(60)") as (measure, _):
        children = psutil.Process(measure.pid).children()
        measure.kill()
        assert len(children) == 2 and measure.stderr.read() == ""  # the job has closed it


@exhaustive
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_an_orphan_that_never_ends_does_not_keep_the_report_back(ending):
    source = f"""
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"told\\n"))
        print(child(lambda: time.sleep(100)), flush=True)
        {ending}
    """
    with started(source) as (measure, orphan):
        if ending == "pass":
            assert "1 process(es) that it started" in measure.stderr.readline()
            measure.terminate()
            assert measure.stderr.readline() == "told\n"
        assert json.load(measure.stdout)["still_running"] == [int(orphan)]
        assert measure.wait() == (0 if ending == "pass" else 137)


@exhaustive
def test_the_report_goes_to_standard_error_when_its_reader_is_gone():
    with started("print(flush=True); input(); sys.exit(5)", stdin=subprocess.PIPE) as (measure, _):
        measure.stdout.close()
        print(file=measure.stdin, flush=True)
        assert json.load(measure.stderr)["exit_status"] == eventually(measure.poll) == 5
