"""On PYTHONPATH, this kills a command just before the rename with the zero-based index KILL_AT_RENAME.

Only renames to a path that contains KILL_PATH_SUBSTRING count, and only those of the main process.
"""

import itertools
import os
import signal
import sys

rename_indices = itertools.count()


def kill_at_rename(event, arguments):
    is_counted = event == "os.rename" and os.environ["KILL_PATH_SUBSTRING"] in str(arguments[1])
    if is_counted and next(rename_indices) == int(os.environ["KILL_AT_RENAME"]):
        os.kill(os.getpid(), signal.SIGKILL)


if sys.orig_argv[1].endswith("ageline"):
    sys.addaudithook(kill_at_rename)
