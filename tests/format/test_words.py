"""The C and shmbuf/format agree on every shared word, size and flag."""

import re
import subprocess
from pathlib import Path

from shmbuf.format import words

PACKAGE = Path(words.__file__).parents[1]


def test_the_c_has_the_same_values(tmp_path):
    source, program = Path(__file__).with_name("words.c"), tmp_path / "words"
    headers = source.resolve().parents[2] / "shmbuf" / "_native"
    flags = "-std=c11", "-D_GNU_SOURCE", f"-iquote{headers}"
    subprocess.run(["gcc", *flags, source, "-o", program], check=True)
    lines = subprocess.check_output([program], text=True).splitlines()
    values = {name: int(value) for name, value in map(str.split, lines)}
    assert len(values) > 50
    assert {name: getattr(words, name) for name in values} == values


def test_no_other_python_module_defines_one_of_them():
    names = "|".join(name for name in vars(words) if name.isupper())
    defining = [
        path.name
        for path in PACKAGE.rglob("*.py")
        if re.search(rf"^({names}) = ", path.read_text(), re.M)
    ]
    # That script cannot import shmbuf, and its own test compares its copies.
    assert sorted(defining) == ["cleanup_process.py", "words.py"]


def test_no_two_words_of_a_buffers_control_block_overlap():
    block = re.search(r"^DATA_SIGNAL.*?\n\n", Path(words.__file__).read_text(), re.S | re.M)[0]
    indices = [int(index) for index in re.findall(r"= (\d+)", block)]
    assert len(set(indices)) == len(indices) and max(indices) < words.CONTROL_BYTES // 8
