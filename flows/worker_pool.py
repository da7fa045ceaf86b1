"""The build's worker processes. A worker that crashes or times out is replaced without affecting other jobs."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, wait
from contextlib import contextmanager

from pebble import ProcessExpired, ProcessPool

from ..datasets.hardware import configure_garbage_collector
from ..datasets.process_settings import configure_process
from ..schemas.errors import AgelineError

THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
# By default glibc returns each photo's memory to the OS, and reallocating it takes a third of a large photo's decoding.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
WORKER_CRASH_MESSAGE = (
    "Worker processes crash repeatedly, possibly for lack of memory. Finished work is kept: try fewer --workers."
)


class WorkerCrashError(Exception):
    """A worker process crashed or exceeded its timeout. The message says which."""


class WorkerPool:
    def __init__(self, worker_count: int) -> None:
        os.environ.update(MALLOC_ENVIRONMENT | dict(os.environ))
        self._process_pool = ProcessPool(
            worker_count, initializer=prepare_worker, context=multiprocessing.get_context("spawn")
        )
        self._is_stopped = False

    def run_job[T](self, job: Callable[[], T], timeout_s: float) -> T:
        """Run `job` in a worker and return its result. Raise WorkerCrashError on a crash or after `timeout_s`."""
        try:
            future = None if self._is_stopped else self._process_pool.schedule(job, timeout=timeout_s)
            while future and not self._is_stopped:
                if wait([future], timeout=0.2).done:
                    return future.result()
        except ProcessExpired as error:
            raise WorkerCrashError("the worker process crashed") from error
        except TimeoutError as error:
            raise WorkerCrashError("the worker process timed out") from error
        except BrokenExecutor as error:
            raise AgelineError(WORKER_CRASH_MESSAGE) from error
        raise AgelineError("The build was stopped.")

    def stop(self) -> None:
        self._is_stopped = True
        self._process_pool.stop()
        self._process_pool.join()


_worker_pools: list[WorkerPool] = []


@contextmanager
def open_local_pool(worker_count: int) -> Iterator[None]:
    """Start the pool that `get_current_pool` returns within the block, and stop it on exit."""
    _worker_pools.append(WorkerPool(worker_count))
    try:
        yield
    finally:
        _worker_pools.pop().stop()


def get_current_pool() -> WorkerPool:
    """Return the open pool. A task process on a Ray cluster has none, so it starts a pool with one worker."""
    if not _worker_pools:
        _worker_pools.append(WorkerPool(1))
    return _worker_pools[-1]


def prepare_worker() -> None:
    """Initialize a worker process: it exits with its parent, ignores SIGINT, and uses one thread.

    Without the thread limit, the libraries of every worker would each use all cores.
    """
    threading.Thread(target=_exit_with_parent_process, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_garbage_collector()
    configure_process()
    os.environ.update(dict.fromkeys(THREAD_LIMIT_VARIABLES, "1"))  # For libraries that are not loaded yet.
    import cv2
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
    cv2.setNumThreads(1)


def _exit_with_parent_process() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
