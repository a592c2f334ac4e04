"""The exchange within one process. `test_exchange_peers.py` has other processes, and deaths."""

import collections
import contextlib
import gc
import io
import itertools
import os
import pickle
import threading
import time

import numpy as np
import pytest
from click.testing import CliRunner
from exchange_kit import (
    PATIENCE,
    ask,
    in_thread,
    numbers_in,
    reply_to,
    request,
    serve,
    specs,
    step,
    until_held,
)
from rich.console import Console

import shmbuf
from shmbuf import ExchangeSpec, Field, SchemaError
from shmbuf.cli import _shmbuf
from shmbuf.cli.spec_file import read_spec_file
from shmbuf.cli.top.screen import draw
from shmbuf.cli.top.watcher import Watcher
from shmbuf.memory.names import Address
from shmbuf.memory.segment import Segment
from shmbuf.spec.fields import DTYPES, leaves, storage_dtype

X = {"x": Field()}


@pytest.fixture
def arena():
    with shmbuf.allocate("run", specs(clients=3, envs=2)) as arena:
        yield arena


def test_a_batch_has_every_waiting_request_in_the_order_of_the_envs(arena):
    asked = [in_thread(ask, arena.exchange(client=c), 10 * c + 1, 10 * c + 2) for c in (2, 0)]
    until_held(arena, 2)
    assert serve(arena.exchange()) == [(0, 1, True), (1, 2, True), (4, 21, True), (5, 22, True)]
    assert [numbers_in(each.result()) for each in asked] == [[-21, -22], [-1, -2]]
    stats = arena.stats()["exchange"]
    assert (stats.kind, stats.capacity, stats.written, stats.read) == ("exchange", 3, 2, 2)
    assert (stats.held, stats.dropped) == (0, 0)


@pytest.mark.parametrize("size", [3, 70_000], ids=["small", "without the GIL"])
def test_every_dtype_and_nesting_goes_there_and_back(size):
    fields = {name: Field(size if name == "int16" else (2, 1), name) for name in DTYPES}
    fields = {"group": {"all": fields, "empty": Field(0)}, "number": Field()}
    rng = np.random.default_rng(0)

    def values(group):
        if not isinstance(group, Field):
            return {name: values(member) for name, member in group.items()}
        return rng.integers(0, 100, (2, *group.shape)).astype(storage_dtype(group))

    spec = ExchangeSpec(fields, fields, clients=2, envs_per_client=2)
    with shmbuf.allocate(None, {"exchange": spec}) as arena:
        sent = [values(fields), values(fields)]
        asked = [in_thread(arena.exchange(client=c).ask, rows) for c, rows in enumerate(sent)]
        with arena.exchange().gather(at_least=2, wait=PATIENCE) as requests:
            assert list(requests) == ["group", "number"] and "other" not in requests
            assert all(array.flags.c_contiguous for _, array in leaves(requests))
            requests.reply(requests)
        for rows, reply in zip(sent, asked, strict=True):
            for (path, given), (same, got) in zip(
                leaves(rows), leaves(reply.result()), strict=True
            ):
                assert (path, given.dtype, given.shape) == (same, got.dtype, got.shape)
                assert given.tobytes() == got.tobytes()


def test_rows_are_cast_as_in_add(arena):
    Rows = collections.namedtuple("Rows", "x tail")
    wide = np.arange(12.0).reshape(3, 4)
    asked = in_thread(arena.exchange().ask, rows=Rows(wide.T[::2], [True, False]))
    with arena.exchange().gather(timeout=np.float32(PATIENCE), at_least=np.int64(1)) as requests:
        assert requests["x"].tolist() == wide.T[::2].tolist()
        assert requests["tail"].tolist() == [1, 0]
        row = np.broadcast_to(np.float32([1, 2, 3]), (2, 3))
        requests.reply(rows={"tail": np.float32([5, 6])[::-1], "y": row})
    reply = asked.result()
    assert (reply["y"].tolist(), reply["tail"].tolist()) == (row.tolist(), [6, 5])


