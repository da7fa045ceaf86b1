"""A small workspace for the real face detector, and helpers to run and interrupt its build."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from .commands import run_command
from .files import read_directory_files, write_files
from .photos import create_distinct_photos

WORKSPACE_PHOTO_COUNT = 210
FGNET_WORKSPACE_PARAMS = (
    "sources:\n  a: {kind: fgnet, path: a}\n  b: {kind: fgnet, path: b.zip}\nshards: {samples: 40}\n"
)


def create_fgnet_workspace(root):
    """Create sources of 150 and 60 synthetic faces in FG-NET's layout. Each person has the ages 10 to 19."""
    photos = create_distinct_photos(WORKSPACE_PHOTO_COUNT + 2)[:WORKSPACE_PHOTO_COUNT]
    files = [(f"{1 + index // 10:03d}A{10 + index % 10}.JPG", data) for index, data in enumerate(photos)]
    write_files(root / "a", dict(files[:150]))
    write_files(root / "b.zip", dict(files[150:]))
    (root / "params.yaml").write_text(FGNET_WORKSPACE_PARAMS)
    return root


def get_unused_photos():
    """Return two photos that `create_fgnet_workspace` does not use."""
    return create_distinct_photos(WORKSPACE_PHOTO_COUNT + 2)[WORKSPACE_PHOTO_COUNT:]


def run_build_command(root, prefect_api_url, *options, **environment):
    return run_command(root, "ageline", "build", *options, PREFECT_API_URL=prefect_api_url, **environment)


def read_build_outputs(root):
    return read_directory_files(root / "data"), read_directory_files(root / "metrics")


@contextmanager
def start_build_process(root, *options, **environment):
    """Start a build in its own process group, as a shell does, and assert on exit that it leaked no process."""
    log_path = root / "build.log"
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            ["ageline", "build", *options],
            cwd=root,
            env=os.environ | environment,
            stdout=log_file,
            stderr=log_file,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits SIG_IGN.
        )
    try:
        yield process
        process.wait(120)
        deadline = time.monotonic() + 20
        while remaining_processes := _list_processes_in_directory(root):
            assert time.monotonic() < deadline, remaining_processes
            time.sleep(0.1)
    finally:
        for leaked_process in _list_processes_in_directory(root):
            leaked_process.kill()


def wait_for_file(root, pattern, process):
    while not list(root.glob(pattern)):
        assert process.poll() is None, (root / "build.log").read_text()
        time.sleep(0.005)


def _list_processes_in_directory(root):
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == str(root):
                processes.append(process)
    return processes
