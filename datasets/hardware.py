"""Detects the CPU cores, the device and the platform of this process, and configures its garbage collector."""

import atexit
import ctypes
import gc
import math
import os
import platform
import sys
from pathlib import Path
from typing import Literal

from ..schemas.errors import AgelineError

MAX_THREADS = 16
PLATFORM_FILE = "platform.json"
# The CPU features that select different numerical kernels, and the environment variables that restrict them.
KERNEL_FEATURES = {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_tile", "asimddp", "bf16", "sve"}
KERNEL_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY")

Device = Literal["cpu", "cuda"]


def count_usable_cores(cgroup_directory: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores that the CPU affinity and the cgroup quota allow.

    A container may list all of its host's cores although its quota allows only a few.
    """
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for file_names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1.
        if all((cgroup_directory / name).is_file() for name in file_names):
            quota, period = " ".join((cgroup_directory / name).read_text() for name in file_names).split()
            if quota.isdigit():
                core_count = min(core_count, math.ceil(int(quota) / int(period)))
    return core_count


def get_thread_count(device: Device) -> int:
    """Return the number of threads across which one process should divide a job on `device`."""
    return min(count_usable_cores(), MAX_THREADS) if device == "cpu" else 1


def configure_garbage_collector() -> None:
    """Raise the collection threshold, and skip the collection at exit.

    At Python's default threshold, collections take up to 40% of the import time of Ageline's libraries.
    """
    gc.set_threshold(50_000)
    atexit.register(_disable_gc_at_exit)


def select_device(is_small_job: bool = False) -> Device:
    """Return the device that `AGELINE_DEVICE` requests. `auto` selects CUDA if available, unless `is_small_job`."""
    requested_device = os.environ.get("AGELINE_DEVICE", "").lower() or "auto"
    if requested_device not in ("auto", "cpu", "cuda"):
        raise AgelineError(f"AGELINE_DEVICE is {requested_device!r}; it must be auto, cpu or cuda.")
    if (requested_device == "cuda" or (requested_device == "auto" and not is_small_job)) and _has_cuda():
        return "cuda"
    if requested_device == "cuda":
        raise AgelineError(
            "AGELINE_DEVICE is cuda, but PyTorch finds no CUDA device. Check the driver with nvidia-smi."
        )
    return "cpu"


def describe_platform() -> dict[str, str]:
    """Return the device, CPU features and environment variables that determine floating-point rounding."""
    cpu_info_path = Path("/proc/cpuinfo")
    features = KERNEL_FEATURES.intersection(cpu_info_path.read_text().split() if cpu_info_path.is_file() else ())
    restrictions = {name: os.environ[name] for name in KERNEL_VARIABLES if name in os.environ}
    return {"device": select_device(), "processor": " ".join([platform.machine(), *sorted(features)]), **restrictions}


def _disable_gc_at_exit() -> None:
    """Skip the final collection, which takes a second, unless Triton is loaded: it would then print a list of leaks."""
    if "triton" not in sys.modules:  # PyTorch may import it.
        gc.freeze()


def _has_cuda() -> bool:
    try:  # Check for the driver first, because importing torch takes seconds.
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