def test_the_arrays_that_were_returned_never_change(arena):
    client, server, kept = arena.exchange(), arena.exchange(), []
    for number in range(6):
        asked = in_thread(ask, client, number, number)
        with server.gather() as requests:
            requests.reply(reply_to(requests))
        kept.append((requests["tail"][1:], requests.envs, asked.result()["y"][0]))
    arena.close()
    gc.collect()
    for number, (tail, envs, y) in enumerate(kept):
        assert (tail.tolist(), envs.tolist(), y.tolist()) == ([number], [0, 1], [-number] * 3)


def test_large_arrays_reuse_only_memory_that_nobody_views():
    image = {"image": Field(100_000, "uint8")}
    with shmbuf.allocate(None, {"exchange": ExchangeSpec(image, image, clients=1)}) as arena:
        client, server, kept, addresses = arena.exchange(), arena.exchange(), {}, set()
        for number in range(12):
            asked = in_thread(client.ask, {"image": np.full((1, 100_000), number)})
            with server.gather() as requests:
                requests.reply(requests)
            addresses.add(requests["image"].ctypes.data)
            if number % 6 < 2:
                kept[number] = requests["image"][0, 5:], asked.result()["image"][0, 5:]
            assert (asked.result()["image"] == number).all()
    assert all((view == number).all() for number, views in kept.items() for view in views)
    assert len(addresses) <= len(kept) + 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tail": np.zeros(3)}, r"expected shape \(2,\), got \(3,\)"),
        ({"tail": 0.0}, "never broadcast"),
        ({"tail": np.zeros(2, complex)}, "expected dtype float32"),
        ({"tail": np.full(2, 1e300)}, "too large"),
        ({"other": np.zeros(2)}, "unknown 'other'"),
    ],
)
def test_wrong_rows_raise_and_nothing_is_sent(arena, change, message):
    client = arena.exchange()
    with pytest.raises(SchemaError, match=message):
        client.ask(request(1, 2) | change)
    assert arena.stats()["exchange"].written == 0
    asked = in_thread(ask, client, 1, 2)
    with arena.exchange().gather() as requests:
        with pytest.raises(SchemaError, match=message):
            requests.reply(reply_to(requests) | change)
        assert arena.stats()["exchange"].held == 1
        requests.reply(reply_to(requests))
    asked.result()


def test_whole_rows_for_too_few_envs_are_refused(arena):
    with pytest.raises(SchemaError, match=r"'request/x': expected shape \(2, 3\), got \(1, 3\)"):
        arena.exchange().ask(request(1))


def test_requests_that_get_no_reply_are_put_back(arena):
    server, asked = arena.exchange(), in_thread(ask, arena.exchange(), 1, 2)
    with server.gather() as unanswered, pytest.raises(shmbuf.Timeout):
        server.gather(timeout=0)
    with pytest.raises(SchemaError, match="put back"):
        unanswered.reply(reply_to(unanswered))
    with pytest.raises(ZeroDivisionError), server.gather(timeout=0):
        raise ZeroDivisionError
    server.gather(timeout=0)  # and dropped
    with server.gather(timeout=0) as requests:
        assert requests.fresh.all()
        requests.reply(reply_to(requests))
        with pytest.raises(SchemaError, match="have been answered"):
            requests.reply(reply_to(requests))
    asked.result()


def test_a_request_is_fresh_at_first_and_after_a_timeout(arena):
    client, server = arena.exchange(), arena.exchange()
    assert [step(client, server, n, n)[0][2] for n in range(3)] == [True, False, False]
    with pytest.raises(shmbuf.Timeout, match="has not replied"):
        ask(client, 3, 3, timeout=0.01)
    with pytest.raises(shmbuf.Timeout, match="no request came"):
        server.gather(timeout=0)
    assert [step(client, server, n, n)[0][2] for n in range(2)] == [True, False]
    assert arena.stats()["exchange"].dropped == 1


