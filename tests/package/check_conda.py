"""Builds the checkout with conda-forge's Python, and runs the demo there.

Its 3.12.3 was built against old C headers, and lacks os.O_TMPFILE and fcntl.F_OFD_*. Name other
versions to try those.
"""

import sys
import tempfile
from pathlib import Path

from check_package import ROOT, check_install
from conda_python import conda_python

if __name__ == "__main__":
    for version in sys.argv[1:] or ["3.12.3"]:
        with tempfile.TemporaryDirectory() as scratch:
            print(check_install(Path(scratch, "checkout"), version, ROOT, find=conda_python))
