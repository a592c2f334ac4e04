"""Reads a TOML, YAML or JSON file as plain data, within stated bounds. Nothing in it is run."""

from __future__ import annotations

import codecs
import json
import os
import re
import sys
import tomllib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import yaml

from shmbuf.errors import SchemaError

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 24
MAX_VALUES = 100_000

_TOO_DEEP = f"it nests more than {MAX_DEPTH} deep"
_TOO_MANY = f"it holds more than {MAX_VALUES:,} values"


def read_data(path: str) -> object:
    """The data in a file, or on standard input for ``-``."""
    if path == "-":
        raw = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    else:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise SchemaError("it is larger than 1 MiB, which no spec file needs")
    text = _unpasted(_decoded(raw))
    if not text.strip():
        raise SchemaError("it is empty")
    form = _SUFFIXES.get(os.path.splitext(path)[1].lower()) or _guessed_form(text)
    try:
        data = _PARSERS[form](text)
    except RecursionError:
        raise SchemaError(_TOO_DEEP) from None
    except SchemaError:
        raise
    except yaml.MarkedYAMLError as error:
        raise SchemaError(f"it is not valid YAML: {_yaml_problem(error, text)}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise SchemaError(f"it is not valid {form}: {error}") from None
    _check_extent(data)
    return data


def _decoded(raw: bytes) -> str:
    """UTF-8, or what Windows tools write: UTF-16, or a code page."""
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        if b"\0" in raw or raw.startswith(codecs.BOM_UTF8):
            raise SchemaError("it is not text; save it as UTF-8") from None
        text = raw.decode("cp1252", "replace")
    return re.sub(r"\r+\n?", "\n", text).lstrip("\ufeff").rstrip("\x1a")


def _unpasted(text: str) -> str:
    """Drops what copying from a web page brings along, and keeps the line numbers."""
    lines = text.replace("\xa0", " ").rstrip().split("\n")
    if len(lines) > 1 and lines[0].startswith("```") and lines[-1] == "```":
        lines[0] = lines[-1] = ""
    return "\n".join(lines) + "\n"


def _guessed_form(text: str) -> str:
    lines = (line.strip() for line in text.split("\n"))
    first = next((line for line in lines if line and not line.startswith("#")), "")
    if first.startswith(("{", "//", "/*")):
        return "JSON"
    return "TOML" if re.match(r"\[|[\w.\"' -]+=", first) else "YAML"


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """JSON and YAML readers would keep the last of two, and a buffer would vanish unseen."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise SchemaError(f"the key {key!r:.100} is given twice")
        table[key] = value
    return table


def _toml(text: str) -> object:
    # tomllib takes quadratic time over a dotted key, so a long one is refused unread.
    part = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""
    if re.search(rf"(?:\.[ \t]*+{part}[ \t]*+){{{MAX_DEPTH}}}", text):
        raise SchemaError(_TOO_DEEP)
    return tomllib.loads(text)


_JSON_STRING = r'("(?:[^"\\]|\\.?)*+"?)'


def _json(text: str) -> object:
    """Comments and trailing commas pass, as in editors' settings. Blanks keep errors in place."""

    def blanked(match: re.Match[str]) -> str:
        return match[1] or re.sub(r"[^\n]", " ", match[0])

    text = re.sub(_JSON_STRING + r"|//[^\n]*|/\*.*?(?:\*/|\Z)", blanked, text, flags=re.DOTALL)
    text = re.sub(_JSON_STRING + r"|,(?=\s*+[]}])", blanked, text, flags=re.DOTALL)
    return json.loads(text, object_pairs_hook=_unique)


def _yaml(text: str) -> object:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    depth = 0
    for count, event in enumerate(yaml.parse(text, loader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or count > 2 * MAX_VALUES:
            raise SchemaError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
    documents = [_YamlData().of(node) for node in yaml.compose_all(text, loader)]
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise SchemaError("it holds several YAML documents; keep one")
    return documents[0] if documents else None


def _yaml_problem(error: yaml.MarkedYAMLError, text: str) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    if re.match(r" *\t", "".join(text.split("\n")[line : line + 1])):
        return f"line {line + 1} is indented with a tab; use spaces"
    return f"{error.problem}, in line {line + 1}"


class _YamlData:
    """Keeps scalars as typed, since YAML 1.1 reads 010 as eight and a field ``on`` as True."""

    def __init__(self) -> None:
        self._values = 0

    def of(self, node: yaml.Node, depth: int = 0) -> Any:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise SchemaError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
        kind = node.tag.removeprefix("tag:yaml.org,2002:")
        if not kind.isalpha():
            line = node.start_mark.line + 1
            raise SchemaError(f"line {line} has the tag {node.tag}, but a spec file is data only")
        if isinstance(node, yaml.ScalarNode):
            return None if kind == "null" else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.of(item, depth + 1) for item in node.value]
        table = _unique((self._key(key), self.of(value, depth + 1)) for key, value in node.value)
        merged = table.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise SchemaError(f"line {node.start_mark.line + 1}: << merges only tables")
            table = defaults | table
        return table

    def _key(self, node: yaml.Node) -> Hashable:
        if not isinstance(node, yaml.ScalarNode):
            raise SchemaError(f"line {node.start_mark.line + 1}: a key must be a name")
        return str(node.value)


def _check_extent(data: object) -> None:
    level, values = [data], 0
    for _ in range(MAX_DEPTH + 1):
        groups = [
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        ]
        level = [value for group in groups for value in group]  # type: ignore[attr-defined]
        if (values := values + len(level)) > MAX_VALUES:
            raise SchemaError(_TOO_MANY)
        if any(isinstance(value, int) and value.bit_length() > 1024 for value in level):
            raise SchemaError("it holds a number of over 300 digits")
    if level:
        raise SchemaError(_TOO_DEEP)


_SUFFIXES = {".toml": "TOML", ".yaml": "YAML", ".yml": "YAML", ".json": "JSON"}
_PARSERS: dict[str, Callable[[str], object]] = {"TOML": _toml, "YAML": _yaml, "JSON": _json}
