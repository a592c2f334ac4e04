"""Processes that last for a whole benchmark, so that no turn pays for starting one."""

import contextlib
import multiprocessing
import os
import time
import traceback

CORES = sorted(os.sched_getaffinity(0))
FORK = multiprocessing.get_context("fork")
PATIENCE_SECONDS = 300


def pin(core):
    """Holds this process's threads to the core of that number, or with None frees them."""
    allowed = CORES if core is None else [CORES[-1 - core % len(CORES)]]
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), allowed)


def _serve(pipe, parents_end, job, arguments, core):
    parents_end.close()
    pin(core)
    try:
        with contextlib.contextmanager(job)(*arguments) as answer:
            pipe.send((None, None))
            while (question := pipe.recv()) is not None:
                pipe.send((answer(*question), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


class Worker:
    """Runs ``job``, a generator that sets up and then yields the function that answers `ask`."""

    def __init__(self, job, *arguments, core=None, context=FORK):
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self._pipe, job, arguments, core), daemon=True
        )
        self._process.start()
        theirs.close()

    def __enter__(self):
        self.answer()
        return self

    def tell(self, *question):
        self._pipe.send(question)

    def answer(self):
        assert self._pipe.poll(PATIENCE_SECONDS), "a worker did not answer"
        result, failure = self._pipe.recv()
        assert failure is None, f"a worker failed:\n{failure}"
        return result

    def ask(self, *question):
        self.tell(*question)
        return self.answer()

    def __exit__(self, *error):
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send(None)
        self._process.join(10)
        self._process.kill()
        self._process.join()
        self._pipe.close()


def together(workers, seconds):
    """Has all the workers work until the same moment, and returns their answers."""
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.tell(deadline)
    return [worker.answer() for worker in workers]
