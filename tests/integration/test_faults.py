"""A fault during a build causes an error message or a reject, and the next build's output matches a fault-free one."""

import json
import os
import random
import signal
import time

import pandas as pd
import pytest

from support.builds import (
    create_fgnet_workspace,
    read_build_outputs,
    run_build_command,
    start_build_process,
    wait_for_file,
)
from support.commands import run_command, skip_without_namespaces
from support.paths import REPOSITORY_ROOT

PROGRESS_FILE_PATTERNS = (
    ".cache/crops/*/*.index",
    "data/dataset/.staging/faces/*.tar",
    ".cache/build.lock",
    ".cache/archives/*",
    "data/dataset/faces",
)


@pytest.fixture
def fgnet_root(tmp_path):
    """The root of a workspace with the inputs of `fgnet_build`, before its first build."""
    return create_fgnet_workspace(tmp_path / "a wörkspace")


def create_fault_environment(faults):
    return {"PYTHONPATH": str(REPOSITORY_ROOT / "tests/support/fault_injector"), "INJECTED_FAULTS": faults}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_killed_build_resumes(fgnet_root, fgnet_build, prefect_api_url, seed):
    """Start-up dominates such a small build, so the kill comes at a random delay after a step writes its first file."""
    progress_pattern = PROGRESS_FILE_PATTERNS[seed % len(PROGRESS_FILE_PATTERNS)]
    rng = random.Random(seed)
    with start_build_process(
        fgnet_root, "--workers", str(1 + seed % 2), **({"PREFECT_API_URL": prefect_api_url} if seed % 4 < 3 else {})
    ) as process:
        wait_for_file(fgnet_root, progress_pattern, process)
        time.sleep(rng.random() * (0.02 if progress_pattern.startswith("data") else 0.5 if seed % 5 == 0 else 4))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    output = run_build_command(fgnet_root, prefect_api_url if seed % 4 < 3 else None, "--workers", 1)
    assert seed % 5 or "Aligning 210 of" not in output
    assert read_build_outputs(fgnet_root) == read_build_outputs(fgnet_build)


@pytest.mark.slow
def test_concurrent_build_is_refused_and_sigint_exits_cleanly(fgnet_root, fgnet_build, prefect_api_url):
    with start_build_process(fgnet_root, **create_fault_environment("005A18.JPG=hang")) as process:
        wait_for_file(fgnet_root, PROGRESS_FILE_PATTERNS[0], process)
        assert "Another build is running" in run_build_command(fgnet_root, prefect_api_url, expect_failure=True)
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130
    assert (fgnet_root / "build.log").read_text().splitlines()[1:] == ["Interrupted. Finished work is kept."]
    run_build_command(fgnet_root, prefect_api_url)
    assert read_build_outputs(fgnet_root) == read_build_outputs(fgnet_build)


@pytest.mark.slow
def test_file_that_crashes_or_hangs_worker_is_rejected_and_retried(fgnet_root, fgnet_build, prefect_api_url):
    environment = create_fault_environment("001A12.JPG=crash,005A18.JPG=hang,010A11.JPG=crash_once")
    output = run_build_command(fgnet_root, prefect_api_url, AGELINE_FILE_LIMIT_S="10", **environment)
    assert "'001A12.JPG' is rejected: the worker process crashed" in output
    rejects = pd.read_parquet(fgnet_root / "data/dataset/rejects.parquet").query("reason == 'unreadable'")
    assert dict(zip(rejects["origin"], rejects["detail"], strict=True)) == {
        "001A12.JPG": "the worker process crashed",
        "005A18.JPG": "the worker process timed out",
    }
    assert (fgnet_root / "crash-marker").exists()
    run_command(fgnet_root, "ageline", "scan")
    assert json.loads((fgnet_root / "sources.lock.json").read_text())["retries"] == 1  # This makes DVC rerun the build.
    assert "Aligning 2 of 210" in run_build_command(fgnet_root, prefect_api_url)
    assert read_build_outputs(fgnet_root) == read_build_outputs(fgnet_build)


