"""Checks the public docstrings for what ruff cannot see, and runs their examples.

ruff goes by files, so it misses public names in internal modules, native methods, the arguments of
dataclasses, and a function that has no `Args:` section at all.
"""

import dataclasses
import doctest
import functools
import inspect
import pydoc
import re
from importlib import import_module

import numpy as np
import pytest
from test_docs import PUBLIC_MODULES, public_members

import shmbuf
from shmbuf.buffers.exchange.handle import Exchange
from shmbuf.buffers.exchange.state import Requests
from shmbuf.buffers.replay.cursor import Cursor
from shmbuf.buffers.replay.export import Export

# Calls return these, and no module exports them.
UNEXPORTED = (Cursor, Exchange, Export, Requests)
# Users get these from calls, so their constructors are internal.
NOT_CONSTRUCTED = {
    *(kind.__name__ for kind in UNEXPORTED),
    *("Arena", "Batch", "Batches", "Minibatches", "Plan", "Replay", "Ring", "Slot", "Weights"),
    *("Pool", "TensorBatch"),
}
CORE_MODULES = ("shmbuf", "shmbuf.adapter", "shmbuf.testing")


def with_members(values):
    """Yields the name and the object of each value, and of each method and property of a class."""
    for value in values:
        if inspect.isclass(value) or inspect.isroutine(value):
            yield value.__name__, value
        for name in sorted(public_members(value)) if inspect.isclass(value) else ():
            member = getattr(value, name, None)
            if inspect.isroutine(member) or isinstance(member, property):
                yield f"{value.__name__}.{name}", member


def public_objects(module):
    exported = [getattr(module, name) for name in module.__all__]
    return dict(with_members([*exported, *(UNEXPORTED if module is shmbuf else ())]))


def described(docstring, *sections):
    """Returns the names that have an entry in those sections."""
    bodies = re.findall(rf"^(?:{'|'.join(sections)}):\n((?: +.*\n?)+)", docstring, re.M)
    return set(re.findall(r"^    \**(\w+): \S", "\n".join(bodies), re.M))


def parameters(value):
    if inspect.isclass(value) and (
        value.__name__ in NOT_CONSTRUCTED or issubclass(value, Exception)
    ):
        return set()
    if inspect.isclass(value) and inspect.isfunction(value.__init__):
        value = value.__init__  # TorchRL's metaclass has a signature of its own
    return set(inspect.signature(value).parameters) - {"self", "cls"}


def gaps(value):
    """Lists what the docstring of a class, a function or a property lacks."""
    if not (docstring := inspect.cleandoc(value.__doc__ or "")):
        return ["a docstring"]
    if isinstance(value, property | functools.cached_property):
        return []
    sections = ("Args", "Attributes") if dataclasses.is_dataclass(value) else ("Args",)
    found = sorted(parameters(value) - described(docstring, *sections))
    found += [f"{name} is no argument" for name in described(docstring, "Args") - parameters(value)]
    result = "" if inspect.isclass(value) else getattr(value, "__annotations__", {}).get("return")
    has_result = result not in (None, "", "None", "NoReturn", "Iterator[None]")
    if has_result and not re.search(r"^(Returns|Yields):$", docstring, re.M):
        found.append("its result")
    return found


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (".integrations." in name))
        for name in dict.fromkeys([*CORE_MODULES, *PUBLIC_MODULES])
    ],
)
def test_each_public_docstring_has_the_arguments_and_the_result(name):
    objects = public_objects(pytest.importorskip(name, exc_type=ModuleNotFoundError))
    assert objects
    assert {name: found for name, value in objects.items() if (found := gaps(value))} == {}


def test_gaps_are_found():
    def scale(values, factor) -> list:
        """Scales values.

        Args:
            values: The values.
            times: The factor.
        """

    assert gaps(scale) == ["factor", "times is no argument", "its result"]
    assert gaps(lambda: None) == ["a docstring"]


EXAMPLES = {
    name: value
    for module in CORE_MODULES
    for name, value in public_objects(import_module(module)).items()
    if ">>>" in (value.__doc__ or "")
}


def test_the_main_calls_have_examples():
    assert EXAMPLES.keys() >= {
        *("allocate", "attach", "restore", "plan", "Arena.checkpoint", "Arena.batches"),
        *("ReplaySpec", "BatchSpec", "RingSpec", "WeightsSpec", "ExchangeSpec"),
        *("Replay.add", "Replay.sample", "Ring.write", "Ring.read"),
        *("Weights.publish", "Weights.read_into", "Exchange.ask", "Exchange.gather"),
    }


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, report = {"shmbuf": shmbuf, "np": np}, []
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(EXAMPLES[name]), names, name, None, 0)
    result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert result.attempted and not result.failed, "".join(report)


def test_help_shows_the_native_add_as_a_method_with_its_docstring():
    shown = pydoc.render_doc(shmbuf.Replay.add, renderer=pydoc.plaintext)
    assert "rows, *, valid=None, priority=None, timeout=None)" in shown
    assert "Args:" in shown and "Example:" in shown
