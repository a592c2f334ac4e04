"""The sampling options that every adapter takes: one list, one check and one way to draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

from shmbuf import Batch, BatchSpec, Replay, ReplaySpec, SchemaError
from shmbuf.integrations._common import check_specs, refuse_keywords


class SampleOptions(TypedDict, total=False):
    """The options of `BatchSpec`, with the ``uniform`` of `Replay.sample`."""

    n_step: int
    gamma: float
    along: Sequence[str] | None
    beta: float | None
    length: int | None
    burn_in: int
    stride: int
    full: bool
    fields: Sequence[str] | None
    uniform: bool
    threads: int


OPTION_NAMES = tuple(SampleOptions.__annotations__)
_FOR_TRANSITIONS = ("n_step", "gamma", "along")
_FOR_SEQUENCES = ("length", "burn_in", "stride", "full")


class Sampling:
    """Options that a buffer of a given spec allows. It can be pickled.

    Args:
        caller: The public function that was given the options, for error messages.
        spec: That of the buffers to draw from.
        options: Some of `SampleOptions`.
        batch_size: The size to check against the spec's pacing.

    Raises:
        TypeError: An option is unknown.
        SchemaError: An option is out of range, or the buffer was not described for it.
    """

    def __init__(
        self, caller: str, spec: ReplaySpec, options: SampleOptions, batch_size: int = 1
    ) -> None:
        refuse_keywords(caller, options, OPTION_NAMES)
        given: dict[str, Any] = dict(options)
        uniform = given.pop("uniform", False)
        self.options = BatchSpec("replay", batch_size, **given)
        check_specs({"replay": spec, "batches": self.options})
        if uniform not in (False, True):
            raise SchemaError(f"uniform must be True or False, got {uniform!r:.200}")
        if uniform and self.options.beta is not None:
            raise SchemaError("a uniform sample has no weights: give beta or uniform, not both")
        self.uniform = bool(uniform)
        unused = ("uniform", *(_FOR_TRANSITIONS if self.options.length else _FOR_SEQUENCES))
        self._keywords = {n: getattr(self.options, n) for n in OPTION_NAMES if n not in unused}

    def draw(self, replay: Replay, batch_size: int, **keywords: Any) -> Batch:
        """Draws sequences if there is a ``length``, and otherwise transitions.

        ``keywords``, such as ``timeout``, go to the buffer's method and override the options.
        """
        sample: Any = replay.sample_sequences if self.options.length else replay.sample
        batch: Batch = sample(batch_size, uniform=self.uniform, **self._keywords | keywords)
        return batch
