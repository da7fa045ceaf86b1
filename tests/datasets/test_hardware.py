import os

import pytest
import torch

from ageline.datasets.hardware import count_usable_cores, select_device
from ageline.schemas.errors import AgelineError
from support.files import write_files


@pytest.mark.parametrize(
    "files", [{"cpu.max": "50000 100000\n"}, {"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}]
)
def test_cgroup_quota_limits_core_count(tmp_path, files):
    assert count_usable_cores(write_files(tmp_path / "cgroup", files)) == 1


def test_core_count_is_affinity_without_quota(tmp_path):
    assert count_usable_cores(write_files(tmp_path / "cgroup", {"cpu.max": "max 100000\n"})) == len(
        os.sched_getaffinity(0)
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is present")
def test_only_auto_device_falls_back_to_cpu(monkeypatch):
    monkeypatch.setenv("AGELINE_DEVICE", "auto")
    assert select_device() == "cpu"
    monkeypatch.setenv("AGELINE_DEVICE", "cuda")
    with pytest.raises(AgelineError, match="finds no CUDA device"):
        select_device()
