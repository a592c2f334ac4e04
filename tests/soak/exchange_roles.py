"""The clients and the servers of an exchange.

Every value of a request is its attempt's number, and the reply's are the negative. So a torn one
shows, and so does the reply to another request.
"""

import contextlib
import time

import content
import numpy as np
from roles import Role

import shmbuf

_CLIENT_BITS = 2


def _is_poisoned(attempts, part):
    return content.INVALID[content.tags_of(2 * attempts + (part == "reply"))]


class Client(Role):
    waits_for, bursts = ("Server",), True

    def prepare(self):
        self.exchange = self.arena.exchange(client=self.number)
        self.shape = self.exchange.spec.envs_per_client, self.combination.exchange
        self.missed_reply = True  # a successor has had none
        self.kept = np.zeros(1), np.zeros(1)

    def step(self):
        tally, envs = self.tally, self.shape[0]
        tally.torn += (self.kept[0] != self.kept[1]).any()
        tally.attempts += 1
        attempt = tally.attempts << _CLIENT_BITS | self.number
        must_be_fresh, self.missed_reply = self.missed_reply, False
        rows = {
            "attempt": np.full(envs, attempt),
            "obs": np.full(self.shape, content.tags_of(attempt), np.float32),
            "must_be_fresh": np.full(envs, must_be_fresh),
        }
        bad = [p for p in ("request", "reply") if self.quarantine and _is_poisoned(attempt, p)]
        if "request" in bad:
            rows["obs"][-1, -1] = np.nan
        tally.poisoned += bool(bad)
        timeout = self.timeout * self.random.choice((0, 0.1, 1, 10, 10))
        try:
            with self.refused_if_halted():
                reply = self.call(self.exchange.ask, rows, timeout=timeout)
        except (shmbuf.Timeout, shmbuf.PeerDied):
            self.missed_reply = True
            raise
        except shmbuf.BadValue as error:
            if "has halted" in str(error):
                raise
            tally.errors += not bad
            self.missed_reply = True
            return
        tally.wrong_replies += (reply["attempt"] != -attempt).any()
        self.count_faults((reply["action"] != -rows["obs"]).any(), reply["action"])
        self.kept = reply["action"], reply["action"].copy()
        tally.replies += 1


class Server(Role):
    """One of them serves, and the other stands by."""

    waits_for, bursts = ("Client",), True

    def prepare(self):
        self.exchange, self.seen, self.requests = self.arena.exchange(), set(), None

    def as_forked_child(self):
        if self.requests is not None:
            with contextlib.suppress(shmbuf.Closed, shmbuf.SchemaError), self.requests as requests:
                requests.reply({"attempt": requests["attempt"], "action": requests["obs"]})
                self.tally.errors += 1
        super().as_forked_child()

    def step(self):
        options = {"at_least": self.random.choice((1, 1, 3)), "wait": self.timeout / 10}
        try:
            with self.call(
                self.exchange.gather, timeout=5 * self.timeout, **options
            ) as self.requests:
                self.check(self.requests)
                if self.random.random() < 1 / 8:
                    time.sleep(0.002)  # so that many clients give up on a request that is taken
                if self.random.random() > 1 / 16:  # or else they are put back
                    self.call(self.requests.reply, self.reply_to(self.requests))
        except shmbuf.Timeout as error:
            if "another process is its server" not in str(error):
                raise
        finally:
            self.requests = None

    def check(self, requests):
        attempts, envs = requests["attempt"], requests.envs
        clients = envs // self.exchange.spec.envs_per_client
        torn = (requests["obs"] != content.tags_of(attempts)[:, None]).any()
        self.count_faults(
            torn or (attempts % (1 << _CLIENT_BITS) != clients).any(), requests["obs"]
        )
        is_new = np.array([env not in self.seen for env in envs.tolist()])
        self.tally.stale_states += ((requests["must_be_fresh"] | is_new) & ~requests.fresh).sum()
        self.seen.update(envs.tolist())

    def reply_to(self, requests):
        action = -requests["obs"]
        if self.quarantine:
            action[_is_poisoned(requests["attempt"], "reply"), 0] = np.nan
        return {"attempt": -requests["attempt"], "action": action}
