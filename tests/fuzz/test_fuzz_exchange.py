"""A damaged exchange gives a result or one of shmbuf's errors."""

import numpy as np
from exchange_kit import request, specs
from fuzzing import clear_error, each_case, odd_word

import shmbuf
from shmbuf.guard.settings import write_settings


def test_damage_to_an_exchange(tmp_path):
    def case(chance):
        with shmbuf.allocate(None, specs(clients=3, envs=2)) as arena:
            exchange, segment = arena.exchange(), arena._ref.session().segment
            if chance.random() < 0.3:
                write_settings(segment, shmbuf.Guard(dump_dir=tmp_path))

            def damage():
                region = chance.choice(list(segment.layout.buffers["exchange"].regions.values()))
                words = segment.array(region, np.uint64)[:128]
                for at in chance.choices(range(len(words)), k=chance.choice((1, 4, 100))):
                    words[at] = odd_word(chance, int(words[at]))

            def serve():
                with exchange.gather(at_least=2, timeout=0) as requests:
                    assert len(requests.envs) == len(requests.fresh) == len(requests["x"])
                    damage()
                    requests.reply({"y": requests["x"], "tail": requests["tail"]})

            uses = damage, serve, arena.stats, lambda: exchange.ask(request(1, 2), timeout=0)
            for use in chance.choices(uses, k=40):
                with clear_error():
                    use()

    each_case(30, case)
