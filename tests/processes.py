"""Real child processes for tests, which never outlive the test that started them."""

import contextlib
import multiprocessing
import time


@contextlib.contextmanager
def running(target, *args, method="fork"):
    process = multiprocessing.get_context(method).Process(target=target, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def finish(process, timeout=60):
    process.join(timeout)
    assert process.exitcode == 0


def run_to_end(target, *args, method="fork"):
    with running(target, *args, method=method) as process:
        finish(process)


def eventually(condition, timeout=30):
    """Returns the condition's first true value. The timeout only ends a test that has failed."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never became true"
        time.sleep(0.005)
    return value


def without_cleanup():
    """Makes this child's death leave what SIGKILL to all of a job's processes would leave."""
    from shmbuf.memory import cleanup

    cleanup._CleanupProcess.start_if_needed = lambda self: None
