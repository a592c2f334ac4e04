"""What the exchange's tests share. A request carries a number, and its reply the negative."""

import threading
from concurrent.futures import Future

import numpy as np
from processes import eventually

from shmbuf import ExchangeSpec, Field

PATIENCE = 30


def specs(clients=2, envs=1):
    request, reply = {"x": Field(3), "tail": Field()}, {"y": Field(3), "tail": Field()}
    return {"exchange": ExchangeSpec(request, reply, clients=clients, envs_per_client=envs)}


def request(*numbers):
    numbers = np.array(numbers, np.float32)
    return {"x": np.repeat(numbers[:, None], 3, axis=1), "tail": numbers}


def numbers_in(rows):
    """The numbers of a request's or a reply's rows, each checked to be whole."""
    assert (rows["x" if "x" in rows else "y"] == rows["tail"][:, None]).all(), "torn"
    return rows["tail"].astype(int).tolist()


def reply_to(requests):
    return {"y": -requests["x"], "tail": -requests["tail"]}


def ask(exchange, *numbers, timeout=PATIENCE):
    """Asks, and checks that the reply is the one for this request."""
    reply = exchange.ask(request(*numbers), timeout=timeout)
    assert numbers_in(reply) == [-number for number in numbers]
    return reply


def serve(exchange, timeout=PATIENCE, **options):
    """Answers one batch, and returns each row's env, its number and whether it was fresh."""
    with exchange.gather(timeout=timeout, **options) as requests:
        numbers = numbers_in(requests)
        requests.reply(reply_to(requests))
    return list(zip(requests.envs.tolist(), numbers, requests.fresh.tolist(), strict=True))


def in_thread(function, *arguments, **options):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def until_held(arena, count):
    """Waits until that many requests are posted and not answered."""
    eventually(lambda: arena.stats()["exchange"].held == count)


def step(client, server, *numbers):
    """One request and its reply. Returns what `serve` does."""
    served = in_thread(serve, server)
    ask(client, *numbers)
    return served.result()