@pytest.mark.parametrize("late_one_first", [True, False])
def test_a_late_reply_does_not_pass_for_the_next(arena, late_one_first):
    client, server = arena.exchange(), arena.exchange()
    taken, timeout = in_thread(server.gather), 0.01
    while not taken.done():
        with pytest.raises(shmbuf.Timeout):
            ask(client, 1, 1, timeout=(timeout := 2 * timeout))
    late, asked = taken.result(), in_thread(ask, client, 2, 2)
    until_held(arena, 1)
    if late_one_first:
        late.reply(reply_to(late))
    assert serve(server) == [(0, 2, True), (1, 2, True)]
    if not late_one_first:
        late.reply(reply_to(late))
    asked.result()


def test_a_client_that_gives_up_during_the_copy_tears_nothing_and_delays_no_other():
    large = {"large": Field(4 << 20, "uint8"), "tail": Field((), "uint8")}
    with shmbuf.allocate(None, {"exchange": ExchangeSpec(large, X, clients=2)}) as arena:
        patient, hasty, server = (
            arena.exchange(client=0),
            arena.exchange(client=1),
            arena.exchange(),
        )
        rows = [{"large": np.full((1, 4 << 20), n, np.uint8), "tail": [n]} for n in range(3)]
        asked = in_thread(patient.ask, rows[0])
        until_held(arena, 1)

        def keep_giving_up():
            for number in itertools.count():
                with contextlib.suppress(shmbuf.Timeout):
                    hasty.ask(rows[1 + number % 2], timeout=1e-4)
                if asked.done():
                    return

        giving_up = in_thread(keep_giving_up)
        for _ in range(150):
            with server.gather(at_least=2, wait=0.002) as requests:
                assert requests.envs[0] == 0
                assert (requests["large"][:, :: 1 << 12] == requests["tail"][:, None]).all(), "torn"
        with server.gather() as requests:
            requests.reply({"x": requests["tail"]})
        assert asked.result()["x"] == 0
        giving_up.result()


def test_gather_waits_for_more_clients_only_as_long_as_it_is_told(arena):
    server, first, second = (arena.exchange() for _ in range(3))
    for options in ({"wait": 0.05}, {"wait": 1e9, "timeout": 0.05}):
        asked = in_thread(ask, first, 1, 1)
        until_held(arena, 1)
        started = time.monotonic()
        assert len(serve(server, at_least=2, **options)) == 2
        assert time.monotonic() - started >= 0.05
        asked.result()
    served, asked = in_thread(serve, server, at_least=2, wait=np.inf), in_thread(ask, first, 1, 1)
    until_held(arena, 1)
    ask(second, 2, 2)
    assert [number for _, number, _ in served.result()] == [1, 1, 2, 2]


def test_each_live_handle_is_a_client_and_a_new_one_goes_on_from_one_that_is_gone(arena):
    server = arena.exchange()
    assert [step(arena.exchange(), server, 1, 1)[0][::2] for _ in range(2)] == [
        (0, True),
        (0, False),
    ]
    handles = [arena.exchange() for _ in range(3)]
    assert [step(handle, server, 1, 1)[0][0] for handle in handles] == [0, 2, 4]
    with pytest.raises(shmbuf.NoFreeLane, match=r"all 3 place.*clients="):
        ask(arena.exchange(), 1, 1)
    with shmbuf.attach("run") as other, pytest.raises(shmbuf.NoFreeLane, match="place 1"):
        ask(other.exchange(client=1), 1, 1)
    del handles
    served = in_thread(serve, server)
    in_thread(ask, arena.exchange(), 1, 1).result()
    assert served.result()[0][2], "another thread has other envs"


def test_a_thread_that_replaces_one_that_has_ended_starts_afresh(arena):
    for number in range(3):  # such threads usually get the same id
        actor = threading.Thread(target=ask, args=(arena.exchange(client=0), number, number))
        actor.start()
        assert serve(arena.exchange())[0] == (0, number, True)
        actor.join()


def test_threads_that_share_a_client_and_a_server_get_their_own_replies(arena):
    client, server = arena.exchange(), arena.exchange()

    def keep_serving():
        with pytest.raises(shmbuf.Closed):
            while True:
                serve(server)

    def keep_asking(first):
        for number in range(first, first + 200):
            ask(client, number, -number)

    servers = [in_thread(keep_serving) for _ in range(2)]
    for asked in [in_thread(keep_asking, 1000 * n) for n in range(3)]:
        asked.result()
    arena.close()
    for serving in servers:
        serving.result()


