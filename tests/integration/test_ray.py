"""Builds on a real Ray cluster of two nodes, on loopback."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.builds import create_fgnet_workspace, read_build_outputs, run_build_command, start_build_process
from support.commands import run_command
from support.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.slow
# At 0, Ray stays on loopback and does not look up its external address. A node that joins another needs 1.
MULTI_NODE_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
IPV4_MAPPED_LOOPBACK = "::ffff:127.0.0.1"
START_TIMEOUT_S = 120


def list_process_tree(process):
    return [process, *process.children(recursive=True)] if process.is_running() else []


def kill_process_tree(node):
    for process in list_process_tree(node):
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture
def cluster():
    """The environment variables for a build on the cluster, and the processes of its nodes."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        connection_log_path = Path(home, "connections.txt")
        listener.close()
        # Without this file, Ray's head node queries cloud metadata services, even with usage statistics disabled.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0", "AGELINE_RAY": address}
        environment |= {MULTI_NODE_VARIABLE: "0", "RAY_health_check_period_ms": "1000"}
        environment["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9/"  # Ray also reports the opt-out.
        logger_environment = {
            "PYTHONPATH": str(REPOSITORY_ROOT / "tests/support/connection_logger"),
            "CONNECTION_LOG_PATH": str(connection_log_path),
        }
        head_options = ["--head", "--port", address.split(":")[1], "--include-dashboard=false"]
        run_command(home, "ray", "get-auth-token", "--generate", **environment | logger_environment)
        nodes = []
        deadline = time.monotonic() + START_TIMEOUT_S
        try:
            # A joining node would replace a literal 127.0.0.1 with the machine's external address.
            join_options = ["--address", address.replace("127.0.0.1", f"[{IPV4_MAPPED_LOOPBACK}]")]
            for index, role_options in enumerate((head_options, join_options)):
                command = ["ray", "start", *role_options, "--block", "--num-cpus=1", "--object-store-memory=100000000"]
                node_environment = os.environ | environment | logger_environment | {MULTI_NODE_VARIABLE: str(index)}
                node_log_path = Path(home, f"{index}.log")
                with node_log_path.open("w") as log_file:
                    command.append(f"--node-ip-address=127.0.0.{1 + index}")
                    nodes.append(psutil.Popen(command, env=node_environment, stdout=log_file, stderr=subprocess.STDOUT))
                while "block forever" not in node_log_path.read_text():
                    assert nodes[-1].poll() is None and time.monotonic() < deadline, node_log_path.read_text()
                    time.sleep(0.2)
            yield environment | logger_environment, nodes
            assert connection_log_path.read_text() == ""
        finally:
            for node in nodes:
                kill_process_tree(node)


def has_worker_process(node):
    """Return whether `node` has started a batch: a task spawns its worker process for its first batch."""
    with suppress(psutil.Error):
        return any("--multiprocessing-fork" in process.cmdline() for process in list_process_tree(node))


@pytest.mark.parametrize("kills_node", [False, True])
def test_ray_build_matches_local_build(cluster, fgnet_build, tmp_path, kills_node):
    environment, nodes = cluster
    root = create_fgnet_workspace(tmp_path)
    with start_build_process(root, **environment) as process:
        while not has_worker_process(nodes[1]):
            assert process.poll() is None, (root / "build.log").read_text()
            time.sleep(0.02)
        if kills_node:
            kill_process_tree(nodes[1])
    assert process.returncode == 0, (root / "build.log").read_text()
    assert read_build_outputs(root) == read_build_outputs(fgnet_build)


def test_unreachable_ray_cluster_is_reported(fgnet_copy, prefect_api_url):
    assert "No Ray cluster answers" in run_build_command(
        fgnet_copy, prefect_api_url, expect_failure=True, AGELINE_RAY="127.0.0.1:9", **{MULTI_NODE_VARIABLE: "0"}
    )
