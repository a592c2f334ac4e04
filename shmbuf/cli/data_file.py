"""Reads a TOML, YAML or JSON file as plain data, within stated bounds. Nothing in it is run."""

from __future__ import annotations

import json
import os
import re
import sys
import tomllib
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import Any

import rapidjson
import yaml
from bs4.dammit import UnicodeDammit

from shmbuf.errors import SchemaError

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 24
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 << 20  # of YAML, once its aliases and tags are spelled out

_TOO_DEEP = f"it nests more than {MAX_DEPTH} deep"
_TOO_MANY = f"it holds more than {MAX_VALUES:,} values"
_TOO_LONG = "its aliases or tags expand to more than 4 MiB of text"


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
        if "\0" in text:
            raise SchemaError("it is not text; save it as UTF-8") from None
        raise SchemaError(f"it is not valid {form}: {error}") from None
    _check_extent(data)
    return data


def _decoded(raw: bytes) -> str:
    """UTF-8, or what Windows tools write: UTF-16, or a code page."""
    encodings = [json.detect_encoding(raw), "windows-1252"]
    text = UnicodeDammit(raw, user_encodings=encodings).unicode_markup or ""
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


_TOML_PART = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""


def _toml(text: str) -> object:
    # tomllib takes quadratic time over a dotted key, and a kilobyte for each table that keys name.
    if re.search(rf"(?:\.[ \t]*+{_TOML_PART}[ \t]*+){{{MAX_DEPTH}}}", text):
        raise SchemaError(_TOO_DEEP)
    tables: dict[tuple[int, str], int] = {}
    section = 0
    for key in re.finditer(rf"(?m)^[ \t]*+(\[*+)((?:[ \t]*+{_TOML_PART}[ \t]*+\.?)++)", text):
        names = re.findall(_TOML_PART, key[2])
        table = 0 if key[1] else section
        for name in names if key[1] else names[:-1]:
            table = tables.setdefault((table, name), len(tables) + 1)
            if table > MAX_VALUES:
                raise SchemaError(_TOO_MANY)
        section = table if key[1] else section
    return tomllib.loads(text)


class _JsonDecoder(rapidjson.Decoder):
    def start_object(self) -> list[tuple[str, object]]:
        return []

    def end_object(self, pairs: Any) -> dict[str, object]:
        return _unique(pairs)


def _json(text: str) -> object:
    """Comments and trailing commas pass, as in editors' settings."""
    decode = _JsonDecoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)
    try:
        return decode(text + "/**/")  # which ends a last comment that was left open
    except rapidjson.JSONDecodeError as error:
        if not (place := re.fullmatch(r"Parse error at offset (\d+): (.*?)\.?", str(error))):
            raise
        line = text.encode()[: int(place[1])].count(b"\n") + 1
        raise ValueError(f"{place[2]}, in line {line}") from None


def _yaml(text: str) -> object:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    depth = tag_characters = 0
    for count, event in enumerate(yaml.parse(text, loader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or count > 2 * MAX_VALUES:
            raise SchemaError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
        # A %TAG directive's prefix is copied into every tag that uses it.
        tag_characters += len(getattr(event, "tag", "") or "")
        if tag_characters > MAX_CHARACTERS:
            raise SchemaError(_TOO_LONG)
    read = (_YamlData().of(node) for node in yaml.compose_all(text, loader))
    documents = list(islice((document for document in read if document is not None), 2))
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
        self._values = self._characters = 0

    def _text(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise SchemaError(_TOO_LONG)
        return text

    def of(self, node: yaml.Node, depth: int = 0) -> Any:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise SchemaError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
        kind = self._text(node.tag.removeprefix("tag:yaml.org,2002:"))
        if not kind.isalpha():
            line = node.start_mark.line + 1
            raise SchemaError(
                f"line {line} has the tag {node.tag:.100}, but a spec file is data only"
            )
        if isinstance(node, yaml.ScalarNode):
            return None if kind == "null" else self._text(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.of(item, depth + 1) for item in node.value]
        table = _unique((self._key(key), self.of(value, depth + 1)) for key, value in node.value)
        merged = table.pop("<<", [])
        whole: dict[Any, Any] = {}
        for defaults in reversed(merged) if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise SchemaError(f"line {node.start_mark.line + 1}: << merges only tables")
            whole |= defaults
        return whole | table

    def _key(self, node: yaml.Node) -> Hashable:
        if not isinstance(node, yaml.ScalarNode):
            raise SchemaError(f"line {node.start_mark.line + 1}: a key must be a name")
        return self._text(node.value)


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
