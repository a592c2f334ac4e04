"""The public interface of whichever shmbuf is imported, as plain values."""

import importlib
import inspect
import runpy
from unittest import mock

import click

MODULES = (
    *("shmbuf", "shmbuf.testing"),
    *(f"shmbuf.compat.{name}" for name in ("green", "rllib", "unilab")),
    *(f"shmbuf.integrations.{name}" for name in ("gymnasium", "ray", "sb3", "torch", "torchrl")),
)
# These are returned to users, so their constructors are internal.
RETURNED = {
    *("Arena", "Batch", "Batches", "Minibatches", "Replay", "Ring", "Slot", "Weights", "Plan"),
    *("Limit", "Stats", "BufferStats", "GuardStats", "Peer", "GuardEvent", "StepStats"),
    *("Pool", "Shard", "TensorBatch"),
}
_PROTOCOLS = {
    f"__{name}__"
    for name in "bool call contains enter exit getitem iter len next setitem".split()  # noqa: SIM905
}


def _is_ours(thing):
    return thing.__module__.partition(".")[0] == "shmbuf"


def arguments_of(function):
    """Each argument's default, and its place if it can be passed by place."""
    arguments = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            arguments[parameter.kind.description] = {}
            continue
        # A native method's self is positional only, and nobody passes self by name.
        unnamed = parameter.kind is parameter.POSITIONAL_ONLY and parameter.name != "self"
        name = place if unnamed else parameter.name
        arguments[name] = described = {}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            described["place"] = place
        if parameter.default is not parameter.empty:
            described["default"] = repr(parameter.default)
    return arguments


def _member(kind, name):
    member = inspect.getattr_static(kind, name, None)
    if inspect.isroutine(member) and name not in _PROTOCOLS and callable(getattr(kind, name)):
        try:
            return {"arguments": arguments_of(getattr(kind, name))}
        except ValueError:
            return {}
    return {"can be set": True} if isinstance(member, property) and member.fset else {}


def _class(kind, public):
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    described = {
        "bases": {base.__name__: {} for base in kind.__mro__ if base in public or base not in ours},
        "members": {
            name: _member(kind, name) for name in names if name[0] != "_" or name in _PROTOCOLS
        },
    }
    del described["bases"]["object"]
    if kind.__name__ not in RETURNED and inspect.isfunction(kind.__init__):
        described["arguments"] = arguments_of(kind)
    return described


def names_in(module_name):
    module = importlib.import_module(module_name)
    public = {name: getattr(module, name) for name in module.__all__}
    return {
        name: _class(thing, list(public.values()))
        if inspect.isclass(thing)
        else {"arguments": arguments_of(thing)}
        for name, thing in public.items()
    }


def commands():
    """Takes the command from ``python -m shmbuf`` as it starts, wherever it is defined."""
    with mock.patch.object(click.Command, "main", autospec=True) as main:
        runpy.run_module("shmbuf", run_name="__main__")
    return _command(main.call_args.args[0])


def _command(command):
    context, flags, places = click.Context(command), {}, iter(range(len(command.params)))
    for parameter in command.params:
        facts = parameter.to_info_dict()
        described = {name: repr(facts.get(name)) for name in ("nargs", "multiple", "is_flag")}
        described["choices"] = {choice: {} for choice in facts["type"].get("choices", ())}
        if not parameter.required:
            described["default"] = repr(facts["default"])
        if isinstance(parameter, click.Argument):
            flags[next(places)] = described
        elif not parameter.hidden:
            flags |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], described)
    names = command.list_commands(context) if isinstance(command, click.Group) else ()
    names = {*names, *getattr(command, "commands", ())}
    below = {name: _command(command.get_command(context, name)) for name in names}
    return {"arguments": flags, "commands": below}


def new_demands(old, new, path=""):
    """The arguments without a default that were not there before."""
    for key, item in new.items():
        if key == "arguments":
            added = item.keys() - old.get(key, item).keys()
            demanded = [name for name in added if "default" not in item[name]]
            yield from (f"{path} needs {name}" for name in demanded if "variadic" not in str(name))
        elif isinstance(item, dict) and key in old:
            yield from new_demands(old[key], item, f"{path}/{key}")
