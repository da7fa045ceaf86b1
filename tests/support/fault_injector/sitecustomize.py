"""On PYTHONPATH, this injects a fault when a build's worker opens a file listed in INJECTED_FAULTS.

The format is `file_name=fault,...`, where a fault is `crash`, `crash_once`, `hang` or `truncate`.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

FAULT_BY_FILE_NAME = dict(entry.split("=") for entry in os.environ.get("INJECTED_FAULTS", "").split(",") if entry)
CRASH_MARKER_PATH = Path("crash-marker")


def inject_fault(event, arguments):
    fault = event == "open" and FAULT_BY_FILE_NAME.get(str(arguments[0]).rpartition("/")[2])
    if fault == "crash_once" and not CRASH_MARKER_PATH.exists():
        CRASH_MARKER_PATH.touch()
        fault = "crash"
    if fault == "crash":
        ctypes.string_at(0)
    elif fault == "hang":
        ctypes.PyDLL(None).sleep(600)  # PyDLL keeps the GIL, as a hung decoder might.
        time.sleep(600)
    elif fault == "truncate":
        os.truncate(arguments[0], 100)


if "--multiprocessing-fork" in sys.orig_argv:
    sys.addaudithook(inject_fault)
