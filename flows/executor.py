"""Runs batches of work as Prefect tasks, a bounded number at a time."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture

from ..schemas.errors import AgelineError
from ..schemas.reasons import Reason, Rejected
from .worker_pool import WORKER_CRASH_MESSAGE, WorkerCrashError, get_current_pool

MAX_BATCH_RETRIES = 2
MAX_QUEUED_BATCHES_PER_WORKER = 4
MAX_WORKER_CRASHES = 8  # Per batch. More crashes than this abort the build.
DEFAULT_FILE_TIMEOUT_S = 120
# Timeouts assume these processing rates, which are far below those of any machine.
MIN_PHOTO_BYTES_PER_S = 2e6
MIN_VIDEO_BYTES_PER_S = 2e4


@dataclass
class BatchResult[T, R]:
    item_count: int
    results: list[R] = field(default_factory=list)
    """The return value of each successful call of `BatchJob.process_items`."""
    failed_items: list[tuple[T, Rejected]] = field(default_factory=list)
    """The items whose worker crashed or timed out."""


@dataclass(frozen=True)
class BatchJob[T, R]:
    """A function that processes batches of items in worker processes."""

    name: str
    process_items: Callable[[list[T]], R]
    get_extra_timeout_s: Callable[[T], float]
    """Returns the seconds that an item adds to the timeout of its batch."""

    def run_batch(self, items: list[T]) -> BatchResult[T, R]:
        """Process `items` in one worker. If it crashes or times out, retry each item alone to isolate the cause."""
        try:
            return BatchResult(len(items), [self._run_in_worker(items)])
        except WorkerCrashError:
            result: BatchResult[T, R] = BatchResult(len(items))
        for item in items:
            try:
                result.results.append(self._run_in_worker([item]))
            except WorkerCrashError as error:
                # The cause may be the machine and not the input, so this outcome is retryable and is never cached.
                result.failed_items.append((item, Rejected(Reason.UNREADABLE, str(error), retryable=True)))
            if len(result.failed_items) > MAX_WORKER_CRASHES:
                raise AgelineError(WORKER_CRASH_MESSAGE)
        return result

    def _run_in_worker(self, items: list[T]) -> R:
        return get_current_pool().run_job(
            partial(self.process_items, items), _get_file_timeout_s() + sum(map(self.get_extra_timeout_s, items))
        )


# `job` is a `functools.partial`, which Prefect neither searches for futures nor hashes. Ageline caches results itself.
@task(name="step", cache_policy=NO_CACHE, persist_result=False, task_run_name="{name}")
def step_task(name: str, job: Callable[[], Any]) -> Callable[[], Any]:
    result = job()
    return lambda: result  # The closure keeps Prefect from traversing every sample in `result`.


def _is_retryable_failure(_task: Any, _task_run: Any, state: Any) -> bool:
    """Retry every exception except AgelineError: disk, network and GPU errors may be transient, input errors not."""
    return not isinstance(state.result(raise_on_failure=False), AgelineError)


batch_task = step_task.with_options(
    name="batch", retries=MAX_BATCH_RETRIES, retry_delay_seconds=1, retry_condition_fn=_is_retryable_failure
)


def run_step[T](name: str, job: Callable[[], T]) -> T:
    """Run `job` in this process as a Prefect task called `name`, and return its result."""
    return step_task(name, job)()


def run_batches[T, R](
    job: BatchJob[T, R], batches: Iterable[list[T]], worker_count: int
) -> Iterator[BatchResult[T, R]]:
    """Run `job` for each of `batches` on the flow's workers, and yield the results in order."""
    pending_futures: deque[PrefectFuture[Any]] = deque()
    try:
        for batch_index, items in enumerate(batches):
            pending_futures.append(batch_task.submit(f"{job.name}-{batch_index}", partial(job.run_batch, items)))
            if len(pending_futures) >= MAX_QUEUED_BATCHES_PER_WORKER * worker_count:
                yield pending_futures.popleft().result()()
        while pending_futures:
            yield pending_futures.popleft().result()()
    except BaseException:
        get_current_pool().stop()  # Otherwise the flow waits for every queued batch.
        raise


def _get_file_timeout_s() -> int:
    value = os.environ.get("AGELINE_FILE_LIMIT_S") or str(DEFAULT_FILE_TIMEOUT_S)
    if not value.isdecimal() or int(value) == 0:
        raise AgelineError(f"AGELINE_FILE_LIMIT_S is {value!r}; it must be a whole number of seconds, 1 or more.")
    return int(value)
