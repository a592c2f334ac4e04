"""The C has exactly the orderings of the table, labelled and paired, and none can go unseen."""

import re

import orderings
import pytest

SOURCES = orderings.read_sources()
FINDER = orderings.Finder(SOURCES)
FILES = [list(FINDER.find(text)) for text in SOURCES]

# What to look for, and each weaker thing to put there. These owe nothing to the finder's patterns.
WEAKENINGS = {
    r"(?<= )\w*fence\w*\([\w ]*\)(?=;|\n)": [""],
    r"(?<!#define )\b(load|store)_(acquire|release)\b": [r"\1_relaxed"],
    r"\bmemory_order_(acquire|release)\b": ["memory_order_relaxed", "memory_order_consume"],
    r"\bmemory_order_(seq_cst|acq_rel)\b": [
        f"memory_order_{weaker}" for weaker in ("relaxed", "acquire", "release")
    ],
    r"\b__ATOMIC_(ACQUIRE|RELEASE|ACQ_REL|SEQ_CST)\b": ["__ATOMIC_RELAXED"],
    r"\batomic_thread_fence\b": ["atomic_signal_fence"],
    r"\b(atomic_(?!\w*(_explicit|fence|init|lock_free)\b)\w+)\(": [r"\1_explicit("],
    r"(?<= )fence_(acquire|release)(?=\(\);)": ["fence_streaming"],
}


def mutants():
    """Each is one file's index, its text with a single edit, and what the edit was."""
    for index, text in enumerate(SOURCES):
        for pattern, replacements in WEAKENINGS.items():
            for found in re.finditer(pattern, orderings.code_of(text)):
                for new in map(found.expand, replacements):
                    line = text[text.rfind("\n", 0, found.start()) : text.find("\n", found.end())]
                    edit = f"{found[0]!r} to {new!r} in {line.strip()!r}"
                    yield index, text[: found.start()] + new + text[found.end() :], edit


def with_file(index, text):
    return [*FILES[:index], list(FINDER.find(text)), *FILES[index + 1 :]]


def test_the_orderings_are_those_of_the_table():
    if departures := orderings.departures(FILES):
        pytest.fail(departures, pytrace=False)


def test_every_ordering_is_labelled_and_paired():
    assert orderings.labelling_faults(FILES, FINDER.macros) == []


def test_deleting_or_weakening_any_one_ordering_is_found():
    table, tried = orderings.table_of(FILES), list(mutants())
    assert len(tried) >= sum(map(len, FILES)) > 40
    assert [edit for *file, edit in tried if orderings.table_of(with_file(*file)) == table] == []


def test_files_may_move_and_be_split():
    whole = "\n".join(reversed(SOURCES))
    parts = re.split(r"(?<=\n}\n)", whole)
    assert orderings.table_of(map(FINDER.find, parts)) == orderings.table_of(FILES)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("fence_acquire(); /* [new] */", "[new] has no release"),
        ("store_release(at,\n        1); /* [new] */", "[new] has no acquire"),
        ("fence_release();\n    fence_acquire(); /* [claim] */", "fence_release in f has no label"),
    ],
)
def test_a_missing_side_or_label_is_found(body, fault):
    added = list(FINDER.find(f"void f(word *at) {{\n    {body}\n}}\n"))
    assert orderings.labelling_faults([*FILES, added], FINDER.macros) == [fault]
    assert "run `python tests/model/orderings.py`" in orderings.departures([*FILES, added])
