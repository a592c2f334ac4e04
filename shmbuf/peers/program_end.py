"""Detects that this program is ending by an error, which its peers should see as a death."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any

from shmbuf.errors import Closed

_SPARE_TOOL_IDS = (4, 3)  # those of `sys.monitoring` that no kind of tool has been given

_tool_id: int | None = None
_child_failed = False


def is_failure(error: BaseException | None) -> bool:
    """Whether an exception counts as a crash. Ctrl-C, `sys.exit` and `Closed` do not."""
    return isinstance(error, Exception) and not isinstance(error, Closed)


def program_failed() -> bool:
    if _child_failed:
        return True
    return not hasattr(sys, "ps1") and is_failure(getattr(sys, "last_value", None))


def watch_child_of_multiprocessing() -> None:
    """Notes the exception that ends a child, which since Python 3.13 is gone by its exit hooks.

    `multiprocessing` has no hook for it, so this asks which exception is being handled at each line
    that it runs around the child's target. No other code is traced, and none is slowed.
    """
    global _child_failed
    monitoring: Any = getattr(sys, "monitoring", None)
    process = sys.modules["multiprocessing.process"]
    if monitoring is None or process.parent_process() is None:
        return
    if (tool := _own_tool_id(monitoring)) is None:
        _child_failed = True  # a false alarm is better than taking a crash for a normal exit
        return
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_globals is vars(process):
            monitoring.set_local_events(tool, frame.f_code, monitoring.events.LINE)
        frame = frame.f_back


def _own_tool_id(monitoring: Any) -> int | None:
    global _tool_id
    for tool in _SPARE_TOOL_IDS:
        if _tool_id is None and monitoring.get_tool(tool) is None:
            monitoring.use_tool_id(tool, "shmbuf")
            monitoring.register_callback(tool, monitoring.events.LINE, _note_exception)
            _tool_id = tool
    return _tool_id


def _note_exception(code: object, line: int) -> None:
    """Records an exception that the traced frame has caught.

    One that the parent was handling when it forked was caught elsewhere, and is ignored.
    """
    global _child_failed
    error = sys.exception()
    if error and error.__traceback__ and error.__traceback__.tb_frame is sys._getframe(1):
        _child_failed = _child_failed or is_failure(error)


def _start_anew() -> None:
    global _child_failed
    _child_failed = False


os.register_at_fork(after_in_child=_start_anew)