def test_closing_ends_a_wait_and_every_later_call(arena):
    client, server = arena.exchange(), arena.exchange()
    asked = in_thread(ask, client, 1, 1)
    with server.gather() as requests:
        arena.close()
        for call in (asked.result, server.gather, lambda: ask(client, 1, 1)):
            with pytest.raises(shmbuf.Closed):
                call()
        with pytest.raises(shmbuf.Closed):
            requests.reply(reply_to(requests))
        assert numbers_in(requests) == [1, 1]


def test_a_value_that_closes_the_arena_while_it_is_read_gives_closed(arena):
    class Closing:
        def __array__(self, dtype=None, copy=None):
            arena.close()
            return np.zeros(2, np.float32)

    with pytest.raises(shmbuf.Closed):
        arena.exchange().ask(request(1, 1) | {"tail": Closing()})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda arena: arena.exchange(client=3), SchemaError, "client"),
        (lambda arena: arena.exchange("other"), SchemaError, "no ExchangeSpec 'other'"),
        (lambda arena: arena.exchange().gather(at_least=4), SchemaError, "at_least"),
        (lambda arena: arena.exchange().gather(at_least=0), SchemaError, "at_least"),
        (lambda arena: arena.exchange().gather(wait=-1), SchemaError, "wait"),
        (lambda arena: arena.exchange().gather(wait=None), SchemaError, "wait"),
        (lambda arena: arena.exchange().gather(timeout=np.nan), SchemaError, "timeout"),
        (lambda arena: arena.exchange().gather(2), TypeError, "at_least="),
        (lambda arena: arena.exchange().ask({}, timeout="1"), SchemaError, "timeout"),
        (lambda arena: arena.exchange().ask({}, 1), TypeError, "timeout="),
        (lambda arena: arena.exchange().ask(), TypeError, "rows"),
        (lambda arena: arena.exchange().ask(np.zeros(3)), SchemaError, "expected a dict"),
        (lambda arena: ExchangeSpec(X, {}, clients=1), SchemaError, "reply: "),
        (lambda arena: ExchangeSpec(X, X, clients=0), SchemaError, "clients"),
        (lambda arena: ExchangeSpec(X, X, clients=1, envs_per_client=0), SchemaError, "envs_per"),
    ],
)
def test_a_wrong_argument_is_named(arena, call, error, message):
    with pytest.raises(error, match=message):
        call(arena)


def test_a_spec_and_a_handle_can_be_pickled(arena):
    handle = pickle.loads(pickle.dumps(arena.exchange(client=2)))
    assert pickle.loads(pickle.dumps(handle.spec)) == specs(clients=3, envs=2)["exchange"]
    assert step(handle, arena.exchange(), 1, 2) == [(4, 1, True), (5, 2, True)]


@pytest.mark.parametrize("clients", [None, 5])
def test_a_snapshot_has_the_spec_and_no_request(tmp_path, clients):
    others = {"replay": shmbuf.ReplaySpec(X, 10)}
    with shmbuf.allocate("run", specs() | others) as arena:
        arena.replay().add({"x": [1.0]})
        asked = in_thread(ask, arena.exchange(), 1)
        until_held(arena, 1)
        arena.save(tmp_path / "saved")
        serve(arena.exchange())
        asked.result()
    with shmbuf.restore(
        "run", tmp_path / "saved", specs=clients and specs(clients) | others
    ) as new:
        assert new.exchange().spec == specs(clients or 2)["exchange"]
        assert (len(new.replay()), new.stats()["exchange"].held) == (1, 0)
        assert step(new.exchange(), new.exchange(), 2) == [(0, 2, True)]
    with shmbuf.restore("run", tmp_path / "saved", specs=others) as new:
        assert len(new.replay()) == 1