@pytest.mark.slow
def test_file_modified_during_build_is_reported(fgnet_root, fgnet_build, prefect_api_url):
    path = fgnet_root / "a/005A18.JPG"
    original_bytes = path.read_bytes()
    assert f"{path} changed during the build" in run_build_command(
        fgnet_root, prefect_api_url, expect_failure=True, **create_fault_environment("005A18.JPG=truncate")
    )
    path.write_bytes(original_bytes)
    run_build_command(fgnet_root, prefect_api_url)
    assert read_build_outputs(fgnet_root) == read_build_outputs(fgnet_build)


@pytest.mark.slow
def test_corrections_written_during_build_are_reported(fgnet_root, prefect_api_url):
    with start_build_process(fgnet_root, PREFECT_API_URL=prefect_api_url) as process:
        wait_for_file(fgnet_root, PROGRESS_FILE_PATTERNS[0], process)
        (fgnet_root / "corrections.csv").write_text("source,origin,age\na,001A12.JPG,13\n")
    assert process.returncode == 1
    assert "corrections.csv changed during the build" in (fgnet_root / "build.log").read_text()


def test_truncated_cache_entries_and_shards_are_rebuilt(fgnet_copy, fgnet_build, prefect_api_url):
    cache_patterns = (".cache/crops/*/*.index", ".cache/crops/*/*.pack", ".cache/archives/*.bin", ".cache/checksums/*")
    dataset_patterns = ("data/dataset/*/*.tar", "data/dataset/*.parquet", "data/*/*/index.json")
    for index, pattern in enumerate(cache_patterns + dataset_patterns):
        for path in sorted(fgnet_copy.glob(pattern))[index % 2 :][:1]:
            os.truncate(path, path.stat().st_size // 2)
    run_build_command(fgnet_copy, prefect_api_url)
    assert read_build_outputs(fgnet_copy) == read_build_outputs(fgnet_build)


@pytest.mark.slow
@skip_without_namespaces("-rm")
@pytest.mark.parametrize("free_kb", [0, 600, 2500, 5000, 8000])
def test_full_disk_is_reported(fgnet_root, fgnet_build, tmp_path, free_kb):
    """The whole workspace is on the full file system, including Prefect's database."""
    script = f"""
        mount -t tmpfs -o size=60m disk "$1" && cp -r . "$1" && cd "$1" || exit
        fallocate -l $(( $(df -k --output=avail . | tail -1) - {free_kb} ))K filler
        ageline build && exit 1
        rm filler && ageline build && cp -r data metrics "$2"
    """
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    assert "The disk is full" in run_command(
        fgnet_root, "unshare", "-rm", "bash", "-c", script, "-", mount_point, fgnet_root
    )
    assert read_build_outputs(fgnet_root) == read_build_outputs(fgnet_build)


@pytest.mark.slow
@skip_without_namespaces("-rn")
def test_local_build_opens_only_loopback_connections(fgnet_root, fgnet_build):
    """In a loopback-only network namespace, the kernel counts every connection attempt, including native code's."""
    script = "ip link set lo up && ageline build && cat /proc/net/snmp /proc/net/snmp6 > counts"
    run_command(fgnet_root, "unshare", "-rn", "sh", "-c", script, CI=None, DO_NOT_TRACK=None)
    lines = [line.split() for line in (fgnet_root / "counts").read_text().splitlines()]
    counters = {line[0]: line[1] for line in lines}
    for names, values in zip(lines[::2], lines[1::2], strict=False):
        counters |= {names[0] + name: value for name, value in zip(names, values, strict=False)}
    for name in ("Ip:OutNoRoutes", "Ip6OutNoRoutes", "Udp:OutDatagrams"):  # UDP counts local DNS lookups.
        assert counters[name] == "0"
    assert int(counters["Ip:OutRequests"]) > 0
    assert read_build_outputs(fgnet_root) == read_build_outputs(fgnet_build)
