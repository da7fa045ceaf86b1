"""Reports progress as a bar if standard error is a terminal, and otherwise as periodic log lines."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

PROGRESS_LOG_INTERVAL_S = 30

log = logging.getLogger(__name__)


@contextmanager
def track_progress(description: str, total: int, is_visible: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the progress toward `total` by a number of newly finished items."""
    if not is_visible:
        yield lambda _: None
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    shows_bar = sys.stderr.isatty() and total > 0
    console = Console(stderr=True, quiet=not shows_bar)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not shows_bar) as progress:
        task_id = progress.add_task(description, total=total)
        last_log_time_s = time.monotonic()

        def advance_progress(count: float) -> None:
            nonlocal last_log_time_s
            progress.advance(task_id, count)
            if not shows_bar and time.monotonic() - last_log_time_s > PROGRESS_LOG_INTERVAL_S:
                last_log_time_s = time.monotonic()
                log.info("%s: %d of %d", description, progress.tasks[0].completed, total)

        yield advance_progress
