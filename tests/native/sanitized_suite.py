"""Runs pytest against a copy of the extension built with AddressSanitizer and UBSan.

Arguments go to pytest, in place of the default selection. Reports are gathered from every process,
since a test that kills its children would not notice one of them aborting.
"""

import subprocess
import sys

from private_build import compile_extension, copy_project, environment_for

FLAGS = (
    "-g -fno-omit-frame-pointer -fno-wrapv -fsanitize=address,undefined -fno-sanitize-recover=all"
)

LEFT_OUT = {
    "tests/integrations": "they spend their time importing and running other libraries",
    "tests/kernel": "they boot a virtual machine",
    "tests/budget": "they measure or cap memory, which the sanitizer's shadow upsets",
    "tests/crash": "they build an extension of their own, or repeat one call many times over",
    "tests/memory": "they measure memory",
    "tests/monitor": "they measure other processes, and hardly reach the C",
    "tests/compat": "they hardly reach the C",
    "tests/stored/test_golden_checkpoints.py": "they import and run other libraries",
    "tests/demo": "it fills memory limits that leave no room for the shadow",
}
_PLUGINS = ("-p", "no:cacheprovider", "-p", "tests.native.settled_forks")
_DEFAULT_OPTIONS = ("-n", "2", "--dist", "worksteal", "-m", "not exhaustive", "--timeout=600")


def library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def main():
    folder = copy_project("sanitized", "tests", "docs", "examples", "bench")
    compile_extension(folder, FLAGS)
    log = f"log_path={folder}/report"
    environment = environment_for(
        folder,
        # The sanitizer must be loaded first, and must find C++'s throw before any extension does.
        LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
        # Python frees little at exit, and the tests expect a MemoryError for an absurd size.
        ASAN_OPTIONS=f"detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0:"
        f"quarantine_size_mb=16:{log}",
        UBSAN_OPTIONS=f"print_stacktrace=1:{log}",
        PYTHONMALLOC="malloc",  # so that a reference too few is a use after free
    )
    selection = sys.argv[1:] or [*_DEFAULT_OPTIONS, *(f"--ignore={path}" for path in LEFT_OUT)]
    command = [sys.executable, "-m", "pytest", "-q", *_PLUGINS, *selection]
    status = subprocess.run(command, cwd=folder, env=environment).returncode
    logs = [file.read_text(errors="replace") for file in folder.glob("report.*")]
    reports = [text for text in logs if "ERROR" in text or "runtime error" in text]
    print(*reports, f"{len(reports)} sanitizer report(s)", sep="\n")
    return int(bool(status or reports))


if __name__ == "__main__":
    sys.exit(main())
