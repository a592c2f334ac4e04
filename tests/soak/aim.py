"""Has a process strike itself at a random moment inside one of its calls.

A signal from outside mostly finds its victim waiting for a processor, or checking. So the campaign
only leaves an order in the tally. The victim sets a timer of the kernel, which can send any signal
at any instruction, to a random part of the time that the call took before.
"""

import ctypes
import time
import zlib

_LIBRARY = ctypes.CDLL("librt.so.1", use_errno=True)
_FIRST_GUESS_SECONDS = 0.001
# A whole step is mostly checks, so the calls inside it get most of the faults.
_CHANCES, _USUAL_CHANCE = {"step": 0.15, "join": 0.25}, 0.6


class _Event(ctypes.Structure):
    _fields_ = [("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("rest", ctypes.c_int * 13)]


def _signal_after(number, seconds):
    timer, times = ctypes.c_void_p(), (ctypes.c_long * 4)()
    times[2:] = divmod(1 + int(seconds * 1e9), 10**9)
    event = _Event(signal=number)
    if _LIBRARY.timer_create(
        time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)
    ) or _LIBRARY.timer_settime(timer, 0, times, None):
        raise OSError(ctypes.get_errno(), "no timer")


class Aim:
    def __init__(self, tally, random):
        self.tally, self.random = tally, random

    def call(self, function, *arguments, **options):
        tally, name = self.tally, function.__name__
        entry = zlib.crc32(name.encode()) % len(tally.seconds)
        started = time.thread_time()
        if (number := tally.order) and self.random.random() < _CHANCES.get(name, _USUAL_CHANCE):
            delay = self.random.random() * (tally.seconds[entry] or _FIRST_GUESS_SECONDS)
            tally.order = 0
            _signal_after(number, delay)
        result = function(*arguments, **options)
        tally.seconds[entry] = time.thread_time() - started
        return result
