"""Real child processes for tests, which never outlive the test that started them."""

import contextlib
import multiprocessing
import os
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


def run_as_own_job(target, *args):
    """For a test of a real `memory_limit`, which counts all that the job holds.

    A child of multiprocessing is in its parent's job, and so are the parent's siblings that have
    an arena: under xdist, the other tests. In a container the job is the whole container.
    """
    run_to_end(_as_own_job, target, *args, method="spawn")


def _as_own_job(target, *args):
    from shmbuf.budget.limits.cgroup import Cgroup

    os.setsid()
    multiprocessing.process._parent_process = Cgroup.job_level = None
    target(*args)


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


def wait_out_slow_dumps():
    """Makes this process wait for a dump that a busy disk or core holds up for some seconds."""
    from shmbuf.buffers.ring import evidence_wait
    from shmbuf.guard import dumper, supervisor

    evidence_wait._STALL_SECONDS = dumper._STALL_SECONDS = supervisor._STOP_SECONDS = 30.0
