"""What the names of a replay buffer's fields say about the step that each one describes."""

import functools
import re
from enum import Enum
from typing import NamedTuple

from shmbuf.spec.fields import Path

Words = tuple[str, ...]

_WORD = re.compile(r"[Nn]ext|tp1|tm1|t1|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[_']$|[^\W_]+")
_OBSERVATIONS = {"o", "ob", "observation", "s", "state"}
# Short names of a next observation, in which "n" stands for next and "p" for prime.
_ABBREVIATIONS = {"ns", "sp", "nob", "nstate", "obsp", "statep"}
_PREDICTIONS = {"a", "act", "action", "value", "prob", "logprob", "logp", "logit", "q", "reward"}
_ENDS = {"d", "done", "terminal", "terminated", "termination", "truncated", "truncation", "timeout"}
_ENDS |= {"term", "trunc", "notdone", "nonterminal"}
_AROUND_ENDS = {"is", "not", "non", "no", "max", "episode", "env", "flag", "float", "mask", "time"}
_AROUND_ENDS |= {"limit", "real", "true"}
_PERHAPS_ENDS = {"mask", "discount", "continue", "cont", "continuation", "bootstrap", "end"}
_REWARDS = {"r", "rew", "reward"}
_KINDS_OF_REWARD = {"int", "intrinsic", "ext", "extrinsic", "aux", "auxiliary", "curiosity"}
_KINDS_OF_REWARD |= {"exploration", "shaped", "shaping", "style", "task"}


class Time(Enum):
    """What a word in a name, such as the "new" of "new_obs", says of the field's time."""

    NEXT = "next", "nxt", "tp1"
    LIKELY_NEXT = "new", "prime", "successor", "after", "t1"
    SECOND = "2", "_", "'"  # may mean the next observation, or just a second one
    FIRST = "0", "1"
    PREVIOUS = "prev", "previous", "last", "old", "before", "tm1"
    PRESENT = "t", "cur", "curr", "current"


class Name(NamedTuple):
    """A field's or a group's name, split into its word for time and its remaining words."""

    time: Time
    stem: Words

    @property
    def is_observation(self) -> bool:
        return bool(self.stem) and self.stem[-1] in _OBSERVATIONS

    @property
    def mentions_observation(self) -> bool:
        return not _OBSERVATIONS.isdisjoint(self.stem)

    @property
    def loose_stem(self) -> Words:
        """The stem, with "obs", "observation" and "state" all spelled alike."""
        return tuple("ob" if word in _OBSERVATIONS else word for word in self.stem)


@functools.lru_cache(4096)
def _words(text: str) -> Words:
    """Splits a name into its words, in lower case and in the singular."""
    words = (word.lower() for word in _WORD.findall(text))
    return tuple(w if w in ("s", "ns", "is", "previous") else w.removesuffix("s") for w in words)


def parse_name(path: Path) -> Name:
    words = tuple(word for part in path for word in _words(part))
    if words and words[-1] in _ABBREVIATIONS:
        return Name(Time.SECOND, (*words[:-1], "ob"))
    for time in Time:
        for place, word in enumerate(words):
            if word in time.value and (word.isalpha() or len(word) > 1 or place == len(words) - 1):
                rest = (*words[:place], *words[place + 1 :])
                return Name(time, tuple(each for each in rest if each != "t"))
    return Name(Time.PRESENT, words)


def is_end_flag(path: Path) -> bool:
    """Whether the name is an end flag's, such as "done", "not_dones" or "TimeLimit.truncated"."""
    words = _words(path[-1])
    if words in (("is", "last"), ("time", "out")):
        return True
    return bool(_ENDS.intersection(words)) and _ENDS.union(_AROUND_ENDS).issuperset(words)


def may_be_end_flag(path: Path) -> bool:
    """Whether the name could be that of an end flag.

    An example is "masks", which is 1 - terminated in some trainers and marks padding in others.
    """
    words = set(_words(path[-1]))
    return bool(words & _PERHAPS_ENDS) and words <= _PERHAPS_ENDS | _AROUND_ENDS | {"bad"}


def is_further_reward(path: Path) -> bool:
    """Whether the name is a reward's, such as "intrinsic_reward".

    "prev_reward" and "reward_to_go" are not rewards of the step itself.
    """
    words = set(_words(path[-1]))
    return bool(words & _REWARDS) and words <= _REWARDS | _KINDS_OF_REWARD


def is_not_observed(path: Path) -> bool:
    """Whether the name is that of something other than an observation.

    Examples are "next_action" and "next_value". They need not equal what the following row has.
    """
    stem = parse_name(path[-1:]).stem
    return not _PREDICTIONS.isdisjoint(stem[-1:]) or is_end_flag(("_".join(stem),))
