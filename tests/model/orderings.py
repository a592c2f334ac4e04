"""Finds every memory ordering in the C, and holds them against the table in orderings.txt.

On x86 most orderings compile to nothing, so no run can show that one has gone. The table does.
Run this file to rewrite it after a deliberate change.
"""

import difflib
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
TABLE = Path(__file__).with_suffix(".txt")
_HEADING = """\
# Every memory ordering in the C that is stronger than relaxed, by function and in order.
# `python tests/model/orderings.py` writes this file. Review a change to it as one to a protocol.
"""

_COMMENT_OR_TEXT = re.compile(r"""/\*.*?\*/|//[^\n]*|"(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])'""", re.S)
_LABEL = re.compile(r"/\* \[([a-z][a-z -]+)\]")
_SCOPE = re.compile(r"^(?:#define |(?=[A-Za-z_]).*?)\b(?!__attribute__|target\b)(\w+)\(", re.M)
_PRIMITIVES = (
    r"(?:memory_order_|__ATOMIC_)(?!(?i:relaxed))\w+",
    # Without _explicit, these are sequentially consistent.
    r"atomic_(?:load|store|exchange|fetch_[a-z]+|compare_exchange_[a-z]+|flag_[a-z_]+)"
    r"(?<!_explicit)(?=\()",
    r"(?:\w*fence\w*|__sync_\w+|__asm__)(?=[ (])",
)
_FULL = re.compile("seq_cst|acq_rel|^atomic_(?!thread|signal)", re.I)


class Ordering(NamedTuple):
    function: str
    operation: str
    label: str | None

    @property
    def sides(self):
        full = _FULL.search(self.operation)
        return {side for side in ("acquire", "release") if full or side in self.operation.lower()}

    def __str__(self):
        return self.operation + (f" [{self.label}]" if self.label else "")


def read_sources():
    return [path.read_text() for path in sorted((ROOT / "shmbuf").rglob("*.[ch]"))]


def code_of(text):
    """The text with its comments and literals blanked, so that every offset stays."""
    return _COMMENT_OR_TEXT.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)


def _ordering_macros(codes):
    primitive = re.compile(rf"\b(?:{'|'.join(_PRIMITIVES)})")
    macros = (re.findall(r"^#define (\w+)\(((?:.*\\\n)*.*)", code, re.M) for code in codes)
    return {name for found in macros for name, body in found if primitive.search(body)}


class Finder:
    def __init__(self, sources):
        self.macros = _ordering_macros(map(code_of, sources))
        calls = [rf"{name}(?=\()" for name in sorted(self.macros)]
        self._pattern = re.compile(rf"\b(?:{'|'.join([*calls, *_PRIMITIVES])})")

    def find(self, text):
        code = code_of(text)
        scopes = list(_SCOPE.finditer(code))
        for found in self._pattern.finditer(code):
            scope = [each for each in scopes if each.start() <= found.start()][-1]
            if scope.start(1) != found.start():  # or it is being defined here
                statement_end = re.compile(r"[;{].*|$(?!\n +\S)", re.M).search(code, found.end())
                label = _LABEL.search(text, found.start(), statement_end.end())
                yield Ordering(scope[1], found[0], label and label[1])


def table_of(files):
    """``files`` has each file's orderings. No path is in the table, so files may move."""
    lines = []
    for orderings in files:
        by_function = defaultdict(list)
        for ordering in orderings:
            by_function[ordering.function].append(str(ordering))
        lines += [f"{name}: {', '.join(each)}\n" for name, each in by_function.items()]
    return _HEADING + "".join(sorted(lines))


def departures(files):
    """How the C differs from the table, and what to do about it. Empty if it does not."""
    lines = difflib.ndiff(TABLE.read_text().splitlines(), table_of(files).splitlines())
    changed = "\n".join(line for line in lines if line[0] in "+-")
    return changed and (
        f"The memory orderings in the C (+) are not those of {TABLE.name} (-):\n{changed}\n"
        "If one was lost or weakened, put it back. If the change is meant, or a function was "
        "renamed, run `python tests/model/orderings.py` and commit the table."
    )


def labelling_faults(files, macros):
    """An explicit acquire or release needs a label, and a label needs both."""
    sides_of, faults = defaultdict(set), []
    for ordering in (ordering for orderings in files for ordering in orderings):
        implicit = ordering.operation.startswith("atomic_")
        if ordering.label:
            sides_of[ordering.label] |= ordering.sides
        elif ordering.sides and not implicit and ordering.function not in macros:
            faults.append(f"{ordering.operation} in {ordering.function} has no label")
    for label, sides in sides_of.items():
        faults += [f"[{label}] has no {side}" for side in {"acquire", "release"} - sides]
    return faults


if __name__ == "__main__":
    sources = read_sources()
    TABLE.write_text(table_of(map(Finder(sources).find, sources)))