def test_a_run_with_a_store_is_checkpointed_and_resumed_with_an_empty_exchange(tmp_path):
    described, store = specs() | {"replay": shmbuf.ReplaySpec(X, 10)}, tmp_path / "store"
    with shmbuf.allocate("run", described, store=store) as arena:
        arena.replay().add({"x": [1.0]})
        asked = in_thread(ask, arena.exchange(), 1)
        until_held(arena, 1)
        number = arena.checkpoint()
        serve(arena.exchange())
        asked.result()
    for reopen in (
        lambda: shmbuf.restore("run", store),
        lambda: shmbuf.allocate("run", described, store=store, resume=number),
        lambda: shmbuf.allocate("run", described, store=store, resume="latest"),
    ):
        with reopen() as arena:
            assert (len(arena.replay()), arena.stats()["exchange"].held) == (1, 0)
            assert step(arena.exchange(), arena.exchange(), 2) == [(0, 2, True)]


def test_a_resume_takes_any_change_to_the_buffers_that_store_nothing(tmp_path):
    stored = {"replay": shmbuf.ReplaySpec(X, 10)}
    first = {"batches": shmbuf.BatchSpec("replay", 2)} | specs() | stored
    with shmbuf.allocate("run", first, store=tmp_path) as arena:
        arena.replay().add({"x": [1.0]})
        number = arena.checkpoint()
    changed = {"new": ExchangeSpec(X, X, clients=1), "batches": shmbuf.BatchSpec("replay", 4)}
    changed |= stored | specs(clients=5)
    for resume in ("latest", number):
        with shmbuf.allocate("run", changed, store=tmp_path, resume=resume) as arena:
            assert dict(arena.specs) == changed
            assert arena.replay().get([0])["x"] == 1
            client, server = arena.exchange("exchange", client=4), arena.exchange("exchange")
            assert step(client, server, 2) == [(4, 2, True)]
    with pytest.raises(SchemaError, match="'replay' has kind = ReplaySpec"):
        shmbuf.allocate(
            "run", specs() | {"replay": changed["new"]}, store=tmp_path, resume="latest"
        )


def test_the_plan_is_what_the_arena_takes():
    spec = ExchangeSpec({"obs": Field(1000, "uint8")}, X, clients=8, envs_per_client=4)
    plan = shmbuf.plan({"actions": spec})
    assert "8 clients of 3.92 KiB" in str(plan)
    assert plan.to_dict()["processes"] == 9
    with shmbuf.allocate(None, {"actions": spec}) as arena:
        assert 8 * 4016 < arena.stats()["actions"].reserved_bytes < 8 * 4016 + 16384


def test_a_spec_file_describes_it_and_the_envs_can_be_fitted(tmp_path):
    (path := tmp_path / "run.toml").write_text(
        """
        [buffers.exchange]
        clients = 8
        envs_per_client = 4
        request.obs = {shape = "1024x1024", dtype = "uint8"}
        reply.x = []
        """
    )
    spec = ExchangeSpec({"obs": Field((1024, 1024), "uint8")}, X, clients=8, envs_per_client=4)
    assert read_spec_file(str(path)).specs == {"exchange": spec}
    printed = CliRunner().invoke(_shmbuf, ["plan", str(path)])
    assert "8 clients of 4.00 MiB" in printed.output
    limits = {"elsewhere": True, "memory_limit": "4GiB", "shm_size": "4GiB", "reserve": 0}
    envs = shmbuf.largest_fit({"exchange": spec}, vary="envs", **limits)
    assert envs % 8 == 0 and 1200 < envs < 1536  # each takes a MiB here, and one in the server


def test_top_names_the_server_and_a_silent_client(arena):
    watcher = Watcher(Segment.open(Address(arena.directory, arena.name)))
    step(arena.exchange(client=2), arena.exchange(), 1, 1)
    report, console = watcher.report(), Console(width=80, file=io.StringIO())
    console.print(draw(report))
    assert f"exchange client 2    pid {os.getpid()}, silent for" in console.file.getvalue()
    assert report.peers[0].roles == ("server", "actor", "owner")
    assert report.to_dict()["buffers"]["exchange"]["client_pids"] == (None, None, os.getpid())
