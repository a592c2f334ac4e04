"""Specs and their options behave as any frozen dataclass does."""

import dataclasses
import pickle

import pytest

import shmbuf

FIELDS = {"x": shmbuf.Field(3)}
# Each with a change of its last field.
CASES = [
    (shmbuf.Field(3), {"mutable": True}),
    (shmbuf.Episodes(stack={"x": 2}), {"check_continuity": False}),
    (shmbuf.Priority(), {"samplers": 2}),
    (shmbuf.Pacing(samples_per_insert=1, tolerance=8), {"tolerance": 9}),
    (shmbuf.ReplaySpec(FIELDS, 8), {"max_bytes": "1GiB"}),
    (shmbuf.BatchSpec("replay", 4), {"threads": 2}),
    (shmbuf.RingSpec(FIELDS, envs=3), {"on_bad": "mask"}),
    (shmbuf.WeightsSpec(FIELDS), {"fields": {"y": shmbuf.Field()}}),
    (shmbuf.ExchangeSpec(FIELDS, FIELDS, clients=1), {"envs_per_client": 2}),
]


@pytest.mark.parametrize(("value", "change"), CASES, ids=[type(x).__name__ for x, _ in CASES])
def test_it_is_compared_hashed_and_shown_by_its_fields(value, change):
    same, other = pickle.loads(pickle.dumps(value)), dataclasses.replace(value, **change)
    assert value == same and value != other and len({value, same, other}) == 2
    names = [field.name for field in dataclasses.fields(value)]
    plain = dataclasses.make_dataclass(type(value).__name__, names)(**vars(value))
    assert repr(value) == repr(plain) and value != plain
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, names[0], None)


def test_a_users_dataclass_can_extend_one():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Annealed(shmbuf.Priority):
        steps: int = 1

    assert Annealed() == Annealed() != Annealed(steps=2)
    assert Annealed() != shmbuf.Priority()
