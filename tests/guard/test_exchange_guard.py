"""Bad requests and replies, under each of the guard's modes."""

import numpy as np
import pytest
from exchange_kit import ask, in_thread, reply_to, request, serve, specs, step, until_held
from guarded import dumps_in, load, without_scanner

import shmbuf
from shmbuf import BadValue, ExchangeSpec, Field
from shmbuf.guard.diagnosis import diagnose
from shmbuf.guard.dump_reading import read_dump
from shmbuf.guard.settings import write_settings
from shmbuf.spec.guard import choose_guard


def bad_request():
    rows = request(1, 2, 3)
    rows["x"][1, 2] = np.nan
    return rows


def test_a_bad_request_raises_in_its_own_client_and_is_dumped(tmp_path):
    guard = shmbuf.Guard(dump_dir=tmp_path)
    with shmbuf.allocate(None, specs(envs=3), guard=guard) as arena:
        client, server = arena.exchange(client=1), arena.exchange()
        step(client, server, 1, 2, 3)
        other = in_thread(ask, arena.exchange(client=0), 4, 5, 6)
        until_held(arena, 1)
        with pytest.raises(BadValue, match=r"request .* not sent: 'x' has nan at \(1, 2\)"):
            client.ask(bad_request())
        assert [number for _, number, _ in serve(server)] == [4, 5, 6]
        other.result()
        assert step(client, server, 7, 8, 9)[0] == (3, 7, True)
        (event,) = arena.guard_events()
        stats = arena.stats()["exchange"]
    assert (event.field, event.writer, event.step, event.env) == ("request/x", 1, 1, 1)
    assert (event.element, [event.dump]) == ((2,), dumps_in(tmp_path))
    assert (stats.written, stats.read, stats.quarantined, stats.findings) == (4, 3, 1, 1)
    dump = load(event.dump)
    assert dump["meta_nan_env_ids"].tolist() == [1] and "field_reply/y" not in dump
    np.testing.assert_equal(dump["field_request/x"], [[[2, 2, np.nan]]])
    assert diagnose(read_dump(event.dump)).faults[0].field == "request/x"


def test_a_bad_reply_raises_only_in_the_client_that_it_is_for(tmp_path):
    with without_scanner(specs(), dump_dir=tmp_path) as arena:
        clients, server = [arena.exchange(client=c) for c in range(2)], arena.exchange()
        asked = [in_thread(ask, client, c + 1) for c, client in enumerate(clients)]
        with server.gather(at_least=2, wait=np.inf) as requests:
            requests.reply(reply_to(requests) | {"tail": [-1, 1e300]})
        asked[0].result()
        with pytest.raises(BadValue, match=r"reply .* withheld: 'tail' has inf at \(0,\)"):
            asked[1].result()
        assert [step(client, server, 1)[0][2] for client in clients] == [False, True]
        dump = load(arena.guard_events()[0].dump)
    assert dump["field_request/tail"].tolist() == [[2]]
    assert dump["field_reply/tail"].tolist() == [[np.inf]]


def test_an_observing_guard_reports_both_and_delivers_them(tmp_path):
    with without_scanner(specs(envs=3), mode="observe", dump_dir=tmp_path) as arena:
        asked = in_thread(arena.exchange().ask, bad_request())
        with arena.exchange().gather() as requests:
            requests.reply(reply_to(requests))
        np.testing.assert_equal(asked.result()["y"], bad_request()["x"] * -1)
        assert [event.field for event in arena.guard_events()] == ["request/x", "reply/y"]
        assert arena.stats()["exchange"].quarantined == 0
    assert len(dumps_in(tmp_path)) == 1


def test_a_halt_reaches_every_client_and_the_server(tmp_path):
    with without_scanner(specs(envs=3), mode="halt", dump_dir=tmp_path) as arena:
        client, server = arena.exchange(), arena.exchange()
        other = in_thread(ask, arena.exchange(), 1, 2, 3)
        with server.gather():
            served = in_thread(serve, server)
            calls = lambda: client.ask(bad_request()), lambda: ask(client, 1, 2, 3)
            for call in (*calls, other.result, served.result):
                with pytest.raises(BadValue, match=r"halted.*request/x"):
                    call()


def test_a_request_from_before_the_guard_is_scanned_before_it_is_taken(tmp_path):
    with shmbuf.allocate(None, specs(envs=3)) as arena:
        bad = in_thread(arena.exchange(client=0).ask, bad_request())
        good = in_thread(ask, arena.exchange(client=1), 4, 5, 6)
        until_held(arena, 2)
        write_settings(arena._ref.session().segment, shmbuf.Guard(dump_dir=tmp_path))
        assert [number for _, number, _ in serve(arena.exchange())] == [4, 5, 6]
        good.result()
        with pytest.raises(BadValue):
            bad.result()


def test_a_bound_in_a_reply_turns_the_guard_on():
    spec = ExchangeSpec({"x": Field()}, {"action": Field((), "int64", bound=3)}, clients=1)
    assert choose_guard(None, {"exchange": spec}) == shmbuf.Guard()
