"""Linux's own constants, by number.

Python defines each only if the C headers that it was built against did, and those can be much
older than the kernel that it runs on: several of conda-forge's builds lack most of these.
"""

import os

O_TMPFILE = 0o20000000 | os.O_DIRECTORY

CLOCK_BOOTTIME = 7

F_OFD_GETLK = 36
F_OFD_SETLK = 37

MSG_NOSIGNAL = 0x4000

MADV_REMOVE = 9
MADV_NOHUGEPAGE = 15
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25
