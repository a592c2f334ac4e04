"""Somebody else takes every page that an elastic buffer gives back, so a hole read is SIGBUS."""

import textwrap

import pytest

_JOB = """
import errno, itertools, multiprocessing, signal, time
import numpy as np

mount("size=48m")
os.environ["SHMBUF_BACKING"] = "shm"
fork, fields = multiprocessing.get_context("fork"), {"obs": shmbuf.Field(4096, "uint32")}
spec = shmbuf.ReplaySpec(fields, 100_000, min_capacity=64, **OPTIONS)
arena = shmbuf.allocate("job", {"replay": spec}, guard=False)
steps = fork.RawArray("q", 3)

def write(index):
    replay = shmbuf.attach("job").replay()
    for steps[index] in itertools.count(1):
        replay.add({"obs": np.full((32, 4096), steps[index], np.uint32)})
        time.sleep(0.001)

def read(index):
    replay = shmbuf.attach("job").replay()
    for steps[index] in itertools.count(1):
        rows = replay.sample(512, timeout=60)["obs"][:, ::455]
        assert rows.all() and (rows == rows[:, :1]).all()

roles = [write, read, read][: 2 if OPTIONS else 3]  # only one may sample by priority
peers = [fork.Process(target=role, args=(i,), daemon=True) for i, role in enumerate(roles)]
for peer in peers:
    peer.start()

def until(condition, meanwhile=lambda: time.sleep(0.005)):
    deadline = time.monotonic() + 100
    while not condition():
        assert [peer.exitcode for peer in peers] == [None] * len(peers)
        assert time.monotonic() < deadline
        meanwhile()

def stats():
    return arena.stats()["replay"]

def size():
    return os.fstat(other).st_size

def take_what_is_free():
    try:
        for piece in (MIB, 4096):
            while 48 * MIB - used() >= piece:
                os.posix_fallocate(other, size(), piece)
    except OSError as error:
        assert error.errno == errno.ENOSPC

def all_go_on():
    before = list(steps)
    until(lambda: all(steps[i] > before[i] + 2 for i in range(len(peers))), take_what_is_free)

other = os.open("/dev/shm/other", os.O_CREAT | os.O_RDWR)
try:
    for turn in range(TURNS):
        os.ftruncate(other, 0)
        until(lambda: used() > 40 * MIB and steps[1])
        if turn % 2 == 0:  # most likely in mid-copy
            os.kill(peers[1].pid, signal.SIGSTOP)
            resume = time.monotonic() + 0.3
            until(lambda: time.monotonic() > resume, take_what_is_free)
            os.kill(peers[1].pid, signal.SIGCONT)
        until(lambda: size() > 43 * MIB, take_what_is_free)
        all_go_on()
        until(lambda: stats().given_back_bytes > (turn + 1) * 35 * MIB)  # counted after the fact
        until(lambda: stats().held >= 64)  # the writer can overtake one count
        assert stats().limited_by == "mount"
finally:
    for peer in peers:
        peer.kill()
"""


@pytest.mark.parametrize(
    ("turns", "options"),
    [
        (1, "{}"),
        pytest.param(3, "{}", marks=pytest.mark.exhaustive),
        pytest.param(3, "dict(priority=shmbuf.Priority())", marks=pytest.mark.exhaustive),
    ],
)
def test_readers_go_on_while_the_buffer_yields_its_mount(with_own_mounts, turns, options):
    with_own_mounts(f"TURNS, OPTIONS = {turns}, {options}" + textwrap.dedent(_JOB))
