"""Measures the wall-clock time of a command, and the peak memory of its process tree."""

import contextlib
import time
from pathlib import Path

import psutil

from ageline.datasets.faces.model_pack import fetch_pack
from ageline.schemas.build_settings import FaceSettings

REPOSITORY_ROOT = Path(__file__).parent.parent


def fetch_pack_directory():
    """Return the directory of the default face model pack, downloading the pack if it is missing."""
    return fetch_pack(FaceSettings(), REPOSITORY_ROOT / ".cache")[0].parent


def measure_command(working_directory, *command, include_mapped_files=True):
    """Run `command`, and return its duration in seconds and the peak total resident memory of its processes in GB.

    A shared page counts once per process. If `include_mapped_files` is false, the total excludes memory-mapped files,
    which the kernel can evict.
    """
    start_s = time.perf_counter()
    peak_bytes = 0
    process = psutil.Popen(command, cwd=working_directory)
    while True:
        try:
            exit_code = process.wait(timeout=0.2)
            break
        except psutil.TimeoutExpired:
            with contextlib.suppress(psutil.Error):
                usages = [member.memory_info() for member in (process, *process.children(recursive=True))]
                total_bytes = sum(usage.rss - (0 if include_mapped_files else usage.shared) for usage in usages)
                peak_bytes = max(peak_bytes, total_bytes)
    assert exit_code == 0, f"{command} failed with exit code {exit_code}"
    return time.perf_counter() - start_s, peak_bytes / 1e9
