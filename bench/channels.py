"""Ways to hand a number to another process and wake it.

A channel is made before the fork. `sender` and `receiver` are called in the process that uses
them, and give what they open to ``stack``.
"""

import ctypes
import mmap
import os
import secrets
import tempfile
from pathlib import Path

import shmbuf
from bench.run import OURS, allocate
from bench.workers import FORK


def ring_specs(words):
    return {"ring": shmbuf.RingSpec({"words": shmbuf.Field(words, "int64")}, slots=2)}


class Ring:
    """The number is the last word of a slot, and both leases are taken and ended on the clock."""

    name = OURS

    def __init__(self, stack, words=1):
        self._arena = stack.enter_context(allocate(ring_specs(words)))

    def _ring(self, stack):
        return stack.enter_context(shmbuf.attach(self._arena.name)).ring()

    def sender(self, stack):
        write = self._ring(stack).write

        def send(number):
            with write(clear=False) as slot:
                slot["words"][-1] = number

        return send

    def receiver(self, stack):
        read = self._ring(stack).read

        def receive():
            with read() as slot:
                return slot["words"][-1]

        return receive


class Semaphore:
    """A post and a wait, and one shared word. Nothing says who holds what."""

    name, module, quick = "POSIX semaphore", "posix_ipc", True

    def __init__(self, stack):
        import posix_ipc

        self._semaphore = posix_ipc.Semaphore(None, posix_ipc.O_CREX)
        self._semaphore.unlink()
        stack.callback(self._semaphore.close)
        self._word = memoryview(mmap.mmap(-1, 8)).cast("q")

    def sender(self, stack):
        word, release = self._word, self._semaphore.release

        def send(number):
            word[0] = number
            release()

        return send

    def receiver(self, stack):
        word, acquire = self._word, self._semaphore.acquire

        def receive():
            acquire()
            return word[0]

        return receive


class Queue:
    name, module, quick = "multiprocessing.Queue", "multiprocessing", True

    def __init__(self, stack):
        self._queue = FORK.Queue()

    def sender(self, stack):
        return self._queue.put

    def receiver(self, stack):
        return self._queue.get


class FasterFifo(Queue):
    """With plain bytes in place of its default, pickle."""

    name, module, quick = "faster-fifo", "faster_fifo", False

    def __init__(self, stack):
        import faster_fifo

        self._queue = faster_fifo.Queue(
            1 << 16,
            loads=lambda message: int.from_bytes(message),
            dumps=lambda number: number.to_bytes(8),
        )


class Iceoryx:
    """Publish-subscribe carries the number and an event wakes the reader, who would else poll."""

    name, module, quick = "iceoryx2", "iceoryx2", False

    def __init__(self, stack):
        self._root = stack.enter_context(tempfile.TemporaryDirectory(prefix="iox", dir="/tmp"))
        self._prefix = f"b{secrets.token_hex(4)}_"
        stack.callback(self._remove_segments)

    def _remove_segments(self):
        for path in Path("/dev/shm").glob(f"{self._prefix}*"):
            os.unlink(path)

    def _services(self):
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.root_path = iox.Path.new(self._root)
        config.global_cfg.prefix = iox.FileName.new(self._prefix)
        builder = iox.NodeBuilder.new().signal_handling_mode(iox.SignalHandlingMode.Disabled)
        self._node = node = builder.config(config).create(iox.ServiceType.Ipc)
        name = iox.ServiceName.new("numbers")
        return (
            node.service_builder(name).publish_subscribe(ctypes.c_int64).open_or_create(),
            node.service_builder(name).event().open_or_create(),
        )

    def sender(self, stack):
        numbers, events = self._services()
        loan = numbers.publisher_builder().create().loan_uninit
        notify = events.notifier_builder().create().notify

        def send(number):
            loan().write_payload(ctypes.c_int64(number)).send()
            notify()

        return send

    def receiver(self, stack):
        numbers, events = self._services()
        take = numbers.subscriber_builder().create().receive
        wait = events.listener_builder().create().blocking_wait

        def receive():
            while (sample := take()) is None:
                wait()
            return sample.payload().contents.value

        return receive


PEERS = (Semaphore, Queue, FasterFifo, Iceoryx)
