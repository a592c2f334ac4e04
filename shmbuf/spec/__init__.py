"""Descriptions of buffers and their byte layout. Nothing here does I/O."""

from shmbuf.spec.fields import Field, fields_like
from shmbuf.spec.options import Episodes, Pacing, Priority
from shmbuf.spec.presets import appo, offpolicy
from shmbuf.spec.specs import BatchSpec, ReplaySpec, RingSpec, Spec, Specs, WeightsSpec

__all__ = [
    "BatchSpec",
    "Episodes",
    "Field",
    "Pacing",
    "Priority",
    "ReplaySpec",
    "RingSpec",
    "Spec",
    "Specs",
    "WeightsSpec",
    "appo",
    "fields_like",
    "offpolicy",
]
