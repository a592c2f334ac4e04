"""shmbuf's objects as dicts and lists, so that those of two versions can be compared."""

import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

import shmbuf

_SCALARS = (type(None), bool, int, float, str, bytes)
# What a Mapping, a Sequence or an exception brings along.
_INHERITED = {"get", "items", "keys", "values", "count", "index"}


def is_shmbufs(value):
    return type(value).__module__.partition(".")[0] == "shmbuf"


def _public_name(kind):
    """An internal subclass goes by the name of its public base."""
    names = [base.__name__ for base in kind.__mro__]
    return next((name for name in names if name in shmbuf.__all__), names[0])


def plain(value):
    """An object of shmbuf's becomes a dict of its class's name, contents and public attributes."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) or hasattr(value, "numpy"):
        array = np.array(value if isinstance(value, np.ndarray) else value.numpy())
        bits = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
        return {"dtype": bits.dtype.name, "shape": list(bits.shape), "bytes": bits.tobytes()}
    if isinstance(value, os.PathLike | np.dtype):
        return str(value)
    contents = None
    if isinstance(value, Mapping):
        contents = {key: plain(item) for key, item in value.items()}
    elif isinstance(value, Sequence | Iterator):
        contents = [plain(item) for item in value]
    elif not is_shmbufs(value):
        raise TypeError(f"a {type(value).__name__} has no plain form")
    names = [name for name in dir(value) if name[0] != "_" and name not in _INHERITED]
    attributes = {name: getattr(value, name) for name in names if is_shmbufs(value)}
    attributes = {name: plain(item) for name, item in attributes.items() if not callable(item)}
    if not attributes and contents is not None:
        return contents
    return {"class": _public_name(type(value)), "contents": contents, **attributes}


def differences(old, new, path="the result"):
    """Where ``new`` is not ``old``. Only a dict may have gained something."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from differences(old[key], new[key], f"{path}[{key!r}]")
            else:
                yield f"{path} has lost {key!r}"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif not _same(old, new):
        yield f"{path} was {old!r:.300} and is {new!r:.300}"


def _same(old, new):
    return type(old) is type(new) and repr(old) == repr(new)


def assert_unchanged(old, new):
    found = list(differences(old, new))
    assert not found, "\n".join(found[:20])


def outline(value):
    """The keys of a plain value, without the figures that vary from run to run."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"each": outline(value[0])}
    return None
