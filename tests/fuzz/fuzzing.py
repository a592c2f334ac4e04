"""What the fuzz tests share. SHMBUF_TEST_FUZZ multiplies their cases, and ..._SEED picks others."""

import contextlib
import dataclasses
import json
import os
import random
import resource
import select
import signal
import traceback

import numpy as np

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Pacing, Priority, ReplaySpec, RingSpec, WeightsSpec

EFFORT = float(os.environ.get("SHMBUF_TEST_FUZZ", "0.2"))  # `make test-sanitized` gives 1
SEED = os.environ.get("SHMBUF_TEST_FUZZ_SEED", "0")
_HANG_SECONDS = 60
_MOST_GROWTH_BYTES = 1 << 30

_STEP = {"obs": Field(3), "next_obs": Field(3), "reward": Field(), "done": Field(dtype="bool")}
SPECS = {
    "plain": ReplaySpec(
        {"obs": Field(3, bound=1e6)}, 24, pacing=Pacing(samples_per_insert=1, tolerance=1e6)
    ),
    "windows": ReplaySpec(
        _STEP,
        80,
        writers=2,
        envs_per_writer=2,
        episodes=Episodes(terminated="done", truncated=None, store_once=True, stack={"obs": 2}),
        priority=Priority(),
    ),
    "batches": BatchSpec("windows", 4, 2, n_step=2),
    "ring": RingSpec({"obs": Field((2, 3))}, slots=3, envs=2, when_full="drop_oldest"),
    "policy": WeightsSpec({"w": Field(3)}),
}


def _replays_with(**options):
    """The same, with other replay buffers. Given ``fields``, each has those too."""
    more = options.pop("fields", {})
    return SPECS | {
        key: dataclasses.replace(SPECS[key], fields={**SPECS[key].fields, **more}, **options)
        for key in ("plain", "windows")
    }


_UPDATED = {"fields": {"latent": Field(5, mutable=True)}, "priority": Priority(samplers=3)}
KINDS = {
    "fixed": SPECS,
    "pooled": _replays_with(pooled=True),
    "elastic": _replays_with(min_capacity=8),
    "compressed": _replays_with(fields={"image": Field(200, "uint8", compress=True)}),
    "updated": _replays_with(**_UPDATED),
    "updated and elastic": _replays_with(**_UPDATED, min_capacity=8),
}

_ODD_VALUES = [
    *(None, True, "", "x", "\0", "\ud800", "\x1b[2J", "object", "V8", "obs", "windows", "ring"),
    *(0, -1, 1, 2, 0.5, 1 << 20, 1 << 31, 1 << 53, 1 << 63, 1 << 64, 10**400, 1e308),
    *(float("nan"), float("inf"), [], [[]], [0], [1 << 40] * 3, [1] * 99, ["a"] * 99, {}, {"": {}}),
]


def each_case(count, case):
    """Runs the cases in a child, so that a crash, a hang or a huge allocation names its case."""
    progress, reporting = os.pipe()
    if not (child := os.fork()):
        try:
            _cap_address_space()
            for number in range(max(1, round(count * EFFORT))):
                os.write(reporting, b"%9d" % number)
                case(random.Random(f"{SEED} {number}"))
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode(errors="replace"))
        finally:
            os._exit(1)
    os.close(reporting)
    latest = b"none"
    with open(progress, "rb", buffering=0) as pipe:
        try:
            while (alive := select.select([pipe], [], [], _HANG_SECONDS)[0]) and (
                numbers := pipe.read(9 * 1024)
            ):
                latest = numbers[-9:]
        finally:
            os.kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    name = f"case {latest.decode().strip()} of seed {SEED}"
    assert alive, f"{name} hangs"
    assert status == 0, f"{name} ended with status {status}"


def _cap_address_space():
    with open("/proc/self/statm") as statm:
        cap = int(statm.read().split()[0]) * resource.getpagesize() + _MOST_GROWTH_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))


def clear_error():
    return contextlib.suppress(shmbuf.ShmbufError)


