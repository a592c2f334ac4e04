"""The "shmbuf" logger. Most actors never log, so `logging` is imported at the first message."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shmbuf.support.forking import importing

if TYPE_CHECKING:
    from logging import Logger


def logger() -> Logger:
    with importing:
        import logging

    return logging.getLogger("shmbuf")
