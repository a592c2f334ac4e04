"""Reads a TOML, YAML or JSON file as plain data, of a bounded size. Nothing in it is run.

A number with a decimal point is kept as the text that was typed. In some countries 100.000 means a
hundred thousand, so the caller must be able to refuse it as ambiguous.
"""

from __future__ import annotations

import io
import math
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from itertools import count, islice, pairwise
from typing import Any

import charset_normalizer
import rapidjson
import tomli
import yaml

from shmbuf.errors import SchemaError

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 24
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 << 20  # of YAML, once its aliases and tags are spelled out

_TOO_DEEP = f"it nests more than {MAX_DEPTH} deep"
_TOO_MANY = f"it holds more than {MAX_VALUES:,} values"
_TOO_LONG = "its aliases or tags expand to more than 4 MiB of text"

# In order of preference, since a spec file is too short to tell code pages apart by their letters.
# cp850 takes any bytes, such as those of a comment in another code page.
_ENCODINGS = {"utf_8": 0, "cp1252": 1, "cp850": 2} | {
    f"utf_{bits}{order}": 3 for bits in (16, 32) for order in ("", "_le", "_be")
}


class _BadLine(Exception):
    """A syntax error. Its arguments are the problem and the number of the line, from 1."""


def read_data(path: str) -> object:
    """The data in a file, or on standard input for ``-``."""
    if path == "-":
        raw = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    else:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise SchemaError("it is larger than 1 MiB, which no spec file needs")
    readings = charset_normalizer.from_bytes(raw, cp_isolation=[*_ENCODINGS], threshold=math.inf)
    decoded = min(readings, key=lambda each: ("\0" in str(each), _ENCODINGS[each.encoding]))
    text = io.StringIO(str(decoded), newline=None).read().replace("\N{NO-BREAK SPACE}", " ")
    if not text.strip():
        raise SchemaError("it is empty")
    form = _SUFFIXES.get(os.path.splitext(path)[1].lower()) or _guessed_form(text)
    try:
        return _plain(_PARSERS[form](text))
    except RecursionError:
        raise SchemaError(_TOO_DEEP) from None
    except SchemaError:
        raise
    except (_BadLine, ValueError, ArithmeticError, yaml.YAMLError) as error:
        if "\0" in text or (b"\0" in raw and "\n" not in text):
            raise SchemaError("it is not text; save it as UTF-8") from None
        problem = _explained(text, *error.args) if isinstance(error, _BadLine) else error
        raise SchemaError(f"it is not valid {form}: {problem}") from None


def _explained(text: str, problem: str, number: int) -> str:
    line = "".join(text.split("\n")[number - 1 : number])
    remedy = ""
    if re.search(r"\d,\d|\d[.' ]\d{3}\b", line):
        remedy = ". Write a thousand as 1000 or 1_000, and a half as 0.5"
    return f"{problem.rstrip('.')}, in line {number}: {line.strip()!r:.100}{remedy}"


def _guessed_form(text: str) -> str:
    lines = (line.strip() for line in text.split("\n"))
    first = next((line for line in lines if line and not line.startswith("#")), "")
    if first.startswith(("{", "//", "/*")):
        return "JSON"
    return "TOML" if re.match(r"\[|[\w.\"' -]+=", first) else "YAML"


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Makes a dict, and refuses a repeated key. JSON and YAML parsers silently keep the last."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise SchemaError(f"the key {key!r:.100} is given twice")
        table[key] = value
    return table


def _toml(text: str) -> object:
    if text.count(".") > MAX_VALUES:  # each dot in a key makes a table, which costs a kilobyte
        raise SchemaError(_TOO_MANY)
    headers = (line for line in text.split("\n") if line.lstrip().startswith("["))
    if any(header.count(".") > 100 for header in headers):  # the parser walks them for each key
        raise SchemaError(_TOO_DEEP)
    try:
        return tomli.loads(text, parse_float=Decimal)
    except tomli.TOMLDecodeError as error:
        raise _BadLine(error.msg, error.lineno) from None


class _Lines(io.StringIO):
    """Gives a parser one line at a time, to know which line it stopped in."""

    number = 0

    def read(self, size: int | None = -1, /) -> str:
        line = self.readline()
        self.number += bool(line)
        return line


class _JsonDecoder(rapidjson.Decoder):
    def start_object(self) -> list[tuple[str, object]]:
        return []

    def end_object(self, pairs: Any) -> dict[str, object]:
        return _unique(pairs)


def _json(text: str) -> object:
    """Parses JSON, and allows comments and trailing commas."""
    decode = _JsonDecoder(
        number_mode=rapidjson.NM_DECIMAL | rapidjson.NM_NAN,
        parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS,
    )
    lines = _Lines(text.rstrip() + "/**/")  # which ends a last comment that was left open
    try:
        return decode(lines)
    except rapidjson.JSONDecodeError as error:
        raise _BadLine(str(error), lines.number) from None


def _yaml(text: str) -> object:
    try:
        return _yaml_document(text)
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        if "".join(text.split("\n")[number - 1 : number]).lstrip(" ").startswith("\t"):
            raise ValueError(f"line {number} is indented with a tab; use spaces") from None
        raise _BadLine(str(error.problem), number) from None


def _yaml_document(text: str) -> object:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    depth = tag_characters = 0
    for number, event in enumerate(yaml.parse(text, loader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or number > 2 * MAX_VALUES:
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


class _YamlData:
    """Turns YAML nodes into plain data, in which each scalar stays the text that was typed.

    YAML 1.1 would read 010 as eight, and a field called ``on`` as True.
    """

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
        for (_, before), (key, value) in pairwise(node.value):
            if value.value == "" and _is_one_number(before, key):
                raise SchemaError(
                    f"line {key.start_mark.line + 1}: the comma in {before.value:.50},"
                    f"{key.value:.50} ends the value; write a thousand as 1000, and a half as 0.5"
                )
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


def _is_one_number(before: yaml.Node, after: yaml.Node) -> bool:
    """Whether two scalars were typed as one number with a comma in it."""
    return (
        isinstance(before, yaml.ScalarNode)
        and isinstance(after, yaml.ScalarNode)
        and after.start_mark.line == before.end_mark.line
        and (before.value[-1:] + after.value[:1]).isdigit()
    )


def _plain(data: object) -> object:
    """Checks the extent of the data, and turns each decimal number back into its text."""
    counter = count(1)

    def visit(value: object, depth: int) -> object:
        if depth > MAX_DEPTH or next(counter) > MAX_VALUES:
            raise SchemaError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
        if isinstance(value, dict):
            return {key: visit(part, depth + 1) for key, part in value.items()}
        if isinstance(value, list):
            return [visit(part, depth + 1) for part in value]
        if isinstance(value, int) and value.bit_length() > 1024:
            raise SchemaError("it holds a number of over 300 digits")
        return str(value) if isinstance(value, Decimal) else value

    return visit(data, 0)


_SUFFIXES = {".toml": "TOML", ".yaml": "YAML", ".yml": "YAML", ".json": "JSON"}
_PARSERS: dict[str, Callable[[str], object]] = {"TOML": _toml, "YAML": _yaml, "JSON": _json}