def odd_word(chance, old):
    """Near the old value, near a limit of the code's, or anything."""
    edge = 1 << chance.choice((0, 2, 5, 30, 31, 32, 53, 63, 64))
    choices = (
        old + chance.randint(-45, 45),
        old ^ 1 << chance.randrange(64),
        edge + chance.randint(-2, 2),
        chance.getrandbits(64),
    )
    return chance.choice(choices) % (1 << 64)


def garbled(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, size = chance.randint(0, len(data)), chance.choice((1, 1, 2, 8, 64, len(data)))
        replacements = (b"", chance.randbytes(min(size, 64)), b"\xff" * size, data[:size])
        data[at : at + chance.choice((0, size))] = chance.choice(replacements)
    return bytes(data)


def garbled_description(chance, description):
    """Mostly still JSON, so that the damage reaches the specs' own checks."""
    if chance.random() < 0.1:
        return chance.choice((garbled(chance, description), b"[" * 100_000, b"1" * 5000, b""))
    node = top = json.loads(description)
    while True:
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)) or chance.random() < 0.15:
            break
        node = node[key]
    if chance.random() < 0.1:
        del node[key]
    else:
        node[key] = chance.choice(_ODD_VALUES)
    return json.dumps(top, separators=(",", ":")).encode()


def _add_steps(replay, count):
    obs = np.arange(3 * count + 6, dtype=np.float32).reshape(-1, 3)
    obs[5] = np.nan
    rows = np.arange(count)
    steps = {"obs": obs[:-2], "next_obs": obs[2:], "reward": rows * 1.0, "done": rows % 7 == 6}
    steps["image"] = np.repeat(rows.astype(np.uint8)[:, None], 200, axis=1)
    steps["latent"] = np.ones((count, 5))
    replay.add({name: steps[name] for name in replay.spec.fields}, valid=rows % 11 != 3, timeout=0)


def _write_back(replay):
    ids = np.arange(-1, 150)
    if "latent" in replay.spec.fields:
        replay.update(ids, {"latent": np.full((len(ids), 5), 2.0)})


def _update_as_another_rank(arena):
    if arena.specs["windows"].priority.samplers > 1:
        with shmbuf.attach(arena.name) as other:
            for replay in map(other.replay, ("plain", "windows")):
                replay.update_priorities(replay.sample(8, timeout=0).ids, np.full(8, 3.0))


def _write_rollout(ring, value):
    with ring.write(timeout=0) as slot:
        slot["obs"][...] = value


def fill(arena):
    """Lanes that have wrapped and one that has not, with invalid rows and bad ones."""
    _add_steps(arena.replay("plain"), 30)
    for lane, count in enumerate((54, 12)):
        _add_steps(arena.replay("windows", lane=lane), count)
    for key in ("plain", "windows"):
        _write_back(arena.replay(key))
    _update_as_another_rank(arena)
    for value in (1, 2, np.nan, 4):
        _write_rollout(arena.ring(), value)
    arena.weights().publish({"w": np.ones(3)})


def uses_of(arena):
    """Every kind of call, none of which waits."""
    plain, windows = arena.replay("plain", seed=1), arena.replay("windows", seed=1)
    return [
        arena.stats,
        arena.peers,
        lambda: [str(event) for event in arena.guard_events()],
        lambda: _add_steps(plain, 8),
        lambda: _add_steps(windows, 20),
        lambda: plain.sample(8, timeout=0),
        lambda: windows.update_priorities(windows.sample(8, n_step=3, timeout=0).ids, np.ones(8)),
        lambda: windows.sample_sequences(4, 5, burn_in=2, timeout=0),
        lambda: windows.sample_sequences(4, 2, stride=2, fields="obs", threads=2, timeout=0),
        lambda: (_write_back(plain), _write_back(windows)),
        lambda: _update_as_another_rank(arena),
        lambda: windows.sample_episodes(3, timeout=0),
        lambda: (len(windows), list(windows.export()), list(plain.export())),
        lambda: next(arena.batches(timeout=0)),
        lambda: _write_rollout(arena.ring(), 5),
        lambda: arena.ring().read(timeout=0).discard(),
        lambda: arena.weights().publish({"w": np.ones(3)}, timeout=0),
        lambda: arena.weights().read(timeout=0),
    ]


def use_in_any_order(chance, uses):
    for use in chance.sample(uses, len(uses)):
        with clear_error():
            use()
